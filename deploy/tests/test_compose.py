import json
import os
from pathlib import Path

import pytest

from container import BINARY, DEPLOY, POD_IP, Container, instruction, run

TOKEN = {"TRIGGERD_TOKEN": "a-token-for-this-test"}
RENDER = ["docker-compose", "--file", DEPLOY / "compose/compose.yaml", "config", "--format=json"]


def test_the_service_runs_and_takes_only_its_token(image, tmp_path):
    service = json.loads(run(*RENDER, env=TOKEN))["services"]["triggerd"]
    assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
    assert Path(service["build"]["context"], service["build"]["dockerfile"]).exists()
    data = tmp_path / "data"
    data.mkdir()
    os.chown(data, *map(int, instruction("USER").split(":")))
    mounts = {
        volume["target"]: data if volume["type"] == "volume" else Path(volume["source"])
        for volume in service["volumes"]
    }
    container = Container(image, tmp_path / "root", mounts)
    try:
        container.env |= service["environment"]
        container.start(service["command"])
        container.await_check(lambda: run(*container.command(service["healthcheck"]["test"][1:])))
        send = [BINARY, "send", "q", "--body", "m", "--server", f"{POD_IP}:7420"]
        run(*send, "--allow-clear-token", env=TOKEN)
        with pytest.raises(RuntimeError, match="token"):
            run(*send)
        assert container.stop(int(service["stop_grace_period"].removesuffix("s"))) == 0
        assert any((data / "broker").iterdir())
    finally:
        container.remove()


def test_it_does_not_start_without_a_token():
    with pytest.raises(RuntimeError, match="TRIGGERD_TOKEN"):
        run(*RENDER, env={"TRIGGERD_TOKEN": ""})
