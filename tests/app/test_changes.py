"""Bulk calls, users' merges, staged builds, own vectors and odd fields, as a caller sees them."""

import numpy as np
import pytest
from typer.testing import CliRunner

from app.cli import build_cli
from index.catalog import tables
from index.rules.language import passes
from index.sources.log import load_log
from tests.app.servers import build_in_this_process, ok, problem, rebuild, serving
from tests.workspaces import build, create, ids_of, ignore, opened, write_lines

ADULT = {"field": "age", "gte": 18}
NIGHT = {"field": "hour", "gte": 22, "lt": 2}


def export(root, ads, age=40):
    write_lines(root / "ads.jsonl", [{"id": key, "features": ["x"], "targeting": rule} for key, rule in ads.items()])
    write_lines(root / "users.jsonl", [{"user_id": "u", "age": age}, {"user_id": "child", "age": 12}])


@pytest.fixture
def root(tmp_path, monkeypatch):
    build_in_this_process(monkeypatch)
    export(tmp_path, {"open": None, "adult": ADULT, "leaves": None})
    create(tmp_path, ads=tmp_path / "ads.jsonl", users=tmp_path / "users.jsonl")
    with opened(tmp_path) as workspace:
        build(workspace)
    return tmp_path


@pytest.fixture
def client(root):
    with serving(root, gates={"min_overlap": 0}) as client:
        yield client


def served(client, user=None, **body):
    body = {"user": user or {"user_id": "u"}, "features": {"x": 1}, "k": 10_000, **body}
    return set(ids_of(ok(client.post("/v1/retrieve", json=body))))


def test_a_bulk_call_creates_only_what_it_describes_or_is_told_to(client):
    def skipped(*ads, **body):
        return ok(client.post("/admin/ads", json={"ads": ads, **body}))["skipped"]

    ok(client.delete("/admin/ads/adult"))
    late = [{"id": "adult", "bid": 3}, {"id": "typo", "status": "paused", "bid": 1}, {"id": "open", "bid": 3}]
    assert skipped(*late, {"id": "adult", "features": ["x"]}, {"id": "new", "features": ["x"]}) == ["adult", "typo"]
    assert skipped({"id": "other", "features": ["x"]}, {"id": "new", "bid": 2}, create=False) == ["other"]
    assert served(client) == {"open", "leaves", "new"}
    assert skipped(*late, create=True) == []
    assert ok(client.get("/admin/ads/typo"))["status"] == "paused"


def test_users_merge_as_ads_do(client):
    patched = ok(client.patch("/admin/users/u", json={"age": None, "tier": "gold", "history": [{"ad": "open"}]}))
    assert patched == {"user_id": "u", "tier": "gold", "history": [{"ad": "open"}]}
    problem(client.patch("/admin/users/nobody", json={}), 404)
    users = [{"user_id": "u", "age": 30}, {"user_id": 7, "age": 9}]
    problem(client.post("/admin/users", json={"users": [*users, {"age": 1}]}), 422, "users[2].user_id")
    problem(client.post("/admin/users", json={"users": users, "delete": ["7"]}), 422, "both")
    problem(client.patch("/admin/users/u", json={f"f{number}": 1 for number in range(1000)}), 422, "1,001")
    assert ok(client.get("/admin/users/u")) == patched
    counts = ok(client.post("/admin/users", json={"users": users, "delete": ["child"]}))
    assert counts == {"created": 1, "updated": 1, "unchanged": 0, "deleted": 1, "skipped": []}
    assert ok(client.get("/admin/users/u")) == patched | {"age": 30}
    assert ok(client.post("/admin/users", json={"users": [{"user_id": "child", "age": 5}]}))["skipped"] == ["child"]
    problem(client.get("/admin/users/child"), 404)


@pytest.mark.parametrize("nothing", [None, "", [], [None, ""]])
def test_a_missing_value_in_a_request_hides_no_stored_one(client, nothing):
    ok(client.patch("/admin/ads/adult", json={"targeting": {"not": {"field": "age", "lt": 18}}}))
    assert "adult" not in served(client, {"user_id": "child", "age": nothing})
    assert "adult" in served(client, {"user_id": "child", "age": 30})


def test_a_build_that_is_not_activated_changes_nothing_until_the_swap(root, client):
    before = served(client), served(client, {"user_id": "child"})
    export(root, {"open": ADULT, "adult": None, "new": None, "paused": None}, age=15)
    generation = rebuild(client, activate=False)["generation"]
    assert CliRunner().invoke(build_cli(), ["build", str(root), "--force"]).exit_code == 0
    ok(client.put("/admin/canary", json={"generation": generation, "share": 0.5}))
    for canary in (False, True):
        assert (served(client, canary=canary), served(client, {"user_id": "child"}, canary=canary)) == before
    ok(client.delete("/admin/canary"))
    ok(client.put("/admin/ads/paused", json={"status": "paused"}))
    ok(client.post("/admin/swap", json={"generation": generation}))
    assert served(client) == {"adult", "new"}
    assert client.service.replica.arms.active.overlay.segments == []  # the generation holds them already
    with client.service.workspace.database.read() as connection:
        assert not connection.execute(tables.staged.select()).all()


def test_a_campaign_with_no_ads_says_so_and_a_multiplier_of_zero_stops_one(client):
    ok(client.patch("/admin/ads/open", json={"campaign": "winter"}))
    mistyped = ok(client.put("/admin/campaigns/wintre", json={"status": "paused"}))
    assert (mistyped["ads"], "'wintre'" in mistyped["warnings"][0]) == (0, True)
    stopped = ok(client.put("/admin/campaigns/winter", json={"bid_multiplier": 0}))
    assert (stopped["ads"], stopped["warnings"], "open" in served(client)) == (1, [], False)
    (reason,) = ok(client.post("/v1/explain", json={"ad": "open", "features": {"x": 1}}))["reasons"]
    assert (reason["code"], "bid_multiplier" in reason["detail"]) == ("campaign_paused", True)


def test_an_empty_range_and_too_many_fields_are_refused(client):
    for rule in (NIGHT, {"not": {"any": [{"field": "a", "gt": "1", "lte": 1}]}}):
        problem(client.patch("/admin/ads/open", json={"targeting": rule}), 422, "targeting", "empty range")
        problem(client.post("/v1/retrieve", json={"features": {"x": 1}, "filter": rule}), 422, "filter", "empty range")
    for rule in ({"any": []}, {"field": "a", "in": []}, {"field": "a", "gte": 1, "lte": 1}):
        ok(client.patch("/admin/ads/open", json={"targeting": rule}))
    ok(client.patch("/admin/ads/open", json={"fields": {f"f{number}": 1 for number in range(1000)}}))
    problem(client.patch("/admin/ads/open", json={"fields": {"more": 1}}), 422, "1,001")
    assert len(ok(client.patch("/admin/ads/open", json={"fields": {"more": 1, "f0": None}}))["fields"]) == 1000


def test_ads_that_each_have_their_own_field_load_and_can_be_filtered(client):
    values = [7, "seven", 2.5, ["a", 3], True, ""]
    fields = {f"b{n}": {f"f{n}": values[n % 6], f"g{n // 4}": values[n % 5], "all": n} for n in range(3000)}
    ads = [{"id": key, "fields": own, "targeting": {"not": {"field": key, "in": [1]}}} for key, own in fields.items()]
    ok(client.post("/admin/ads", json={"ads": ads}))
    tests = [{"gte": 3}, {"in": ["a", True, "seven"]}, {"exists": True}]
    rules = [{"any": [{"field": f"{kind}{n}", **test} for kind in "fg" for n in range(12)]} for test in tests]
    for _ in ("in the overlay", "in a generation"):
        for rule in rules:
            assert served(client, filter=rule) == {key for key, own in fields.items() if passes(rule, own)}
        assert rebuild(client)["state"] == "succeeded"
    assert sum(path.stat().st_size for path in client.service.workspace.root.glob("generations/*3/values/*")) < 1e6


def test_an_own_vector_is_served_only_beside_its_own_models(supplied, monkeypatch):
    build_in_this_process(monkeypatch)
    root, vectors, _ = supplied

    def score():
        body = {"vector": [1] * 8, "filter": {"field": "id", "in": ["a0"]}}
        return ok(client.post("/v1/retrieve", json=body))["ads"][0]["score"]

    with serving(root) as client:
        ok(client.patch("/admin/ads/a0", json={"vector": [9] * 8}))
        assert (rebuild(client)["warnings"], score()) == ([], pytest.approx(72, abs=0.1))
        np.save(root / "in/vectors.npy", -vectors)
        assert "another model" in rebuild(client, force=True)["warnings"][0]
        assert score() == pytest.approx(-vectors[0].sum(), abs=0.1)
        ok(client.patch("/admin/ads/a0", json={"fields": {"x": 1}}))
        assert score() == pytest.approx(-vectors[0].sum(), abs=0.1)
        ok(client.post("/admin/rollback"))
        assert score() == pytest.approx(72, abs=0.1)


def test_a_models_field_is_read_however_rare_it_is_among_changed_ads(market):
    record = ok(market.get("/admin/ads/a1"))
    odd = [[1, "x"], 10**30, True, "", -1e300, "\0"]
    others = [{"id": f"b{n}", "fields": {f"f{n}": 1, "\0rare": 1}} for n in range(200)]
    others += [{"id": f"odd{n}", "fields": dict.fromkeys(record["fields"], value)} for n, value in enumerate(odd)]

    def click_rate():
        return ok(market.post("/v1/score", json={"user": {"user_id": "u5"}, "ads": ["copy"]}))["scores"][0]

    ok(market.post("/admin/ads", json={"ads": [record | {"id": "copy"}, *others[:200]]}))
    among_many = click_rate()
    ok(market.delete("/admin/ads/copy"))
    ok(market.put("/admin/ads/copy", json=record | {"id": "copy"}))
    assert among_many == pytest.approx(click_rate(), rel=1e-4)
    ok(market.post("/admin/ads", json={"ads": others[200:]}))
    assert len(load_log(market.service.workspace, warn=ignore).ads) == 507
