"""Refusing a misspelt `ADFRAME_*` variable. Ignored, it could leave a server open or on the wrong catalogue."""

import difflib
import re
from collections.abc import Iterator, Mapping

from pydantic import BaseModel

from towers.errors import InputError

PREFIX = "ADFRAME_"
_NO_SETTINGS = ("DEBUG",)
_OTHER_WORDS = re.compile(r"(API|ADMIN)(?:TOKEN|KEY|SECRET|PASSWORD).*|(?:AUTH|ACCESS)?TOKEN")


def check_variables(environment: Mapping[str, str], settings: type[BaseModel]) -> None:
    """Names that resemble no setting pass, since Kubernetes and users' scripts set some with the same prefix."""
    known = {_letters(name): name for name in (*_names(settings), *_NO_SETTINGS)}
    sections = {name.upper() for name in settings.model_fields}
    for given, value in environment.items():
        name = given.upper()
        is_read = name.startswith(PREFIX) and name.removeprefix(PREFIX).partition("__")[0] in {*sections, *_NO_SETTINGS}
        if value and not is_read and not name.startswith("_") and (meant := _meant(name, known)):
            raise InputError(f"the variable {given} is not a setting: did you mean {PREFIX}{meant}? If not, unset it")


def _names(settings: type[BaseModel]) -> Iterator[str]:
    for name, field in settings.model_fields.items():
        keys = getattr(field.annotation, "model_fields", None) or getattr(field.annotation, "__dataclass_fields__", ())
        yield from (f"{name}__{key}".upper() for key in keys) if keys else [name.upper()]


def _meant(name: str, known: Mapping[str, str]) -> str | None:
    first, *rest = re.split(r"[^A-Z0-9]+", re.sub(r"^AD_FRAME|^ADFRAME(?=[A-Z]{3})", PREFIX, name))
    if not _is_near(first, _letters(PREFIX)):
        return None
    key = "".join(rest)
    if other := _OTHER_WORDS.fullmatch(key):
        return f"{other[1] or 'API'}_TOKEN"
    closest = difflib.get_close_matches(key, [letters for letters in known if _is_near(key, letters)], 1, 0)
    return known[closest[0]] if closest else None


def _is_near(given: str, right: str) -> bool:
    """A letter or two were dropped, added or changed, or some were swapped."""
    if abs(len(given) - len(right)) > 3:
        return False
    return sorted(given) == sorted(right) or difflib.SequenceMatcher(None, given, right).ratio() >= 0.8


def _letters(name: str) -> str:
    return name.replace("_", "")
