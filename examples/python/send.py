"""Sends each text as a message, and prints its id once it is durable."""

import os
import sys

import grpc

from triggerd.v1.message_pb2 import Message
from triggerd.v1.producer_pb2 import SendRequest
from triggerd.v1.producer_pb2_grpc import ProducerServiceStub


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit("usage: send QUEUE TEXT...")
    _, queue, *texts = sys.argv
    with grpc.insecure_channel(os.getenv("TRIGGERD_SERVER", "127.0.0.1:7420")) as channel:
        producer = ProducerServiceStub(channel)
        for text in texts:
            request = SendRequest(destination=queue, messages=[Message(body=text.encode())])
            print(producer.Send(request, timeout=30).message_ids[0])


if __name__ == "__main__":
    main()
