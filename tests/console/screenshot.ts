// Makes the picture in the README.

import { join } from "node:path";
import { launch, Tab } from "./browser.ts";
import { shop, traffic } from "./scene.ts";

await using all = new AsyncDisposableStack();
const server = await shop(all);
const tab = all.use(await Tab.open(all.use(await launch()), server));
await tab.page.setViewportSize({ width: 1280, height: 740 });
await tab.go("overview");
await traffic(server, 40);
await tab.page.screenshot({ path: join(import.meta.dirname, "../../docs/console.png") });
