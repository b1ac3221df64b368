"""Column names, as people vary them."""

import re
import unicodedata
from collections.abc import Sequence


def name_key(name: str) -> str:
    """What is left of a name without case, spaces, `_` and `-`."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name)).casefold()


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """`wanted` itself if it is among `names`, or else the first that differs only by case, spaces, `_` and `-`."""
    if wanted in names:
        return wanted
    key = name_key(wanted)
    return next((name for name in names if name_key(name) == key), None)
