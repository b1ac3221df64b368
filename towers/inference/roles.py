"""A schema from samples of the ads, the users and the events."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from towers.columns import CellError, conform, id_column, label_column, text_column
from towers.errors import InputError
from towers.inference.keys import AD_ID, USER_ID, could_be_label, find_id, find_label, find_time, named, own_id
from towers.inference.kinds import find_respelling, infer_kind
from towers.inference.leaks import find_leak
from towers.schema import AD_ATTRIBUTES, Field, Role, Schema
from towers.tables.arrays import Column, python_values, spread
from towers.tables.jsonl import records_table
from towers.tables.names import find_column, name_key, vocabulary
from towers.tables.places import notes_of, place_of

_SAMPLE_ROWS = 50_000
_LEARNED_ATTRIBUTES = ("advertiser", "campaign")
_LOOKALIKES = {
    "advertiser": vocabulary("advertiserid advertisername"),
    "campaign": vocabulary("campaignid campaignname"),
    "bid": vocabulary("cpc maxcpc bidamount bidprice cpcbid"),
    "status": vocabulary("active isactive paused ispaused enabled adstatus"),
    "starts_at": vocabulary("start startdate starttime startat"),
    "ends_at": vocabulary("end enddate endtime endat expiresat expiry expires"),
}


@dataclass(frozen=True)
class Inference:
    """`notes` say what was decided, and `warnings` what is probably wrong with the data."""

    schema: Schema
    notes: list[str]
    warnings: list[str]


def infer_schema(
    *,
    ads: pa.Table | None,
    users: pa.Table | None,
    events: pa.Table | None,
    user_id: str | None = None,
    ad_id: str | None = None,
    label: str | None = None,
    time: str | None = None,
    ad_columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Inference:
    """The keys and fields of these samples. `ad_columns` names the events' columns that describe the ad."""
    samples = {"ads": ads, "users": users, "events": events}
    survey = _Survey(notes=[note for table in samples.values() if table is not None for note in notes_of(table)])
    survey.warnings += [
        f"{title}: the table has no rows" for title, table in samples.items() if table is not None and not len(table)
    ]
    ads = None if ads is None else _with_nested_fields(ads)
    survey.set_ignored(ignore, [table for table in (ads, users, events) if table is not None])
    if events is None and ad_columns:
        raise InputError("--ad-columns names columns of the events, so it needs --events")
    usable = None if events is None else survey.without_ignored(events, keep=(user_id, ad_id, label, time))
    user_id = find_id(USER_ID, user_id, users, usable, "the users")
    ad_id = find_id(AD_ID, ad_id, ads, usable, "the ads")
    if usable is not None:
        label, time = find_label(usable, label), find_time(usable, time)
    survey.keys = [key for key in (user_id, ad_id, label, time) if key]
    if len(set(map(name_key, survey.keys))) < len(survey.keys):
        raise InputError(f"--user-id, --ad-id, --label and --time need a column each, not {', '.join(survey.keys)}")
    known = [id_column(table[own_id(table, ad_id)]) for table in (ads, events) if table is not None]
    survey.ad_ids = text_column(pa.chunked_array(known, pa.string())).unique()

    if users is not None:
        survey.add_all(users.drop_columns(own_id(users, user_id)), "user", "users")
    if ads is not None:
        survey.add_ads(ads.drop_columns(own_id(ads, ad_id)), "ads")
    if events is not None and usable is not None:
        of_ads = [named(events.column_names, name, "--ad-columns", "the events") for name in ad_columns]
        others = [name for name in events.column_names if name not in survey.keys]
        survey.add_ads(events.select([name for name in others if name in of_ads]), "events")
        context = events.select([name for name in others if name not in of_ads])
        survey.add_all(context, "context", "events", _labels(events, label, "events") if label else None)
        survey.check_log(usable, label, time)
        survey.check_join(events, ads, ad_id, "ads")
        survey.check_join(events, users, user_id, "users")
    fields = sorted(survey.fields, key=lambda field: ("ads", "users", "events").index(survey.homes[field.name]))
    for title, table in samples.items():
        if table is not None:
            own = tuple(field for field in fields if survey.homes[field.name] == title and field.type == "numeric")
            checked = Schema(user_id, ad_id, time=time if title == "events" else None, fields=own)
            conform(table, checked, source=title, warn=survey.warnings.append)
    return Inference(Schema(user_id, ad_id, label, time, tuple(fields)), survey.notes, survey.warnings)


def infer_flat(table: pa.Table, *, label: str, ignore: Sequence[str] = ()) -> Inference:
    """The fields of one flat click table, such as Criteo or Avazu. All are `context`, ids too; none is a history."""
    survey = _Survey(notes=notes_of(table))
    label = named(table.column_names, label, "--label", "the rows")
    survey.set_ignored(ignore, [table])
    survey.add_all(table.drop_columns(label), "context", "rows", _labels(table, label, "rows"))
    schema = Schema(label=label, fields=tuple(survey.fields))
    if not schema.with_role("context"):
        raise InputError(" ".join(["no column is left to learn from.", *survey.notes, *survey.warnings]))
    numeric = Schema(fields=tuple(field for field in schema.fields if field.type == "numeric"))
    conform(table, numeric, source="rows", warn=survey.warnings.append)
    return Inference(schema, survey.notes, survey.warnings)


@dataclass
class _Survey:
    """The fields found so far. A name belongs to the first table that brings it."""

    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    homes: dict[str, str] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)
    ignored: Sequence[str] = ()
    ad_ids: pa.Array | None = None

    def set_ignored(self, ignore: Sequence[str], tables: list[pa.Table]) -> None:
        names = list(dict.fromkeys(name for table in tables for name in table.column_names))
        self.ignored = [named(names, name, "--ignore", "the tables") for name in ignore]

    def without_ignored(self, table: pa.Table, keep: Sequence[str | None]) -> pa.Table:
        ignored = [name for name in self.ignored if not find_column([key for key in keep if key], name)]
        return table.select([name for name in table.column_names if not find_column(ignored, name)])

    def add_ads(self, table: pa.Table, title: str) -> None:
        for name in table.column_names:
            attribute = find_column(AD_ATTRIBUTES, name)
            if attribute is None or find_column(self.ignored, name):
                self._add(table[name], name, "ad", title, None)
            elif attribute in _LEARNED_ATTRIBUTES and self._is_free(attribute, title):
                self._keep(Field(attribute, "categorical", "ad"), title)
                if doubt := find_respelling(text_column(table[name]).drop_null()):
                    self.warnings.append(f"{title}: {name} {doubt}")
        for attribute, names in _LOOKALIKES.items():
            alike = [name for name in table.column_names if name_key(name) in names]
            if alike and not find_column(table.column_names, attribute):
                told = self.notes if attribute in _LEARNED_ATTRIBUTES else self.warnings
                told.append(f"{title}: {alike[0]} is an ordinary field; only a column named {attribute} acts as that")

    def add_all(self, table: pa.Table, role: Role, title: str, labels: np.ndarray | None = None) -> None:
        for name in table.column_names:
            self._add(table[name], name, role, title, labels)

    def check_log(self, events: pa.Table, label: str | None, time: str | None) -> None:
        if time is None:
            self.notes.append("events: no time was found, so the rows are taken to be in order; --time names one")
        if label is None:
            self.notes.append("events: no label was found, so every event is taken to be a click; --label names one")
            others = [name for name in events.column_names if name not in self.keys]
            if binary := [name for name in others if could_be_label(events[name])]:
                self.warnings.append(f"events: if {' or '.join(binary)} says who clicked, name it with --label")
        elif len(events) and not label_column(events[label]).any():
            self.warnings.append(f"events: none of the {len(events):,} rows that were sampled is a click by {label}")

    def check_join(self, events: pa.Table, owners: pa.Table | None, key: str, title: str) -> None:
        if owners is not None and len(owners) and len(events):
            used, known = id_column(events[key]), id_column(owners[own_id(owners, key)])
            if set(used.unique().to_pylist()).isdisjoint(known.drop_null().to_pylist()):
                self.warnings.append(
                    f"events: no {key} in the rows that were sampled is among the {title}; ids must be spelled alike, "
                    f"and the events have {used[0].as_py()!r} where the {title} have {known[0].as_py()!r}"
                )

    def _add(self, column: Column, name: str, role: Role, title: str, labels: np.ndarray | None) -> None:
        if not self._is_free(name, title):
            return
        column = spread(column, _SAMPLE_ROWS)
        kind = infer_kind(column, name, None if role == "ad" else self.ad_ids, in_log=title not in ("ads", "users"))
        if find_column(self.ignored, name):
            role = "ignore"
        elif labels is not None and (leak := find_leak(column, spread(labels, _SAMPLE_ROWS))):
            role = "ignore"
            self.warnings.append(f"{title}: {name} gives the label away, so it is ignored: {leak}")
        elif kind.unfit:
            role = "ignore" if role == "context" else "rules_only"
            fate = "it is ignored" if role == "ignore" else "rules can test it, but models do not learn from it"
            self.notes.append(f"{title}: {name} {kind.unfit}, so {fate}")
        elif kind.doubt and len(column):
            self.warnings.append(f"{title}: {name} {kind.doubt}")
        self._keep(Field(name, kind.type, role, kind.separator), title)

    def _keep(self, field: Field, title: str) -> None:
        self.fields.append(field)
        self.homes[field.name] = title

    def _is_free(self, name: str, title: str) -> bool:
        if find_column(self.keys, name):
            self.notes.append(f"{title}: {name} has the name of one of the events' keys, so it is not a field")
            return False
        if (taken := find_column(list(self.homes), name)) is None:
            return True
        home = self.homes[taken]
        if home == title:
            raise InputError(f"{title}: the columns {taken!r} and {name!r} differ only in spelling: rename one")
        if title == "events":
            self.notes.append(f"events: {name} is also a column of the {home}, and is taken as theirs")
        elif not find_column(self.ignored, name):
            self.warnings.append(
                f"{title}: {name} is also a column of the {home}. Filters can test the ads', but models learn only "
                "from the users': rename one to have both"
            )
        return False


def _labels(table: pa.Table, label: str, title: str) -> np.ndarray:
    try:
        return label_column(table[label])
    except CellError as error:
        raise InputError(
            f"{place_of(table, error.row, title)}, column {label}: {error}. If another column is the label, use --label"
        ) from None


def _with_nested_fields(ads: pa.Table) -> pa.Table:
    """With a column for each key of the ads' `fields` objects."""
    if (name := find_column(ads.column_names, "fields")) is None:
        return ads
    objects = []
    for row, cell in enumerate(python_values(ads[name])):
        try:
            objects.append(dict(json.loads(cell) if isinstance(cell, str) else cell or {}))
        except (ValueError, TypeError):
            raise InputError(f"{place_of(ads, row, 'ads')}, column {name}: {cell!r:.60} is not a JSON object") from None
    nested, flat = records_table(objects), ads.drop_columns(name)
    for key in nested.column_names:
        if key not in flat.column_names:
            flat = flat.append_column(key, nested[key])
    return flat
