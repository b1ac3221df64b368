"""A stored history, and how posted events and the logs change it.

It is JSON: the ads, oldest first, and their times. Once an event has been posted, a third list has 1 for each entry
that came that way. A log need not know of those, so reading one keeps them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from pydantic_core import from_json, to_json

History = tuple[Sequence[str], Sequence[float | None]]
Span = tuple[float, float]
Entry = tuple[str, float | None]
Posted = tuple[str, float]
_SAME_CLICK_SECONDS = 60  # a log and the service each note their own time of one click


def read_history(text: str | None) -> tuple[list[str], list[Any]]:
    ads, times, *_ = from_json(text) if text else ([], [])
    return ads, times


def with_posted(text: str | None, posted: Iterable[Posted], length: int) -> str:
    """Each ad goes where its time puts it, since events may come out of order."""
    return _inserted(*_columns(text), posted, length)


def with_log(text: str | None, log: History, length: int, rotated: Sequence[Span]) -> str:
    """`rotated` are spans of time that one of the logs no longer covers."""
    stored = list(zip(*_columns(text), strict=True))
    posted = [(ad, time) for ad, time, mark in stored if mark]
    others = [(ad, time) for ad, time, mark in stored if not mark]
    entries = _spliced(others, list(zip(*log, strict=True)), rotated)
    for entry in _also_posted(log, posted):
        entries.remove(entry)
    ads, times = [ad for ad, _ in entries], [time for _, time in entries]
    if posted:
        return _inserted(ads, times, [0] * len(ads), posted, length)
    return to_json([ads[-length:], times[-length:]]).decode()


def _columns(text: str | None) -> tuple[list[str], list[Any], list[int]]:
    ads, times, *marks = from_json(text) if text else ([], [])
    return ads, times or [None] * len(ads), marks[0] if marks else [0] * len(ads)


def _inserted(ads: list[str], times: list[Any], marks: list[int], posted: Iterable[Posted], length: int) -> str:
    """Newest first, so that one pass back through the history places them all."""
    place = len(ads)
    for ad, time in reversed(sorted(posted, key=itemgetter(1))[-length:]):
        while place and (times[place - 1] or 0) > time:
            place -= 1
        ads.insert(place, ad)
        times.insert(place, time)
        marks.insert(place, 1)
    return to_json([ads[-length:], times[-length:], marks[-length:]]).decode()


def _spliced(stored: Sequence[Entry], covered: list[Entry], rotated: Sequence[Span]) -> list[Entry]:
    """The log speaks for the span of time that it covers. Stored entries before and after that span stay.

    So do those within it that may have come from the part of one log that was rotated away, while the other was not.
    """
    times = [time for _, time in covered if time is not None]
    timed = [(ad, time) for ad, time in stored if time is not None] if times else []
    first, last = min(times, default=0), max(times, default=0)
    kept: Counter[Entry] = Counter(
        (ad, time) for ad, time in timed if first <= time <= last and any(start <= time < end for start, end in rotated)
    )
    if kept:
        covered += (kept - Counter(covered)).elements()
        covered.sort(key=lambda entry: -math.inf if entry[1] is None else entry[1])
    return [*(entry for entry in timed if entry[1] < first), *covered, *(entry for entry in timed if entry[1] > last)]


def _also_posted(log: History, posted: Sequence[Posted]) -> list[Entry]:
    """For each posted entry, at most one of the log's that is the same click."""
    if not posted:
        return []
    logged: dict[str, list[float]] = defaultdict(list)
    for ad, time in zip(*log, strict=True):
        if time is not None:
            logged[ad].append(time)
    found: list[Entry] = []
    for ad, posted_at in posted:
        distance, nearest = min(((abs(time - posted_at), time) for time in logged[ad]), default=(math.inf, 0.0))
        if distance <= _SAME_CLICK_SECONDS:
            logged[ad].remove(nearest)
            found.append((ad, nearest))
    return found
