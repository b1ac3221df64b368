"""Columns that decide whether an ad runs or what it bids, under other names than the ad record's.

Those of a known export are read. Any other is a guess that could serve a stopped ad, so the user is asked.
"""

import re
from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa

from towers.columns import filled_column, text_column
from towers.errors import InputError
from towers.schema import AD_ATTRIBUTES
from towers.schema.kinds import holds_times
from towers.schema.renames import AD_PARTS, FIELD, flag, meaning_of, otherwise
from towers.schema.statuses import word_runs, yes_runs
from towers.tables.arrays import Column
from towers.tables.names import find_column, name_key, name_words, vocabulary
from towers.values import as_boolean, as_number

_GOOGLE_STATUS = r"(ad|adgroup|adgroupad|adset|campaign)(run|serving|primary)?(state|status)"
_EXPORTS = (  # a column that only this kind of file has, and the columns that are then read
    (
        rf"{_GOOGLE_STATUS}|defaultmaxcpc|adgroup",
        {
            "status": rf"{_GOOGLE_STATUS}|(ad|policy|adpolicy)?approvalstatus",
            "bid": r"(adgroup)?((default)?maxcpc|cpcbidmicros)",
            "starts_at": r"(campaign)?startdate",
            "ends_at": r"(campaign)?enddate",
        },
    ),
    (r"availability|imagelink", {"status": r"availability|visibility|pause", "ends_at": r"expirationdate"}),
)
_BIDS = vocabulary("bid bids cpc cpm ppc maxcpc maxbid cpcbid bidprice bidamount gebot")
_NO_BIDS = vocabulary("avg average mean actual strategy type adj adjustment modifier multiplier id count floor")
_STARTS = vocabulary("start starts starting begin begins from since startdate starttime startat golive activation")
_ENDS = vocabulary(
    "end ends ending stop stops to until till through thru expire expires expired expiry expiration deadline enddate "
    "endtime endat expiresat expirydate expirationdate deleted archived removed paused disabled deactivated unpublish"
)
_DATE_WORDS = vocabulary("date time at on datetime ts timestamp utc valid ad campaign flight")
_OWNERS = vocabulary("ad item product listing offer campaign creative account advertiser review moderation delivery")
_TOPICS = vocabulary("running online offline live limited learning serving")  # as often a category or a channel
_MOST_STATUSES = 12


def find_ad_parts(
    names: Sequence[str],
    unsettled: Sequence[str],
    rename: Mapping[str, str],
    cells: Callable[[str], Column],
    place: str,
) -> dict[str, str]:
    """The part of the ad that each column gives, the weightiest first. Of the `unsettled`, a doubtful one stops."""
    parts = {name: meaning for name in names if (meaning := meaning_of(name, rename)) in AD_PARTS and meaning}
    free = [name for name in names if meaning_of(name, rename) is None]
    parts |= {name: part for name in free if (part := find_column(AD_ATTRIBUTES, name))}
    keys = {name: name_key(name).removeprefix("g:").replace(".", "") for name in names}
    free = [name for name in free if name in unsettled and name not in parts]
    exports = [columns for sign, columns in _EXPORTS if any(re.fullmatch(sign, key) for key in keys.values())]
    is_fallback = {name: "default" in key or "adgroup" in key for name, key in keys.items()}
    has_bid = "bid" in parts.values()
    for name in free:
        for part, pattern in (entry for columns in exports for entry in columns.items()):
            if re.fullmatch(pattern, keys[name]) and (part != "bid" or is_fallback[name] or not has_bid):
                parts[name] = part
    doubts = {name: _likeness(name, cells(name), is_export=bool(exports)) for name in free if name not in parts}
    asked = {name: part for name, part in doubts.items() if part and (part != "bid" or "bid" not in parts.values())}
    if asked:
        first = next(iter(asked))
        what = "what an ad bids" if asked[first] == "bid" else "whether an ad runs"
        others = "".join(f". Likewise {flag(name, part)}" for name, part in asked.items() if name != first)
        raise InputError(
            f"{place}: the column {first!r} may decide {what}. If it does, say so with {flag(first, asked[first])}. "
            f"{otherwise(first)}{others}"
        )
    return {name: parts[name] for name in sorted(parts, key=is_fallback.__getitem__)}


def check_fields(rename: Mapping[str, str]) -> None:
    for name in rename:
        if meaning_of(name, rename) == FIELD and find_column(AD_ATTRIBUTES, name):
            raise InputError(
                f"a field cannot be called {name!r}: give it another name, as in {flag(name, 'own_' + name)}"
            )


def _likeness(name: str, column: Column, *, is_export: bool) -> str | None:
    """An export has many settings that are `Enabled` or `Disabled`, so there the values alone raise no doubt."""
    words, cells = name_words(name), filled_column(column).drop_null()
    if pa.types.is_nested(cells.type):
        return None
    values = text_column(cells).drop_null().unique()[: _MOST_STATUSES + 1].to_pylist()
    are_numbers = all(as_number(value) is not None for value in values)
    are_answers = all(as_boolean(value) is not None for value in values)
    statuses = [value for value in values if word_runs(value) is not None]
    is_amount = are_numbers and words in (["stock"], ["inventory"], ["sold"])
    if (polarity := yes_runs(name)) is not None and (statuses or are_answers) and not is_amount:
        return "status" if statuses else "active" if polarity else "paused"
    is_bid = not _BIDS.isdisjoint(words) or name_key(name) in ("costperclick", "priceperclick", "clickprice")
    if is_bid and _NO_BIDS.isdisjoint(words) and (not values or any(re.search(r"\d", value) for value in values)):
        return "bid"
    for part, known in (("starts_at", _STARTS), ("ends_at", _ENDS)):
        if not known.isdisjoint(words) and {"reporting", "report", "sale"}.isdisjoint(words):
            is_named = set(words) <= known | _DATE_WORDS and not {"to", "from", "since"}.issuperset(words)
            if (is_named and not (are_numbers and values)) or (values and holds_times(cells, f"{name} date")):
                return part
    if words[-1:] in (["status"], ["state"]):
        is_owned = words[-1] == "status" and not _OWNERS.isdisjoint(words)
        if statuses or is_owned or (values and are_answers):
            return "status"
    if name_key(name) == "excludeddestination" and values:
        return "status"
    is_full = len(values) <= _MOST_STATUSES and len(statuses) > len(values) / 2
    return "status" if is_full and not is_export and not _TOPICS.issuperset(map(name_key, statuses)) else None
