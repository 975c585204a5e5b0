"""What each path asks of its caller, from the server's own table."""

import re

from . import ROOT, SourceError

SOURCE = "src/api/rights.rs"


def by_path() -> dict[str, str]:
    text = (ROOT / SOURCE).read_text()
    named = dict(re.findall(r"^const (\w+): Need = (.*);$", text, re.MULTILINE))
    listed = re.findall(r'^ +\("(/[^"]*)", (.*)\),$', text, re.MULTILINE)
    return {path: describe(named.get(need, need)) for path, need in listed}


def describe(need: str) -> str:
    kind, *rights = re.findall(r"\w+", need)
    names = " or ".join(f"`{right.lower()}`" for right in rights)
    match kind:
        case "Nothing":
            return "nothing"
        case "AnyUser":
            return "any user"
        case "OneOf":
            return names
        case "Everywhere":
            return f"{names} without limits"
    raise SourceError(f"{SOURCE}: {need} has no description in {__file__}")
