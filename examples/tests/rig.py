"""A real server and the example programs, each in its own process."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import grpc

from triggerd.v1.destination_pb2 import (
    BrowseDestinationRequest,
    GetDestinationRequest,
    ListDestinationsRequest,
)
from triggerd.v1.destination_pb2_grpc import DestinationServiceStub
from triggerd.v1.message_pb2 import Delivery

EXAMPLES = Path(__file__).parent.parent
MIB = 1 << 20
PATIENCE = 120


def until[T](probe: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Process:
    def __init__(self, command: list[str | Path], logs: Path, server: str = "") -> None:
        self.out, self.err = logs.with_suffix(".out"), logs.with_suffix(".err")
        env = {name: value for name, value in os.environ.items() if "TRIGGERD_" not in name}
        env |= {"TRIGGERD_SERVER": server} if server else {}
        with self.out.open("wb") as out, self.err.open("wb") as err:
            self.child = subprocess.Popen(command, stdout=out, stderr=err, cwd=logs.parent, env=env)

    def until[T](self, probe: Callable[[], T | None]) -> T:
        """Fails early if the process ends."""

        def while_running() -> T | None:
            assert self.child.poll() is None, self.err.read_text()
            return probe()

        return until(while_running)

    def lines(self) -> list[str]:
        return self.out.read_text().splitlines()

    def succeed(self) -> list[str]:
        assert self.child.wait(PATIENCE) == 0, self.err.read_text()
        return self.lines()

    def fail(self) -> str:
        assert self.child.wait(PATIENCE) != 0
        return self.err.read_text()

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.child.send_signal(how)
        self.child.wait(PATIENCE)


class Server:
    def __init__(self, directory: Path) -> None:
        self.binary = Path(os.environ["TRIGGERD"])
        self.directory = directory
        self.address = "127.0.0.1:0"
        self.start()

    def start(self) -> None:
        flags = ["--listen", self.address, "--http-listen", "127.0.0.1:0"]
        self.process = Process([self.binary, "serve", *flags], self.directory / "server")
        self.address, self.http = self.logged("gRPC"), self.logged("HTTP")
        # A channel of its own, which has no backoff left from the outage.
        self.channel = grpc.insecure_channel(self.address, [("grpc.use_local_subchannel_pool", 1)])
        self.destinations = DestinationServiceStub(self.channel)

    def logged(self, protocol: str) -> str:
        pattern = re.compile(rf"serving {protocol} address=(\S+)\n")
        return self.process.until(lambda: pattern.search(self.process.err.read_text()))[1]

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.channel.close()
        self.process.stop(how)

    def restart(self) -> None:
        self.stop()
        self.start()

    def cli(self, *args: str, stdin: bytes = b"") -> None:
        command = [str(self.binary), "--server", self.address, *args]
        subprocess.run(command, input=stdin, check=True, timeout=PATIENCE)

    def send(self, queue: str, body: bytes) -> None:
        self.cli("send", queue, stdin=body)

    def depth(self, queue: str) -> int:
        return self.destinations.GetDestination(GetDestinationRequest(destination=queue)).depth

    def queues(self) -> list[str]:
        """Those that hold messages."""
        listed = self.destinations.ListDestinations(ListDestinationsRequest())
        return [queue.name for queue in listed.destinations if queue.depth]

    def browse(self, queue: str) -> list[Delivery]:
        request = BrowseDestinationRequest(destination=queue)
        return list(self.destinations.BrowseDestination(request).messages)


class Examples:
    """One language's programs."""

    def __init__(self, language: str, directory: Path) -> None:
        self.language, self.directory = language, directory
        self.started: list[Process] = []

    def run(self, address: str, *args: str) -> Process:
        logs = self.directory / f"example-{len(self.started)}"
        self.started.append(Process([EXAMPLES / "run", self.language, *args], logs, address))
        return self.started[-1]
