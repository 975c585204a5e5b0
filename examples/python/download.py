"""Saves a queue's next message, of any size, to a new file. Resumes after every break."""

import os
import sys
import time
from typing import BinaryIO

import google_crc32c
import grpc
from google.protobuf.duration_pb2 import Duration

from triggerd.v1.consumer_pb2 import (
    CloseStreamRequest,
    Consumer,
    CreateConsumerRequest,
    ReceiveStreamRequest,
)
from triggerd.v1.consumer_pb2_grpc import ConsumerServiceStub


class Download:
    def __init__(self, consumers: ConsumerServiceStub, consumer: str, file: BinaryIO) -> None:
        self.consumers = consumers
        self.file = file
        self.request = ReceiveStreamRequest(consumer=consumer, timeout=Duration(seconds=5))
        self.crc = 0

    def run(self) -> None:
        while True:
            try:
                self.read()
                if self.request.resume_only:
                    return
            except grpc.RpcError as error:
                # A restart between End and the close makes the ack id stale.
                stale = error.code() == grpc.StatusCode.FAILED_PRECONDITION
                broken = error.code() == grpc.StatusCode.UNAVAILABLE
                if not (broken or (stale and self.request.resume_only)):
                    raise
                print(f"resuming: {error.details()}", file=sys.stderr)
                time.sleep(1)

    def read(self) -> None:
        resume, ack_id = self.request.resume, ""
        for frame in self.consumers.ReceiveStream(self.request):
            match frame.WhichOneof("frame"):
                case "start":
                    # The server decides: any message but the resumed one starts at 0.
                    print(f"reading from byte {frame.start.offset}", file=sys.stderr)
                    if frame.start.offset == 0:
                        self.file.seek(0)
                        self.file.truncate()
                        self.crc = 0
                    ack_id = frame.start.delivery.ack_id
                    resume.message_id = frame.start.delivery.message.id
                    resume.body_token = frame.start.body_token
                    resume.offset = frame.start.offset
                case "chunk":
                    data = frame.chunk.data
                    resume.offset += self.file.write(data)
                    self.crc = google_crc32c.extend(self.crc, data)
                case "end":
                    if self.crc != frame.end.crc32c:
                        raise ValueError("the checksum is wrong")
                    self.file.flush()
                    os.fsync(self.file.fileno())
                    # The file is whole, so no other message may replace it.
                    self.request.resume_only = True
                    self.consumers.CloseStream(CloseStreamRequest(ack_id=ack_id))


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit("usage: download QUEUE FILE")
    _, queue, path = sys.argv
    with grpc.insecure_channel(os.getenv("TRIGGERD_SERVER", "127.0.0.1:7420")) as channel:
        consumers = ConsumerServiceStub(channel)
        # A named consumer is still there after a restart.
        consumer = Consumer(name=f"download.{queue}", destination=queue)
        try:
            consumers.CreateConsumer(CreateConsumerRequest(consumer=consumer))
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.ALREADY_EXISTS:
                raise
        with open(path, "xb") as file:
            Download(consumers, consumer.name, file).run()
            print(f"saved {file.tell()} bytes")


if __name__ == "__main__":
    main()
