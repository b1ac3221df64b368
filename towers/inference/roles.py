"""A schema from samples of the ads, the users, the events and the interactions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from towers.columns import CellError, conform, id_column, label_column, text_column
from towers.errors import InputError
from towers.inference.interactions import check_times, keys_alone, own_keys
from towers.inference.keys import (
    AD_ID,
    USER_ID,
    check_no_label,
    could_be_label,
    find_id,
    find_label,
    find_time,
    named,
    names_a_label,
    own_id,
)
from towers.inference.kinds import find_respelling, infer_kind
from towers.inference.late import late_start
from towers.inference.leaks import find_leak
from towers.schema import AD_ATTRIBUTES, Field, Role, Schema
from towers.tables.arrays import Column, python_values, spread
from towers.tables.jsonl import records_table
from towers.tables.names import find_column, name_key, vocabulary
from towers.tables.places import notes_of, place_of

_SAMPLE_ROWS = 50_000
_LOGS = ("events", "interactions")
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
    interaction_columns: Mapping[str, str] = field(default_factory=dict)  # the keys that the interactions rename


def infer_schema(
    *,
    ads: pa.Table | None,
    users: pa.Table | None,
    events: pa.Table | None,
    interactions: pa.Table | None = None,
    user_id: str | None = None,
    ad_id: str | None = None,
    label: str | None = None,
    time: str | None = None,
    interaction_columns: Mapping[str, str] | None = None,
    ad_columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Inference:
    """The keys and fields of these samples. `ad_columns` names the logs' columns that describe the ad."""
    given = {"ads": ads, "users": users, "events": events, "interactions": interactions}
    samples = {title: table for title, table in given.items() if table is not None}
    logs = {title: table for title, table in samples.items() if title in _LOGS}
    survey = _Survey(notes=[note for table in samples.values() for note in notes_of(table)])
    survey.warnings += [f"{title}: the table has no rows" for title, table in samples.items() if not len(table)]
    ads = None if ads is None else _with_nested_fields(ads)
    survey.set_ignored(ignore, [table for table in (ads, users, *logs.values()) if table is not None])
    if ad_columns and not logs:
        raise InputError("--ad-columns names columns of a log, so it needs --events or --interactions")
    asked, spelled = {"user_id": user_id, "ad_id": ad_id, "label": label, "time": time}, interaction_columns or {}
    usable = {title: survey.without_ignored(log, [*asked.values(), *spelled.values()]) for title, log in logs.items()}
    keys, own = _find_keys(ads, users, usable, asked, spelled)
    survey.keys = _key_names(keys)
    known = [id_column(log[own[title].ad_id]) for title, log in logs.items()]
    known += [] if ads is None else [id_column(ads[own_id(ads, keys.ad_id)])]
    survey.ad_ids = text_column(pa.chunked_array(known, pa.string())).unique()

    if users is not None:
        survey.add_all(users.drop_columns(own_id(users, keys.user_id)), "user", "users")
    if ads is not None:
        survey.add_ads(ads.drop_columns(own_id(ads, keys.ad_id)), "ads")
    logged = [name for log in logs.values() for name in log.column_names]
    of_ads = [named(logged, name, "--ad-columns", f"the {' and the '.join(logs)}") for name in ad_columns]
    for title, log in logs.items():
        others = log.drop_columns(_key_names(own[title]))
        survey.add_ads(others.select([name for name in others.column_names if find_column(of_ads, name)]), title)
        context = others.select([name for name in others.column_names if not find_column(of_ads, name)])
        if title == "events":
            survey.add_all(context, "context", title, _labels(log, keys.label, title) if keys.label else None)
            survey.check_events(usable[title], keys.label)
        else:
            survey.add_interactions(context, keys.label, alone=events is None)
        survey.check_log(usable[title], own[title].time, title)
        survey.check_join(log[own[title].ad_id], ads, keys.ad_id, title, "ads")
        survey.check_join(log[own[title].user_id], users, keys.user_id, title, "users")
    fields = sorted(survey.fields, key=lambda field: list(given).index(survey.homes[field.name]))
    for title, table in samples.items():
        numeric = tuple(field for field in fields if survey.homes[field.name] == title and field.type == "numeric")
        checked = replace(own.get(title, replace(keys, time=None)), label=None, fields=numeric)
        conform(table, checked, source=title, warn=survey.warnings.append)
    names = {key: getattr(own.get("interactions", keys), key) for key in ("user_id", "ad_id", "time")}
    renamed = {key: name for key, name in names.items() if name and name_key(name) != name_key(getattr(keys, key))}
    return Inference(replace(keys, fields=tuple(fields)), survey.notes, survey.warnings, renamed)


def _find_keys(
    ads: pa.Table | None,
    users: pa.Table | None,
    logs: Mapping[str, pa.Table],
    asked: Mapping[str, str | None],
    spelled: Mapping[str, str],
) -> tuple[Schema, dict[str, Schema]]:
    """The workspace's keys, and each log's names for them."""
    events, interactions = logs.get("events"), logs.get("interactions")
    if events is None and interactions is not None:
        keys = keys_alone(interactions, ads, users, asked, spelled)
    else:
        keys = Schema(
            find_id(USER_ID, asked["user_id"], users, events, "the users"),
            find_id(AD_ID, asked["ad_id"], ads, events, "the ads"),
            asked["label"] if events is None else find_label(events, asked["label"]),
            asked["time"] if events is None else find_time(events, asked["time"]),
        )
    if len(set(map(name_key, names := _key_names(keys)))) < len(names):
        raise InputError(f"--user-id, --ad-id, --label and --time need a column each, not {', '.join(names)}")
    if interactions is None:
        return keys, dict.fromkeys(logs, keys)
    taken = [name for table in (ads, users, events) if table is not None for name in table.column_names]
    own = own_keys(interactions, keys, spelled, taken)
    if events is not None:
        check_times(events, keys.time, interactions, own.time)
    return keys, dict.fromkeys(logs, keys) | {"interactions": own}


def _key_names(keys: Schema) -> list[str]:
    return [name for name in (keys.user_id, keys.ad_id, keys.label, keys.time) if name]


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
    attributes: list[str] = field(default_factory=list)  # the parts of the ad record that a table gives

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
            elif attribute not in _LEARNED_ATTRIBUTES:
                self.attributes.append(attribute)
            elif self._is_free(attribute, title):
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

    def add_interactions(self, table: pa.Table, label: str | None, *, alone: bool) -> None:
        """Beside events they bring no field: a column that no impression has would only tell the two sources apart."""
        title = "interactions"
        named_so = [name for name in table.column_names if names_a_label(name, label)]
        labels = [name for name in named_so if not find_column([*self.ignored, *self.homes], name)]
        check_no_label(table, labels, title)
        self.notes += [f"{title}: {name} is ignored, since every interaction counts as a click" for name in labels]
        others = table.drop_columns(labels)
        if alone:
            self.add_all(others, "context", title)
            usable = self.without_ignored(others, keep=())
            if binary := [name for name in usable.column_names if could_be_label(usable[name])]:
                self.warnings.append(f"{title}: if {' or '.join(binary)} says who clicked, use --events and --label")
            return
        own = [name for name in others.column_names if not find_column([*self.keys, *self.homes], name)]
        for name in own:
            if not find_column(AD_ATTRIBUTES, name):  # to ignore one of these would take it from the ads too
                self._keep(Field(name, "categorical", "ignore"), title)
        if own:
            self.notes.append(f"{title}: the columns that the events lack are ignored: {', '.join(own)}")

    def check_log(self, log: pa.Table, time: str | None, title: str) -> None:
        if time is None:
            self.notes.append(f"{title}: no time was found, so the rows are taken to be in order; --time names one")
        for name in log.column_names:
            if place := late_start(log, name, title):
                self.notes.append(f"{title}: {name} first appears at {place}, and is missing in the rows before")

    def check_events(self, events: pa.Table, label: str | None) -> None:
        if label is None:
            self.notes.append("events: no label was found, so every event is taken to be a click; --label names one")
            others = [name for name in events.column_names if name not in self.keys]
            if binary := [name for name in others if could_be_label(events[name])]:
                self.warnings.append(f"events: if {' or '.join(binary)} says who clicked, name it with --label")
        elif len(events) and not label_column(events[label]).any():
            self.warnings.append(f"events: none of the {len(events):,} rows that were sampled is a click by {label}")

    def check_join(self, ids: Column, owners: pa.Table | None, key: str, log: str, title: str) -> None:
        if owners is not None and len(owners) and len(ids):
            used, known = id_column(ids), id_column(owners[own_id(owners, key)])
            if set(used.unique().to_pylist()).isdisjoint(known.drop_null().to_pylist()):
                self.warnings.append(
                    f"{log}: no {key} in the rows that were sampled is among the {title}; ids must be spelled alike, "
                    f"and the {log} have {used[0].as_py()!r} where the {title} have {known[0].as_py()!r}"
                )

    def _add(self, column: Column, name: str, role: Role, title: str, labels: np.ndarray | None) -> None:
        if not self._is_free(name, title):
            return
        if title in _LOGS and find_column(["bid", *self.attributes], name) and not find_column(self.ignored, name):
            self.notes.append(f"{title}: {name} is a part of the ad record, so models do not learn from it")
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
        if title in _LOGS:
            self.notes.append(f"{title}: {name} is also a column of the {home}, and is taken as theirs")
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
        advice = "If another column is the label, use --label"
        if title == "events":
            advice += "; organic events, which have no label, belong in --interactions"
        raise InputError(f"{place_of(table, error.row, title)}, column {label}: {error}. {advice}") from None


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
