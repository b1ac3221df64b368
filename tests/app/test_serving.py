"""The `/v1` routes over HTTP, against the models run plainly."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

from app import answers
from tests.app.servers import ok, problem, serving
from tests.workspaces import ads_of, assert_top, brute_force, build, ids_of
from towers.retrieval import RetrievalModel
from towers.schema import User
from towers.stack import load_any

USER = {"country": "DE", "age": 31, "placement": "search"}


@pytest.fixture(scope="module")
def ads(trained_template):
    records = [json.loads(line) for line in (trained_template / "data/ads.jsonl").read_text().splitlines()]
    for record in records:
        for key in ("starts_at", "ends_at"):
            if record.get(key):
                record[key] = datetime.fromisoformat(record[key]).timestamp()
    return [{key: value for key, value in record.items() if value is not None} for record in records]


def flat(ad):
    return {"ad_id": ad["id"], "advertiser": ad.get("advertiser"), "campaign": ad.get("campaign"), **ad["fields"]}


def plain_scores(root, ads, user, history=()):
    model = RetrievalModel.load(root / "generations/g000001/retrieval")
    vectors, matrix = model.embed_ads(pa.Table.from_pylist([flat(ad) for ad in ads]))
    query = model.embed_users([User(user, history, [None] * len(history))])
    scores = vectors.astype(np.float64) @ query.vectors[0] + matrix[:, query.features] @ query.weights.astype(
        np.float64
    )
    eligible = brute_force(ads, {}, {"user": user})
    return {ad["id"]: score for ad, score in zip(ads, scores, strict=True) if ad["id"] in eligible}


def plain_ctr(root, ads, user):
    ranker = load_any(root / "generations/g000001/rankers/default")
    found = ranker.predict(pa.Table.from_pylist([{**user, **flat(ad)} for ad in ads]))
    return dict(zip((ad["id"] for ad in ads), found.tolist(), strict=True))


def test_answers_equal_the_plain_models(trained, ads, device):
    history = [ad["id"] for ad in ads[:7]]
    user = {**USER, "history": [{"ad": ad} for ad in history]}
    fresh = {"id": "fresh", "bid": 2.0, "advertiser": "new", "fields": {**ads[0]["fields"], "brand": "never seen"}}
    with serving(trained, device=str(device)) as client:
        assert ok(client.get("/readyz"))["device"].startswith(device.type)
        for current in (ads, [*ads, fresh]):
            scores, ctr = (
                plain_scores(trained, current, USER, history),
                plain_ctr(trained, current, {**USER, "history": history}),
            )
            assert 50 < len(scores) < len(ads)
            for plan in ("exact", "faiss"):
                for k in (1, 20, 10_000):
                    reply = ok(client.post("/v1/retrieve", json={"user": user, "k": k, "plan": plan}))
                    answers.Retrieved(**reply)
                    assert_top(reply, scores, k)
            asked = [current[-1]["id"], "nobody", ads[3]["id"], ads[3]["id"]]
            scored = answers.Scored(**ok(client.post("/v1/score", json={"user": user, "ads": asked})))
            assert scored.calibrated == load_any(trained / "generations/g000001/rankers/default").calibrated
            assert scored.scores == [ctr.get(ad) and pytest.approx(ctr[ad], abs=5e-6) for ad in asked]
            values = {ad["id"]: ad["bid"] * ctr[ad["id"]] for ad in current if ad["id"] in scores}
            shown = answers.Recommended(**ok(client.post("/v1/recommend", json={"user": user, "k": 1000}))).ads
            assert {ad.id: ad.value for ad in shown} == pytest.approx(values, abs=5e-5)
            assert [ad.value for ad in shown] == sorted((ad.bid * ad.ctr for ad in shown), reverse=True)
            ok(client.put("/admin/ads/fresh", json=fresh))


@pytest.mark.parametrize("count", [0, 1, 2, 50])
def test_rows_score_as_a_table_does(market, trained, ads, count):
    rows = [{**USER, **flat(ad)} for ad in ads[:count]]
    expected = list(plain_ctr(trained, ads[:50], USER).values())[:count]
    assert ok(market.post("/v1/score", json={"rows": rows}))["scores"] == pytest.approx(expected, abs=5e-6)


def test_caps_and_floor(market, ads):
    advertiser = {ad["id"]: ad["advertiser"] for ad in ads}
    everything = ok(market.post("/v1/recommend", json={"user": USER, "k": 1000}))["ads"]
    floor, seen, expected = everything[60]["value"], Counter(), []
    for ad in everything[:61]:
        seen[advertiser[ad["id"]]] += 1
        expected += [ad["id"]] * (seen[advertiser[ad["id"]]] <= 2)
    assert len(expected) < 61
    for k in (3, 100):
        capped = ok(market.post("/v1/recommend", json={"user": USER, "k": k, "per_advertiser": 2, "min_value": floor}))
        assert ids_of(capped) == expected[:k]
    dropped = next(ad["id"] for ad in everything if ad["id"] not in expected)
    for ad, code in ((dropped, "per_advertiser"), (everything[-1]["id"], "min_value"), (expected[-1], "outranked")):
        body = {"user": USER, "ad": ad, "k": 1, "per_advertiser": 2, "min_value": floor}
        assert [reason["code"] for reason in ok(market.post("/v1/explain", json=body))["reasons"]] == [code]


def test_a_high_bid_gets_an_ad_into_the_candidates(market):
    def post(route, **body):
        return ok(market.post(f"/v1/{route}", json={"user": {**USER, "history": [{"ad": "a3"}]}, **body}))

    plain = post("retrieve", k=30)["ads"]
    outside = plain[-1]
    ok(market.patch(f"/admin/ads/{outside['id']}", json={"bid": 50}))
    assert post("retrieve", k=30)["ads"] == plain
    assert outside["id"] not in ids_of(post("recommend", candidates=20, bid_weight=0))

    recommended = ads_of(post("recommend", candidates=20))
    assert recommended[0]["id"] == outside["id"]
    assert recommended[0]["score"] == pytest.approx(outside["score"] + np.log(50), abs=0.02)
    assert ads_of(post("recommend", candidates=20, bid_weight=1)) == recommended
    assert ads_of(post("recommend", candidates=20, bid_weight=None)) == recommended

    why = post("explain", ad=outside["id"], candidates=20)
    assert (why["rank"], why["parts"]["bid"]) == (1, pytest.approx(np.log(50)))
    assert not post("explain", ad=outside["id"], candidates=20, bid_weight=0)["returned"]
    assert "bid" not in post("explain", ad=outside["id"], k=20)["parts"]


def test_a_callers_own_score_gets_no_bid_term(market):
    body = {"user": USER, "vector": [0.5] * ok(market.get("/v1/schema"))["dim"], "candidates": 20}
    default, without, weighted = (
        ads_of(ok(market.post("/v1/recommend", json=body | sent)))
        for sent in ({}, {"bid_weight": 0}, {"bid_weight": 1})
    )
    assert default == without != weighted


def test_a_click_rate_never_depends_on_the_bid(market):
    def rates(**sent):
        ads = ok(market.post("/v1/recommend", json={"user": USER, "k": 1000, **sent}))["ads"]
        return {ad["id"]: ad["ctr"] for ad in ads}

    before = rates(bid_weight=0)
    ids = list(before)
    ok(market.post("/admin/ads", json={"ads": [{"id": ad, "bid": 50} for ad in ids[::3]]}))
    assert rates() == pytest.approx(before, rel=1e-3)
    assert rates(bid_weight=3) == pytest.approx(before, rel=1e-3)
    market.service.replica.swap(build(market.service.workspace))
    assert rates() == pytest.approx(before, rel=1e-2)


def test_explanations_add_up_and_name_the_obstacle(market, ads):
    user = {**USER, "history": [{"ad": ad["id"]} for ad in ads[:30]]}
    listed = ok(market.post("/v1/retrieve", json={"user": user, "k": 1000, "plan": "exact"}))["ads"]

    def explain(ad, **more):
        return answers.Explained(**ok(market.post("/v1/explain", json={"user": user, "k": 10, "ad": ad, **more})))

    for rank in (1, 10, 11, len(listed)):
        told = explain(listed[rank - 1]["id"], plan="exact")
        assert (told.eligible, told.rank, told.returned) == (True, rank, rank <= 10)
        assert told.score == pytest.approx(listed[rank - 1]["score"], abs=1e-4)
        parts = told.parts["towers"] + told.parts["ipnn"] + sum(told.parts["features"].values())
        assert parts == pytest.approx(told.score, abs=0.01)
    assert explain(listed[0]["id"]).parts["features"]
    ad = listed[0]["id"]
    ok(market.put("/admin/campaigns/stopped", json={"status": "paused"}))
    for change, request, code, word in (
        ({"status": "paused"}, {}, "paused", "paused"),
        ({"campaign": "stopped"}, {}, "campaign_paused", "stopped"),
        ({"starts_at": "2999-01-01"}, {}, "not_started", "2999"),
        ({"ends_at": "2001-01-01"}, {}, "ended", "2001-01-02"),
        (
            {"targeting": {"all": [{"field": "age", "gte": 18}, {"field": "country", "in": ["FR"]}]}},
            {},
            "targeting",
            "country",
        ),
        ({}, {"filter": {"field": "bid", "gt": 50}}, "filter", "bid"),
        ({}, {"exclude": [ad]}, "excluded", "exclude"),
    ):
        ok(market.put(f"/admin/ads/{ad}", json=change))
        told = explain(ad, **request)
        assert (told.eligible, told.rank, [reason.code for reason in told.reasons]) == (False, None, [code])
        assert word in told.reasons[0].detail
    assert explain("nobody").reasons[0].code == "not_found"


@pytest.mark.parametrize("name", ["advertiser", "campaign"])
def test_a_filter_and_its_explanation_see_the_same_values(market, name):
    sent = [
        {"id": "n1", "fields": {name: "x"}},
        {"id": "n2", name: "y", "fields": {name: "x"}},
        {"id": "n3", name: "x"},
    ]
    ok(market.post("/admin/ads", json={"ads": sent}))
    ours = {"field": "ad_id", "in": ["n1", "n2", "n3"]}
    for test, expected in (
        ({"field": name, "in": ["x"]}, ["n1", "n3"]),
        ({"not": {"field": name, "in": ["x"]}}, ["n2"]),
    ):
        body = {"filter": {"all": [ours, test]}}
        assert sorted(ids_of(ok(market.post("/v1/retrieve", json=body)))) == expected
        explained = [ok(market.post("/v1/explain", json={**body, "ad": ad})) for ad in ours["in"]]
        assert [ad for ad, account in zip(ours["in"], explained, strict=True) if account["eligible"]] == expected


def test_a_known_id_brings_the_profile_and_sent_fields_win(market):
    def scores(user):
        return ok(market.post("/v1/retrieve", json={"user": user}))["ads"]

    stored = ok(market.get("/admin/users/u5"))
    assert stored["history"]
    anonymous = {key: value for key, value in stored.items() if key != "user_id"}
    assert scores({"user_id": "u5"}) == scores(anonymous) != scores({})
    later = {"ad": stored["history"][0]["ad"], "time": "2030-01-01T00:00:00Z"}
    sent = {"country": "XX", "history": [later]}
    merged = {**anonymous, **sent, "history": [*stored["history"], later]}
    assert scores({"user_id": "u5", "age": None, **sent}) == scores(merged)
    assert scores({"user_id": "a stranger"}) == scores({})


def test_warnings_and_schema(market):
    assert "warnings" not in ok(market.post("/v1/retrieve", json={"user": {**USER, "user_id": 3, "time": 1e9}}))
    (warning,) = ok(market.post("/v1/retrieve", json={"user": {"contry": "DE"}}))["warnings"]
    assert "contry" in warning
    rule = {"all": [{"field": "price", "gt": 0}, {"not": {"field": "Brand", "in": ["b1"]}}]}
    (warning,) = ok(market.post("/v1/retrieve", json={"filter": rule}))["warnings"]
    assert "Brand" in warning
    ok(market.put("/admin/ads/x", json={"targeting": {"field": "contry", "exists": True}}))
    assert "warnings" not in ok(market.post("/v1/retrieve", json={"user": {"contry": "DE"}}))
    used = {field.name: field.used_by for field in answers.Fields(**ok(market.get("/v1/schema"))).fields}
    assert used["contry"] == ["targeting"]
    assert used["country"] == ["retrieval", "ranker:default", "targeting"]


def test_concurrent_requests_get_the_answers_that_they_get_alone(trained, device):
    bodies = [
        ("/v1/recommend" if number % 2 else "/v1/retrieve", {"user": {"user_id": f"u{number}"}, "k": 5 + number % 3})
        for number in range(60)
    ] + [("/v1/retrieve", {"vector": [1.0]})] * 4
    with serving(trained, device=str(device)) as client, ThreadPoolExecutor(16) as pool:
        alone = [ads_of(client.post(route, json=body).json()) for route, body in bodies]
        together = list(pool.map(lambda pair: ads_of(client.post(pair[0], json=pair[1]).json()), bodies))
    assert together == [ads and [pytest.approx(ad, abs=1e-4) for ad in ads] for ads in alone]


BAD = [
    ("retrieve", '{"k": 0}', 422, "k"),
    ("retrieve", '{"k": 10001}', 422, "k"),
    ("retrieve", '{"k": true}', 422, "k"),
    ("retrieve", '{"kk": 1}', 422, "kk"),
    ("retrieve", '{"plan": "fast"}', 422, "plan"),
    ("retrieve", '{"vector": [NaN]}', 422, "vector[0]"),
    ("retrieve", '{"vector": [1, 1e39]}', 422, "vector[1]"),
    ("retrieve", '{"vector": [1, 2]}', 422, "16"),
    ("retrieve", '{"features": {"x": Infinity}}', 422, "features.x"),
    ("retrieve", '{"user": {"age": NaN}}', 422, "user.age"),
    ("retrieve", '{"user": {"age": {"a": 1}}}', 422, "user.age"),
    ("retrieve", '{"user": {"user_id": 1.5}}', 422, "user_id"),
    ("retrieve", '{"user": {"time": "soon"}}', 422, "user.time"),
    ("retrieve", '{"user": {"history": [{"ad": "a", "time": "soon"}]}}', 422, "history[0].time"),
    ("retrieve", '{"user": {"history": [{"ad": "a", "when": 1}]}}', 422, "history[0]"),
    ("retrieve", '{"filter": {"field": "x", "in": 3}}', 422, "filter"),
    ("retrieve", '{"filter": ' + '{"not": ' * 100 + "{}" + "}" * 101, 422, "filter"),
    ("retrieve", '{"exclude": [null]}', 422, "exclude[0]"),
    ("retrieve", '{"model": "another"}', 409, "another"),
    ("retrieve", '{"user": {"x": "\\ud800"}}', 400, "JSON"),
    ("retrieve", '{"user": ' + "[" * 100_000, 400, "JSON"),
    ("retrieve", "", 400, "JSON"),
    ("recommend", '{"ranker": "best"}', 422, "default"),
    ("score", "{}", 422, "rows"),
    ("explain", "{}", 422, "ad"),
    ("nothing", "{}", 404, "Not Found"),
]


def test_bad_requests_name_the_cause(market):
    for route, body, status, word in BAD:
        problem(market.post(f"/v1/{route}", content=body), status, word)
    problem(market.get("/v1/retrieve"), 405)


def test_a_workspace_of_vectors_needs_a_vector_and_has_no_ranker(supplied):
    with serving(supplied[0]) as client:
        problem(client.post("/v1/retrieve", json={"user": {}}), 422, "vector")
        problem(client.post("/v1/recommend", json={"features": {}}), 409, "ranker")
        tied = ok(client.post("/v1/retrieve", json={"features": {"no ad has this": 1}, "k": 7}))
        assert [ad["score"] for ad in tied["ads"]] == [0] * 7
        assert ok(client.post("/v1/retrieve", json={"features": {}, "k": 7}))["ads"] == tied["ads"]
