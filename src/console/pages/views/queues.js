/** @import { Column, Connection, Destination, Params, View } from "../types.js" */
/** @typedef {{ destination: string, durable?: string, depth: string }} Backlog */
import * as api from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { address } from "../route.js";
import { longTable } from "../table.js";
import { buttonLink, detail, empty, field, form, picker } from "../widgets.js";

/** A topic keeps messages only in its subscriptions. @param {Destination} of @returns {Backlog[]} */
function backlogs({ name: destination, depth, durable_subscriptions: durable }) {
  if (!durable.length) return [{ destination, depth }];
  return durable.map(({ name, depth }) => ({ destination, durable: name, depth }));
}

/** @param {string | undefined} connection @returns {Column<Backlog>[]} */
function columns(connection) {
  /** @param {Backlog} backlog */
  function actions({ destination, durable }) {
    if (destination.startsWith("dead.")) {
      // That view knows whose they are, which decides how they are replayed.
      const filter = destination.split(".").slice(2).join(".");
      return buttonLink("Dead letters", address("dead-letters", { filter }));
    }
    const keeps = durable || !destination.startsWith("topic://");
    return [
      buttonLink("Diagnose", address("overview", { destination })),
      keeps && buttonLink("Browse", address("browse", { connection, destination, durable })),
    ];
  }
  return [
    {
      title: "Destination",
      cell: ({ destination, durable }) => [
        destination,
        detail(durable && `subscription ${durable}`),
      ],
    },
    {
      title: "Depth",
      kind: "number",
      cell: ({ depth }) => count(depth),
      order: ({ depth }) => Number(depth),
    },
    { title: "Actions", kind: "actions", cell: actions },
  ];
}

/** Some brokers cannot list what they have. @param {string | undefined} connection */
function byName(connection) {
  const open = (/** @type {Params} */ values) =>
    location.assign(address("browse", { connection, ...values }));
  return form(open, field("Queue", "destination"), h("button", {}, "Browse by name"));
}

/**
 * @type {View<{
 *   connections: Connection[], connection?: string,
 *   listed: { rows: Destination[], cut: boolean } | api.Failure,
 * }>}
 */
export default {
  title: () => "Queues",
  asks: ["connection"],
  async load(params) {
    const connections = await api.connections();
    const usual = connections.find(({ name }) => name === "default") ?? connections[0];
    const connection = params.connection ?? usual?.name;
    // One connection's failure must leave the way open to the others.
    const listed = await api
      .list("DestinationService/ListDestinations", "destinations", { connection })
      .catch((/** @type {api.Failure} */ failure) => failure);
    return { connections, connection, listed };
  },
  draw({ connections, connection, listed }, params) {
    if (!connections.length) return empty("There is no connection that you may read.");
    const names = connections.map(({ name }) => /** @type {[string, string]} */ ([name, name]));
    const choice = picker("Connection", names, connection, (connection) => ({ connection }));
    return [
      h("div.bar.forms", {}, choice, byName(connection)),
      listed instanceof Error
        ? empty(`Its destinations cannot be listed: ${listed.message}`)
        : longTable(listed.rows.flatMap(backlogs), params, {
            columns: columns(connection),
            cut: listed.cut,
            key: ({ destination, durable }) => `${destination} ${durable}`,
            searched: ({ destination, durable }) => [destination, durable],
            none: "There is no queue or topic here that you may read.",
          }),
    ];
  },
};
