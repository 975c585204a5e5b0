"""Draws the ratios in the benchmarks' page that have a least value as their target.

python3 scripts/chart.py docs/benchmarks.md > docs/benchmarks.svg
"""

import math
import re
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

WIDTH, LINE, AXIS_LEFT, AXIS_RIGHT = 900, 18, 430, 850
TICKS = (0.1, 0.3, 1, 3, 10, 30)
MET, MISSED, INK = "#2b7bba", "#e08a2e", "#222"


class Bar(NamedTuple):
    label: str
    ratio: float
    target: float
    met: bool


def read(page: str) -> dict[str, list[Bar]]:
    """The bars under each heading."""
    sections: dict[str, list[Bar]] = {}
    heading, columns = "", list[str]()
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        row = dict(zip(columns, cells, strict=False))
        if line.startswith("## "):
            heading = line.removeprefix("## ")
        elif cells[0] == "Work":
            columns = cells
        elif target := re.match(r"≥ ([\d.]+)x", row.get("Target", "")):
            label, ratio = f"{row['Work']} / {row['Baseline']}", float(row["Ratio"].rstrip("x"))
            bar = Bar(label, ratio, float(target[1]), "not met" not in row["Target"])
            sections.setdefault(heading, []).append(bar)
    return sections


def place(ratio: float) -> float:
    share = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(AXIS_LEFT + share * (AXIS_RIGHT - AXIS_LEFT), 1)


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y}" {style}>{escape(content)}</text>'


def draw(sections: dict[str, list[Bar]]) -> Iterator[str]:
    height = LINE * (3 + sum(len(bars) + 1 for bars in sections.values()))
    font = f'font-family="sans-serif" font-size="12" fill="{INK}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" {font}>'
    yield f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>'
    yield text(
        8, LINE, "triggerd's rate over its baseline's. A stroke is the target; orange misses it."
    )
    for tick in TICKS:
        yield f'<path d="M{place(tick)} {2 * LINE + 4}V{height - 8}" stroke="#ddd"/>'
        yield text(place(tick), 2 * LINE, f"{tick}x", 'text-anchor="middle"')
    y = 2 * LINE
    for heading, bars in sections.items():
        y += LINE
        yield text(8, y, heading, 'font-weight="bold"')
        for bar in bars:
            y += LINE
            end, goal, colour = place(bar.ratio), place(bar.target), MET if bar.met else MISSED
            yield text(16, y, bar.label)
            yield f'<path d="M{AXIS_LEFT} {y - 4}H{end}" stroke="{colour}" stroke-width="11"/>'
            yield f'<path d="M{goal} {y - 12}v16" stroke="{INK}" stroke-width="2"/>'
            yield text(max(end, goal) + 6, y, f"{bar.ratio:.2f}x")
    yield "</svg>"


if __name__ == "__main__":
    print(*draw(read(Path(sys.argv[1]).read_text())), sep="\n")
