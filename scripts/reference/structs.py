"""Reads the configuration's keys from the structs that serde fills."""

import re
from dataclasses import dataclass
from itertools import chain

from . import ROOT, SourceError

FIELD = re.compile(r"((?: +(?:///|#\[).*\n)*) +(?:pub\S* )?(\w+): (.*),\n")
STRUCT = re.compile(
    r"((?:^(?:///|#\[).*\n)+)(?:pub\S* )?struct (\w+) \{\n((?: .*\n|\n)*)\}", re.MULTILINE
)


@dataclass
class Key:
    name: str
    # The Rust type, without Option, Text and module paths.
    type: str
    is_required: bool
    comment: str


@dataclass
class Struct:
    file: str
    comment: str
    keys: list[Key]


def read() -> dict[str, Struct]:
    structs = {}
    server = ROOT / "src/server"
    for path in chain(server.glob("*.rs"), server.glob("*/*.rs")):
        file, text = str(path.relative_to(ROOT)), path.read_text()
        aliases = dict(re.findall(r"^type (\w+) = (.*);$", text, re.MULTILINE))
        for head, name, body in STRUCT.findall(text):
            if "Deserialize" not in head:
                continue
            keys = []
            for above, key, written in FIELD.findall(body):
                full = aliases.get(written, written)
                has_default = re.search(r"#\[serde\(.*\bdefault\b", head + above)
                is_required = not (has_default or full.startswith("Option<"))
                keys.append(Key(key, bare(full), is_required, comment(above)))
            structs[name] = Struct(file, comment(head), keys)
    if "Config" not in structs:
        raise SourceError("src/server has no struct Config")
    return structs


def comment(lines: str) -> str:
    return " ".join(re.findall(r"/// (.*)", lines))


def bare(type: str) -> str:
    unwrapped = re.sub(r"\b\w+::", "", type)
    while found := re.fullmatch(r"(?:Option|Text|OrUnset)<(.*)>", unwrapped):
        unwrapped = found[1]
    return unwrapped
