/** @import { Column, Receiver, View } from "../types.js" */
import * as api from "../api.js";
import { h } from "../dom.js";
import { placeOf } from "../findings.js";
import { receiverState, setColumn, statusColumns } from "../receivers.js";
import { longTable } from "../table.js";
import { detail } from "../widgets.js";

/** @type {Column<Receiver>[]} */
const columns = [
  {
    title: "Receiver",
    cell: ({ name, link, connection }) => [
      h("a", { href: placeOf(link).href }, name),
      detail(`on ${connection}`),
    ],
  },
  ...statusColumns,
  setColumn,
];

/** @type {View<{ rows: Receiver[], cut: boolean }>} */
export default {
  title: ({ link }) => (link ? `Receivers of ${placeOf(link).name}` : "Receivers"),
  asks: ["link"],
  load: ({ link }) => api.receivers(link),
  draw: ({ rows, cut }, params) =>
    longTable(rows, params, {
      columns,
      cut,
      key: ({ name }) => name,
      searched: (r) => [r.name, r.connection, receiverState(r.status), r.status.cause],
      none: "There is no receiver that you may read. Each consumer and trigger source has one.",
    }),
};
