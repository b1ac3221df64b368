"""A source that is cut short or loses a column loosens nothing, and what was written over HTTP stands."""

import dataclasses
import json

import pytest

from index.catalog.users import UserChange, get_users, put_user, write_users
from index.errors import ConflictError, RejectedError
from index.sources.staging import apply_staged
from tests.index.sources.test_sources import catalog
from tests.workspaces import build, create, job_for, opened, write_ads, write_lines
from towers.errors import InputError
from towers.schema import User

ADULT = {"field": "age", "gte": 18}


def ads_text(count):
    rule = json.dumps(ADULT).replace('"', '""')
    return "id,bid,targeting\n" + "".join(f'a{number},2,"{rule}"\n' for number in range(count))


def users_text(count, country="DE"):
    return "user_id,country,age\n" + "".join(f"u{number},{country},{15 + number % 40}\n" for number in range(count))


def read(workspace, name, text, force=False):
    """Returns the warnings."""
    (workspace.root / name).write_text(text)
    job_for(workspace, force=force, warn=(warnings := []).append).read_sources()
    return " ".join(warnings)


def made_of(root, **texts):
    for name, text in texts.items():
        (root / f"{name}.csv").write_text(text)
    create(root, **{name: root / f"{name}.csv" for name in texts})
    return opened(root)


def profile(workspace, user_id):
    with workspace.database.read() as connection:
        return (user := get_users(connection, [user_id]).get(user_id)) and user.fields


def patch(workspace, user_id, **fields):
    write_users(workspace.database, [UserChange(user_id, fields)], create=None)


def test_a_user_who_leaves_keeps_their_profile_until_a_forced_removal(tmp_path):
    with made_of(tmp_path, users=users_text(100)) as workspace:
        patch(workspace, "u99", age=12, segments=["x"])
        before = {key: profile(workspace, key) for key in ("u98", "u99")}
        with pytest.raises(RejectedError, match="lost 90 of 100 users"):
            read(workspace, "users.csv", users_text(10))
        assert "5 users are no longer" in read(workspace, "users.csv", users_text(95))
        assert "held back" in read(workspace, "users.csv", users_text(11)[:-2], force=True)
        assert {key: profile(workspace, key) for key in before} == before
        read(workspace, "users.csv", users_text(95))
        job_for(workspace, force=True).read_sources()
        assert [profile(workspace, key) for key in before] == [None, {"age": 12, "segments": ["x"]}]
        patch(workspace, "u99", country="AT")
        read(workspace, "users.csv", users_text(100))
        assert [profile(workspace, key) for key in before] == [before["u98"], before["u99"] | {"country": "AT"}]


def test_a_field_that_was_written_stands_until_the_source_changes_that_field(tmp_path):
    with made_of(tmp_path, users=users_text(50)) as workspace:
        with workspace.database.write() as connection:
            put_user(connection, "u1", User({"age": 12, "segments": ["x"]}))
            put_user(connection, "u50", User({"age": 13}))
        read(workspace, "users.csv", users_text(51))
        assert profile(workspace, "u1") == {"age": 12, "segments": ["x"]}
        assert profile(workspace, "u50") == {"age": 13, "country": "DE"}
        read(workspace, "users.csv", users_text(51, "FR"))
        assert profile(workspace, "u1") == {"age": 12, "segments": ["x"], "country": "FR"}
        read(workspace, "users.csv", users_text(51, "FR").replace("u1,FR,16", "u1,FR,17"))
        assert profile(workspace, "u1") == {"age": 17, "segments": ["x"], "country": "FR"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("user_id,country\n" + "".join(f"u{number},DE\n" for number in range(50)), "no longer has 'age'"),
        (users_text(50, ""), "would clear 'country' for 50 of 50"),
        (users_text(0), "lost all"),
    ],
)
def test_a_users_file_that_loses_a_column_or_all_rows_touches_nothing(tmp_path, text, words):
    with made_of(tmp_path, users=users_text(50)) as workspace:
        with pytest.raises(RejectedError, match=words):
            read(workspace, "users.csv", text)
        assert profile(workspace, "u0") == {"country": "DE", "age": 15}


def test_an_ad_that_returns_has_its_changes_again_and_takes_the_sources(tmp_path):
    with made_of(tmp_path, ads=ads_text(10)) as workspace:
        write_ads(workspace, [{"id": "a9", "ends_at": "2001-01-01", "targeting": {"any": []}, "fields": {"x": 1}}])
        before = catalog(workspace)
        read(workspace, "ads.csv", ads_text(7))
        assert len(catalog(workspace)) == 7
        write_ads(workspace, [{"id": "a8"}], replace=True)
        write_ads(workspace, delete=["a7", "a8"])
        assert "'a7'" in read(workspace, "ads.csv", ads_text(10).replace("a9,2", "a9,5"))
        found = catalog(workspace)
    assert (found["a9"], {"a7", "a8"} & set(found)) == (before["a9"] | {"bid": 5}, set())


@pytest.mark.parametrize("ending", ["\n", ""])
@pytest.mark.parametrize("kept", [8, 9])
def test_a_row_that_is_cut_after_its_last_comma_is_held_back(tmp_path, ending, kept):
    with made_of(tmp_path, ads=ads_text(10).rstrip() + ending, users=users_text(30).rstrip() + ending) as workspace:
        assert "held back" in read(workspace, "ads.csv", ads_text(kept) + f"a{kept},2,")
        assert "held back" in read(workspace, "users.csv", users_text(21 + kept)[:-2])
        assert catalog(workspace)[f"a{kept}"]["targeting"] == ADULT
        assert profile(workspace, f"u{20 + kept}")["age"] == 35 + kept
        read(workspace, "ads.csv", ads_text(kept) + f"a{kept},2,\n")
        assert catalog(workspace)[f"a{kept}"]["targeting"] is None


def test_a_file_that_never_had_a_last_line_end_may_change_its_last_row(tmp_path):
    with made_of(tmp_path, ads=ads_text(3).rstrip()) as workspace:
        assert not read(workspace, "ads.csv", ads_text(3).replace("a2,2", "a2,7").rstrip())
        assert catalog(workspace)["a2"]["bid"] == 7


def test_one_part_that_loses_the_targeting_of_one_ad_touches_nothing(tmp_path):
    (tmp_path / "ads").mkdir()
    (tmp_path / "ads/1.csv").write_text(ads_text(30))
    (tmp_path / "ads/2.csv").write_text(ads_text(1).replace("a0", "b"))
    create(tmp_path, ads=tmp_path / "ads")
    with opened(tmp_path) as workspace:
        with pytest.raises(RejectedError, match=r"2\.csv no longer has 'targeting', which 1 "):
            read(workspace, "ads/2.csv", "id,bid\nb,2\n")
        assert catalog(workspace)["b"]["targeting"] == ADULT


def test_a_log_that_loses_its_end_brings_back_no_older_profile(tmp_path):
    rows = ["user_id,ad_id,click,age\n", "u,a,1,40\n", "v,b,0,31\n", "u,b,0,15\n"]
    (tmp_path / "events.csv").write_text("".join(rows))
    create(tmp_path, events=tmp_path / "events.csv")
    with opened(tmp_path, fields={"age": {"role": "user", "type": "numeric"}}) as workspace:
        job_for(workspace).read_sources()
        assert "2 rows in place of 3" in read(workspace, "events.csv", "".join(rows)[:-2])
        assert profile(workspace, "u") == {"age": 15}
        job_for(workspace, force=True).read_sources()
        assert profile(workspace, "u") == {"age": 40}


def test_a_source_may_not_bring_an_empty_range(tmp_path):
    ads = write_lines(tmp_path / "ads.jsonl", [{"id": "a", "targeting": {"field": "hour", "gte": 22, "lt": 2}}])
    with pytest.raises(InputError, match=r"ads\.jsonl: ad 'a': targeting is an empty range"):
        create(tmp_path / "new", ads=ads)


def test_a_users_file_that_loses_a_correction_at_its_end_brings_back_no_older_row(tmp_path):
    first, whole = "user_id,age\nu1,40\nu2,30\n", "user_id,age\nu1,40\nu2,30\nu3,20\nu1,15\n"
    with made_of(tmp_path, ads=ads_text(2), users=whole) as workspace:
        patch(workspace, "u1", age=12)
        for text in (first + "u4,50\n", first):
            assert "only new users are taken" in read(workspace, "users.csv", text)
            assert (profile(workspace, "u1"), profile(workspace, "u4")) == ({"age": 12}, {"age": 50})
        read(workspace, "users.csv", whole)
        assert profile(workspace, "u1") == {"age": 12}
        read(workspace, "users.csv", first, force=True)
        assert profile(workspace, "u1") == {"age": 40}


def test_a_cut_at_a_line_end_does_not_keep_the_last_ad_of_an_unterminated_file_out(tmp_path):
    with made_of(tmp_path, ads=ads_text(10).strip()) as workspace:
        read(workspace, "ads.csv", ads_text(9))
        assert "held back" not in read(workspace, "ads.csv", ads_text(10).strip())
        assert "a9" in catalog(workspace)


def test_a_swap_applies_the_reading_that_replaced_its_own_or_is_refused(tmp_path):
    ads = [{"id": f"a{number}", "vector": [1, number]} for number in range(30)]
    create(tmp_path, ads=(path := write_lines(tmp_path / "ads.jsonl", ads)))
    with opened(tmp_path) as workspace:
        build(workspace)
        write_lines(path, paused := [ads[0] | {"status": "paused"}, *ads[1:]])
        job = dataclasses.replace(job_for(workspace), stage=True)
        staged = job.build().id
        write_lines(path, paused[:2])
        with pytest.raises(RejectedError):
            job.build()
        with pytest.raises(ConflictError, match="the ads changed again"):
            apply_staged(workspace, staged)
        write_lines(path, [*paused, {"id": "new", "vector": [1, 1]}])
        job.build()
        assert catalog(workspace)["a0"]["status"] == "active"
        apply_staged(workspace, staged)
        assert catalog(workspace)["a0"]["status"] == "paused"
        apply_staged(workspace, staged)
