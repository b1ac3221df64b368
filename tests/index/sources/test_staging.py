"""A reading that waits for a swap, or is cut short."""

import dataclasses

import pytest

from index.catalog.ads import changed_ads
from index.catalog.database import put_document
from index.sources.staging import apply_staged, staged_ads
from tests.index.catalog.test_long_write import patch, stored
from tests.workspaces import build, create, job_for, opened, write_lines

IDS = ["a", "b", "c", "d"]


def ads(status, ids=IDS):
    return [{"id": ad_id, "status": status, "vector": [1, number]} for number, ad_id in enumerate(ids)]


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
    position = workspace.database.position()
    patch(workspace, {"id": "a", "status": "active"})
    patch(workspace, {"id": "a", "status": "paused"}, {"id": "b", "status": "paused"})
    replayed = {change.ad.id for page in changed_ads(workspace.database, position) for change in page}
    assert replayed == {"a", "b"}  # the generation holds both as active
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
