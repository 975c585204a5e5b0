// A shop on a bad day, with traffic.

import { setTimeout as sleep } from "node:timers/promises";
import { many, Server, site, trigger } from "./server.ts";

export async function shop(all: AsyncDisposableStack): Promise<Server> {
  const services = all.use(
    await site((request, response) => {
      const refuses = request.url === "/tax";
      response.statusCode = refuses ? 422 : 200;
      const answer = () => response.end(refuses ? "the VAT number is not valid" : "");
      request.resume().on("end", () => setTimeout(answer, 120));
    }),
  );
  const at = (name: string) => [name, { url: `http://${services.address}/${name}` }];
  const concurrent = { max_concurrency: 32 };
  const server = all.use(
    await Server.start({
      connections: { warehouse: { url: "embedded://", forward: {} } },
      services: Object.fromEntries(["billing", "stock", "tax", "shipping"].map(at)),
      triggers: {
        "orders:bill": trigger(["orders"], "billing", concurrent),
        "orders:ship": trigger(["paid", "packed"], "shipping", {
          join: { type: "and", key: "id" },
        }),
        "stock:reserve": trigger(["reservations"], "stock", concurrent),
        "invoices:tax": trigger(["invoices"], "tax"),
        "mail:receipts": trigger(["receipts"], "mailer"),
        "refunds:pay": trigger(["refunds"], "billing"),
      },
    }),
  );
  await server.call("TriggerService/SuspendTrigger", { name: "refunds:pay" });
  const pause = { name: "warehouse", activity: "AGENT_ACTIVITY_FORWARDING" };
  await server.call("AgentService/PauseAgent", pause);
  const order = (n: number) => ({
    body: JSON.stringify({ order: 7340 + n, country: "DE", total: 129.9 }),
    properties: { id: { string_value: `A-${7340 + n}` } },
  });
  for (const [queue, count] of Object.entries({
    receipts: 214,
    refunds: 38,
    invoices: 3,
    paid: 12,
  }))
    await server.send(queue, many(count, order));
  await server.send("picks", many(1280, order), "warehouse");
  await server.send("ordres", many(2, order));
  return server;
}

export async function traffic(server: Server, seconds: number): Promise<void> {
  for (let tick = 0; tick < seconds * 4; tick++) {
    const wave = 14 + 6 * Math.sin(tick / 9) + 3 * Math.sin(tick / 3);
    await server.send("orders", many(Math.round(wave)));
    await server.send("reservations", many(Math.round(wave / 2)));
    await sleep(250);
  }
}
