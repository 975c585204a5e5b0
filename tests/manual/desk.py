"""Where a reader types: an empty directory, with the binary on the path."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

# Only a failing test waits this long.
PATIENCE = 60
INTERRUPTED = 130


def eventually(holds, failure):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, failure()
        time.sleep(0.05)


class Process:
    """One command, in a terminal of its own."""

    def __init__(self, command, script, log, environment):
        self.command, self.log = command, log
        with log.open("w") as output:
            self.child = subprocess.Popen(
                ["bash", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )

    def __str__(self):
        return f"$ {self.command}\n{self.output()[-3000:]}"

    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self):
        eventually(lambda: self.child.poll() is not None, lambda: f"it never ends: {self}")
        return self.child.returncode

    def is_at_work(self):
        """A server is once it serves gRPC, and a client once it has connected."""
        assert self.child.poll() is None, f"it should keep running: {self}"
        if re.search(r"\btriggerd serve\b", self.command):
            return "serving gRPC" in self.output()
        sockets = subprocess.check_output(["ss", "--tcp", "--numeric", "--processes"], text=True)
        members = subprocess.check_output(["pgrep", "--session", str(self.child.pid)], text=True)
        return any(f"pid={pid}," in sockets for pid in members.split())

    def interrupt(self):
        assert self.child.poll() is None, f"it should keep running: {self}"
        os.killpg(self.child.pid, signal.SIGINT)
        assert self.wait() in (0, INTERRUPTED), f"Ctrl-C should end it cleanly: {self}"


class Desk:
    def __init__(self, binary: Path, root: Path):
        self.directory, self.root = root / "desk", root
        self.directory.mkdir()
        (root / "bin").mkdir()
        (root / "bin/triggerd").symlink_to(binary)
        self.environment = {"PATH": f"{root}/bin:{os.environ['PATH']}", "HOME": str(root)}
        # What one command leaves to the next: variables, functions and the directory.
        self.state = root / "state"
        self.state.write_text(f"cd '{self.directory}'")
        self.processes, self.running = [], []

    def write(self, name, text):
        (self.directory / name).write_text(text)

    def spawn(self, command, trap):
        script = f"source '{self.state}'; set -o allexport -o pipefail; trap {trap}\n{command}"
        log = self.root / f"{len(self.processes)}.log"
        self.processes.append(Process(command, script, log, self.environment))
        return self.processes[-1]

    def attempt(self, command):
        keep = f"""{{ export -p; declare -f; printf "cd %q" "$PWD"; }} >"{self.state}.new" """
        process = self.spawn(command, f"""'{keep}; mv "{self.state}.new" "{self.state}"' EXIT""")
        process.wait()
        return process

    def run(self, command, status=0):
        process = self.attempt(command)
        assert process.wait() == status, f"it should exit with {status}: {process}"
        return process

    def prepare(self, script):
        return self.run(f"set -o errexit\n{script}")

    def wait_for(self, command):
        eventually(lambda: self.attempt(command).wait() == 0, lambda: str(self.processes[-1]))

    def start(self, command):
        # With the trap, the shell outlives Ctrl-C and tells how the command ended.
        process = self.spawn(command, ": INT")
        eventually(process.is_at_work, lambda: f"it never gets to work: {process}")
        self.running.append(process)
        return process

    def interrupt_all(self):
        while self.running:
            self.running.pop().interrupt()

    def kill_all(self):
        for child in (process.child for process in self.processes):
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()

    def provide_secrets(self, text):
        """The variables, certificates and tokens that a configuration names."""
        of_s3 = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] if "s3://" in text else []
        for name in re.findall(r"\$\{(\w+)\}", text) + of_s3:
            self.environment[name] = f"the-secret-in-{name}-of-this-test"
        for name in re.findall(r"\w+\.token\b", text):
            self.write(name, f"the-secret-in-{name}\n")
        if "_file" in text:
            self.prepare("""
                new() { openssl req -x509 -newkey ed25519 -noenc -days 1 "$@"; }
                new -subj /CN=authority -keyout ca.key -out ca.crt
                new -subj /CN=localhost -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \\
                    -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
                cp ca.crt ca.pem
            """)
