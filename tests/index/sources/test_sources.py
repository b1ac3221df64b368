"""Sources are followed, so only what changed in one is applied."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from index.catalog.ads import all_ads
from index.catalog.users import get_users
from index.engine.replica import Replica
from index.errors import RejectedError
from index.sources import log_sync
from tests.workspaces import CPU, ask, build, create, ids_of, job_for, opened, write_ads, write_lines, write_supplied
from towers.errors import InputError


def catalog(workspace):
    return {ad.id: ad.to_record() for page in all_ads(workspace.database) for ad in page}


def table(path, prices, status="active"):
    path.write_text("id,price,status\n" + "".join(f"{ad},{price},{status}\n" for ad, price in prices.items()))
    return path


def test_a_source_undoes_no_pause_and_no_delete(tmp_path):
    prices = {"paused": 1.5, "deleted": 2.5, "edited": 3.5, "dropped": 4.5}
    create(tmp_path, ads=table(tmp_path / "ads.csv", prices))
    with opened(tmp_path) as workspace:
        changes = [{"id": "paused", "status": "paused"}, {"id": "edited", "fields": {"price": 9}}, {"id": "own"}]
        write_ads(workspace, changes, delete=["deleted"])
        table(tmp_path / "ads.csv", {"paused": 7.25, "deleted": 7.25, "edited": 3.5, "added": 1.25})
        job_for(workspace).read_sources()
        found = {key: (ad["status"], ad["fields"].get("price")) for key, ad in catalog(workspace).items()}
    assert found == {
        "paused": ("paused", 7.25),
        "edited": ("active", 9),
        "own": ("active", None),
        "added": ("active", 1.25),
    }


def statuses(workspace):
    return {key: ad["status"] for key, ad in catalog(workspace).items()}


def test_a_source_that_catches_up_with_the_api_undoes_no_pause_and_no_delete(tmp_path):
    create(tmp_path, ads=table(tmp_path / "ads.csv", {"old": 1.5}))
    warnings = []
    with opened(tmp_path) as workspace:
        write_ads(workspace, [{"id": "paused", "status": "paused"}, {"id": "deleted"}], delete=["deleted"])
        table(tmp_path / "ads.csv", dict.fromkeys(("old", "paused", "deleted"), 1.5))
        job_for(workspace, warn=warnings.append).read_sources()
        assert statuses(workspace) == {"old": "active", "paused": "paused"}
    assert ["'deleted'" in warning for warning in warnings] == [True]


def test_a_log_does_not_bring_back_an_ad_that_was_shown_and_then_deleted(tmp_path):
    (log := tmp_path / "events.csv").write_text("user_id,ad_id,click,brand\nu,a,1,x\nv,b,0,y\n")
    create(tmp_path, events=log, ad_columns=("brand",))
    with opened(tmp_path) as workspace:
        write_ads(workspace, [{"id": "gone", "targeting": {"field": "age", "gte": 18}}], delete=["gone"])
        log.write_text(log.read_text() + "u,gone,1,x\nu,c,1,z\n")
        job_for(workspace).read_sources()
        assert set(catalog(workspace)) == set("abc")


def test_a_row_that_is_missing_from_one_export_ends_no_pause_and_no_delete(tmp_path):
    def export(rows):
        write_lines(tmp_path / "ads.jsonl", [{"id": ad, "status": status} for ad, status in rows.items()])
        return tmp_path / "ads.jsonl"

    whole = dict.fromkeys(("stays", "returns", "paused", "deleted", "resumed"), "active")
    create(tmp_path, ads=export(whole | {"resumed": "paused"}))
    with opened(tmp_path) as workspace:
        write_ads(workspace, [{"id": "paused", "status": "paused"}], delete=["deleted"])
        for _ in range(2):
            export({"stays": "active"})
            job_for(workspace).read_sources()
            assert statuses(workspace) == {"stays": "active"}
            export(whole)
            job_for(workspace).read_sources()
            assert statuses(workspace) == dict.fromkeys(("stays", "returns", "resumed"), "active") | {
                "paused": "paused"
            }


@pytest.mark.parametrize(
    ("key", "value"), [("targeting", {"any": []}), ("status", "paused"), ("ends_at", "2001-01-01"), ("campaign", "c")]
)
def test_a_source_that_loses_a_restricting_column_touches_nothing(tmp_path, key, value):
    ads = [{"id": number, key: value if number < 20 else None} for number in range(100)]
    create(tmp_path, ads=write_lines(tmp_path / "ads.jsonl", ads))
    with opened(tmp_path) as workspace:
        before = catalog(workspace)
        write_lines(tmp_path / "ads.jsonl", [{"id": number} for number in range(100)])
        with pytest.raises(RejectedError, match=f"no longer has '{key}', which 20 "):
            job_for(workspace).read_sources()
        assert catalog(workspace) == before
        write_lines(tmp_path / "ads.jsonl", [{"id": number, key: None} for number in range(100)])
        job_for(workspace).read_sources()
        assert catalog(workspace)["0"] == before["99"] | {"id": "0"}


def test_of_two_rows_for_a_user_the_last_counts_at_every_reading(tmp_path):
    (users := tmp_path / "users.csv").write_text("user_id,age\nu,40\nu,15\n")
    create(tmp_path, users=users)
    with opened(tmp_path) as workspace, workspace.database.read() as connection:
        users.write_text(users.read_text() + "v,30\n")
        job_for(workspace).read_sources()
        assert int(get_users(connection, ["u"])["u"].fields["age"]) == 15


@pytest.mark.parametrize(
    ("prices", "word"), [(dict.fromkeys(range(60), 1.5), "delete 40"), (dict.fromkeys(range(100), 2.25), "rewrite 100")]
)
def test_a_source_that_changes_too_much_touches_nothing(tmp_path, prices, word):
    create(tmp_path, ads=table(tmp_path / "ads.csv", dict.fromkeys(range(100), 1.5)))
    with opened(tmp_path) as workspace:
        before = catalog(workspace)
        table(tmp_path / "ads.csv", prices)
        with pytest.raises(RejectedError, match=word):
            job_for(workspace).read_sources()
        assert catalog(workspace) == before
        job_for(workspace, force=True).read_sources()
        assert {key: ad["fields"]["price"] for key, ad in catalog(workspace).items()} == {
            str(k): v for k, v in prices.items()
        }


def test_a_flat_table_gives_the_ads_that_json_gives(tmp_path):
    rule = {"field": "country", "in": ["DE"]}
    record = {"advertiser": "007", "bid": 0.5, "status": "paused", "ends_at": "2027-01-31", "targeting": rule}
    record |= {"vector": [1.0, -2.5], "features": ["x", "y"]}
    write_lines(tmp_path / "ads.jsonl", [{"id": "01", "fields": {"brand": "NA"}, **record}])
    quoted = json.dumps(rule).replace('"', '""')
    (tmp_path / "ads.csv").write_text(
        "ID,brand,Advertiser,Bid,Status,Ends At,targeting,vector,features\n"
        f'01,NA,007,0.5,Paused,2027-01-31,"{quoted}",1|-2.5,x|y\n'
    )
    pq.write_table(
        pa.Table.from_pylist([{"id": "01", "brand": "NA", **record, "targeting": json.dumps(rule)}]),
        tmp_path / "ads.parquet",
    )
    expected = {
        "id": "01",
        "fields": {"brand": "NA"},
        **record,
        "campaign": None,
        "starts_at": None,
        "ends_at": "2027-02-01T00:00:00Z",
    }
    for kind in ("jsonl", "csv", "parquet"):
        create(tmp_path / kind, ads=tmp_path / f"ads.{kind}")
        with opened(tmp_path / kind) as workspace:
            assert catalog(workspace) == {"01": expected}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id,bid\na,1\nb,much\n", "line 3.*'b'.*bid"),
        ("id,bid\na,1\na,2\n", "line 3.*second time"),
        ("id,bid\n,1\n", "line 2.*id"),
    ],
)
def test_a_bad_row_is_named_and_leaves_no_workspace(tmp_path, text, words):
    (tmp_path / "ads.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        create(tmp_path / "new", ads=tmp_path / "ads.csv")
    assert not (tmp_path / "new").exists()


def test_one_joined_table_gives_ads_and_histories(tmp_path, monkeypatch):
    monkeypatch.setattr(log_sync, "_COMPACT_ROWS", 1)
    header = "user_id,ad_id,click,time,brand\n"
    (tmp_path / "events").mkdir()
    (tmp_path / "events/1.csv").write_text(header + "u,b,1,1700000030,new\nu,a,1,1700000010,x\nv,b,0,1700000005,old\n")
    (tmp_path / "events/2.csv").write_text(header + "u,c,0,1700000040,y\nu,c,1,1700000020,y\n")
    create(tmp_path, events=tmp_path / "events", ad_columns=("brand",))
    with opened(tmp_path, training={"history_length": 3}) as workspace, workspace.database.read() as connection:
        assert {key: ad["fields"]["brand"] for key, ad in catalog(workspace).items()} == {
            "a": "x",
            "b": "new",
            "c": "y",
        }
        assert get_users(connection, ["u"])["u"].history == ["a", "c", "b"]
        (tmp_path / "events/2.csv").unlink()  # the log is rotated
        (tmp_path / "events/1.csv").write_text(header + "u,d,1,1700000050,z\nv,d,0,1700000051,z\n")
        job_for(workspace).read_sources()
        assert get_users(connection, ["u"])["u"].history == ["c", "b", "d"]
        assert set(catalog(workspace)) == set("abcd")


def test_vectors_join_the_ads_by_id_and_an_id_with_no_ad_is_not_served(tmp_path):
    files, vectors, matrix = write_supplied(tmp_path / "in", ads=6)
    (tmp_path / "names.txt").write_text("\ufeff" + "".join(f"name {column}\r\n" for column in range(12)))
    warnings = []
    ads = write_lines(tmp_path / "ads.jsonl", [{"id": f"a{row}"} for row in (4, 0, 2)])
    create(tmp_path, warnings.append, ads=ads, feature_names=tmp_path / "names.txt", **files)
    assert any("3 of the ad ids" in warning for warning in warnings)
    with opened(tmp_path) as workspace:
        build(workspace)
        reply = ask(Replica(workspace, CPU), vector=[1] * 8, features={f"name {column}": 1 for column in range(12)})
    expected = {f"a{row}": vectors[row].sum() + matrix[row].sum() for row in (0, 2, 4)}
    assert dict(zip(ids_of(reply), (ad["score"] for ad in reply["ads"]), strict=True)) == pytest.approx(
        expected, abs=0.02
    )


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("vectors", lambda path: np.save(path, np.ones((5, 8))), "5 rows.*6 ad ids"),
        ("vectors", lambda path: np.save(path, np.full((6, 8), 1e39)), "row 0.*'a0'"),
        ("vectors", lambda path: np.save(path, np.ones(6)), "shape"),
        ("vectors", lambda path: np.save(path, np.array([{}] * 6)), "cannot be read"),
        ("vectors", lambda path: path.write_bytes(path.read_bytes()[:200]), "cannot be read"),
        ("vectors", lambda path: path.unlink(), "vectors.npy"),
        ("matrix", lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(np.eye(6) * 2)), "only 0 and 1"),
        ("matrix", lambda path: np.savez(path, dense=np.eye(6)), "cannot be read"),
        ("matrix", lambda path: path.write_bytes(path.read_bytes()[:200]), "cannot be read"),
        ("ad_ids", lambda path: path.write_text("a\nb\nc\na\ne\nf\n"), "line 4.*line 1"),
        ("ad_ids", lambda path: path.write_text("a\n\nc\nd\ne\nf\n"), "line 2"),
    ],
)
def test_a_wrong_supplied_file_is_named(tmp_path, name, spoil, words):
    files = write_supplied(tmp_path / "in", ads=6)[0]
    spoil(files[name])
    with pytest.raises(InputError, match=words):
        create(tmp_path / "new", **files)


def test_a_rule_on_a_respelt_field_draws_a_warning(tmp_path):
    (tmp_path / "users.csv").write_text("user_id,age\nu1,20\nu2,31\n")
    rules = [{"field": "age", "gte": 18}, {"not": {"field": "AGE", "lt": 18}}, {"field": "os", "exists": True}]
    ads = write_lines(tmp_path / "ads.jsonl", [{"id": n, "targeting": rule} for n, rule in enumerate(rules)])
    warnings = []
    create(tmp_path, warnings.append, ads=ads, users=tmp_path / "users.csv")
    (warning,) = (warning for warning in warnings if "targeting" in warning)
    assert "line 2" in warning
    assert "'AGE'" in warning
