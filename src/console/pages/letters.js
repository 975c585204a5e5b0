// Naming dead letters in a request, and replaying them.

/** @import { DeadLetter, Params } from "./types.js" */
import { act, ask } from "./actions.js";
import { h } from "./dom.js";
import { counted, words } from "./format.js";
import { field } from "./widgets.js";

/** @param {Params} params */
export function ownerOf({ trigger, connection, queue }) {
  return trigger ? { trigger } : { queue: { connection, name: queue } };
}

/** @param {DeadLetter["reason"]} reason */
export function reasonName(reason) {
  return words(reason, "DEAD_LETTER_REASON_");
}

/**
 * @param {Params} params @param {string} which In words.
 * @param {{ reason?: string, message_ids?: string[] }} choice
 * @param {() => void} [next] Follows a success.
 */
export async function replay(params, which, choice, next) {
  const { trigger } = params;
  const effect = trigger
    ? `They go to ${trigger} alone, and its duplicate detection lets them pass.`
    : "They are sent again to the queue that they came from. Those from a topic need a destination.";
  const elsewhere = !trigger && field("Destination", "destination", "", "where they came from");
  const answer = await ask(`Replay ${which}?`, "Replay", h("p", {}, effect), elsewhere);
  const outcome = (/** @type {{ replayed: string }} */ { replayed }) =>
    `Replayed ${counted(replayed, "dead letter")}.`;
  const request = { ...ownerOf(params), ...choice, ...answer };
  if (answer) await act("TriggerService/ReplayDeadLetters", request, outcome, next);
}
