// The dead letters of one trigger or queue.

/** @import { Column, DeadLetter, Params, View } from "../types.js" */
import * as api from "../api.js";
import { h } from "../dom.js";
import { size } from "../format.js";
import { ownerOf, reasonName, replay } from "../letters.js";
import { table } from "../table.js";
import { badge, button, detail, empty, link, moment, pageTurner, picker } from "../widgets.js";

const REASONS = `BODY_LOST CLOSED_EARLY DELIVERY_LIMIT EXPIRED FATAL_ERROR FILTER_ERROR IN_DOUBT
  JOIN_EXPIRED JOIN_KEY_MISSING JOIN_SURPLUS REFUSED REJECTED RETRIES_EXHAUSTED UNMATCHED`
  .split(/\s+/)
  .map((name) => `DEAD_LETTER_REASON_${name}`);

/** @param {Params} params @returns {Column<DeadLetter>[]} */
function columns(params) {
  const { trigger, connection, queue } = params;
  return [
    {
      title: "Message",
      cell: ({ message: { id }, origin }) => [
        id ? link(id, "letter", { trigger, connection, queue, id }) : "(no id)",
        detail(origin && `from ${origin}`),
      ],
    },
    {
      title: "Why",
      cell: ({ reason, error }) => [badge(reasonName(reason), "bad"), detail(error)],
    },
    { title: "When", cell: ({ dead_time }) => moment(dead_time) },
    { title: "Size", kind: "number", cell: ({ body_size }) => size(body_size) },
    {
      title: "Actions",
      kind: "actions",
      cell: ({ message: { id } }) =>
        id && button("Replay", () => replay(params, id, { message_ids: [id] }), id),
    },
  ];
}

/** @type {View<{ dead_letters: DeadLetter[], next_page_token: string }>} */
export default {
  under: "dead-letters",
  still: true,
  title: ({ trigger, queue }) => `Dead letters ${trigger ? `of ${trigger}` : `in ${queue}`}`,
  asks: ["trigger", "connection", "queue", "reason", "after"],
  head(params) {
    const { reason } = params;
    const named = REASONS.map(
      (value) => /** @type {[string, string]} */ ([value, reasonName(value)]),
    );
    const which = reason ? `all with the reason “${reasonName(reason)}”` : "all these dead letters";
    return h(
      "div.bar.forms",
      {},
      picker("Reason", [["", "any"], ...named], reason, (reason) => ({ reason, after: "" })),
      button("Replay all", () => replay(params, which, { reason })),
    );
  },
  load: (params) =>
    api.read("TriggerService/ListDeadLetters", {
      ...ownerOf(params),
      reason: params.reason,
      page_size: 50,
      page_token: params.after,
    }),
  draw: ({ dead_letters: letters, next_page_token: next }, params) => [
    letters.length
      ? table(letters, columns(params), ({ message }) => message.id)
      : empty("No dead letter is here."),
    pageTurner(params, next),
  ],
};
