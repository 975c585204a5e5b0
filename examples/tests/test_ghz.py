"""The scenarios run as they are, but for the address, and the server confirms what they did."""

import json
import re
import subprocess
from urllib.request import urlopen

import pytest

from rig import EXAMPLES, MIB, PATIENCE, Server, until
from triggerd.v1.consumer_pb2 import GetConsumerRequest
from triggerd.v1.consumer_pb2_grpc import ConsumerServiceStub


def ghz(server: Server, scenario: str) -> int:
    """Returns the number of calls, once both sides have counted all of them as OK."""
    path = EXAMPLES / "ghz" / f"{scenario}.json"
    config = json.loads(path.read_text())
    command = ["ghz", "--config", str(path), "--format", "json", server.address]
    report = json.loads(subprocess.check_output(command, timeout=PATIENCE))
    total: int = config["total"]
    assert report["statusCodeDistribution"] == {"OK": total}, report["errorDistribution"]
    until(lambda: served(server, config["call"].rpartition("/")[2]) == total)
    return total


def served(server: Server, method: str) -> int:
    with urlopen(f"http://{server.http}/metrics", timeout=PATIENCE) as response:
        metrics = response.read().decode()
    series = re.findall(r"^triggerd_rpc_calls_total\{(.*)\} (\d+)", metrics, re.MULTILINE)
    return sum(
        int(count) for labels, count in series if f'{method}"' in labels and '"Ok"' in labels
    )


@pytest.mark.parametrize(
    ("send", "receive", "size"),
    [("send", "receive", 1024), ("send-stream", "receive-stream", 4.5 * MIB)],
)
def test_every_call_moves_one_message(server: Server, send: str, receive: str, size: float) -> None:
    ghz(server, "create-consumer")
    sent = ghz(server, send)
    assert server.depth("ghz") == sent
    assert {delivery.body_size for delivery in server.browse("ghz")} == {size}

    # A receive that finds nothing is OK too, so only the server can tell.
    assert ghz(server, receive) == sent
    until(lambda: server.depth("ghz") == 0)
    status = ConsumerServiceStub(server.channel).GetConsumer(GetConsumerRequest(name="ghz")).status
    assert (status.delivered, status.acknowledged, status.dead_lettered) == (sent, sent, 0)


def test_the_server_counts_every_trigger_read(server: Server) -> None:
    for scenario in "create-trigger", "get-trigger", "list-triggers":
        ghz(server, scenario)
