import socket

import pytest

from cluster import Namespace, api_server
from container import BINARY, DEPLOY, POD_IP, run


@pytest.fixture(scope="session", autouse=True)
def network():
    # The manifests listen on every address, so there must be none that others can reach.
    assert [name for _, name in socket.if_nameindex() if is_up(name)] == [], "use deploy/check"
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{POD_IP}/32", "dev", "lo")


def is_up(interface):
    return bool(run("ip", "link", "show", interface, "up"))


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    root = tmp_path_factory.mktemp("image") / "root"
    run(DEPLOY / "image/assemble", BINARY, root)
    return root


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")):
        yield


@pytest.fixture
def namespace(cluster, image, tmp_path):
    namespace = Namespace(image, tmp_path)
    yield namespace
    for container in namespace.containers:
        container.remove()
