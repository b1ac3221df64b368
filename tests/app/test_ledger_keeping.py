"""The ledger through an erasure, a backup and a restore."""

import json
import shutil
import time

import pytest

from app.backup import back_up
from app.cli import main
from app.restore import restore
from index.catalog import tables
from index.delivery.archive import archive, due_batches, exported
from index.delivery.totals import fold
from tests.app.servers import ok, serving
from tests.app.test_events import FIRST_PRICE, events_of, own_ads, recommend, rows, send
from tests.workspaces import ignore, opened
from towers.progress import silent


def move_events_to_the_store(workspace):
    fold(workspace.database)
    archive(workspace.database, workspace.event_files, due_batches(workspace.database, time.time() + 7_200))
    assert workspace.event_files.names()


def kept(root):
    with opened(root) as workspace:
        return list(exported(workspace.database, workspace.event_files))


def test_an_erased_users_events_stay_counted_and_lose_their_user(trained, capsys):
    user, fields = "someone-to-erase", {"country": "a-telling-value"}
    with serving(trained) as client:
        ads = recommend(client, user=user, unread="left out", **fields)
        send(client, *events_of("click", ads[:3]), *events_of("click", recommend(client, country="DE")[:1]))
        for country in ("a-telling-value", "DE"):
            ok(client.patch(f"/admin/users/{user}", json={"country": country}))
        move_events_to_the_store(client.front.workspace)
        send(client, *events_of("click", ads[3:5]))
        assert [(one["user_id"], one["fields"]) for one in kept(trained)].count((user, fields)) == 5
        with client.front.workspace.database.read() as connection:
            key = connection.execute(tables.viewers.select().where(tables.viewers.c.id == user)).one().key
        before = rows(client)
        ok(client.delete(f"/admin/users/{user}"))
        assert rows(client) == before
        assert send(client, *events_of("click", ads)) == (5, 5, [])
        assert client.get(f"/admin/users/{user}").status_code == 404
    with pytest.raises(SystemExit):
        main(["events", "export", str(trained)])
    events = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(one["user_id"], one["fields"]) for one in events if one["user_id"] or one["fields"]] == [
        ("u5", {"country": "DE"})
    ]
    assert len(events) == 11
    stored = b"".join(path.read_bytes() for path in trained.rglob("*") if path.is_file())
    assert not any(secret in stored for secret in (user.encode(), b"a-telling-value", key))


def test_a_restore_keeps_newer_spend_and_what_stops_duplicates(trained, tmp_path, monkeypatch):
    with serving(trained, delivery=FIRST_PRICE) as client:
        own_ads(client, "c", 4)
        ok(client.put("/admin/campaigns/c", json={"total_budget": 1}))
        clicks = events_of("click", recommend(client, "c"))
        send(client, clicks[0])
        move_events_to_the_store(client.front.workspace)
        back_up(trained, tmp_path / "backup", silent, ignore)
        send(client, *clicks[1:3])
        ok(client.delete("/admin/users/u5"))
        before = rows(client)
    assert "spend (1)" in restore(tmp_path / "backup", trained, silent, ignore)
    with serving(trained) as client:
        assert (rows(client), recommend(client, "c"), send(client, *clicks)) == (before, [], (1, 3, []))
        assert ok(client.get("/admin/campaigns/c"))["spent_total"] == rows(client)[0]["spend"] == 1
    assert [one["user_id"] for one in kept(trained)] == [None] * 4

    for name in ("ADFRAME_DATABASE_URL", "ADFRAME_STORE_URL"):  # a fleet's backup restores to one machine too
        monkeypatch.delenv(name, raising=False)
    restore(tmp_path / "backup", tmp_path / "new", silent, ignore)
    assert [one["user_id"] for one in kept(tmp_path / "new")] == ["u5"]
    with serving(tmp_path / "new") as client:
        assert send(client, *clicks[:2]) == (1, 1, [])


def test_a_restore_over_a_lost_catalogue_counts_the_later_files_events_once(trained, tmp_path):
    with serving(trained, delivery=FIRST_PRICE) as client:
        if client.front.workspace.database.remote:
            pytest.skip("the catalogue is not a file")
        own_ads(client, "c", 6)
        ok(client.put("/admin/campaigns/c", json={"total_budget": 1.8}))
        ads = recommend(client, "c")
        clicks, shown = events_of("click", ads), events_of("impression", ads)
        bought = [{"type": "conversion", "token": ads[0]["token"], "id": order, "value": 5} for order in "xy"]
        organic = {"type": "interaction", "id": "z", "user_id": "u5", "ad": "a3"}
        send(client, clicks[0], shown[1], bought[0])
        back_up(trained, tmp_path / "backup", silent, ignore)
        for later in ([clicks[1], shown[0] | {"position": 7}], [clicks[2], bought[1], organic], [shown[2], clicks[3]]):
            send(client, *later)
            ok(client.patch("/admin/users/u5", json={"note": str(later)}))
            move_events_to_the_store(client.front.workspace)
        before = rows(client, by="ad,position,hour")
    events = kept(trained)
    (trained / "events/2020-01-01T00_000000000900_000000000901.parquet").write_text("damaged")
    for path in trained.glob("catalog.db*"):
        path.unlink()
    for _ in range(2):
        restore(tmp_path / "backup", trained, silent, ignore)
        assert kept(trained) == events
    with serving(trained) as client:
        assert rows(client, by="ad,position,hour") == before
        assert send(client, *clicks[:4], *shown[:3], *bought, organic) == (0, 10, [])
        assert send(client, *clicks[4:]) == (2, 0, [])
        assert ok(client.get("/admin/campaigns/c"))["spent_total"] == rows(client)[0]["spend"] == 1.8
        assert len(kept(trained)) == len(events) + 2
        move_events_to_the_store(client.front.workspace)
        ok(client.delete("/admin/users/u5"))
    assert [one["user_id"] for one in kept(trained)] == [None] * (len(events) + 2)


def test_a_restore_sets_aside_the_event_files_of_another_workspace(trained, tmp_path):
    other = shutil.copytree(trained, tmp_path / "other")
    with opened(other) as workspace, workspace.database.write() as connection:
        if workspace.database.remote:
            pytest.skip("the two would share a catalogue")
        connection.execute(tables.ledger.update().values(token_key="ab" * 32))
    for root, files in ((trained, 1), (other, 2)):
        with serving(root) as client:
            for _ in range(files):
                send(client, *events_of("click", recommend(client)))
                move_events_to_the_store(client.front.workspace)
    back_up(trained, tmp_path / "backup", silent, ignore)
    restore(tmp_path / "backup", other, silent, ignore)
    assert kept(other) == kept(trained)
    assert len(list((other / "replaced/events").iterdir())) == 2
