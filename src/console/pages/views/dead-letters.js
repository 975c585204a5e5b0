// Where there are dead letters.

/** @import { Column, Diagnosis, Finding, View } from "../types.js" */
import * as api from "../api.js";
import { h } from "../dom.js";
import { kindOf, lettersOf, placeOf } from "../findings.js";
import { count } from "../format.js";
import { longTable } from "../table.js";

/** @type {Column<Finding>[]} */
const columns = [
  { title: "Of", cell: (found) => h("a", { href: lettersOf(found) }, placeOf(found.subject).name) },
  { title: "Kind", cell: ({ subject }) => placeOf(subject).noun },
  { title: "Connection", cell: ({ connection }) => connection },
  {
    title: "Dead letters",
    kind: "number",
    cell: (found) => count(found.count ?? 0),
    order: (found) => Number(found.count),
  },
];

/** @param {Finding[]} findings */
function doubts(findings, omitted = 0) {
  const away = findings.filter((finding) => kindOf(finding) === "connection unhealthy");
  return [
    away.length > 0 && `Not counted, being unhealthy: ${away.map((f) => f.connection).join(", ")}.`,
    omitted > 0 && "The server has more findings than it tells at once, so there may be others.",
  ].map((text) => text && h("p.muted", {}, text));
}

/** @type {View<Diagnosis>} */
export default {
  title: () => "Dead letters",
  load: () => api.diagnose(),
  draw({ findings, omitted }, params) {
    const queues = findings.filter((finding) => kindOf(finding) === "dead letters");
    const listed = longTable(queues, params, {
      columns,
      key: ({ connection, subject }) => `${connection} ${subject}`,
      searched: ({ connection, subject }) => [connection, subject],
      none: "There are no dead letters in what you may read.",
    });
    return [listed, doubts(findings, omitted)];
  },
};
