"""The README and the pages under docs/, parsed."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from reference import ROOT
from reference.markdown import anchor


@dataclass
class Block:
    place: str
    language: str
    text: str
    # A `text` block that follows a `sh` block at once shows what that prints.
    shown: str = ""

    def commands(self):
        """Each with its comment; a command goes on for as many lines as bash needs."""
        command = ""
        for line in self.text.splitlines(keepends=True):
            command += line
            if not command.strip() or command.lstrip().startswith("#"):
                command = ""
            elif not line.endswith("\\\n") and is_whole(command):
                yield command.strip()
                command = ""
        assert not command, f"{self.place}: bash cannot read {command}"


def is_whole(command):
    parsed = subprocess.run(
        ["bash", "-n"], input=command.encode(), capture_output=True, check=False
    )
    return not parsed.stderr


class Page:
    def __init__(self, path: Path):
        self.path = path
        self.name = str(path.relative_to(ROOT))
        self.blocks, self.links, self.anchors = [], [], set()
        seen = Counter()
        tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())
        for before, token in zip([None, *tokens], tokens, strict=False):
            if token.type in ("fence", "code_block"):
                if token.info == "text" and before and before.info == "sh":
                    self.blocks[-1].shown = token.content
                self.blocks.append(
                    Block(f"{self.name}:{token.map[0] + 1}", token.info, token.content)
                )
            inline = token.children or []
            self.links += filter(None, (it.attrGet("href") or it.attrGet("src") for it in inline))
            if before and before.type == "heading_open":
                name = anchor("".join(part.content for part in inline))
                self.anchors.add(f"{name}-{seen[name]}" if seen[name] else name)
                seen[name] += 1

    def written_in(self, language):
        return [block for block in self.blocks if block.language == language]

    def local_links(self):
        """Each as its text, its file and its anchor."""
        for link in self.links:
            if not re.match(r"\w+:", link):
                file, _, name = link.partition("#")
                yield link, (self.path.parent / file).resolve() if file else self.path, name


PAGES = {path: Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


def blocks(language):
    return [block for page in PAGES.values() for block in page.written_in(language)]
