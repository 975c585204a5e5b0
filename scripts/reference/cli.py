"""The command line's reference, from what the binary prints for --help."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import SourceError
from .markdown import anchor, prose, table

type Entries = list[tuple[str, str]]

EXIT_CODES = "Exit codes"
GLOBAL = "Server to call"
# It has no heading of its own in the help, but most commands take it.
OUTPUT_FLAG, OUTPUT = "-o, --output <FORMAT>", "Output"
OWN = ("Arguments", "Options")
# An entry's name is indented less than the further lines of its description.
ENTRY = re.compile(r"^ {2,6}(\S+(?: \S+)*)(.*(?:\n {7,}.*|\n)*)", re.MULTILINE)
TAG = re.compile(r"\[(default|env|possible values): (.*?)=?\](?= |$)")
CHOICE = re.compile(r" - (\S+): +(.*?)(?= - \S+: |$)")
# With so many options in common, a command refers to the earlier one.
MANY = 5

INTRODUCTION = """\
`triggerd COMMAND --help` prints the same. The [command line](../cli.md) page tells how the \
commands behave."""


@dataclass
class Command:
    name: str
    about: str
    usage: str
    sections: dict[str, Entries]

    @property
    def own(self) -> Entries:
        return [entry for heading in OWN for entry in self.sections.get(heading, [])]

    @property
    def groups(self) -> dict[str, Entries]:
        """The options that it has in common with other commands."""
        apart = (*OWN, "Commands", EXIT_CODES)
        return {name: entries for name, entries in self.sections.items() if name not in apart}


def read(binary: Path, words: list[str]) -> Iterator[Command]:
    """A command, and then all below it."""
    # The help would show the values of the caller's variables.
    text = subprocess.check_output([binary, *words, "--help"], text=True, env={})
    head, *rest = re.split(r"^(\S.*):\n", text, flags=re.MULTILINE)
    about, usage = head.split(f"Usage: {binary.name}")
    sections: dict[str, Entries] = {}
    for heading, body in zip(rest[::2], rest[1::2], strict=True):
        for name, meaning in ENTRY.findall(body):
            if name not in ("help", "-h, --help"):
                entries = sections.setdefault(OUTPUT if name == OUTPUT_FLAG else heading, [])
                entries.append((name, re.sub(r"\s*\n\s*", " ", meaning).strip()))
    yield Command(" ".join(words), prose(about), "triggerd" + usage.rstrip(), sections)
    for name, _ in sections.get("Commands", []):
        yield from read(binary, [*words, name])


def options(entries: Entries) -> str:
    def row(name: str, text: str) -> tuple[str, ...]:
        tags = dict(TAG.findall(text))
        text, _, listed = TAG.sub("", text).partition("Possible values:")
        choices = [f"`{it}`: {prose(says)}" for it, says in CHOICE.findall(listed)]
        if "possible values" in tags:
            choices = [" or ".join(f"`{it}`" for it in tags["possible values"].split(", "))]
        meaning = ". ".join(filter(None, [prose(text), *choices]))
        default, variable = tags.get("default", ""), tags.get("env", "")
        default = f"`{default}`" if default and " " not in default else prose(default)
        return f"`{name}`", meaning, default, variable and f"`{variable}`"

    return table(("Argument", "Meaning", "Default", "Variable"), (row(*it) for it in entries))


def link(heading: str) -> str:
    return f"[{heading}](#{anchor(heading)})"


def section(command: Command, earlier: list[Command]) -> Iterator[str]:
    yield f"{'###' if ' ' in command.name else '##'} {command.name}"
    yield f"{command.about}."
    if below := command.sections.get("Commands"):
        names = (f"[{name}](#{anchor(f'{command.name} {name}')})" for name, _ in below)
        yield f"Its commands: {', '.join(names)}."
        return
    yield f"```text\n{command.usage}\n```"
    twin = max(earlier, key=lambda other: len({*other.own} & {*command.own}), default=None)
    shared = [entry for entry in command.own if twin and entry in twin.own]
    if len(shared) < MANY:
        shared = []
    if rest := [entry for entry in command.own if entry not in shared]:
        yield options(rest)
    if twin and shared:
        yield f"As in {link(twin.name)}: {', '.join(f'`{name}`' for name, _ in shared)}."
    if groups := [link(name) for name in command.groups if name != GLOBAL]:
        yield f"It also takes the options under {' and '.join(groups)}."


def page(binary: Path) -> list[str]:
    top, *commands = read(binary, [])
    groups: dict[str, Entries] = {}
    for command in (top, *commands):
        for name, entries in command.groups.items():
            if groups.setdefault(name, entries) != entries:
                raise SourceError(f'{command.name} has other options under "{name}" than the rest')

    overview = ((link(name), prose(about)) for name, about in top.sections["Commands"])
    parts = ["# Command reference", INTRODUCTION, table(("Command", "Does"), overview)]
    codes = ((code, prose(meaning)) for code, meaning in top.sections[EXIT_CODES])
    parts += [f"## {EXIT_CODES}", table(("Code", "Meaning"), codes), "## Common options"]
    for name, entries in groups.items():
        scope = ["Every command that calls a server takes these."] if name == GLOBAL else []
        parts += [f"### {name}", *scope, options(entries)]
    for index, command in enumerate(commands):
        parts += section(command, commands[:index])
    return parts
