"""Queries with any options share a batch, and each gets what it would get alone."""

import random

import pytest

from index.engine.replica import Replica
from index.engine.timings import Timings
from index.engine.view import View
from kernels.device import select_device
from kernels.transfer import Download
from scheduler.batcher import GPU_BATCH
from tests.index.shards.groups import nearly
from tests.workspaces import answer_of, answers, ask, opened, query_of, write_ads

ADS = [f"a{number}" for number in range(300)] + ["new0", "new1", "gone"]


def any_request(draw):
    route = draw.choice(["retrieve", "recommend", "recommend", "score"])
    user = {"user_id": f"u{draw.randrange(200)}", "age": draw.randrange(10, 60), "unheard": 2**70}
    if route == "score":
        return route, {"user": user, "ads": draw.choices(ADS, k=draw.randrange(12))}
    options = {
        "k": draw.randrange(1, 120),
        "filter": draw.choice([{"field": "bid", "gt": draw.random()}, {"field": "id", "in": draw.sample(ADS, 90)}]),
        "exclude": draw.choices(ADS, k=150),
        "fields": draw.sample(["brand", "advertiser", "campaign", "nothing"], 2),
        "bid_weight": draw.random(),
        "features": {"brand=b1": 1, "fresh": draw.random()},
    }
    if route == "recommend":
        options |= {"candidates": draw.randrange(1, 400), "per_advertiser": draw.randrange(1, 3), "min_value": 0.02}
    return route, {"user": user, "plan": "exact"} | {key: own for key, own in options.items() if draw.random() < 0.5}


def test_company_changes_no_answer(trained, device):
    draw = random.Random(0)
    with opened(trained) as workspace:
        replica = Replica(workspace, device)
        advertiser = ask(replica, k=1, fields=["advertiser"])["ads"][0]["fields"]["advertiser"]
        new = [{"id": f"new{n}", "bid": 9 + n, "advertiser": advertiser, "features": ["fresh"]} for n in range(2)]
        write_ads(workspace, [*new, {"id": "a7", "fields": {"brand": "b1"}}], delete=["a8"])
        replica.catch_up()
        for _ in range(6):
            asked = [any_request(draw) for _ in range(32)]
            assert answers(replica, asked) == nearly([ask(replica, route, **body) for route, body in asked])


@pytest.mark.parametrize("typed", [[None], ["olive oil", "olvie oil", "coffee", "cofee beans", "qqqq"]])
def test_the_largest_batch_in_one_pass_changes_no_answer(trained, device, typed):
    with opened(trained) as workspace:
        replica = Replica(workspace, device)
        write_ads(workspace, [{"id": "new", "bid": 9, "fields": {"title": "Olive oil and coffee beans"}}])
        replica.catch_up()
        bodies = [
            {"user": {"user_id": f"u{n}"}, "query": typed[n % len(typed)], "k": 3, "exclude": [f"a{n}"]}
            for n in range(GPU_BATCH)
        ]
        together = answers(replica, [("recommend", body) for body in bodies])
        assert together == nearly([ask(replica, "recommend", **body) for body in bodies])
        assert sum(bool(answer["ads"]) for answer in together) > 0.7 * GPU_BATCH


def test_a_batch_under_way_keeps_its_ads_whatever_changes(trained, device):
    body = {"user": {"user_id": "u5"}, "k": 300, "fields": ["brand"]}
    with opened(trained, overlay={"cap": 1}) as workspace:
        replica, pending, expected = Replica(workspace, device), [], []
        query = query_of(replica, "recommend", body)
        for turn in range(6):  # the second ad is a patch, and each turn retires both of their parts
            write_ads(workspace, [{"id": ad, "bid": 9 + turn, "fields": {"brand": turn}} for ad in ("new", "a7")])
            write_ads(workspace, [{"id": "a7", "targeting": None, "status": "active", "campaign": None}])
            replica.catch_up()
            pending.append(replica.launch(replica.arms.active, [query], Timings()))
            expected.append({"new": (9 + turn, turn), "a7": (9 + turn, turn)})
        assert replica.arms.active.overlay.patches
        for own, wanted in zip(pending, expected, strict=True):
            ads = answer_of(query, own.collect()[0], ["brand"])["ads"]
            assert {ad["id"]: (ad["bid"], ad["fields"]["brand"]) for ad in ads if ad["id"] in wanted} == wanted


def test_options_cost_a_batch_no_further_search(trained, device, monkeypatch):
    asked = [
        ("recommend", {"k": n, "candidates": 200 + n, "exclude": [f"a{n}"], "filter": {"field": "bid", "gt": n / 99}})
        for n in range(1, 20)
    ]
    searched, search = [], View.search
    with opened(trained) as workspace:
        replica = Replica(workspace, device)
        monkeypatch.setattr(View, "search", lambda *given: searched.append(len(given[1])) or search(*given))
        assert [len(answer["ads"]) for answer in answers(replica, asked)] == list(range(1, 20))
    assert searched == [19]


@pytest.mark.gpu
def test_a_batch_of_recommendations_comes_back_from_a_gpu_in_one_copy(trained, monkeypatch):
    asked = [("recommend", {"user": {"user_id": f"u{n}"}, "exclude": [f"a{n}"], "per_advertiser": 2}) for n in range(9)]
    copied, start = [], Download.__init__
    with opened(trained) as workspace:
        write_ads(workspace, [{"id": "new0", "fields": {"brand": "b1"}}])
        replica = Replica(workspace, select_device("cuda"))
        monkeypatch.setattr(Download, "__init__", lambda own, tensors: start(own, copied.append(tensors) or tensors))
        assert all(answer["ads"] for answer in answers(replica, asked))
    assert [tensors[0].shape for tensors in copied] == [(9, 10, 6)]
