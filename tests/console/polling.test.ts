// A server without users: many triggers, an outage, and another site's page.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launch, Tab } from "./browser.ts";
import { eventually, many, Server, site, trigger } from "./server.ts";

const all = new AsyncDisposableStack();
after(() => all.disposeAsync());
const browser = all.use(await launch());

const numbered = (n: number) => `t${String(n).padStart(4, "0")}`;

test("over a thousand triggers are paged, sorted and filtered", async () => {
  const entries = Array.from({ length: 1010 }, (_, n) => [numbered(n), trigger([`q${n}`], "s")]);
  await using server = await Server.start({ triggers: Object.fromEntries(entries) });
  await using tab = await Tab.open(browser, server);
  // The server does not wait for so many to be made before it serves.
  await eventually(() => server.state("t1009"));
  await server.call("TriggerService/SuspendTrigger", { name: "t1007" });
  await tab.go("triggers");
  await tab.press("Next");
  await tab.sees(".pager", "51–100 of 1,010");
  assert.equal(await tab.page.locator("tbody tr").count(), 50);
  await tab.press("State");
  await tab.sees("tbody tr:first-child", "t1007", "suspended");
  await tab.page.getByLabel("Filter").pressSequentially("t1009");
  await tab.sees("tbody tr:only-child", "q1009");
});

test("polling leaves focus, typed text and a selection alone", async () => {
  const triggers = { a: trigger(["a"], "s"), b: trigger(["b"], "s") };
  await using server = await Server.start({ triggers });
  await using tab = await Tab.open(browser, server);
  const { page } = tab;
  await tab.go("overview");
  const input = page.getByLabel("Why is a message stuck?");
  await input.fill("half-typ");
  await server.send("b", many(1));
  const count = await tab.sees(".count", "1 message");
  await page.keyboard.type("ed");
  assert.equal(await input.inputValue(), "half-typed");

  await count.selectText();
  await server.send("b", many(1));
  await server.send("a", many(5));
  await tab.sees("li", "5 messages");
  assert.equal(await page.evaluate(() => String(getSelection())), "1 message");
  await page.evaluate(() => getSelection()?.removeAllRanges());
  await tab.sees("li", "2 messages");

  await tab.go("triggers?sort=Pending");
  await (await tab.sees("tr:last-child a", /^b$/)).focus();
  await server.call("TriggerService/DisableTrigger", { name: "a" });
  await tab.sees("tr:first-child a:focus", /^b$/);
});

test("a lost server is shown, and so is its return", async () => {
  await using server = await Server.start({ triggers: { bill: trigger(["orders"], "s") } });
  await using tab = await Tab.open(browser, server);
  tab.expected = ["net::ERR_", "503"];
  await tab.go("triggers");
  await tab.sees("tr", "bill");
  await server.kill();
  const alert = await tab.sees("[role=alert]", "cannot be reached", "What you see is from");
  await tab.press("Suspend bill");
  await tab.sees("#notice", "may or may not");
  await server.boot();
  await alert.waitFor({ state: "detached" });
  await tab.sees(".live");
});

test("another site's page can neither call the server nor frame the console", async () => {
  await using server = await Server.start({ triggers: { bill: trigger(["orders"], "s") } });
  using other = await site((_, response) => {
    response.setHeader("content-type", "text/html");
    response.end(`<iframe src="${server.url}/console/"></iframe>`);
  });
  await using page = await browser.newPage();
  const blocked = page.waitForEvent("requestfailed");
  await page.goto(`http://${other.address}/`);
  assert.match((await blocked).failure()?.errorText ?? "", /BLOCKED_BY_RESPONSE/);

  await page.evaluate(async (url) => {
    const call = { method: "POST", body: '{"name": "bill"}' };
    await Promise.allSettled([
      fetch(url, { ...call, mode: "no-cors" }),
      fetch(url, { ...call, headers: { "content-type": "application/json" } }),
    ]);
  }, `${server.url}/triggerd.v1.TriggerService/SuspendTrigger`);
  assert.equal(await server.state("bill"), "ENABLED");
});
