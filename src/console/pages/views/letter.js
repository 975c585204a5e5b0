// One dead letter.

/** @import { DeadLetter, Params, View } from "../types.js" */
import * as api from "../api.js";
import { bodyWindow, decode, offsetOf, READ_BYTES } from "../body.js";
import { h } from "../dom.js";
import { ownerOf, reasonName, replay } from "../letters.js";
import { messageSections } from "../message.js";
import { address } from "../route.js";
import { badge, button, empty, section } from "../widgets.js";

/** @typedef {{ letter: DeadLetter, body: Uint8Array | api.Failure }} Read */

/** Reads one window of the body, and ends the call. @param {Params} params @returns {Promise<Read>} */
async function load(params) {
  const request = { ...ownerOf(params), message_id: params.id, offset: offsetOf(params) };
  /** @type {DeadLetter | undefined} */
  let letter;
  let body = new Uint8Array();
  try {
    for await (const frame of api.frames("TriggerService/ReadDeadLetter", request)) {
      letter ??= frame.dead_letter;
      body = Uint8Array.from([...body, ...decode(frame.chunk?.data ?? "")]);
      if (body.length >= READ_BYTES) break;
    }
  } catch (error) {
    // The headers of a message whose body is lost are still worth reading.
    if (letter && error instanceof api.Failure) return { letter, body: error };
    throw error;
  }
  if (!letter) throw new api.Failure({ code: api.UNANSWERED, message: "no frame came" });
  return { letter, body };
}

/** @param {Params} params */
function listAddress({ trigger, connection, queue }) {
  return address("letters", { trigger, connection, queue });
}

/** @type {View<Read>} */
export default {
  under: "dead-letters",
  still: true,
  title: ({ trigger, queue }) => `A dead letter ${trigger ? `of ${trigger}` : `in ${queue}`}`,
  asks: ["trigger", "connection", "queue", "id", "offset"],
  head: (params) => h("a", { href: listAddress(params) }, "Back to the list"),
  load,
  draw({ letter, body }, params) {
    const { message, reason, error, origin, dead_time, body_size } = letter;
    const leave = () => location.replace(listAddress(params));
    const again = () => replay(params, message.id, { message_ids: [message.id] }, leave);
    const window =
      body instanceof Error
        ? empty(`It cannot be read: ${body.message}`)
        : bodyWindow(body, Number(body_size), params);
    return [
      h("div.bar", {}, badge(reasonName(reason), "bad"), button("Replay", again)),
      error && h("pre.card.prose.error", {}, error),
      messageSections(message, [
        ["Came from", origin],
        ["Dead since", dead_time],
      ]),
      section("Body", window),
    ];
  },
};
