"""Serves a trigger's service by printing each message, and outlives the server's restarts."""

import os
import sys
import time
from queue import SimpleQueue

import grpc

from triggerd.v1.worker_pb2 import Invocation, Outcome, OutcomeKind, WorkRequest
from triggerd.v1.worker_pb2_grpc import WorkerServiceStub


def handle(invocation: Invocation) -> Outcome:
    """After a break an invocation can come again, with the same `idempotency_key`."""
    if any(delivery.body_omitted for delivery in invocation.deliveries):
        # Success would acknowledge a body that nobody has read. This keeps a dead letter.
        kind = OutcomeKind.OUTCOME_KIND_FATAL_ERROR
        return Outcome(invocation_id=invocation.id, kind=kind, error="the body is too large")
    for delivery in invocation.deliveries:
        print(delivery.message.body.decode(errors="replace"), flush=True)
    return Outcome(invocation_id=invocation.id, kind=OutcomeKind.OUTCOME_KIND_SUCCESS)


def work(workers: WorkerServiceStub, service: str) -> None:
    requests: SimpleQueue[WorkRequest | None] = SimpleQueue()
    requests.put(WorkRequest(attach=WorkRequest.Attach(services=[service])))
    try:
        for response in workers.Work(iter(requests.get, None)):
            outcomes = [handle(invocation) for invocation in response.invocations]
            requests.put(WorkRequest(outcomes=WorkRequest.Outcomes(outcomes=outcomes)))
    finally:
        requests.put(None)  # Ends the thread in which gRPC reads the queue.


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: worker SERVICE")
    with grpc.insecure_channel(os.getenv("TRIGGERD_SERVER", "127.0.0.1:7420")) as channel:
        workers = WorkerServiceStub(channel)
        while True:
            try:
                work(workers, sys.argv[1])
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise
                print(f"reconnecting: {error.details()}", file=sys.stderr)
            time.sleep(1)


if __name__ == "__main__":
    main()
