"""Imports and sources write in short turns. A refused file takes none, and what others write between them stands."""

import contextlib
import itertools
import threading
import time

import pytest

from index.ads import check_ad
from index.catalog import bulk, tables
from index.catalog.ads import Counts, adopt_vectors, all_ads, write_ads
from index.catalog.database import pages
from index.errors import RejectedError, UnavailableError
from index.sources.ads import import_ads
from index.sources.staging import keep_staged
from index.sources.sync import sync_sources
from tests import workspaces
from tests.index.catalog.test_bulk import intrude
from tests.workspaces import ignore, write_lines
from towers.errors import InputError
from towers.progress import silent

PART = 4
IDS = [f"a{number:02}" for number in range(20)]


def nothing():
    pass


def write_users(path, age):
    return write_lines(path, [{"user_id": f"u{number}", "age": age} for number in range(20)])


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Its source has 20 ads, of which the last two are paused."""
    ads = [{"id": ad_id, "status": "active" if ad_id < "a18" else "paused"} for ad_id in IDS]
    workspaces.create(
        tmp_path, ads=write_lines(tmp_path / "ads.jsonl", ads), users=write_users(tmp_path / "users.jsonl", 30)
    )
    monkeypatch.setattr(bulk, "_PART_ROWS", PART)
    with workspaces.opened(tmp_path, gates={"min_ads": 10}) as workspace:
        yield workspace


def imported(workspace, ads, warn=ignore, prune=False, dry_run=False):
    source = str(write_lines(workspace.root / "import.jsonl", ads))
    return import_ads(workspace, source, prune=prune, dry_run=dry_run, progress=silent, warn=warn)


def synced(workspace, ads, stage=False):
    write_lines(workspace.root / "ads.jsonl", ads)
    sync_sources(workspace, force=False, progress=silent, warn=ignore, stage=stage)


def patch(workspace, *ads, delete=()):
    write_ads(workspace.database, [check_ad(ad, "a test") for ad in ads], delete)


def stored(workspace):
    return {ad.id: ad for page in all_ads(workspace.database) for ad in page}


def rows_of(database, table):
    return {tuple(row) for page in pages(database, table, rows=100) for row in page}


def watch_turns(monkeypatch, database, table):
    """Returns a list that gets, for each turn, how many ids of the table it has changed."""
    write, changed = database.write, []

    @contextlib.contextmanager
    def counted():
        before = rows_of(database, table)
        with write() as connection:
            yield connection
        changed.append(len({row[0] for row in before ^ rows_of(database, table)}))

    monkeypatch.setattr(database, "write", counted)
    return changed


@pytest.mark.parametrize("apply", [imported, synced])
def test_what_others_write_between_the_parts_stands(workspace, monkeypatch, apply):
    def other():
        patch(workspace, *({"id": ad_id, "status": "paused"} for ad_id in ("a00", "a15", "a18")), delete=["a16"])
        patch(workspace, {"id": "a17", "fields": {"own": 1}}, {"id": "a19", "advertiser": "own"})

    intrude(monkeypatch, workspace.database, [nothing, other])
    apply(workspace, [{"id": ad_id, "status": "active", "bid": 2} for ad_id in IDS])
    ads = stored(workspace)
    assert {ad_id: ad.bid for ad_id, ad in ads.items()} == {ad_id: 2 for ad_id in IDS if ad_id != "a16"}
    assert [ad_id for ad_id, ad in ads.items() if ad.status == "paused"] == ["a00", "a15", "a18"]
    assert (ads["a17"].fields, ads["a19"].advertiser) == ('{"own":1}', "own")


def test_a_pause_while_the_file_is_read_stands_until_the_next_import(workspace):
    def progress(stage, done, total):
        if stage == "reading ads":
            patch(workspace, {"id": "a00", "status": "paused"}, delete=["a01"])

    ads = [{"id": ad_id, "status": "active"} for ad_id in IDS[:2]]
    source = str(write_lines(workspace.root / "import.jsonl", ads))
    assert import_ads(workspace, source, prune=False, dry_run=False, progress=progress, warn=ignore) == Counts(0, 0, 2)
    assert stored(workspace)["a00"].status == "paused"
    assert "a01" not in stored(workspace)
    assert imported(workspace, ads) == Counts(created=1, updated=1)


@pytest.mark.parametrize("apply", [imported, synced])
def test_a_delete_that_finds_no_ad_stands_against_the_import_under_way(workspace, monkeypatch, apply):
    patch(workspace, delete=["a15", "before"])
    intrude(monkeypatch, workspace.database, [nothing, lambda: patch(workspace, delete=["a15", "during"])])
    for bid in (2, 3) if apply is synced else (2,):
        apply(workspace, [{"id": ad_id, "status": "active", "bid": bid} for ad_id in [*IDS, "before", "during"]])
        assert set(stored(workspace)) == {*IDS, "before"} - {"a15"}


def test_a_delete_of_an_unknown_id_bars_no_later_ad(workspace):
    assert write_ads(workspace.database, [], ["new"]).counts == Counts()
    assert write_ads(workspace.database, [{"id": "new"}], create=None).counts == Counts(created=1)


def test_an_ad_that_another_writer_sets_against_its_row_keeps_that_change(workspace, monkeypatch):
    intrude(monkeypatch, workspace.database, [nothing, lambda: patch(workspace, {"id": "a10", "starts_at": 9e8})])
    warnings = []
    assert imported(workspace, [{"id": ad_id, "ends_at": 8e8} for ad_id in IDS], warnings.append).updated == 19
    assert [ad.id for ad in stored(workspace).values() if ad.ends_at is None] == ["a10"]
    assert ["'a10'" in warning for warning in warnings] == [True]


def test_a_refused_file_a_dry_run_and_a_file_without_changes_take_no_turn(workspace, monkeypatch):
    patch(workspace, {"id": "a19", "starts_at": 9e8})
    monkeypatch.setattr(workspace.database, "write", None)
    with pytest.raises(InputError, match=r"'a19': ends_at .* is before starts_at"):
        imported(workspace, [{"id": ad_id, "ends_at": 8e8} for ad_id in IDS])
    with pytest.raises(InputError, match="'a19': vector has 1 numbers"):
        imported(workspace, [{"id": ad_id, "vector": [1] if ad_id == "a19" else [1, 2]} for ad_id in IDS])
    with pytest.raises(RejectedError, match="would rewrite 20 of 20"):
        synced(
            workspace,
            [{"id": ad_id, "status": "active" if ad_id < "a18" else "paused", "campaign": "c"} for ad_id in IDS],
        )
    ads = [{"id": "a00", "bid": 2}, {"id": "a01"}, {"id": "new", "vector": [1]}]
    assert imported(workspace, ads, prune=True, dry_run=True) == Counts(created=1, updated=1, unchanged=1, deleted=18)
    assert imported(workspace, [{"id": ad_id} for ad_id in IDS]) == Counts(unchanged=20)


def test_an_import_that_is_cut_short_has_pruned_nothing_and_the_next_completes_it(workspace, monkeypatch):
    def fail():
        raise UnavailableError("the disk is full")

    ads, warnings = [{"id": f"b{number}"} for number in range(10)] + [{"id": "a00"}], []
    intrude(monkeypatch, workspace.database, [nothing, nothing, fail])
    with pytest.raises(UnavailableError):
        imported(workspace, ads, warnings.append, prune=True)
    assert len(stored(workspace)) == 28
    assert ["after 8 ads" in warning for warning in warnings] == [True]
    assert imported(workspace, ads, prune=True) == Counts(created=2, unchanged=9, deleted=19)
    assert set(stored(workspace)) == {ad["id"] for ad in ads}


def test_no_turn_writes_more_than_a_part(workspace, monkeypatch):
    database = workspace.database
    ads, users, staged = (watch_turns(monkeypatch, database, t) for t in (tables.ads, tables.users, tables.staged))
    write_users(workspace.root / "users.jsonl", 100)
    source = [{"id": ad_id, "status": "active", "bid": 2} for ad_id in IDS]
    synced(workspace, source, stage=True)
    keep_staged(database, {})
    synced(workspace, source)
    monkeypatch.setattr(workspace, "vector_model", lambda active: "")
    imported(workspace, [{"id": ad_id, "vector": [1]} for ad_id in IDS])
    adopt_vectors(database, "named")
    assert [(max(turns), sum(turns)) for turns in (ads, users, staged)] == [(PART, 60), (PART, 20), (PART, 84)]


def test_a_small_change_to_large_ads_is_cut_by_their_size(workspace, monkeypatch):
    patch(workspace, *({"id": ad_id, "fields": {"text": "x" * 600}} for ad_id in IDS[:4]))
    monkeypatch.setattr(bulk, "_PART_BYTES", 1_000)
    turns = watch_turns(monkeypatch, workspace.database, tables.ads)
    imported(workspace, [{"id": ad_id} for ad_id in IDS[4:]], prune=True)
    assert turns == [2, 2]


def test_a_job_that_writes_without_end_lets_another_writer_in(workspace):
    begun, stop, turns = threading.Event(), threading.Event(), itertools.count()

    def job():
        while not stop.is_set() and next(turns) < 100:
            with workspace.database.write():
                begun.set()
                time.sleep(0.05)

    thread = threading.Thread(target=job)
    thread.start()
    begun.wait()
    patch(workspace, {"id": "a00", "status": "paused"})
    stop.set()
    thread.join()
    assert next(turns) < 10
