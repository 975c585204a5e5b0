import argparse
import difflib
import sys
from pathlib import Path

from . import ROOT, SourceError, api, cli, configuration

DIRECTORY = ROOT / "docs/reference"
NOTICE = "<!-- Written by scripts/generate-reference. Change the source, and run that. -->\n\n"


def generate(binary: Path) -> dict[Path, str]:
    pages = api.pages() | {
        "cli.md": cli.page(binary),
        "configuration.md": configuration.page(binary),
    }
    return {DIRECTORY / name: NOTICE + "\n\n".join(parts) + "\n" for name, parts in pages.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/generate-reference")
    parser.add_argument("triggerd", type=Path, help="a binary built from this source")
    parser.add_argument("--check", action="store_true", help="only fail if a page is stale")
    arguments = parser.parse_args()
    try:
        wanted = generate(arguments.triggerd.resolve(strict=True))
    except (SourceError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
    found = {path: path.read_text() for path in DIRECTORY.rglob("*.md")}

    if not arguments.check:
        for path in found.keys() - wanted.keys():
            path.unlink()
        for path, text in wanted.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    elif found != wanted:
        for path in sorted(found | wanted):
            old, new = (pages.get(path, "").splitlines(keepends=True) for pages in (found, wanted))
            name = str(path.relative_to(ROOT))
            sys.stdout.writelines(difflib.unified_diff(old, new, name, name, n=0))
        sys.exit(f"docs/reference is stale; run: {parser.prog} {arguments.triggerd}")


main()
