/** @import { Column, OpenJoin, Trigger, View } from "../types.js" */
import * as api from "../api.js";
import { h } from "../dom.js";
import { kindOf } from "../findings.js";
import { count } from "../format.js";
import { longTable } from "../table.js";
import { joinOf } from "../triggers.js";
import { link, moment } from "../widgets.js";

/** @typedef {Trigger & { open: string, problem: string }} Joining */

/** @type {Column<Joining>[]} */
const triggerColumns = [
  { title: "Trigger", cell: ({ name }) => link(name, "joins", { trigger: name }) },
  { title: "Join", cell: joinOf },
  { title: "Cause", cell: ({ problem }) => problem },
  {
    title: "Waiting for parts",
    kind: "number",
    cell: ({ open }) => count(open),
    order: ({ open }) => Number(open),
  },
];

/** @type {Column<OpenJoin>[]} */
const joinColumns = [
  { title: "Key", cell: ({ key }) => key },
  { title: "Lacks", cell: ({ missing }) => missing.map((name) => h("span.part.bad", {}, name)) },
  { title: "Has", cell: ({ present }) => present.map((name) => h("span.part.good", {}, name)) },
  {
    title: "Opened",
    cell: ({ open_time }) => moment(open_time),
    order: ({ open_time }) => -Date.parse(open_time ?? ""),
  },
  { title: "Expires", cell: ({ expire_time }) => moment(expire_time) ?? "never" },
];

/** @returns {Promise<Joining[]>} */
async function joining() {
  const [triggers, { findings }] = await Promise.all([api.triggers(), api.diagnose()]);
  const open = findings.filter((finding) => kindOf(finding) === "open joins");
  return triggers.filter(joinOf).map((trigger) => {
    const found = open.find(({ subject }) => subject === `triggers/${trigger.name}`);
    return { ...trigger, open: found?.count ?? "0", problem: found?.problem ?? "" };
  });
}

/** @type {View<Joining[] | { rows: OpenJoin[], cut: boolean }>} */
export default {
  title: ({ trigger }) => (trigger ? `Open joins of ${trigger}` : "Open joins"),
  asks: ["trigger"],
  load: ({ trigger }) =>
    trigger ? api.list("TriggerService/ListOpenJoins", "joins", { trigger }) : joining(),
  draw: (data, params) =>
    Array.isArray(data)
      ? longTable(data, params, {
          columns: triggerColumns,
          key: ({ name }) => name,
          searched: ({ name }) => [name],
          none: "No trigger that you may read has an AND or XOR join.",
        })
      : longTable(data.rows, params, {
          columns: joinColumns,
          cut: data.cut,
          key: ({ key }) => key,
          searched: ({ key, missing }) => [key, ...missing],
          none: "No join is open.",
        }),
};
