"""The configuration file's reference, checked against the keys that the binary expects."""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import SourceError, structs
from .markdown import anchor, prose, table

INTRODUCTION = """\
The keys of the file that `triggerd serve --config FILE` reads. \
[Running the server](../configuration.md) tells how it is read and checked. A duration is written \
like `500ms` or `1h 30m`, and a size like `64MiB`. A key with no default shown is unset."""

# The types that are no section. Any other is written as text.
TYPES = {
    "bool": "true or false",
    "ByteSize": "size",
    "MemoryBudget": "size",
    "Duration": "duration",
    "Length": "duration",
    "PathBuf": "path",
    "Section": "definitions by name",
}
NUMBER = re.compile(r"(NonZero)?[uUif](\d+|size)")

# The page that explains a section.
TOPICS = {
    "ConnectionConfig": "[brokers](../brokers.md) and [sources](../sources.md)",
    "DirectoryConfig": "[a directory as a source](../source-directory.md)",
    "ForwardConfig": "[store-and-forward](../forwarding.md#settings)",
    "GrantConfig": "[rights](../security.md#rights)",
    "HeartbeatConfig": "[heartbeat](../source-heartbeat.md)",
    "ListenerConfig": "[the listener](../source-listener.md)",
    "LogConfig": "[a followed log](../source-log.md)",
    "OutboxConfig": "[the outbox](../source-outbox.md)",
    "ServerTlsConfig": "[TLS](../security.md#tls)",
    "ServiceConfig": "[services](../services.md#endpoints)",
    "StateConfig": "[replicas](../replicas.md)",
    "StoreConfig": "[body stores](../body-stores.md)",
    "UserConfig": "[users](../security.md#users)",
}
ANY_NAME, ANY_ITEM = "NAME", "[]"


@dataclass
class Section:
    struct: str
    path: tuple[str, ...]

    @property
    def title(self) -> str:
        return ".".join(self.path).replace(f".{ANY_ITEM}", "") or "Top level"


class Configuration:
    def __init__(self) -> None:
        self.structs = structs.read()
        self.sections = list(self.below("Config", ()))

    def below(self, type: str, path: tuple[str, ...]) -> Iterator[Section]:
        if inner := contents(type):
            yield from self.below(inner[1], (*path, inner[0]))
        elif type in self.structs:
            yield Section(type, path)
            for key in self.structs[type].keys:
                yield from self.below(key.type, (*path, key.name))

    def places(self, struct: str) -> list[Section]:
        return [section for section in self.sections if section.struct == struct]

    def describe(self, type: str) -> str:
        if inner := contents(type):
            form = "list of {}" if inner[0] == ANY_ITEM else "{} by name"
            return form.format(self.describe(inner[1]))
        if type in self.structs:
            return f"[section](#{anchor(self.places(type)[0].title)})"
        return "number" if NUMBER.fullmatch(type) else TYPES.get(type, "text")

    def row(self, struct: structs.Struct, key: structs.Key) -> tuple[str, ...]:
        if not key.comment:
            advice = 'give it a doc comment that ends with "Default: VALUE."'
            raise SourceError(f"{struct.file}: the key {key.name} is not described; {advice}")
        meaning, _, default = key.comment.partition(" Default: ")
        default = "required" if key.is_required else prose(default.removesuffix("."))
        return f"`{key.name}`", self.describe(key.type), default, prose(meaning)

    def parts(self) -> Iterator[str]:
        for name in dict.fromkeys(section.struct for section in self.sections):
            struct, (first, *others) = self.structs[name], self.places(name)
            yield f"## {first.title}"
            notes = [f"See {TOPICS[name]}."] if name in TOPICS else []
            if others:
                notes.append(f"The same go under {', '.join(f'`{it.title}`' for it in others)}.")
            if note := " ".join([prose(struct.comment), *notes]).strip():
                yield note
            rows = (self.row(struct, key) for key in struct.keys)
            yield table(("Key", "Type", "Default", "Meaning"), rows)

    def compare(self, binary: Path) -> None:
        for section in self.sections:
            documented = {key.name for key in self.structs[section.struct].keys}
            if differing := documented ^ expected_keys(binary, section):
                raise SourceError(
                    f"{section.title}: the source and the binary differ in {sorted(differing)}; "
                    "is it built from this source, with the default features?"
                )


def contents(type: str) -> tuple[str, str] | None:
    """For a list or a map, the step to one of its values, and their type."""
    if found := re.fullmatch(r"Vec<(.*)>", type):
        return ANY_ITEM, structs.bare(found[1])
    if found := re.fullmatch(r"\w+Map<.*?, (.*)>", type):
        return ANY_NAME, structs.bare(found[1])
    return None


def expected_keys(binary: Path, section: Section) -> set[str]:
    """The binary lists them when it meets one that it does not know."""
    content: object = {"unheard_of": 1}
    for step in reversed(section.path):
        content = [content] if step == ANY_ITEM else {step: content}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print(json.dumps(content), file=file, flush=True)
        command: list[str | Path] = [binary, "serve", "--check", "--config", file.name]
        answer = subprocess.run(command, capture_output=True, text=True, env={}, check=False).stderr
    if not (found := re.search(r"the keys here are (.*?)\)", answer)):
        raise SourceError(f"{section.title}: the binary lists no keys, but says: {answer}")
    return set(found[1].split(", "))


def page(binary: Path) -> list[str]:
    configuration = Configuration()
    parts = ["# Configuration reference", INTRODUCTION, *configuration.parts()]
    configuration.compare(binary)
    return parts
