"""Generates the pages under docs/reference/."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class SourceError(Exception):
    """The source lacks something that its reference needs."""
