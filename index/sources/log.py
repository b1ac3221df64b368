"""The events, and the log that training reads."""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from index.ad_tables import STORED, field_table, record_columns, stored_table
from index.catalog.ads import all_ads
from index.catalog.users import all_users, erased_ids
from index.workspace import Workspace
from towers.columns import conform
from towers.errors import InputError
from towers.log import Log
from towers.tables import read_batches
from towers.tables.places import notes_of


def read_conformed(
    workspace: Workspace, source: str, required: list[str | None], warn: Callable[[str], None]
) -> Iterator[pa.Table]:
    """A source in parts, under the workspace's column names and types, without the erased users."""
    schema, options, place = workspace.schema, workspace.config.read, workspace.locate(source)
    erased = pa.array(erased_ids(workspace.database), pa.string())
    for batch in read_batches(place, options):
        for note in notes_of(batch):
            warn(note)
        table = conform(batch, schema, source=place, options=options, warn=warn)
        for name in required:
            if name and name not in table.column_names:
                raise InputError(f"{place} has no column {name!r}; it has {', '.join(batch.column_names)}")
        if len(erased) and schema.user_id in table.column_names:
            table = table.filter(pc.invert(pc.is_in(table[schema.user_id], erased)))
        yield table


def read_events(workspace: Workspace, warn: Callable[[str], None]) -> Iterator[pa.Table]:
    source, schema = workspace.config.sources.events, workspace.schema
    if source is None:
        raise InputError("this workspace has no events to learn from: name them as sources.events in adframe.toml")
    return read_conformed(workspace, source, [schema.ad_id, schema.label, schema.time], warn)


def load_log(
    workspace: Workspace, *, since: float | None = None, until: float | None = None, warn: Callable[[str], None]
) -> Log:
    """The catalogue's ads and users, with the events from `since` up to, not including, `until`."""
    schema = workspace.schema
    read_events(workspace, warn)  # so that a workspace with none says so first
    if schema.time is None and (since, until) != (None, None):
        raise InputError("--since and --until need a time column: name it as columns.time in adframe.toml")

    def events() -> Iterator[pa.Table]:
        for table in read_events(workspace, warn):
            if since is not None:
                table = table.filter(pc.field(schema.time) >= since)
            yield table if until is None else table.filter(pc.field(schema.time) < until)

    stored = pa.concat_tables([STORED.empty_table(), *map(stored_table, all_ads(workspace.database))])
    ads = conform(field_table(stored, schema.ad_id), schema, source="the catalogue's ads", warn=warn)
    profiles = {key: user.fields for part in all_users(workspace.database) for key, user in part.items() if user.fields}
    users = None
    if profiles:
        table = pa.table({**record_columns(list(profiles.values())), schema.user_id: list(profiles)})
        users = conform(table, schema, source="the catalogue's users", warn=warn)
    return Log(schema, ads, users, events)
