/** @import { Column, Consumer, View } from "../types.js" */
import * as api from "../api.js";
import { h } from "../dom.js";
import { receiverState, statusColumns } from "../receivers.js";
import { address } from "../route.js";
import { longTable } from "../table.js";
import { buttonLink, detail, link } from "../widgets.js";

/** @type {Column<Consumer>[]} */
const columns = [
  { title: "Consumer", cell: ({ name }) => link(name, "receivers", { link: `consumers/${name}` }) },
  {
    title: "Destination",
    cell: ({ connection, destination, durable_subscription, selector }) => [
      link(destination, "queues", { connection, filter: destination }),
      detail(durable_subscription && `subscription ${durable_subscription}`),
      detail(selector && h("code", {}, selector)),
    ],
    order: ({ destination }) => destination,
  },
  ...statusColumns,
  {
    title: "Actions",
    kind: "actions",
    cell: ({ connection, dead_letter_queue: queue }) =>
      buttonLink("Dead letters", address("letters", { connection, queue })),
  },
];

/** @type {View<{ rows: Consumer[], cut: boolean }>} */
export default {
  title: () => "Consumers",
  load: () => api.list("ConsumerService/ListConsumers", "consumers"),
  draw: ({ rows, cut }, params) =>
    longTable(rows, params, {
      columns,
      cut,
      key: ({ name }) => name,
      searched: (c) => [c.name, c.destination, c.connection, receiverState(c.status)],
      none: "There is no consumer that you may read.",
    }),
};
