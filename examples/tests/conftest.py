from collections.abc import Iterator
from pathlib import Path

import pytest

from rig import Examples, Server


@pytest.fixture
def server(tmp_path: Path) -> Iterator[Server]:
    server = Server(tmp_path)
    yield server
    server.stop()


@pytest.fixture(params=["python", "go", "java", "typescript"])
def examples(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Examples]:
    examples = Examples(request.param, tmp_path)
    yield examples
    for process in examples.started:
        process.stop()
