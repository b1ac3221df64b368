"""How a log tells of its clicks. A column that may do so, and that the user has not explained, stops."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from towers.columns import CellError, filled_column, label_column, number_column, read_column
from towers.errors import InputError
from towers.log.labels import ANY_VALUE, REFUSALS, SHOWINGS, VIEWS, ClickValues, among, names_a_type, words_of
from towers.schema.keys import could_be_label
from towers.schema.kinds import holds_times
from towers.schema.renames import IMPRESSIONS, REPEATS, counting, flag, otherwise
from towers.tables.arrays import Column
from towers.tables.names import find_column, name_key, name_words, names_a_code, vocabulary
from towers.tables.places import place_of

_COUNT = "(n|num|numberof|total|sum|metrics)?({})(count|cnt|num|total|sum)?"
_IMPRESSIONS = re.compile(_COUNT.format(r"impressions?|imps?|impr\.?|impressionen"))
_VIEWS = re.compile(_COUNT.format("views?|shows?|shown|displays?|exposures?|served|pv"))
_CLICKS = re.compile(_COUNT.format("(link)?clicks?|clks?|klicks"))
_CLICK_WORDS = vocabulary("click clicks clicked clk adclick tap klick")
_ACTS = _CLICK_WORDS | vocabulary(
    "purchase purchased buy bought order transaction conversion converted cart addtocart fav favorite like liked "
    "install installed open opened attributed response responded"
)
_OUTCOME_WORDS = _CLICK_WORDS | vocabulary("outcome result response reaction status")
_REPEATS = vocabulary("count cnt n rows events eventcount numevents nevents repeats sampleweight")
_RATINGS = vocabulary("rating ratings stars star overall vote grade relevance score")
_SETTINGS = vocabulary(
    "mobile desktop tablet weekend weekday holiday night new returning logged login member premium subscriber male "
    "female position fold wifi app web hour day month quantity qty age ios android promo discount coupon sale"
)
_METRICS = vocabulary("ctr cvr cpc cpm cpa roas cost spend spent conversions conv revenue interactions clicks reach")
_MOST_TYPES = 50
_WHOLE_LOG = 200_000  # a shorter sample is all of its log


@dataclass(frozen=True)
class Outcome:
    label: str | None
    click_values: tuple[str, ...] = ()
    impressions: str | None = None  # the column that counts them


def find_outcome(
    events: pa.Table, label: str | None, click_values: Sequence[str], free: Sequence[str], rename: Mapping[str, str]
) -> Outcome:
    """`free` are the columns that nothing else explains."""
    free = [name for name in free if name != label and not pa.types.is_nested(events[name].type)]
    if label is None and not click_values:
        label = next((name for name in free if _CLICKS.fullmatch(name_key(name))), None)
        free = [name for name in free if name != label]
    if label is None:
        doubts = {name: advice for name in free if (advice := _advice(events[name], name))}
        if click_values and len(doubts) != 1:
            raise InputError("--click-values lists values of the label: name its column with --label")
        if not click_values and doubts:
            name = min(doubts, key=lambda name: "--click-values" not in doubts[name])
            raise _doubt(name, "may say which rows are clicks, and with no label every row would be one", doubts[name])
        label = next(iter(doubts), None)
    impressions = next(filter(None, (find_column(events.column_names, name) for name in counting(rename))), None)
    if impressions and label is None:
        raise InputError(f"{impressions} is a count, so the events need a label: name it with --label")
    if label and not click_values and _holds_click_times(events[label], label):
        click_values = (ANY_VALUE,)
    impressions = impressions or find_impressions(events, None if click_values else label, free)
    for name in free if label and not impressions else ():
        if name_key(name) in _REPEATS and (number_column(events[name]) > 1).any():
            raise _doubt(name, "may say how often each row happened", flag(name, REPEATS))
    if label and click_values:
        _check_click_values(events, label, click_values)
    if click_values or impressions:
        return Outcome(label, tuple(click_values), impressions)
    for name in free if label else ():
        if among(words := _types(events[name]), SHOWINGS) and among(words, _CLICK_WORDS):
            raise _doubt(name, "gives clicks rows of their own, which are no showings", _advice(events[name], name))
    if label:
        _check_label(events, label)
    return Outcome(label)


def find_impressions(events: pa.Table, label: str | None, free: Sequence[str]) -> str | None:
    """The column that counts each row's impressions. Beside a yes or no, it may as well count earlier ones."""
    counts_clicks = label is not None and (
        (bool(_CLICKS.fullmatch(name_key(label))) and name_key(label) not in ("click", "clk"))
        or bool((number_column(events[label]) > 1).any())
    )
    if not counts_clicks and any(_CLICKS.fullmatch(name_key(name)) for name in free):
        return None
    for pattern in (_IMPRESSIONS, _VIEWS) if counts_clicks else (_IMPRESSIONS,):
        for name in (name for name in free if pattern.fullmatch(name_key(name))):
            numbers = number_column(events[name])
            if counts_clicks and not np.isnan(numbers).all():
                return name
            if (numbers > 1).any():
                advice = flag(name, IMPRESSIONS) + (
                    f", or {flag(name, REPEATS)} if {label} holds for each of them"
                    if label
                    else ", and name the count of clicks with --label"
                )
                raise _doubt(name, "may count each row's impressions", advice)
    return None


def names_a_count(name: str) -> bool:
    return bool(_IMPRESSIONS.fullmatch(name_key(name)))


def is_metric(name: str) -> bool:
    """In a report, these are results of the clicks."""
    return not _METRICS.isdisjoint(name_words(name))


def check_no_showings(log: pa.Table, names: Sequence[str], source: str) -> None:
    """For a log in which every row counts as a click."""
    for name in filter(names_a_type, names):
        if shown := among(_types(log[name]), SHOWINGS):
            place = place_of(log, words_of(log[name]).index(shown[0]).as_py(), source)
            raise InputError(
                f"{place}: the column {name} marks this row as {shown[0]!r}, but every row of this log counts as a "
                f"click. Give it as --events with {_advice(log[name], name)} (columns.label, columns.click_values). "
                + otherwise(name)
            )


def _doubt(name: str, why: str, advice: str | None) -> InputError:
    return InputError(f"events: the column {name!r} {why}. If so, give {advice}. {otherwise(name)}")


def _advice(column: Column, name: str) -> str | None:
    """The flags that make this column the label, if it looks like one."""
    label, words, types = f'--label "{name}"', set(name_words(name)), _types(column)
    if _holds_click_times(column, name):
        return label if words & _ACTS and not ClickValues([ANY_VALUE]).marks(column).all() else None
    if could_be_label(column):
        return (
            None if words & _SETTINGS or (names_a_code(name) and not (names_a_type(name) or words & _ACTS)) else label
        )
    if words & _RATINGS and words <= _RATINGS | {"user", "review", "value", "given"}:
        numbers = number_column(column)
        if len(numbers := np.unique(numbers[~np.isnan(numbers)])) > 1:
            return f'{label} --click-values ">={4 if 4 <= numbers[-1] <= 5 else np.median(numbers):g}"'
    acts, shown = among(types, _ACTS), among(types, SHOWINGS | VIEWS | REFUSALS)
    is_named = names_a_type(name) or words <= _OUTCOME_WORDS
    if (acts and shown) or (is_named and shown) or (len(types) > 1 and (is_named or among(types, _CLICK_WORDS))):
        return f"{label} --click-values {shlex.quote(','.join(acts) or 'VALUE,..')} (it has {', '.join(types[:10])})"
    return None


def _types(column: Column) -> list[str]:
    """The column's values, if they are few."""
    cells = filled_column(column)
    if pa.types.is_nested(cells.type) or len(distinct := cells.unique()) > _MOST_TYPES:
        return []
    return sorted(words_of(distinct).drop_null().unique().to_pylist())


def _holds_click_times(column: Column, name: str) -> bool:
    cells = filled_column(column)
    if pa.types.is_nested(cells.type):
        return False
    times = cells.filter(pa.array(~np.isin(number_column(cells), (0, -1)))).drop_null()
    return bool(len(times)) and holds_times(times, name)


def _check_label(events: pa.Table, label: str) -> None:
    try:
        label_column(events[label])
    except CellError as error:
        has = f" (it has {', '.join(types[:10])})" if (types := _types(events[label])) else ""
        raise InputError(
            f"{place_of(events, error.row, 'events')}, column {label}: {error}. Say which values are clicks with "
            f'--click-values, such as click,purchase or ">=4"{has}. If it counts clicks, name the count of impressions '
            f"with {flag('COLUMN', IMPRESSIONS)}. If another column is the label, use --label; organic events, which "
            "have no label, belong in --interactions"
        ) from None


def _check_click_values(events: pa.Table, label: str, click_values: Sequence[str]) -> None:
    clicked = read_column(events, label, ClickValues(click_values).marks, "events")
    if 0 < len(events) < _WHOLE_LOG and not clicked.any():
        has = ", ".join(words_of(events[label]).drop_null().unique()[:10].to_pylist())
        raise InputError(f"--click-values {','.join(click_values)} fits no row of the column {label}, which has {has}")
