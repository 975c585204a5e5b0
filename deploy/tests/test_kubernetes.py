import json
import re
import socket
import subprocess
import tomllib

import pytest

from cluster import fetch
from container import BINARY, DEPLOY, POD_IP, eventually, run

SIDECAR = f"--values={DEPLOY}/tests/sidecar-values.yaml"
TOKEN = "a-token-for-this-test"
USERS = {
    "ops": {
        "token_file": "/var/run/secrets/triggerd/ops",
        "rights": [{"allow": ["admin", "send", "receive"]}],
    }
}


def trigger_names(*options):
    listed = run(BINARY, *options, "trigger", "list", "--output=json")
    return [json.loads(line)["name"] for line in listed.splitlines()]


def check_sidecar(namespace, pod):
    """It is private to its pod, and keeps a confirmed message when the pod is replaced."""
    assert pod["spec"]["initContainers"][0]["restartPolicy"] == "Always"
    first = namespace.start(pod)
    assert trigger_names() == ["orders"]
    assert "triggerd_" in fetch(f"http://{POD_IP}:7422/metrics")
    for port in [7420, 7421]:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((POD_IP, port))
    run(BINARY, "send", "kept", "--body", "confirmed")
    first.remove()
    second = namespace.start(pod)
    assert run(BINARY, "receive", "kept").strip() == "confirmed"
    assert second.stop(pod["spec"]["terminationGracePeriodSeconds"]) == 0
    assert json.loads(second.log.read_text().splitlines()[-1])["message"] == "stopped"


def test_the_example_pod_runs(namespace):
    namespace.kubectl("apply", "--validate=strict", "-f", DEPLOY / "kubernetes/sidecar.yaml")
    check_sidecar(namespace, namespace.get("pod", "shop"))


def test_the_charts_sidecar_runs(namespace):
    namespace.install(SIDECAR)
    check_sidecar(namespace, namespace.first_pod())


def test_a_changed_trigger_is_reloaded_and_any_other_change_restarts_the_pods(namespace):
    namespace.install(SIDECAR)
    pod = namespace.first_pod()
    namespace.start(pod)
    more = {"sources": [{"destination": "refunds"}], "rules": [{"service": "billing"}]}
    namespace.install(SIDECAR, values={"config": {"triggers": {"refunds": more}}})
    assert namespace.first_pod()["metadata"]["annotations"] == pod["metadata"]["annotations"]
    namespace.sync(pod)
    eventually(lambda: trigger_names() == ["orders", "refunds"])
    namespace.install(SIDECAR, values={"config": {"memory_budget": "48MiB"}})
    assert namespace.first_pod()["metadata"]["annotations"] != pod["metadata"]["annotations"]


def test_a_handler_that_hangs_does_not_outlast_the_grace_period(namespace):
    namespace.install(SIDECAR, values={"drainSeconds": 2, "containersGraceSeconds": 0})
    pod = namespace.first_pod()
    container = namespace.start(pod)
    run(BINARY, "send", "orders", "--body", "slow")
    with subprocess.Popen([BINARY, "work", "billing", "--", "sleep", "600"]) as worker:
        try:
            status = [BINARY, "trigger", "get", "orders", "--output=json"]
            eventually(lambda: json.loads(run(*status))["status"].get("running"))
            assert container.stop(pod["spec"]["terminationGracePeriodSeconds"]) == 0
        finally:
            worker.kill()
    namespace.start(pod)
    assert "slow" in run(BINARY, "destination", "browse", "orders")


@pytest.mark.parametrize("clients", ["none", "required"])
def test_the_charts_shared_server_takes_only_tls_and_credentials(namespace, tmp_path, clients):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=triggerd"
    extensions = [f"subjectAltName=IP:{POD_IP}", "basicConstraints=critical,CA:FALSE"]
    extensions = [word for extension in extensions for word in ["-addext", extension]]
    run(*request.split(), *extensions, "-out", certificate, "-keyout", key)
    files = [f"--from-file={file}" for file in [certificate, key, f"ca.crt={certificate}"]]
    namespace.kubectl("create", "secret", "generic", "tls", *files)
    namespace.kubectl("create", "secret", "generic", "tokens", f"--from-literal=ops={TOKEN}")
    tls = {"secretName": "tls", "clientCertificates": clients}
    namespace.install(values={"tls": tls, "secretName": "tokens", "config": {"users": USERS}})
    namespace.start(namespace.first_pod())

    port = namespace.get("service", "shop-triggerd")["spec"]["ports"][0]["port"]
    server = ["--server", f"https://{POD_IP}:{port}", "--ca-file", certificate]
    (tmp_path / "token").write_text(TOKEN)
    token = ["--token-file", tmp_path / "token"]
    identity = ["--cert-file", certificate, "--key-file", key] if clients == "required" else []
    assert trigger_names(*server, *token, *identity) == []
    with pytest.raises(RuntimeError):
        trigger_names(*server, *(token if identity else []))


@pytest.mark.parametrize(
    ("values", "saying"),
    [
        ({}, "tls.secretName with config.users"),
        ({"tls": {"secretName": "tls"}}, "tls.secretName with config.users"),
        ({"replicas": 2, "config": {"allow_remote": True}}, "must share a broker"),
        ({"replicas": 2, "config": {"allow_remote": True, "single_replica": True}}, "config.state"),
        ({"config": {"data_dir": "/tmp"}}, "the chart sets config.data_dir"),
        ({"tls": {"clientCertificates": "required"}}, "needs tls.secretName"),
        ({"replica": 2}, "replica"),
    ],
)
def test_values_that_would_expose_split_or_lose_messages_are_refused(values, saying):
    with pytest.raises(RuntimeError, match=f"Error: (?s:.*){re.escape(saying)}"):
        run("helm", "template", DEPLOY / "helm/triggerd", "--values=-", stdin=json.dumps(values))


def test_the_cluster_refuses_a_container_that_may_gain_privileges(namespace):
    namespace.install(values={"containers": [{"name": "shop", "image": "shop:1.0"}]})
    with pytest.raises(RuntimeError, match='container "shop" must set securityContext'):
        namespace.first_pod()


def test_every_manifest_names_the_crates_version():
    version = tomllib.loads((DEPLOY.parent / "Cargo.toml").read_text())["package"]["version"]
    for name in ["compose/compose.yaml", "kubernetes/sidecar.yaml"]:
        assert f"image: triggerd:{version}\n" in (DEPLOY / name).read_text()
    assert f"appVersion: {version}\n" in (DEPLOY / "helm/triggerd/Chart.yaml").read_text()
