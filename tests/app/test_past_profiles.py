"""Training sees each recorded event with the profile that it was served with."""

import time

import sqlalchemy as sa

from index.catalog import tables
from index.delivery.archive import expire
from index.sources.log import load_log
from index.sources.sync import sync_sources
from tests.app.servers import ok, serving
from tests.app.test_events import events_of, recommend, rows, send
from tests.app.test_ledger_keeping import kept, move_events_to_the_store
from tests.workspaces import ignore
from towers.log import RECORDED_AT
from towers.log.clicks import Joiner
from towers.progress import silent

AT_ONCE = {"click_wait_seconds": 0}


def click(client, user, number, ads=None, **fields):
    """The number goes into the position, by which `learned` knows the event."""
    (clicked,) = events_of("click", (ads or recommend(client, user=user, **fields))[:1])
    assert send(client, clicked | {"position": number}, clicked | {"type": "impression", "position": number})[0] == 2


def learned(workspace, **span):
    """The country and age of each recorded event, by its number. An interaction's is 0."""
    joiner, found = Joiner(load_log(workspace, warn=ignore, **span)), {}
    for part in (*joiner.events(), *joiner.interactions()):
        if RECORDED_AT in part.table.column_names:
            for row in joiner.user_columns(part.table).to_pylist():
                found[int(row["position"] or 0)] = (row["country"], row["age"])
    return found


def give_profile(workspace, line, stage=False):
    path = workspace.root / "data/users.csv"
    others = [own for own in path.read_text().splitlines() if not own.startswith("u5,")]
    path.write_text("\n".join([*others, line, ""]))
    sync_sources(workspace, force=True, progress=silent, warn=ignore, stage=stage)


def test_events_keep_the_profile_that_they_were_served_with(trained):
    with serving(trained, delivery=AT_ONCE, sources={"users": str(trained / "data/users.csv")}) as client:
        workspace = client.front.workspace
        give_profile(workspace, "u5,DE,30")
        with workspace.database.read() as connection:  # no events flow yet
            assert not connection.scalar(sa.select(sa.func.count()).select_from(tables.batches))
        click(client, "u5", 1)
        click(client, "u5", 2, country="US")
        ok(client.patch("/admin/users/u5", json={"country": "FR"}))
        click(client, "u5", 3)
        send(client, {"type": "interaction", "id": "order", "user_id": "u5", "ad": "a3"})
        ok(client.put("/admin/users/u5", json={"age": 31}))
        click(client, "u5", 4)
        move_events_to_the_store(workspace)
        ok(client.post("/admin/users", json={"users": [{"user_id": "u5", "country": "ES", "age": None}]}))
        click(client, "u5", 5)
        late, first = recommend(client), recommend(client, user="new")
        time.sleep(1.05 - time.time() % 1)
        until = int(time.time())
        ok(client.put("/admin/users/new", json={"country": "IT", "age": 50}))
        give_profile(workspace, "u5,GB,40")
        click(client, "u5", 6, late)
        click(client, "new", 7, first)
        click(client, "u5", 8)
        click(client, "new", 9)
        expected = {0: ("FR", 30), 1: ("DE", 30), 2: ("US", 30), 3: ("FR", 30), 4: (None, 31), 5: ("ES", None)}
        expected |= {6: ("ES", None), 7: (None, None)}
        assert learned(workspace, until=until) == expected
        expected |= {8: ("GB", 40), 9: ("IT", 50)}
        assert learned(workspace) == expected

        give_profile(workspace, "u5,PL,41", stage=True)
        assert learned(workspace) == expected
        give_profile(workspace, "u5,PL,41")
        assert learned(workspace) == expected
        assert [(row["impressions"], row["clicks"]) for row in rows(client)] == [(9, 9)]
        assert len(kept(trained)) == 19

        ok(client.delete("/admin/users/u5"))
        ok(client.put("/admin/users/u5", json={"country": "DE"}))
        assert learned(workspace) == {7: (None, None), 9: ("IT", 50)}
        with workspace.database.read() as connection:
            assert connection.scalars(sa.select(tables.viewers.c.id)).all() == ["new"]

        move_events_to_the_store(workspace)
        expire(workspace.event_files, time.time() + 7_200)
        ok(client.patch("/admin/users/new", json={"age": 51}))  # the log now holds only this
        assert learned(workspace) == {}
