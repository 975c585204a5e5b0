/** @import { Column, Trigger, View } from "../types.js" */
import * as api from "../api.js";
import { sparkline } from "../chart.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { ratesOf, recordAll } from "../rates.js";
import { longTable } from "../table.js";
import { stateOf, triggerBadge, triggerButtons } from "../triggers.js";
import { detail, link, moment } from "../widgets.js";

/** @param {Trigger} trigger */
function sourcesOf({ sources }) {
  return sources.map(({ destination }) => destination).join(", ");
}

/** @param {Trigger} trigger */
function explanation({ status: { cause, last_error: error, last_error_time: time } }) {
  return cause || (error && ["last error ", moment(time), `: ${error}`]);
}

/** @type {Column<Trigger>[]} */
const columns = [
  {
    title: "Trigger",
    cell: (trigger) => [
      link(trigger.name, "trigger", { name: trigger.name }),
      detail(sourcesOf(trigger)),
    ],
  },
  {
    title: "State",
    cell: (trigger) => [triggerBadge(trigger), detail(explanation(trigger))],
    order: (trigger) => ["enabled", "waiting", "disabled", "suspended"].indexOf(stateOf(trigger)),
  },
  {
    title: "Succeeded",
    kind: "number",
    cell: ({ name }) => sparkline(name),
    order: ({ name }) => ratesOf(name).at(-1)?.succeeded ?? 0,
  },
  {
    title: "Running",
    kind: "number",
    cell: ({ status }) => `${count(status.running)} of ${count(status.throttled_concurrency)}`,
    order: ({ status }) => status.running,
  },
  {
    title: "Pending",
    kind: "number",
    cell: ({ status }) => count(status.pending),
    order: ({ status }) => status.pending,
  },
  { title: "Actions", kind: "actions", cell: triggerButtons },
];

/** @type {View<Trigger[]>} */
export default {
  title: () => "Triggers",
  load: () => api.triggers().then(recordAll),
  draw: (triggers, params) =>
    longTable(triggers, params, {
      columns,
      key: ({ name }) => name,
      searched: (t) => [t.name, t.package, sourcesOf(t), stateOf(t), t.status.cause],
      none: [
        "There is no trigger that you may read. Make one with ",
        h("code", {}, "triggerd trigger create"),
      ],
    }),
};
