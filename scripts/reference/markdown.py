"""The pieces that a page is made of."""

import re
from collections.abc import Iterable, Sequence


def anchor(heading: str) -> str:
    """The name that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def prose(comment: str) -> str:
    """A comment on one line, in which only code spans are markup."""
    return re.sub(
        r"`[^`]*`|([\\<*\[]|(?<!\w)_)",
        lambda found: "\\" + found[1] if found[1] else found[0],
        " ".join(comment.split()),
    )


def paragraphs(comment: str) -> list[str]:
    return [prose(part) for part in comment.split("\n\n") if part.strip()]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Leaves out a column that has nothing in it."""
    body = list(rows)
    used = [column for column in range(len(headings)) if any(row[column] for row in body)]

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cells[column].replace("|", r"\|") for column in used) + " |"

    return "\n".join([line(headings), "|" + "---|" * len(used), *map(line, body)])
