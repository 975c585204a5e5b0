"""A Kubernetes API server, and the part of a kubelet that the manifests rely on."""

import base64
import json
import os
import secrets
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from container import DEPLOY, POD_IP, Container, eventually, run

type Object = dict[str, Any]


@contextmanager
def api_server(directory: Path) -> Iterator[None]:
    """kubectl and helm reach it while it runs."""
    token, key = secrets.token_hex(), directory / "accounts.key"
    (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", key, 2048)
    servers = [
        f"etcd --data-dir {directory}/etcd",
        (
            f"kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir {directory}"
            f" --bind-address 127.0.0.1 --advertise-address {POD_IP} --authorization-mode RBAC"
            f" --service-cluster-ip-range 198.51.100.0/24 --token-auth-file {directory}/tokens"
            f" --service-account-issuer test --service-account-key-file {key}"
            f" --service-account-signing-key-file {key}"
        ),
    ]
    os.environ["KUBECONFIG"] = str(directory / "kubeconfig")
    with ExitStack() as stack:
        log = stack.enter_context((directory / "log").open("w"))
        for command in servers:
            server = stack.enter_context(subprocess.Popen(command.split(), stderr=log))
            stack.callback(server.kill)
        place = ["--server=https://127.0.0.1:6443", "--insecure-skip-tls-verify"]
        run("kubectl", "config", "set-cluster", "test", *place)
        run("kubectl", "config", "set-credentials", "admin", f"--token={token}")
        run("kubectl", "config", "set-context", "test", "--cluster=test", "--user=admin")
        run("kubectl", "config", "use-context", "test")
        eventually(lambda: run("kubectl", "get", "--raw", "/readyz"))
        yield


class Namespace:
    """One that admits only pods of the restricted security standard."""

    def __init__(self, image: Path, directory: Path) -> None:
        self.name, self.image, self.directory = f"test-{secrets.token_hex(4)}", image, directory
        self.containers: list[Container] = []
        run("kubectl", "create", "namespace", self.name)
        self.kubectl("label", "ns", self.name, "pod-security.kubernetes.io/enforce=restricted")
        self.kubectl("create", "serviceaccount", "default")

    def kubectl(self, *arguments: object, stdin: str = "") -> str:
        return run("kubectl", "--namespace", self.name, *arguments, stdin=stdin)

    def get(self, kind: str, name: str) -> Object:
        return dict(json.loads(self.kubectl("get", kind, name, "--output=json")))

    def install(self, *arguments: object, values: Object | None = None) -> None:
        command = ["helm", "upgrade", "--install", "shop", DEPLOY / "helm/triggerd", *arguments]
        run(*command, "--namespace", self.name, "--values=-", stdin=json.dumps(values or {}))

    def first_pod(self) -> Object:
        """The pod that the StatefulSet's controller would make, as the API server admits it."""
        wanted = self.get("statefulset", "shop-triggerd")["spec"]
        pod = wanted["template"] | {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"]["name"] = "shop-triggerd-0"
        for claim in wanted["volumeClaimTemplates"]:
            name = claim["metadata"]["name"]
            volume = {"name": name, "persistentVolumeClaim": {"claimName": name}}
            pod["spec"]["volumes"].append(volume)
        create = ["create", "--filename=-", "--dry-run=server", "--output=json"]
        return dict(json.loads(self.kubectl(*create, stdin=json.dumps(pod))))

    def sync(self, pod: Object) -> dict[str, Path]:
        """Brings the pod's volumes up to date. Only a claim's files outlast the call."""
        paths = {}
        for volume in pod["spec"]["volumes"]:
            path = paths[volume["name"]] = self.directory / volume["name"]
            group = pod["spec"]["securityContext"]["fsGroup"]
            path.mkdir(exist_ok=True)
            os.chown(path, 0, group)
            match volume:
                case {"persistentVolumeClaim": _}:
                    path.chmod(0o2775)
                case {"configMap": {"name": name, "defaultMode": mode}}:
                    texts = self.get("configmap", name)["data"].items()
                    project(path, {key: text.encode() for key, text in texts}, mode, group)
                case {"secret": {"secretName": name, "defaultMode": mode}}:
                    texts = self.get("secret", name)["data"].items()
                    project(path, {key: base64.b64decode(text) for key, text in texts}, mode, group)
        return paths

    def start(self, pod: Object) -> Container:
        """Starts the pod's triggerd in a fresh container, and waits for its probes."""
        every = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
        spec = next(container for container in every if container["name"] == "triggerd")
        volumes = self.sync(pod)
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in spec["volumeMounts"]}
        container = Container(self.image, self.directory / f"root{len(self.containers)}", mounts)
        self.containers.append(container)
        container.env |= {variable["name"]: variable["value"] for variable in spec.get("env", [])}
        container.start(spec["args"])
        ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"]:
            call = spec[probe]["httpGet"]
            url = f"http://{POD_IP}:{ports[call['port']]}{call['path']}"
            container.await_check(lambda url=url: fetch(url) is not None)
        return container


def fetch(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return str(response.read().decode())


def project(volume: Path, files: dict[str, bytes], mode: int, group: int) -> None:
    """Swaps in new files behind one link, as the kubelet does."""
    version = volume / f"..{secrets.token_hex(4)}"
    version.mkdir()
    for name, content in files.items():
        (version / name).write_bytes(content)
        (version / name).chmod(mode)
        os.chown(version / name, 0, group)
        if not (volume / name).is_symlink():
            (volume / name).symlink_to(f"..data/{name}")
    (volume / "..next").symlink_to(version.name)
    (volume / "..next").rename(volume / "..data")
