"""Edits that other processes embed serve as those that the engine embeds itself."""

import contextlib
from multiprocessing.context import SpawnProcess
from unittest import mock

import pytest

from index.engine import tiers
from index.engine.drafting import Drafting
from index.engine.replica import Replica
from index.errors import UnavailableError
from tests.index.shards.groups import nearly
from tests.workspaces import ask, opened, write_ads

BODY = {"user": {"user_id": "u5", "country": "DE"}, "k": 400, "fields": ["brand", "advertiser"], "per_advertiser": 3}
FILTERS = [{"field": "brand", "in": ["b1", "novel"]}, {"field": "size", "gt": 1}, {"field": "bid", "gt": 2}]


def edit(number):
    fields = {"brand": ["b1", "b2", "novel"][number % 3], "size": number}
    rule = {"field": "country", "in": ["DE" if number % 4 else "FR"]}
    return {"id": f"a{number * 97}", "bid": 1 + number, "advertiser": "v", "fields": fields, "targeting": rule}


def test_they_give_the_same_answers_and_one_that_dies_is_replaced(trained, device, monkeypatch):
    monkeypatch.setattr(tiers, "FEW", 3)
    monkeypatch.setattr(tiers, "SMALL", 4)
    with contextlib.closing(Drafting()) as drafting, opened(trained, overlay={"cap": 8}) as workspace:
        replicas = Replica(workspace, device, drafting=drafting), Replica(workspace, device)
        for numbers in (range(5, 7), range(5, 13), range(4)):  # a small edit, a large one, and patches
            write_ads(workspace, [*map(edit, numbers)])
            for replica in replicas:
                replica.catch_up()
            for rule in FILTERS:
                ours, theirs = (ask(replica, "recommend", **BODY, filter=rule) for replica in replicas)
                assert ours == nearly(theirs) and any(ad["fields"]["advertiser"] == "v" for ad in ours["ads"])
            if len(numbers) == 8:
                (dead := drafting.workers[0].process).kill()
                with mock.patch.object(SpawnProcess, "start", side_effect=OSError), pytest.raises(UnavailableError):
                    replicas[0].arms.active.maker.segment([])
        assert replicas[0].arms.active.overlay.patches and drafting.workers[0].process is not dead
    assert not any(worker.process.is_alive() for worker in drafting.workers)
