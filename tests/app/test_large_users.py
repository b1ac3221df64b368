"""Users with large profiles, whose rows are written whole for each change to a history."""

import json

from index.catalog import bulk, tables
from index.catalog.users import UserChange, get_users, write_users
from index.delivery import ledger
from index.sources.staging import Reading, Update
from tests.app.servers import serving
from tests.app.test_events import send
from tests.index.catalog.test_long_write import watch_turns


def test_turns_are_cut_by_the_size_of_the_stored_users(supplied, monkeypatch):
    ids = [f"u{number}" for number in range(12)]
    with serving(supplied[0]) as client:
        workspace = client.front.workspace
        write_users(workspace.database, [UserChange(key, {"text": "x" * 1_000}) for key in ids], create=True)
        monkeypatch.setattr(ledger, "MAX_BULK_BYTES", 3_000)
        monkeypatch.setattr(bulk, "_PART_BYTES", 3_000)
        turns = watch_turns(monkeypatch, workspace.database, tables.users)
        events = [{"type": "interaction", "id": key, "user_id": key, "ad": "posted", "time": 1.7e9} for key in ids]
        assert send(client, *events, events[0]) == (12, 1, [])
        logged = json.dumps([["first", "last"], [1.6e9, 1.8e9]])
        Update(workspace, "events", Reading(stamp="", forced=False)).users("history", [(key, logged) for key in ids])
        assert (max(turns), sum(turns)) == (3, 24)
        with workspace.database.read() as connection:
            assert [user.history for user in get_users(connection, ids).values()] == [["first", "posted", "last"]] * 12
