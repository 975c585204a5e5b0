// A message's headers and properties.

/** @import { Child, Message } from "./types.js" */
import { h } from "./dom.js";
import { table } from "./table.js";
import { facts, section } from "./widgets.js";

/** @param {Message} message @param {[string, Child][]} others More facts about it. */
export function messageSections(message, others) {
  const headers = facts([
    ["Id", message.id],
    ...others,
    ["Type", message.type],
    ["Content type", message.content_type],
    ["Correlation id", message.correlation_id],
    ["Group", message.group_id],
    ["Reply to", message.reply_to],
    ["Priority", message.priority],
    ["Sent", message.send_time],
    ["Not delivered before", message.delivery_time],
    ["Expires", message.expire_time],
  ]);
  const properties = Object.entries(message.properties).map(([name, typed]) => {
    const [kind = "", value = ""] = Object.entries(typed)[0] ?? [];
    return { name, kind: kind.replace("_value", ""), value: String(value) };
  });
  const listed = table(
    properties.toSorted((a, b) => a.name.localeCompare(b.name)),
    [
      { title: "Name", cell: ({ name }) => name },
      { title: "Type", cell: ({ kind }) => (kind === "bytes" ? "bytes, in base64" : kind) },
      { title: "Value", cell: ({ value }) => h("span.value", {}, value) },
    ],
    ({ name }) => name,
  );
  return [section("Headers", headers), properties.length > 0 && section("Properties", listed)];
}
