"""Runs the image's program as a container would: its files, user, variables and mounts."""

import json
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

DEPLOY = Path(__file__).parent.parent
BINARY = os.environ["TRIGGERD"]
# The pod's own address, at which the kubelet and other pods call.
POD_IP = "192.0.2.2"
PATIENCE_SECONDS = 120


def run(*command: object, stdin: str = "", env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    variables = os.environ | (env or {})
    ended = subprocess.run(
        words, input=stdin, env=variables, check=False, capture_output=True, text=True
    )
    if ended.returncode:
        raise RuntimeError(f"{shlex.join(words)}: {ended.stderr}{ended.stdout}")
    return ended.stdout


def eventually(check: Callable[[], object]) -> None:
    """Waits until `check` gives something true instead of failing."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            if check():
                return
            failure: Exception = TimeoutError("it never became true")
        except (OSError, RuntimeError) as cause:
            failure = cause
        if time.monotonic() > deadline:
            raise failure
        time.sleep(0.1)


def instruction(name: str) -> str:
    """What the Dockerfile's last stage gives for it."""
    return str(
        re.findall(rf"^{name} (.*)$", (DEPLOY / "image/Dockerfile").read_text(), re.MULTILINE)[-1]
    )


class Container:
    def __init__(self, image: Path, root: Path, mounts: dict[str, Path]) -> None:
        self.root, self.log = root, root.with_suffix(".log")
        self.process: subprocess.Popen[bytes] | None = None
        self.env = dict(pair.split("=") for pair in instruction("ENV").split())
        run("cp", "--archive", "--link", image, root)
        for target in [*mounts, "/proc"]:
            Path(f"{root}{target}").mkdir(parents=True, exist_ok=True)
        run("mount", "--bind", "--read-only", root, root)
        for target, source in (mounts | {"/proc": Path("/proc")}).items():
            run("mount", "--bind", source, f"{root}{target}")

    def command(self, words: list[str]) -> list[str]:
        variables = [f"{name}={value}" for name, value in self.env.items()]
        program = [f"{self.env['PATH']}/{words[0]}", *words[1:]]
        enter = ["/usr/sbin/chroot", f"--userspec={instruction('USER')}", str(self.root)]
        return ["env", "--ignore-environment", *variables, *enter, *program]

    def start(self, arguments: list[str]) -> None:
        with self.log.open("w") as log:
            command = self.command(json.loads(instruction("ENTRYPOINT")) + arguments)
            self.process = subprocess.Popen(command, stderr=log)

    def await_check(self, check: Callable[[], object]) -> None:
        def check_alive() -> object:
            assert self.process and self.process.poll() is None, self.log.read_text()
            return check()

        eventually(check_alive)

    def stop(self, grace_seconds: float) -> int:
        assert self.process
        self.process.terminate()
        return self.process.wait(grace_seconds)

    def remove(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        if f" {self.root} " in Path("/proc/mounts").read_text():
            run("umount", "--recursive", self.root)
