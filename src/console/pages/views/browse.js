/** @import { Delivery, Params, View } from "../types.js" */
import * as api from "../api.js";
import { bodyWindow, decode, offsetOf } from "../body.js";
import { h } from "../dom.js";
import { count, size } from "../format.js";
import { messageSections } from "../message.js";
import { varied, vary } from "../route.js";
import { table } from "../table.js";
import { empty, field, form, moment, pageTurner, section } from "../widgets.js";

/** @param {Delivery[]} deliveries @param {Params} params */
function listing(deliveries, params) {
  const open = (/** @type {string} */ id, /** @type {number} */ index) =>
    h("a", { href: varied({ id, index: String(index) }) }, id || "(no id)");
  const rows = deliveries.map((delivery, index) => ({ ...delivery, index }));
  if (!rows.length) return empty(params.selector ? "No message matches." : "No message is here.");
  return table(
    rows,
    [
      { title: "Message", cell: ({ message, index }) => open(message.id, index) },
      { title: "Type", cell: ({ message }) => message.type },
      { title: "Sent", cell: ({ message }) => moment(message.send_time) },
      { title: "Next delivery", kind: "number", cell: (row) => count(row.delivery_count) },
      { title: "Size", kind: "number", cell: (row) => size(row.body_size) },
    ],
    ({ message }) => message.id,
  );
}

/** @param {Delivery[]} deliveries @param {Params} params */
function opened(deliveries, params) {
  // Ids can repeat, and places change with a refresh.
  const candidates = [deliveries[Number(params.index)], ...deliveries];
  const found = candidates.find((delivery) => delivery?.message.id === (params.id ?? ""));
  if (!found) return empty("This message is no longer on this page of the queue.");
  const { message, body_size, body_omitted } = found;
  const body = body_omitted
    ? empty(`At ${size(body_size)}, it is too large to be read while it is in the queue.`)
    : bodyWindow(decode(message.body, offsetOf(params)), Number(body_size), params);
  return [messageSections(message, []), section("Body", body)];
}

/** @type {View<{ messages: Delivery[], next_page_token: string }>} */
export default {
  under: "queues",
  still: true,
  title: ({ destination, durable, index }) =>
    `${index ? "A message" : "Messages"} in ${destination}${durable ? ` for ${durable}` : ""}`,
  asks: ["connection", "destination", "durable", "selector", "after"],
  head: ({ selector, index }) =>
    index
      ? h("a", { href: varied({ id: "", index: "", offset: "", hex: "" }) }, "Back to the list")
      : form(
          (values) => vary({ ...values, after: "" }),
          field("Selector", "selector", selector, "region = 'eu'"),
          h("button", {}, "Apply"),
        ),
  load: ({ connection, destination, durable, selector, after }) =>
    api.read("DestinationService/BrowseDestination", {
      connection,
      destination,
      durable_subscription: durable,
      selector,
      page_size: 50,
      page_token: after,
    }),
  draw: ({ messages, next_page_token: next }, params) =>
    params.index ? opened(messages, params) : [listing(messages, params), pageTurner(params, next)],
};
