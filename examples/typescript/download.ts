// Saves a queue's next message, of any size, to a new file. Resumes after every break.

import { type FileHandle, open } from "node:fs/promises";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";
import { credentials, type ServiceError, status } from "@grpc/grpc-js";
import { crc32c } from "@node-rs/crc32";
import {
  CloseStreamRequest,
  ConsumerServiceClient,
  CreateConsumerRequest,
  ReceiveStreamRequest,
  type ReceiveStreamResponse,
  ResumePoint,
} from "./gen/triggerd/v1/consumer.js";

async function download(
  consumers: ConsumerServiceClient,
  consumer: string,
  file: FileHandle,
): Promise<void> {
  const closeStream = promisify<CloseStreamRequest, unknown>(consumers.closeStream).bind(consumers);
  const request = ReceiveStreamRequest.create({ consumer, timeout: { seconds: 5 } });
  const resume = (request.resume = ResumePoint.create());
  let crc = 0;

  async function read(): Promise<void> {
    const frames: AsyncIterable<ReceiveStreamResponse> = consumers.receiveStream(request);
    let ackId = "";
    for await (const { start, chunk, end } of frames) {
      if (start?.delivery?.message) {
        // The server decides: any message but the resumed one starts at 0.
        console.error(`reading from byte ${start.offset}`);
        if (start.offset === 0) {
          await file.truncate();
          crc = 0;
        }
        ackId = start.delivery.ackId;
        resume.messageId = start.delivery.message.id;
        resume.bodyToken = start.bodyToken;
        resume.offset = start.offset;
      } else if (chunk) {
        await file.appendFile(chunk.data);
        crc = crc32c(chunk.data, crc);
        resume.offset += chunk.data.length;
      } else if (end) {
        if (crc !== end.crc32c) throw new Error("the checksum is wrong");
        await file.sync();
        // The file is whole, so no other message may replace it.
        request.resumeOnly = true;
        await closeStream(CloseStreamRequest.create({ ackId }));
      }
    }
  }

  for (;;) {
    try {
      await read();
      if (request.resumeOnly) return;
    } catch (error) {
      const { code, details } = error as ServiceError;
      // A restart between End and the close makes the ack id stale.
      const stale = code === status.FAILED_PRECONDITION && request.resumeOnly;
      if (code !== status.UNAVAILABLE && !stale) throw error;
      console.error(`resuming: ${details}`);
      await setTimeout(1000);
    }
  }
}

if (process.argv.length !== 4) {
  console.error("usage: download QUEUE FILE");
  process.exit(1);
}
const [queue, path] = process.argv.slice(2);
const address = process.env.TRIGGERD_SERVER ?? "127.0.0.1:7420";
const consumers = new ConsumerServiceClient(address, credentials.createInsecure());
const create = promisify<CreateConsumerRequest, unknown>(consumers.createConsumer).bind(consumers);
// A named consumer is still there after a restart.
const consumer = { name: `download.${queue}`, destination: queue };
await create(CreateConsumerRequest.create({ consumer })).catch((error: ServiceError) => {
  if (error.code !== status.ALREADY_EXISTS) throw error;
});
const file = await open(path, "ax");
await download(consumers, consumer.name, file);
console.log(`saved ${(await file.stat()).size} bytes`);
await file.close();
consumers.close();
