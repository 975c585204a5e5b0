"""What each page takes for granted. A page that is not here gets a new server and nothing else."""

import os
import re
from dataclasses import dataclass, field

from reference import ROOT

CONFIG = "triggerd.yaml"
FAR_SIDE = "127.0.0.1:7430"
# The manual's made-up hosts. Only the far side answers; nothing listens on port 1.
HOSTS = {r"hq\.example:7420": FAR_SIDE, r"(?<=@)(broker|db\.example)\b": "127.0.0.1:1"}


@dataclass
class Scene:
    # The files that the page's YAML blocks are, in order.
    samples: tuple[str, ...] = ()
    # The server's configuration, where no sample is that.
    config: str = ""
    has_server: bool = True
    has_far_side: bool = False
    # The folders of the checkout that the commands use.
    folders: tuple[str, ...] = ()
    # A script that runs once the server is up.
    given: str = ""
    # Conditions that a reader would see come true before typing the command that starts so.
    waits: dict[str, str] = field(default_factory=dict)
    # For each, the command that prints what a reader would put in its place.
    placeholders: dict[str, str] = field(default_factory=dict)
    # Conditions that come true after the last command.
    results: tuple[str, ...] = ()

    def set_up(self, page, desk):
        samples = (block.text for block in page.written_in("yaml"))
        files = {CONFIG: self.config} | dict(zip(self.samples, samples, strict=False))
        for name, text in files.items():
            for host, address in HOSTS.items():
                text = re.sub(host, address, text)
            desk.write(name, text)
            desk.provide_secrets(text)
        for folder in self.folders:
            (desk.directory / folder).symlink_to(ROOT / folder)
        if "TRIGGERD_BROKERS" in os.environ:
            desk.environment["TRIGGERD_BROKERS"] = os.environ["TRIGGERD_BROKERS"]
        if self.has_far_side:
            desk.start(f"triggerd serve --listen {FAR_SIDE} --data-dir far-side")
        if self.has_server:
            desk.start("triggerd serve" + (f" --config {CONFIG}" if files[CONFIG] else ""))
        desk.prepare(self.given)


def has(command, text):
    return f"grep -F -- '{text}' <({command})"


def arrives(queue, text, flags=""):
    return has(f"triggerd {flags} destination browse {queue}", text)


CENTRAL = f'connections: {{central: {{url: "triggerd://{FAR_SIDE}"}}}}'
BILL_SH = "printf '#!/bin/sh\\ncat >>billed\\n' >bill.sh; chmod +x bill.sh"

SCENES = {
    "README.md": Scene(results=(has("triggerd trigger get bill", "succeeded: 1"),)),
    "docs/quick-start.md": Scene(
        has_server=False,
        waits={
            "triggerd status": has("triggerd status", "problem"),
            "triggerd trigger dead-letters list": has("triggerd status", "dead letters"),
        },
        results=(has("curl -sSfL http://127.0.0.1:7421/", "<title>"),),
    ),
    "docs/cli.md": Scene(
        config=CENTRAL,
        given=f"""
            {BILL_SH}
            mkdir data; echo 1 | tee a.json b.json data/file app.log
            seq 100 | triggerd send orders --lines
            triggerd consumer create reports --destination reports
            triggerd send reports --body report
            EDITOR='sed -i s/billing/invoicing/'
        """,
        results=("tar tf backup.tar data/file", has("triggerd trigger get bill", "invoicing")),
    ),
    "docs/consumers.md": Scene(
        given="triggerd send orders --body hello",
        placeholders={"ACK_ID": r"""sed -n 's/.*"ackId": "\(.*\)".*/\1/p' ~/*.log"""},
    ),
    "docs/forwarding.md": Scene(samples=(CONFIG,), has_far_side=True),
    "docs/gitops.md": Scene(
        samples=(CONFIG,),
        given="""
            mkdir deploy
            echo '{name: ship, sources: [{destination: paid}], rules: [{service: shipping}]}' \\
                >deploy/ship.yaml
        """,
        results=("triggerd trigger get ship",),
    ),
    "docs/source-listener.md": Scene(
        samples=(CONFIG,),
        waits={"printf": has("ss --listening --tcp --numeric", ":5140")},
        results=(arrives("lines", "two"),),
    ),
    "docs/load-testing.md": Scene(folders=("examples",), given="triggerd send ghz --body 1"),
    "docs/source-outbox.md": Scene(samples=(CONFIG,)),
    "docs/receivers.md": Scene(
        given="triggerd trigger create orders --source in --service billing",
        results=(has("triggerd receiver list", "paused"),),
    ),
    "docs/security.md": Scene(samples=(CONFIG,)),
    "docs/sending.md": Scene(results=(arrives("orders", "hello"),)),
    "docs/telemetry.md": Scene(has_server=False),
    "docs/testing.md": Scene(has_server=False, folders=("scripts",)),
    "docs/triggers.md": Scene(
        samples=("bill.yaml",),
        config=CENTRAL,
        has_far_side=True,
        given=f"""
            {BILL_SH}
            triggerd send orders -p region=eu --body '{{"total": 5}}'
        """,
        waits={"triggerd trigger create bridge": "grep total billed"},
    ),
    "docs/troubleshooting.md": Scene(
        config=CENTRAL,
        given="""
            triggerd send orders --ttl 1ms --body late
            triggerd send orders --body '{"total": 5}' -p region=eu
            triggerd send orders --body '{"total": 5}' -p region=eu
            triggerd receive orders
            triggerd trigger create bill --source orders --service billing
            triggerd consumer create reports --destination reports
            triggerd send reports --ttl 1ms --id late --body late
            triggerd send reports --body timely
            triggerd receive --consumer reports
        """,
        waits={
            "triggerd status": has("triggerd status", "nobody serves"),
            "triggerd consumer dead-letters": arrives("dead.consumer.reports", "late"),
            "triggerd destination dead-letters": arrives("dead.queue.orders", "late"),
        },
        placeholders={"MESSAGE_ID": "echo late"},
        results=(has("triggerd status", "consumer dead-letters list reports"),),
    ),
}
