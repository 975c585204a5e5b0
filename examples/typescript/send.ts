// Sends each text as a message, and prints its id once it is durable.

import { promisify } from "node:util";
import { type CallOptions, credentials, Metadata } from "@grpc/grpc-js";
import {
  ProducerServiceClient,
  SendRequest,
  type SendResponse,
} from "./gen/triggerd/v1/producer.js";

const [queue, ...texts] = process.argv.slice(2);
if (texts.length === 0) {
  console.error("usage: send QUEUE TEXT...");
  process.exit(1);
}
const address = process.env.TRIGGERD_SERVER ?? "127.0.0.1:7420";
const producer = new ProducerServiceClient(address, credentials.createInsecure());
const send = promisify<SendRequest, Metadata, CallOptions, SendResponse>(
  producer.send.bind(producer),
);

for (const text of texts) {
  const messages = [{ body: Buffer.from(text) }];
  const request = SendRequest.create({ destination: queue, messages });
  const response = await send(request, new Metadata(), { deadline: Date.now() + 30_000 });
  console.log(response.messageIds[0]);
}
producer.close();
