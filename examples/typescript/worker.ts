// Serves a trigger's service by printing each message, and outlives the server's restarts.

import { setTimeout } from "node:timers/promises";
import { credentials, type ServiceError, status } from "@grpc/grpc-js";
import {
  type Invocation,
  Outcome,
  OutcomeKind,
  WorkerServiceClient,
  WorkRequest,
  type WorkResponse,
} from "./gen/triggerd/v1/worker.js";

/** After a break an invocation can come again, with the same `idempotencyKey`. */
function handle({ id: invocationId, deliveries }: Invocation): Outcome {
  if (deliveries.some((delivery) => delivery.bodyOmitted)) {
    // Success would acknowledge a body that nobody has read. This keeps a dead letter.
    const kind = OutcomeKind.OUTCOME_KIND_FATAL_ERROR;
    return Outcome.create({ invocationId, kind, error: "the body is too large" });
  }
  for (const delivery of deliveries) {
    console.log(delivery.message?.body.toString());
  }
  return Outcome.create({ invocationId, kind: OutcomeKind.OUTCOME_KIND_SUCCESS });
}

async function work(workers: WorkerServiceClient, service: string): Promise<void> {
  const call = workers.work();
  call.write(WorkRequest.create({ attach: { services: [service] } }));
  for await (const response of call as AsyncIterable<WorkResponse>) {
    call.write({ outcomes: { outcomes: response.invocations.map(handle) } });
  }
}

if (process.argv.length !== 3) {
  console.error("usage: worker SERVICE");
  process.exit(1);
}
const address = process.env.TRIGGERD_SERVER ?? "127.0.0.1:7420";
const workers = new WorkerServiceClient(address, credentials.createInsecure());
for (;;) {
  await work(workers, process.argv[2]).catch((error: ServiceError) => {
    if (error.code !== status.UNAVAILABLE) throw error;
    console.error(`reconnecting: ${error.details}`);
  });
  await setTimeout(1000);
}
