"""A reading that waits for a swap, or is cut short."""

import dataclasses

import pytest

from index.catalog import bulk, tables
from index.catalog.database import put_document
from index.catalog.long_write import LongWrite
from index.catalog.users import all_users
from index.errors import UnavailableError
from index.sources.staging import apply_staged, staged_ads
from index.sources.sync import sync_sources
from tests.index.catalog.test_bulk import intrude
from tests.index.catalog.test_long_write import nothing, patch, stored
from tests.workspaces import build, create, ignore, job_for, opened, write_lines
from towers.errors import InputError
from towers.progress import silent

IDS = ["a", "b", "c", "d"]


def ads(status, ids=IDS):
    return [{"id": ad_id, "status": status, "vector": [1, number]} for number, ad_id in enumerate(ids)]


def synced(workspace, stage=False):
    sync_sources(workspace, force=True, progress=silent, warn=ignore, stage=stage)


def active(workspace):
    return [ad.id for ad in stored(workspace).values() if ad.status == "active"]


@pytest.fixture
def staged(tmp_path):
    """A workspace whose ads are paused, but for the last, and a generation for which their source starts them."""
    create(tmp_path, ads=write_lines(tmp_path / "ads.jsonl", ads("paused")[:-1] + ads("active")[-1:]))
    with opened(tmp_path) as workspace:
        build(workspace)
        write_lines(tmp_path / "ads.jsonl", ads("active", [*IDS, "new"]))
        yield workspace, dataclasses.replace(job_for(workspace, force=True), stage=True).build().id


@pytest.mark.parametrize("by_swap", [True, False])
def test_a_pause_after_a_staged_reading_stands(staged, by_swap):
    workspace, generation = staged
    patch(workspace, {"id": "a", "status": "active"})
    patch(workspace, {"id": "a", "status": "paused"}, {"id": "b", "status": "paused"})
    assert [key for key, ad in staged_ads(workspace).items() if ad.status == "active"] == ["c", "new"]
    if by_swap:
        apply_staged(workspace, generation)
    else:
        job_for(workspace).read_sources()
    assert active(workspace) == ["c", "d", "new"]


def test_a_reading_that_was_staged_without_its_time_is_applied(staged):
    workspace, generation = staged
    readings = workspace.database.document("staged")
    del readings["ads"]["began"]
    with workspace.database.write() as connection:
        put_document(connection, "staged", readings)
    apply_staged(workspace, generation)
    assert active(workspace) == [*IDS, "new"]


@pytest.mark.parametrize("source", ["ads", "users"])
def test_a_source_that_was_half_applied_is_read_again_when_its_old_file_is_back(tmp_path, monkeypatch, source):
    def point_at(version):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(version)

    def fail():
        raise UnavailableError("the disk is full")

    def state():
        return stored(workspace), list(all_users(workspace.database))

    for version, status in (("old", "paused"), ("new", "active")):
        (tmp_path / version).mkdir()
        rows = ads(status) if source == "ads" else [{"user_id": key, "plan": status} for key in IDS]
        write_lines(tmp_path / version / "rows.jsonl", rows)
    point_at("old")
    files = {"ads": write_lines(tmp_path / "ads.jsonl", ads("active")), source: tmp_path / "current/rows.jsonl"}
    create(tmp_path / "workspace", **files)
    monkeypatch.setattr(bulk, "_PART_ROWS", 1)
    with opened(tmp_path / "workspace", sources={name: str(path) for name, path in files.items()}) as workspace:
        synced(workspace)
        before = state()
        point_at("new")
        with monkeypatch.context() as failing:
            noting_starts = len(IDS) if source == "ads" else 0
            intrude(failing, workspace.database, [*[nothing] * (noting_starts + 2), fail])
            with pytest.raises(UnavailableError):
                synced(workspace)
        assert state() != before
        point_at("old")
        synced(workspace)
        assert state() == before


@pytest.mark.parametrize("then", ["staged again", "applied", "unreadable for a while"])
def test_a_pause_outlasts_a_later_reading_that_changes_something_else(staged, then):
    workspace, generation = staged
    patch(workspace, {"id": "a", "status": "active"})
    patch(workspace, {"id": "a", "status": "paused"})
    if then == "unreadable for a while":
        (workspace.root / "ads.jsonl").write_text("{broken\n")
        with pytest.raises(InputError):
            synced(workspace, stage=True)
    patch(workspace, {"id": "b", "status": "paused"})
    write_lines(workspace.root / "ads.jsonl", ads("active", [*IDS, "newer"]))
    synced(workspace, stage=then != "applied")
    assert not {"a", "b"} & {key for key, ad in staged_ads(workspace).items() if ad.status == "active"}
    apply_staged(workspace, generation)
    assert active(workspace) == ["c", "d", "newer"]
    with workspace.database.read() as connection:
        assert not connection.execute(tables.staged.select()).all()


def test_a_pause_outlasts_a_reading_that_was_cut_short(staged, monkeypatch):
    workspace, _ = staged
    write_lines(workspace.root / "ads.jsonl", ads("active"))
    with monkeypatch.context() as failing:
        failing.setattr(LongWrite, "store", None)
        with pytest.raises(TypeError):
            synced(workspace)
    patch(workspace, {"id": "a", "status": "paused"})
    synced(workspace)
    assert active(workspace) == ["b", "c", "d"]


def test_a_source_that_starts_an_ad_after_its_pause_does_start_it(staged):
    workspace, generation = staged
    patch(workspace, {"id": "a", "status": "paused"}, {"id": "b", "status": "paused"})
    for rows in (ads("paused")[:1] + ads("active")[1:], ads("active")):
        write_lines(workspace.root / "ads.jsonl", rows)
        synced(workspace, stage=True)
    apply_staged(workspace, generation)
    assert active(workspace) == ["a", "c", "d"]
