"""The API's reference: an index, and a page for each proto file."""

import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import ROOT, SourceError, rights
from .markdown import anchor, paragraphs, prose, table

type Descriptor = dict[str, Any]

PACKAGE = "triggerd.v1"
# An application implements it, so the server asks no right for it.
NOT_SERVED = "HandlerService"
# The field numbers in descriptor.proto, by which a comment's path leads to its subject.
IN_FILE = {"service": 6, "messageType": 4, "enumType": 5}
IN_ELEMENT = {"method": 2, "field": 2, "value": 2, "nestedType": 3, "enumType": 4, "oneofDecl": 8}

INTRODUCTION = f"""\
The gRPC package is `{PACKAGE}`, in [these protos](../../proto/triggerd/v1), and the server offers \
it through reflection. [Clients](../clients.md) shows how to call it, and [errors](../errors.md) \
how calls fail.

On a server with users, a caller must hold the right under *Needs* over something. The call then \
checks [its rights](../security.md#rights) over all that the request names, which can take more \
than that one."""


@dataclass(frozen=True)
class Element:
    """A file, or something that is declared in one."""

    file: Descriptor
    value: Descriptor
    name: str = ""
    path: tuple[int, ...] = ()

    def children(self, key: str) -> Iterator[Element]:
        number = (IN_ELEMENT if self.path else IN_FILE)[key]
        for index, value in enumerate(self.value.get(key, [])):
            name = f"{self.name}.{value['name']}".removeprefix(".")
            yield Element(self.file, value, name, (*self.path, number, index))

    def types(self) -> Iterator[Element]:
        """Its messages and enums, at any depth."""
        for message in self.children("nestedType" if self.path else "messageType"):
            yield message
            yield from message.types()
        yield from self.children("enumType")

    @property
    def comment(self) -> str:
        for location in self.file["sourceCodeInfo"]["location"]:
            if tuple(location.get("path", ())) == self.path and "leadingComments" in location:
                return str(location["leadingComments"])
        raise SourceError(f"proto/{self.file['name']}: give {self.name} a comment")

    @property
    def page(self) -> str:
        return f"{Path(self.file['name']).stem}.md"

    @property
    def is_map_entry(self) -> bool:
        return bool(self.value.get("options", {}).get("mapEntry"))


class Api:
    def __init__(self) -> None:
        image = subprocess.check_output(["buf", "build", "--output", "-#format=json"], cwd=ROOT)
        ours = (file for file in json.loads(image)["file"] if file["package"] == PACKAGE)
        self.files = sorted((Element(file, file) for file in ours), key=lambda file: file.page)
        self.types = {f".{PACKAGE}.{it.name}": it for file in self.files for it in file.types()}
        self.rights = rights.by_path()

    def index(self) -> list[str]:
        services = [
            (
                f"[{service.name}](api/{file.page}#{anchor(service.name)})",
                ", ".join(method.value["name"] for method in service.children("method")),
            )
            for file in self.files
            for service in file.children("service")
        ]
        files = ", ".join(f"[{title(file)}](api/{file.page})" for file in self.files)
        others = [(f"`{path}`", need) for path, need in self.rights.items() if PACKAGE not in path]
        return [
            "# API reference",
            INTRODUCTION,
            table(("Service", "Calls"), services),
            f"Messages and enums are on the page of their file: {files}.",
            "## Other paths",
            table(("Path", "Needs"), others),
        ]

    def page(self, file: Element) -> Iterator[str]:
        yield f"# {title(file)}"
        source = f"../../../proto/{file.file['name']}"
        yield f"Part of the [API reference](../api.md), from [this file]({source})."
        for service in file.children("service"):
            yield f"## {service.name}"
            yield from paragraphs(service.comment)
            calls = map(self.call, service.children("method"))
            yield table(("Call", "Takes, and returns", "Needs", "Does"), calls)
        for declared in file.types():
            if declared.is_map_entry:
                continue
            yield f"## {declared.name}"
            yield from paragraphs(declared.comment)
            if "value" in declared.value:
                values = declared.children("value")
                rows = ((f"`{value.value['name']}`", prose(value.comment)) for value in values)
                yield table(("Value", "Meaning"), rows)
            elif "field" in declared.value:
                yield from self.fields(declared)

    def call(self, method: Element) -> tuple[str, ...]:
        path = f"/{PACKAGE}.{method.name.replace('.', '/')}"
        need = "" if method.name.startswith(f"{NOT_SERVED}.") else self.rights.get(path)
        if need is None:
            raise SourceError(f"{rights.SOURCE} does not list {path}")
        value = method.value
        ends = (
            ("stream " if value.get(streams) else "") + self.link(value[end], method)
            for end, streams in (
                ("inputType", "clientStreaming"),
                ("outputType", "serverStreaming"),
            )
        )
        return f"`{value['name']}`", " → ".join(ends), need, prose(method.comment)

    def fields(self, message: Element) -> Iterator[str]:
        fields = list(message.children("field"))
        rows = ((f"`{it.value['name']}`", self.type_of(it), prose(it.comment)) for it in fields)
        yield table(("Field", "Type", "Meaning"), rows)
        for index, choice in enumerate(message.children("oneofDecl")):
            members = [field.value for field in fields if field.value.get("oneofIndex") == index]
            # An optional field is a oneof of its own to protobuf.
            if not members[0].get("proto3Optional"):
                names = ", ".join(f"`{member['name']}`" for member in members)
                yield f"`{choice.value['name']}` is one of {names}. {prose(choice.comment)}"

    def type_of(self, field: Element) -> str:
        name = field.value.get("typeName")
        if name in self.types and self.types[name].is_map_entry:
            key, value = map(self.type_of, self.types[name].children("field"))
            return f"map of {key} to {value}"
        plain = (
            self.link(name, field) if name else field.value["type"].removeprefix("TYPE_").lower()
        )
        if field.value["label"] == "LABEL_REPEATED":
            return f"repeated {plain}"
        return f"optional {plain}" if field.value.get("proto3Optional") else plain

    def link(self, name: str, origin: Element) -> str:
        if name not in self.types:
            return name.removeprefix(".google.protobuf").removeprefix(".")
        target = self.types[name]
        page = "" if target.page == origin.page else target.page
        return f"[{target.name}]({page}#{anchor(target.name)})"


def title(file: Element) -> str:
    return Path(file.file["name"]).name


def pages() -> dict[str, list[str]]:
    api = Api()
    return {"api.md": api.index()} | {f"api/{it.page}": list(api.page(it)) for it in api.files}
