import random
import re
from contextlib import closing
from pathlib import Path

import pytest

from between import Broken, Frames, Proxy, Relay
from rig import MIB, Examples, Server
from triggerd.v1 import consumer_pb2 as pb
from triggerd.v1.destination_pb2 import PurgeDestinationRequest

LARGE = random.Random(1).randbytes(64 * MIB + 345)
SMALL = LARGE[: 5 * MIB]


@pytest.fixture
def file(tmp_path: Path) -> Path:
    return tmp_path / "saved"


def test_a_crash_in_mid_download_resumes_at_the_offset(
    server: Server, examples: Examples, file: Path
) -> None:
    server.send("files", LARGE)
    with closing(Relay(server, limit=32 * MIB)) as relay:
        download = examples.run(relay.address, "download", "files", file.name)
        download.until(lambda: file.exists() and file.stat().st_size >= 31 * MIB)
        server.restart()
        assert server.depth("files") == 1
        relay.go_on.set()
        assert download.succeed() == [f"saved {len(LARGE)} bytes"]

    offsets = re.findall(r"reading from byte (\d+)", download.err.read_text())
    assert len(offsets) == 2 and offsets[0] == "0"
    assert 31 * MIB <= int(offsets[1]) < len(LARGE)
    assert relay.passed < len(LARGE) + 16 * MIB, "it started again"
    assert file.read_bytes() == LARGE
    assert server.queues() == [], "it stayed, or became a dead letter"


def test_only_the_close_removes_the_message_and_a_broken_close_takes_no_other(
    server: Server, examples: Examples, file: Path
) -> None:
    server.send("files", SMALL)
    server.send("files", b"the next")
    at_close: list[tuple[bool, int]] = []

    class BreaksTheClose(Proxy):
        """First the ack id goes stale, then the answer is lost."""

        def close(self, request: pb.CloseStreamRequest) -> pb.CloseStreamResponse:
            at_close.append((file.read_bytes() == SMALL, server.depth("files")))
            if len(at_close) == 1:
                server.restart()
            super().close(request)
            raise Broken

    with BreaksTheClose(server).serving() as address:
        download = examples.run(address, "download", "files", file.name)
        download.succeed()

    assert at_close == [(True, 2), (True, 2)]
    assert re.findall(r"from byte (\d+)", download.err.read_text()) == ["0", str(len(SMALL))]
    assert file.read_bytes() == SMALL
    left = [(left.message.body, left.delivery_count) for left in server.browse("files")]
    assert left == [(b"the next", 1)]


def test_another_message_after_a_break_starts_the_file_again(
    server: Server, examples: Examples, file: Path
) -> None:
    server.send("files", SMALL)

    class SwapsTheMessage(Proxy):
        def read(self, request: pb.ReceiveStreamRequest) -> Frames:
            for frame in super().read(request):
                if frame.chunk.offset >= 3 * MIB:
                    server.restart()
                    server.destinations.PurgeDestination(
                        PurgeDestinationRequest(destination="files")
                    )
                    server.send("files", b"another")
                    raise Broken
                yield frame

    with SwapsTheMessage(server).serving() as address:
        examples.run(address, "download", "files", file.name).succeed()
    assert file.read_bytes() == b"another"
    assert server.depth("files") == 0


def test_a_wrong_checksum_or_an_existing_file_leaves_the_message(
    server: Server, examples: Examples, file: Path
) -> None:
    server.send("files", b"right")

    class Corrupts(Proxy):
        def read(self, request: pb.ReceiveStreamRequest) -> Frames:
            for frame in super().read(request):
                if frame.HasField("chunk"):
                    frame.chunk.data = b"wrong"
                yield frame

    with Corrupts(server).serving() as address:
        assert "checksum is wrong" in examples.run(address, "download", "files", file.name).fail()
    server.restart()
    assert "exist" in examples.run(server.address, "download", "files", file.name).fail().lower()
    assert file.read_bytes() == b"wrong"
    assert server.depth("files") == 1
