/** @import { Agent, Connection, Diagnosis, Trigger, View } from "../types.js" */
import * as api from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { findingList, isProblem } from "../findings.js";
import { count, counted } from "../format.js";
import { ALL, recordAll } from "../rates.js";
import { address, vary } from "../route.js";
import { paged } from "../table.js";
import { stateOf } from "../triggers.js";
import { field, form } from "../widgets.js";

/** @param {string} view @param {string} figure @param {string} label */
function tile(view, figure, label) {
  return h("a.card.tile", { href: address(view) }, h("b", {}, figure), h("span", {}, label));
}

/** @param {Trigger[]} triggers @param {Connection[]} connections @param {Agent[]} agents */
function summary(triggers, connections, agents) {
  const working = triggers.filter((trigger) => stateOf(trigger) === "enabled").length;
  const healthy = connections.filter(({ healthy }) => healthy).length;
  const running = triggers.reduce((sum, { status }) => sum + status.running, 0);
  const stored = agents.reduce((sum, { status }) => sum + Number(status.depth), 0);
  return h(
    "div.summary",
    {},
    tile("triggers", `${count(working)} of ${count(triggers.length)}`, "triggers working"),
    tile("connections", `${healthy} of ${connections.length}`, "connections healthy"),
    tile("triggers", count(running), "invocations running"),
    tile("forwarding", count(stored), "to be forwarded"),
    chart(ALL),
  );
}

/** @param {Diagnosis} diagnosis @param {string | undefined} destination */
function verdict({ findings, omitted }, destination) {
  const problems = findings.filter(isProblem).length;
  const notices = findings.length - problems;
  const parts = [
    problems && counted(problems, "problem"),
    notices && counted(notices, "notice"),
    omitted && `and ${count(omitted)} more`,
  ];
  const scope = destination ? ` for ${destination}` : "";
  return `${parts.filter(Boolean).join(", ") || "Nothing needs attention"}${scope}`;
}

/** @type {View<[Diagnosis, Trigger[], Connection[], Agent[]]>} */
export default {
  title: () => "Overview",
  asks: ["destination"],
  head: ({ destination }) =>
    form(
      (values) => vary({ ...values, page: "" }),
      field("Why is a message stuck?", "destination", destination, "Where it was sent: orders"),
      h("button", {}, "Find out"),
    ),
  load: ({ destination }) =>
    Promise.all([
      api.diagnose(destination),
      api.triggers().then(recordAll),
      api.connections(),
      api.agents(),
    ]),
  draw([diagnosis, triggers, connections, agents], params) {
    const { shown, controls } = paged(diagnosis.findings, params);
    const clear = h("p.card.clear", {}, "No message is held up, in all that you may read.");
    const findings = h(
      "section",
      {},
      h("div.bar", {}, h("h2", {}, verdict(diagnosis, params.destination)), controls),
      shown.length ? findingList(shown, triggers, agents) : clear,
    );
    return h("div.overview", {}, findings, summary(triggers, connections, agents));
  },
};
