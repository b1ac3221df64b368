"""A call's changes are worked out before its turn to write, and are still those of a call that ran alone."""

import contextlib
import itertools

import pytest

from index.ads import check_ad
from index.catalog import ads as ads_module
from index.catalog import bulk
from index.catalog.ads import Counts, get_ad, write_ads
from index.catalog.users import UserChange, erase_user, get_users, write_users
from tests import workspaces
from towers.errors import InputError


@pytest.fixture
def workspace(tmp_path):
    workspaces.create(tmp_path)
    with workspaces.opened(tmp_path) as workspace:
        workspaces.write_ads(workspace, [{"id": f"a{number}", "fields": {"old": 1}} for number in range(20)])
        yield workspace


def checked(*ads):
    return [check_ad(ad, "a test") for ad in ads]


def record(workspace, ad_id):
    with workspace.database.read() as connection:
        return (ad := get_ad(connection, ad_id)) and ad.to_record()


def user(workspace, user_id):
    with workspace.database.read() as connection:
        return (found := get_users(connection, [user_id]).get(user_id)) and found.fields


def intrude(monkeypatch, database, others):
    """Before each turn to write, the next of `others` takes one. Returns a list that is not empty during a turn."""
    write, others, in_turn = database.write, iter(others), []

    @contextlib.contextmanager
    def after_another():
        with monkeypatch.context() as undisturbed:
            undisturbed.setattr(database, "write", write)
            next(others, lambda: None)()
        with write() as connection:
            in_turn.append(True)
            yield connection
            in_turn.clear()

    monkeypatch.setattr(database, "write", after_another)
    return in_turn


def test_only_the_ads_that_another_writer_changed_are_merged_again_and_none_in_the_turn(workspace, monkeypatch):
    def other():
        workspaces.write_ads(workspace, [{"id": "a1", "status": "paused", "fields": {"other": 1}}], delete=["a2"])

    in_turn, merged, merge = intrude(monkeypatch, workspace.database, [other]), [], ads_module.merge

    def counted(stored, change):
        if "new" in change["fields"]:
            merged.append((change["id"], bool(in_turn)))
        return merge(stored, change)

    monkeypatch.setattr(ads_module, "merge", counted)
    changes = checked(*({"id": f"a{number}", "fields": {"new": 1}} for number in range(10)))
    written = write_ads(workspace.database, changes, ["a15"], create=None)
    assert merged == [(f"a{number}", False) for number in (*range(10), 1)]
    assert (written.counts, written.skipped) == (Counts(updated=9, rewritten=9, deleted=1), ["a2"])
    paused = record(workspace, "a1")
    assert (paused["status"], paused["fields"]) == ("paused", {"old": 1, "other": 1, "new": 1})
    assert record(workspace, "a2") is record(workspace, "a15") is None


def test_a_call_ends_although_another_writer_always_comes_first(workspace, monkeypatch):
    numbers = itertools.count()

    def other():
        workspaces.write_ads(workspace, [{"id": "a1", "fields": {f"other{next(numbers)}": 1}}])

    intrude(monkeypatch, workspace.database, itertools.repeat(other))
    write_ads(workspace.database, checked({"id": "a1", "fields": {"new": 1}}))
    assert set(record(workspace, "a1")["fields"]) == {"old", "new", "other0", "other1", "other2"}


def test_a_change_that_another_writer_makes_wrong_stops_the_whole_call(workspace, monkeypatch):
    intrude(
        monkeypatch, workspace.database, [lambda: workspaces.write_ads(workspace, [{"id": "a1", "starts_at": 9e8}])]
    )
    with pytest.raises(InputError, match=r"'a1': ends_at .* is before starts_at"):
        write_ads(workspace.database, checked({"id": "a0", "bid": 7}, {"id": "a1", "ends_at": 8e8}), ["a2"])
    assert (record(workspace, "a0")["bid"], record(workspace, "a1")["ends_at"]) == (1, None)
    assert record(workspace, "a2")


def test_changes_to_one_ad_follow_each_other(workspace):
    changes = checked(
        {"id": "n", "bid": 2}, {"id": "n", "fields": {"x": 1}}, {"id": "n", "bid": 3}, {"id": "n", "bid": 3}
    )
    written = write_ads(workspace.database, changes, create=None)
    assert (written.counts, written.skipped) == (Counts(created=1, updated=1, unchanged=1), ["n"])
    assert written.ads["n"].to_record() == record(workspace, "n")
    assert (record(workspace, "n")["bid"], record(workspace, "n")["fields"]) == (3, {"x": 1})


def test_a_user_who_is_erased_or_changed_meanwhile_stays_so(workspace, monkeypatch):
    database = workspace.database
    write_users(database, [UserChange(name, {"old": 1}) for name in ("erased", "changed")], create=None)

    def other():
        erase_user(database, "erased")
        erase_user(database, "never stored")
        write_users(database, [UserChange("changed", {"other": 1})], create=None)

    intrude(monkeypatch, database, [other])
    names = ("erased", "never stored", "changed", "new")
    written = write_users(database, [UserChange(name, {"new": 1}) for name in names], create=None)
    assert (written.counts, written.skipped) == (Counts(created=1, updated=1), ["erased", "never stored"])
    assert [user(workspace, name) for name in names] == [None, None, {"old": 1, "other": 1, "new": 1}, {"new": 1}]


def test_a_call_past_a_limit_is_refused_without_a_turn_and_one_ad_always_passes(workspace, monkeypatch):
    database, bids = workspace.database, checked(*({"id": f"a{number}", "bid": 2} for number in range(3)))
    workspaces.write_ads(workspace, [{"id": "a0", "fields": {"text": "x" * 2_000}}])
    monkeypatch.setattr(bulk, "MAX_BULK", 3)
    monkeypatch.setattr(bulk, "MAX_BULK_BYTES", 1_000)
    with monkeypatch.context() as patched:
        patched.setattr(database, "write", None)
        with pytest.raises(InputError, match="ads and delete have 4 entries together"):
            write_ads(database, bids, ["a9"])
        with pytest.raises(InputError, match="users and delete have 4 entries together"):
            write_users(database, [], list("abcd"), create=None)
        with pytest.raises(InputError, match=r"these 3 ads take .* as they are stored"):
            write_ads(database, bids)
        with pytest.raises(InputError, match=r"these 2 users take .* as they are stored"):
            write_users(database, [UserChange(name, {"text": "x" * 600}) for name in "ab"], create=None)
    assert write_ads(database, bids[:1]).counts.updated == 1
