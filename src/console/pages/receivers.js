// A receiver's state, its columns, and the dialog that sets it.

/** @import { Column, Receiver, ReceiverStatus } from "./types.js" */
import { act, ask } from "./actions.js";
import { h } from "./dom.js";
import { count, words } from "./format.js";
import { badge, button, detail } from "./widgets.js";

const SETTINGS = {
  running: "Fetches and delivers.",
  paused: "Fetches nothing, and delivers what it has prefetched.",
  standby: "Fetches nothing, and gives back what it has prefetched.",
  stopped: "Delivers what it has prefetched, then disconnects.",
  disabled: "Gives back what it has prefetched, and disconnects.",
};

/** @param {ReceiverStatus | undefined} status */
export function receiverState(status) {
  return words(status?.state ?? "", "RECEIVER_STATE_");
}

/** @param {ReceiverStatus | undefined} status */
function isFetching(status) {
  return ["ready", "running"].includes(receiverState(status));
}

/** @param {Receiver} receiver */
async function setState({ name, status }) {
  const present = receiverState(status) in SETTINGS ? receiverState(status) : "running";
  const choices = Object.entries(SETTINGS).map(([value, effect]) => {
    const radio = h("input", { type: "radio", name: "state", value, checked: value === present });
    return h("label.choice", {}, radio, h("b", {}, value), h("span.muted", {}, effect));
  });
  const lasting = h("p", {}, "The setting lasts through restarts.");
  const answer = await ask(`Set the state of ${name}`, "Set", choices, lasting);
  if (!answer) return;
  const state = `RECEIVER_STATE_${answer.state?.toUpperCase()}`;
  const outcome = (/** @type {Receiver} */ now) => `${name} is ${receiverState(now.status)}.`;
  await act("ReceiverService/SetReceiverState", { name, state }, outcome);
}

/** @type {Column<{ status?: ReceiverStatus }>[]} */
export const statusColumns = [
  {
    title: "State",
    cell({ status }) {
      const state = receiverState(status);
      const tone = isFetching(status) ? "good" : state === "retrying" ? "bad" : "warn";
      return status && [badge(state, tone), detail(status.cause)];
    },
    order: ({ status }) => receiverState(status),
  },
  .../** @type {const} */ ([
    ["Prefetched", "waiting"],
    ["Unsettled", "in_flight"],
    ["Acknowledged", "acknowledged"],
  ]).map(
    /** @returns {Column<{ status?: ReceiverStatus }>} */
    ([title, field]) => ({
      title,
      kind: "number",
      cell: ({ status }) => count(status?.[field] ?? 0),
      order: ({ status }) => Number(status?.[field] ?? 0),
    }),
  ),
];

/** @type {Column<Receiver>} */
export const setColumn = {
  title: "Actions",
  kind: "actions",
  cell: (receiver) => button("Set state", () => setState(receiver), `of ${receiver.name}`),
};
