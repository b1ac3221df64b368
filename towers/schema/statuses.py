"""The words in which ad platforms, product feeds and databases say whether an ad runs."""

import re
from functools import lru_cache
from typing import Any

from towers.errors import InputError
from towers.schema.renames import flag, otherwise
from towers.tables.names import name_words, vocabulary
from towers.values import as_boolean, as_number, as_text

_RUNS = vocabulary(
    "active enabled enable live running serving delivering published visible available approved eligible online "
    "instock preorder backorder presale availablefororder limitedavailability lowstock limitedstock ondisplaytoorder "
    "limited limitedbybudget approvedlimited eligiblelimited learning learninglimited "
    "aktiv aktiviert actif activé activo activa habilitado ativo attivo"
)
_STOPS = vocabulary(
    "paused pause disabled disable removed deleted archived inactive hidden stopped suspended blocked banned expired "
    "ended completed cancelled canceled draft staging unpublished unavailable discontinued disapproved rejected "
    "ineligible offline deactivated retired delisted sold pending underreview inreview outofstock soldout "
    "inaktiv pausiert deaktiviert entfernt inactif inactivo pausado inativo"
)
_YES_RUNS = _RUNS | vocabulary("availability visibility stock inventory serve servable run show listed valid on")
_NEGATIONS = vocabulary("not no non never dont out")
_FILLERS = _NEGATIONS | vocabulary(
    "is was has can do should be in of for longer flag soft currently temporarily "
    "ad ads item product campaign group adgroup set adset creative account"
)


@lru_cache(maxsize=4096)
def word_runs(text: str) -> bool | None:
    """Of a status such as `Enabled`, `out_of_stock`, `Campaign paused` or `Eligible (limited)`."""
    words = name_words(re.sub(r"\(.*\)|^https?://schema.org/", "", text))
    joined = "".join(words)
    if joined in _RUNS:
        return True
    if joined in _STOPS or (words[:1] == ["not"] and "".join(words[1:]) in _RUNS):
        return False
    return False if _NEGATIONS.isdisjoint(words) and "".join(w for w in words if w not in _FILLERS) in _STOPS else None


@lru_cache(maxsize=256)
def yes_runs(name: str) -> bool | None:
    """Whether a yes lets the ad run, in a column named like `is_active` or `IsHidden`. None for any other name."""
    words = name_words(name)
    telling = [word.removeprefix("is") for word in words if word not in _FILLERS]
    if len(telling) != 1 or telling[0] not in _YES_RUNS | _STOPS | {"hide", "off"}:
        return None
    is_negated = not _NEGATIONS.isdisjoint(words) and telling[0] != "sold"
    return (telling[0] in _YES_RUNS) != is_negated


def runs(value: Any, name: str, meaning: str) -> bool:
    """Whether this cell of the column `name` lets its ad run. `meaning` is `status`, `active` or `paused`."""
    text = (as_text(value) or "").strip()
    if (answer := word_runs(text)) is not None:
        return answer
    polarity = {"active": True, "paused": False}.get(meaning, yes_runs(name))
    if polarity is False and text.lower() in ("ads", "all"):  # Merchant Center's `pause`
        return False
    number = as_number(text)
    if (is_yes := as_boolean(text) if number is None else number > 0) is None:
        raise InputError(
            f"status must be active or paused, or a word such as enabled, removed or out of stock, not {value!r:.60}. "
            + otherwise(name)
        )
    if polarity is None and (number is not None or name_words(name)[-1:] not in (["status"], ["state"])):
        raise InputError(
            f"{value!r} does not say whether the ad runs: give {flag(name, 'active')} if a yes or a 1 lets it run, or "
            f"{flag(name, 'paused')} if that stops it. {otherwise(name)}"
        )
    return is_yes == (polarity is not False)
