// Every view and action, against one server that has something wrong in each place.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launch, MARKUP, Tab } from "./browser.ts";
import { many, OPS, Server, site, trigger } from "./server.ts";

const SHOP = "shop-0123456789abcdef";
const text = (string_value: string) => ({ string_value });

const all = new AsyncDisposableStack();
after(() => all.disposeAsync());

let refusing = true;
const services = all.use(
  await site((request, response) => {
    response.statusCode = request.url === "/picky" && refusing ? 400 : 200;
    request.resume().on("end", () => response.end(MARKUP));
  }),
);
const server = all.use(
  await Server.start({
    users: {
      ops: { token: OPS, rights: [{ allow: ["admin", "send", "receive"] }] },
      shop: { token: SHOP, rights: [{ allow: ["read"], triggers: ["shop:*"] }] },
    },
    connections: { central: { url: `triggerd://${services.address}` } },
    services: {
      easy: { url: `http://${services.address}/easy` },
      picky: { url: `http://${services.address}/picky` },
    },
    triggers: {
      "shop:bill": trigger(["orders"], "easy"),
      "shop:mail": trigger(["mails"], "absent"),
      held: trigger(["held"], "easy"),
      check: trigger(["checks"], "picky"),
      ship: trigger(["paid", MARKUP + "2"], "easy", { join: { type: "and", key: "order" } }),
    },
    consumers: {
      reports: { destination: "figures" },
      audit: { destination: "topic://events", durable_subscription: "audit" },
    },
  }),
);
const browser = all.use(await launch());

const marked = { id: MARKUP, type: MARKUP, body: MARKUP, properties: { [MARKUP]: text(MARKUP) } };
await server.send(MARKUP, [marked, ...many(60, (n) => ({ id: `m${n}`, body: `body ${n}` }))]);
await server.send("mails", many(3));
await server.send("topic://events", [{ id: "event" }]);
await server.send("paid", [{ properties: { order: text(MARKUP) } }]);
await server.send("far", many(7), "central");
await server.send("checks", [marked, { id: "binary", body: Uint8Array.of(0, 255, 65) }]);
const huge = server.upload("checks", `start${"€".repeat(7_000_000)}finish`);
await server.awaitDepth("dead.trigger.check", 3);

test("a token is asked for, and kept only for the tab", async () => {
  await using tab = await Tab.open(browser, server);
  const { page } = tab;
  tab.expected = ["401"];
  await page.goto(server.url);
  await page.getByLabel("Token").fill("wrong-0123456789abcdef");
  await tab.press("Sign in");
  await tab.sees("[role=alert]", "did not accept");
  await page.getByLabel("Token").fill(OPS);
  await page.keyboard.press("Enter");
  await tab.sees("h2", "problems");
  await page.reload();
  await tab.sees("h2", "problems");
  assert.equal(page.url(), `${server.url}/console/`);
  assert.deepEqual(await page.context().storageState(), { cookies: [], origins: [] });
  await tab.press("Sign out");
  await tab.sees("h2", "needs a token");
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
});

test("the overview gives each cause with its action", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  await server.call("TriggerService/SuspendTrigger", { name: "held" });
  await server.send("held", many(2));
  await tab.go("overview");
  await tab.sees(
    "li",
    "problem",
    "shop:mail",
    "3 messages",
    "nobody serves",
    "triggerd work absent",
  );
  await tab.sees("li", "notice", "ship", "1 join", `lacks ${MARKUP}2`);
  await tab.sees("li", "central", "7 messages", "Retry now");
  const held = await tab.sees("li", "held", "2 messages");
  await tab.press("Resume held", held);
  await held.waitFor({ state: "detached" });
  await server.awaitDepth("held", 0);

  await tab.page.getByLabel("Why is a message stuck?").fill(MARKUP);
  await tab.press("Find out");
  await tab.sees("h2", `for ${MARKUP}`);
  assert.equal(await tab.page.locator("li", { hasText: "shop:mail" }).count(), 0);
  await tab.press("Browse", await tab.sees("li", "61 messages", "no trigger or consumer"));
  await tab.sees("h1", `Messages in ${MARKUP}`);
});

test("a trigger is suspended, resumed, disabled and enabled by keyboard", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  const { keyboard } = tab.page;
  await tab.go("triggers");
  await tab.sees("tr", "shop:mail", "waiting", "nobody serves");
  await (await tab.sees("tr a", "shop:bill")).focus();
  for (const [keys, state] of [
    [["Tab", "Enter"], "suspended"],
    [["Enter"], "enabled"],
    // The dialog opens on Cancel.
    [["Tab", "Enter", "Tab", "Enter"], "disabled"],
  ] as const) {
    for (const key of keys) await keyboard.press(key);
    await tab.sees("tr", "shop:bill", state);
    assert.equal(await server.state("shop:bill"), state.toUpperCase());
  }
  await tab.press("Enable shop:bill");
  await tab.sees("#notice", "shop:bill is enabled");
  await tab.press("Disable shop:bill");
  await tab.confirm("Cancel");
  assert.equal(await server.state("shop:bill"), "ENABLED");
});

test("a trigger's page has its rate, counters and receivers", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  await tab.go("triggers");
  await tab.press("shop:bill");
  await tab.sees("figcaption", /^0\/s succeeded/);
  await server.send("orders", many(40));
  await tab.sees("figcaption", /^(0\.|[1-9])[\d.]*\/s succeeded/);
  await tab.sees(".counters div", /^succeeded40$/);
  await tab.sees(".facts", "call easy");
  await tab.sees("tr", "orders", "40");
});

test("a receiver's state is set, and an impossible one is refused", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  tab.expected = ["400"];
  await tab.go("consumers");
  await tab.sees("tr", "audit", "topic://events", "subscription audit");
  await tab.press("reports");
  const set = async (state: string) => {
    await tab.press("Set state of consumers/reports");
    await tab.page.locator(`input[value=${state}]`).check();
    await tab.confirm("Set");
  };
  await set("disabled");
  await tab.sees("tr .badge", "disabled");
  await set("paused");
  await tab.sees("#notice", "That failed", "running");
  await set("running");
  await tab.sees("tr .badge", /ready|running/);
  await tab.press("Receivers");
  await tab.sees("tr", `triggers/ship/${MARKUP}2`);
});

test("a queue is browsed by page and selector, and its messages stay text", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  tab.expected = ["400"];
  await tab.go("connections");
  await tab.sees("tr", "central", "triggerd");
  await tab.press("Queues", await tab.sees("tr", "default", "embedded", "healthy"));
  await tab.press("Browse", await tab.sees("tr", MARKUP, "61"));
  await tab.press(MARKUP);
  assert.equal(await (await tab.sees("pre")).textContent(), MARKUP);
  await tab.sees("tr", `${MARKUP}string${MARKUP}`);
  await tab.press("Back to the list");
  await tab.press("Next page");
  await tab.sees("tr", "m59");
  await tab.page.getByLabel("Selector").fill("id =");
  await tab.press("Apply");
  await tab.sees("[role=alert]", "That failed");
  await tab.page.getByLabel("Selector").fill("JMSMessageID = 'm7'");
  await tab.press("Apply");
  await tab.press("m7");
  await tab.sees("pre", "body 7");
  assert.equal(await server.depth(MARKUP), 61);

  await tab.press("Queues");
  await tab.press("Browse", await tab.sees("tr", "topic://events", "subscription audit"));
  await tab.sees("tr a", /^event$/);
  await tab.press("Queues");
  await tab.page.getByLabel("Queue", { exact: true }).fill("mails");
  await tab.press("Browse by name");
  await tab.sees("h1", "Messages in mails");
});

test("forwarding shows its backlog, and is retried, paused and resumed", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  const paused = async () =>
    (await server.call("AgentService/GetAgent", { name: "central" })).status.paused;
  await tab.go("forwarding");
  await tab.sees("td[data-title=Backlog]", /^7/);
  await tab.press("Retry now central");
  await tab.sees("#notice", "trying again");
  await tab.press("Pause forwarding of central");
  await tab.sees("tr", "forwarding paused");
  assert.deepEqual(await paused(), ["AGENT_ACTIVITY_FORWARDING"]);
  await tab.press("Resume forwarding of central");
  await tab.sees("#notice", "resumed");
  assert.deepEqual(await paused(), []);
});

test("an open join shows what it lacks, until that comes", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  await tab.go("joins");
  await tab.press("ship");
  await tab.sees("td[data-title=Lacks]", `${MARKUP}2`);
  await tab.sees("td[data-title=Has]", "paid");
  await server.send(`${MARKUP}2`, [{ properties: { order: text(MARKUP) } }]);
  await tab.sees("p", "No join is open");
});

test("every view fits a narrow window, in the dark", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  await tab.page.setViewportSize({ width: 360, height: 700 });
  await tab.page.emulateMedia({ colorScheme: "dark" });
  const lists = "overview triggers dead-letters joins queues consumers receivers forwarding";
  const others = "connections trigger?name=check letters?trigger=check browse?destination=mails";
  for (const route of `${lists} ${others} letter?trigger=check&id=binary`.split(" ")) {
    await tab.go(route);
    await tab.sees(".view .card");
    const overflowing = await tab.page
      .locator("html, .table")
      .evaluateAll((boxes) => boxes.filter((box) => box.scrollWidth > box.clientWidth).length);
    assert.equal(overflowing, 0, route);
  }
  const colour = await tab.page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  assert.ok(Number(/\d+/.exec(colour)) < 50, colour);
});

test("a limited user sees its own, and is told what it may not do", async () => {
  await using tab = await Tab.open(browser, server, SHOP);
  tab.expected = ["403"];
  await tab.go("overview");
  await tab.sees("h2", /^1 problem$/);
  await tab.press("Triggers");
  await tab.press("Suspend shop:bill");
  await tab.sees("#notice", "That failed", "admin");
  assert.equal(await server.state("shop:bill"), "ENABLED");
  assert.deepEqual(await tab.page.locator("tr a").allInnerTexts(), ["shop:bill", "shop:mail"]);
  await tab.go("letters?trigger=shop:bill");
  await tab.sees("[role=alert]", "not allowed", "receive");
});

test("dead letters are read, also binary and huge ones, and replayed", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  const { page } = tab;
  await tab.go("queues");
  await tab.press("Dead letters", await tab.sees("tr", "dead.trigger.check"));
  await tab.press("check");
  await tab.press(MARKUP);
  await tab.sees("pre.error", MARKUP);
  assert.equal(await page.getByLabel("Body").textContent(), MARKUP);
  await tab.press("Show in hex");
  await tab.sees("pre", "00000000  22 27 3e 3c");
  await tab.press("Back to the list");

  const { promise: ended, resolve } = Promise.withResolvers<string>();
  page.once("requestfailed", (request) =>
    resolve(`${request.url()} ${request.failure()?.errorText}`),
  );
  await tab.press(huge);
  const start = await (await tab.sees("pre", /^start€+$/)).textContent();
  assert.ok(Buffer.byteLength(start ?? "") < 17_000);
  assert.match(await ended, /ReadDeadLetter net::ERR_ABORTED/);
  await page.getByLabel("Body").selectText();
  await tab.press("Later");
  await tab.sees("pre", /^€+$/);
  await tab.press("End");
  await tab.sees("pre", /^€+finish$/);
  await tab.press("Back to the list");

  refusing = false;
  await tab.press("binary");
  await tab.sees("pre", "00 ff 41", "..A");
  await tab.press("Replay");
  await tab.confirm("Replay");
  await tab.sees("#notice", "Replayed 1 dead letter.");
  await page.getByLabel("Reason").selectOption({ label: "expired" });
  await tab.sees("p", "No dead letter is here");
  await tab.press("Replay all");
  await tab.confirm("Replay");
  await tab.sees("#notice", "Replayed 0");
  await page.getByLabel("Reason").selectOption({ label: "any" });
  await tab.press("Replay all");
  await tab.confirm("Replay");
  await tab.sees("#notice", "Replayed 2");
  await server.awaitDepth("replay.trigger.check", 0);
  assert.equal(await server.depth("dead.trigger.check"), 0);
});

test("a consumer's dead letter is replayed to a destination", async () => {
  await using tab = await Tab.open(browser, server, OPS);
  await server.send("figures", [{ id: "report" }]);
  const take = { consumer: "reports", timeout: "60s" };
  const [{ ack_id }] = (await server.call("ConsumerService/Receive", take)).deliveries;
  await server.call("ConsumerService/Reject", { ack_ids: [ack_id], error: MARKUP });
  await tab.go("overview?destination=figures");
  await tab.press("Read and replay");
  await tab.sees("tr", "rejected", MARKUP);
  await tab.press("Replay report");
  await tab.page.getByLabel("Destination").fill("second-look");
  await tab.confirm("Replay");
  await tab.sees("p", "No dead letter is here");
  assert.equal(await server.depth("second-look"), 1);
});
