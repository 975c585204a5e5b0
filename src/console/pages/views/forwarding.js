/** @import { Agent, Column, View } from "../types.js" */
import { activityButton, activityName, agentRemedies, FORWARDING } from "../agents.js";
import * as api from "../api.js";
import { count, size, span } from "../format.js";
import { longTable } from "../table.js";
import { badge, detail, link, moment } from "../widgets.js";

/** @param {Agent} agent */
function state({ status }) {
  const { paused, next_retry_time: retry, last_error: error } = status;
  const badges = [
    ...paused.map((activity) => badge(`${activityName(activity)} paused`, "warn")),
    ...(retry ? [badge("retrying", "bad")] : []),
    ...(status.over_threshold ? [badge("over its threshold", "bad")] : []),
  ];
  return [
    badges.length ? badges : badge(status.sending ? "forwarding" : "receiving", "good"),
    detail(error && `${retry ? "" : "last error: "}${error}`),
    detail(retry && ["next try ", moment(retry)]),
  ];
}

/** @type {Column<Agent>[]} */
const columns = [
  {
    title: "Agent",
    cell: ({ name, status: { error_connection: connection, error_queue: queue } }) => [
      name,
      detail(queue && link("error queue", "letters", { connection, queue })),
    ],
  },
  { title: "State", cell: state },
  {
    title: "Backlog",
    kind: "number",
    cell: ({ status }) => [count(status.depth), detail(size(status.bytes))],
    order: ({ status }) => Number(status.depth),
  },
  {
    title: "Oldest",
    kind: "number",
    cell: ({ status }) => (status.oldest_age ? span(parseFloat(status.oldest_age)) : "–"),
  },
  { title: "Forwarded", kind: "number", cell: ({ status }) => count(status.forwarded) },
  { title: "Received", kind: "number", cell: ({ status }) => count(status.received) },
  {
    title: "Actions",
    kind: "actions",
    cell({ name, status }) {
      const forwards = status.sending && !status.paused.includes(FORWARDING);
      return [
        forwards && activityButton("Pause", name, FORWARDING),
        agentRemedies({ name, status }),
      ];
    },
  },
];

/** Every connection has an agent, and most have nothing to do. @param {Agent} agent */
function isActive({ status }) {
  return status.sending || status.paused.length > 0 || Number(status.received) > 0;
}

/** @type {View<Agent[]>} */
export default {
  title: () => "Forwarding",
  load: api.agents,
  draw: (agents, params) =>
    longTable(agents.filter(isActive), params, {
      columns,
      key: ({ name }) => name,
      searched: ({ name, status }) => [name, status.last_error],
      none: "No connection that you may read stores and forwards.",
    }),
};
