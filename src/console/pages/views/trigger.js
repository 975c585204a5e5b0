/** @import { Diagnosis, Receiver, Trigger, View } from "../types.js" */
import * as api from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { findingList, kindOf } from "../findings.js";
import { count, words } from "../format.js";
import { recordOne } from "../rates.js";
import { setColumn, statusColumns } from "../receivers.js";
import { address } from "../route.js";
import { table } from "../table.js";
import { joinOf, triggerBadge, triggerButtons } from "../triggers.js";
import { buttonLink, detail, facts, link, moment, section } from "../widgets.js";

/** @param {Trigger} trigger */
function settings(trigger) {
  const { status, sources, rules, retry, connection } = trigger;
  const condition = (/** @type {string} */ text) => text && [" if ", h("code", {}, text)];
  const from = sources.map(({ destination, selector }) => {
    const queue = link(destination, "queues", { connection, filter: destination });
    return h("div", {}, queue, condition(selector));
  });
  const to = rules.map((rule) => {
    const target = rule.service ? `call ${rule.service}` : `send to ${rule.destination}`;
    return h(
      "div",
      {},
      target,
      rule.connection && ` on ${rule.connection}`,
      condition(rule.filter),
    );
  });
  return facts([
    ["Running", `${count(status.running)} of ${count(status.throttled_concurrency)}`],
    ["Pending", count(status.pending)],
    [
      "Last error",
      status.last_error && [status.last_error, detail(moment(status.last_error_time))],
    ],
    ["Connection", connection || "default"],
    ["Sources", from],
    ["Rules", to],
    ["Join", joinOf(trigger) && `${joinOf(trigger)} by ${trigger.join?.key || "activation"}`],
    ["Retries", retry?.max_retries ? `${retry.max_retries}, after ${retry.delay ?? "0s"}` : "none"],
    ["Package", trigger.package],
    ["Declared in", trigger.declared_in],
  ]);
}

/** @param {Trigger} trigger */
function counters({ status: { counters = {} } }) {
  const tiles = Object.entries(counters).map(([name, value]) =>
    h("div", {}, h("dt", {}, words(name)), h("dd", {}, count(value))),
  );
  return h("dl.card.counters", {}, tiles);
}

/** @type {View<[Trigger, Diagnosis, { rows: Receiver[] }]>} */
export default {
  under: "triggers",
  title: ({ name }) => name ?? "Trigger",
  asks: ["name"],
  load: ({ name }) =>
    Promise.all([
      api.read("TriggerService/GetTrigger", { name }).then((trigger) => {
        recordOne(trigger);
        return trigger;
      }),
      api.diagnose(),
      api.receivers(`triggers/${name}`),
    ]),
  draw([trigger, diagnosis, receivers]) {
    const { name, status } = trigger;
    const own = diagnosis.findings.filter(({ subject }) => subject === `triggers/${name}`);
    // The state and its cause are already at the top.
    const findings = own.filter((finding) => kindOf(finding) !== "trigger stopped");
    const actions = [
      joinOf(trigger) && buttonLink("Open joins", address("joins", { trigger: name })),
      buttonLink("Dead letters", address("letters", { trigger: name })),
      triggerButtons(trigger),
    ];
    const source = { title: "Source", cell: (/** @type {Receiver} */ r) => r.status.destination };
    const state = h("p.state", {}, triggerBadge(trigger), status.cause);
    return [
      h("div.bar", {}, state, h("div.actions", {}, actions)),
      findings.length > 0 && findingList(findings, [], []),
      h("div.pair", {}, settings(trigger), chart(name)),
      section("Since the server started", counters(trigger)),
      receivers.rows.length > 0 &&
        section(
          "Receivers",
          table(receivers.rows, [source, ...statusColumns, setColumn], ({ name }) => name),
        ),
    ];
  },
};
