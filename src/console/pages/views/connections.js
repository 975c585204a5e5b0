/** @import { Column, Connection, View } from "../types.js" */
import * as api from "../api.js";
import { address } from "../route.js";
import { longTable } from "../table.js";
import { badge, buttonLink, detail } from "../widgets.js";

/** @type {Column<Connection>[]} */
const columns = [
  { title: "Connection", cell: ({ name }) => name },
  {
    title: "Provider",
    cell: ({ provider, transacted }) => [provider, detail(transacted && "transacted")],
  },
  {
    title: "Health",
    cell: ({ healthy, cause }) => [
      healthy ? badge("healthy", "good") : badge("unhealthy", "bad"),
      detail(cause),
    ],
  },
  {
    title: "Actions",
    kind: "actions",
    cell: ({ name }) => buttonLink("Queues", address("queues", { connection: name })),
  },
];

/** @type {View<Connection[]>} */
export default {
  title: () => "Connections",
  load: api.connections,
  draw: (connections, params) =>
    longTable(connections, params, {
      columns,
      key: ({ name }) => name,
      searched: ({ name, provider, cause }) => [name, provider, cause],
      none: "There is no connection that you may read.",
    }),
};
