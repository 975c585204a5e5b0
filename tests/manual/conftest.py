import os
import signal
import subprocess
from pathlib import Path

import pytest

from desk import Desk

# A shell's background job ignores Ctrl-C, and its commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def network():
    # The manual uses the default ports, and must not meet a real server there.
    assert not subprocess.check_output(["ip", "link", "show", "up"]), "use scripts/check-manual"
    subprocess.check_call(["ip", "link", "set", "lo", "up"])


@pytest.fixture
def desk(network, tmp_path):
    desk = Desk(Path(os.environ["TRIGGERD"]), tmp_path)
    yield desk
    desk.kill_all()
