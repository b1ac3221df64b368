"""Scheduled trainings that go out as canaries, over HTTP. A training hands back the same weights as a new model."""

import shutil
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from app import answers
from app.front import trial as front_trial
from index import rebuild as rebuilding
from index.delivery.trials import LOOKS
from index.engine import rankers
from index.errors import ConflictError
from index.generation.manifest import GateResult
from scheduler.rebuilds import judge
from scheduler.rebuilds.runs import Release, Run
from scheduler.rebuilds.schedule import Rebuilds
from scheduler.rebuilds.standalone import NoReplica
from tests.app.servers import build_in_this_process, ok, serving
from tests.scheduler.test_manager import managing
from tests.workspaces import CPU, wait_until

SHARE = {"canary_share": 0.5}
FIRST_LOOK, LAST_LOOK = 72_000 * LOOKS[0] + 1_801, 72_000 + 1_801


@pytest.fixture
def clock(monkeypatch):
    """Its `ahead` moves the time of the judge and of the front end's periods."""
    clock = SimpleNamespace(ahead=0, time=lambda: time.time() + clock.ahead)
    monkeypatch.setattr(judge, "time", clock)
    monkeypatch.setattr(front_trial, "time", clock)
    return clock


@pytest.fixture(scope="module")
def compile_once():
    """Every ranker here has the same weights, and compiling is most of a test's time."""
    compile_ranker, compiled = rankers.compile_ranker, []

    def first(*arguments):
        compiled[:] = compiled or [compile_ranker(*arguments)]
        return compiled[0]

    return first


@pytest.fixture(autouse=True)
def log(monkeypatch, compile_once):
    """A new `stamp` stands for new events to train on."""
    log = SimpleNamespace(stamp="first")

    def train(job, *_):
        store = job.workspace.models
        current = store.current()
        saved = [
            SimpleNamespace(save=lambda folder, name=name: copy(store.folder / name, folder))
            for name in (current.rankers["default"], current.retrieval)
        ]
        return store.save({"default": saved[0]}, saved[1], current.report, log.stamp)

    def copy(source, folder):
        shutil.copytree(source, folder, dirs_exist_ok=True)

    build_in_this_process(monkeypatch)
    monkeypatch.setattr(rankers, "compile_ranker", compile_once)
    monkeypatch.setattr(rebuilding.Job, "_train", train)
    monkeypatch.setattr(rebuilding, "_training_stamp", lambda *_, **__: log.stamp)
    monkeypatch.setattr(rebuilding.Job, "_judge", lambda *_: [GateResult(gate="", passed=True, detail="")])
    return log


def recommend(client, user, **options):
    return ok(client.post("/v1/recommend", json={"user": {"user_id": user}, "k": 2, "candidates": 10, **options}))


def send(client, kind, ads):
    ok(client.post("/v1/events", json={"events": [{"type": kind, "token": ad["token"]} for ad in ads]}))


def read_run(client, run):
    return answers.Rebuild(**ok(client.get(f"/admin/rebuilds/{run}")))


def scheduled(client, train):
    run = client.front.runs.add(Run(trigger="schedule", train=train)).id
    return wait_until(lambda: (found := read_run(client, run)).finished_at and found)


def start_trial(client):
    send(client, "click", recommend(client, "u1")["ads"])
    run = scheduled(client, train=True)
    assert (run.state, run.release.state) == ("succeeded", "running")
    wait_until(lambda: client.service.replica.arms.canary)
    client.front.recorder.trial.follow_trial()
    return run


def ended(client, run):
    return wait_until(lambda: (found := read_run(client, run.id).release).state != "running" and found)


def served(client):
    state = client.front.workspace.lifecycle.state()
    wait_until(lambda: {generation.id for generation in client.service.replica.generations()} == state.served)
    return ok(client.get("/admin/generations"))["active"], ok(client.get("/admin/canary"))["generation"]


@pytest.mark.parametrize(("verdict", "state"), [("better", "promoted"), ("worse", "dropped")])
def test_clicks_that_come_late_and_after_a_restart_decide(trained, clock, verdict, state):
    with serving(trained, rebuilds=SHARE) as client:
        run = start_trial(client)
        assert served(client) == ("g000001", run.generation)
        counted = [recommend(client, f"user{number}") for number in range(60)]
        counted.append(recommend(client, "user0", filter={"field": "campaign", "in": ["none"]}))
        uncounted = recommend(client, "tester", canary=verdict == "worse")["ads"]
        clock.ahead = 1_500  # the second period, which the first look leaves out
        uncounted += recommend(client, "later")["ads"]
    arms = {
        "canary": [answer for answer in counted if answer["generation"] == run.generation],
        "active": [answer for answer in counted if answer["generation"] != run.generation],
    }
    winner, loser = ("canary", "active") if verdict == "better" else ("active", "canary")
    clicked = [ad for answer in arms[winner] for ad in answer["ads"]]
    with serving(trained, rebuilds=SHARE) as client:
        send(client, "click", clicked + uncounted)
        send(client, "click", clicked)
        send(client, "impression", [ad for answer in counted for ad in answer["ads"]])
        clock.ahead = FIRST_LOOK
        release = ended(client, run)
        assert (release.state, release.verdict, release.looks) == (state, verdict, 1)
        assert ("earns more" if verdict == "better" else "earns less") in release.reason
        assert dict(getattr(release, winner)) == {
            "requests": len(arms[winner]),
            "clicks": len(clicked),
            "value_per_request": pytest.approx(sum(ad["bid"] for ad in clicked) / len(arms[winner])),
            "calibration": pytest.approx(sum(ad["ctr"] for ad in clicked) / len(clicked)),
        }
        assert (getattr(release, loser).requests, getattr(release, loser).clicks) == (len(arms[loser]), 0)
        assert [scheduled(client, train).state for train in (False, True)] == ["skipped", "skipped"]
        assert served(client) == (run.generation if state == "promoted" else "g000001", None)


def test_with_too_little_traffic_a_canary_is_promoted_over_the_refreshed_generation(trained, clock):
    with serving(trained) as client:
        run = start_trial(client)
        ok(client.patch("/admin/ads/a1", json={"bid": 3}))
        refresh = scheduled(client, train=False)
        clock.ahead = FIRST_LOOK
        wait_until(lambda: read_run(client, run.id).release.looks)
        assert served(client) == (refresh.generation, run.generation)
        clock.ahead = LAST_LOOK
        release = ended(client, run)
        assert (release.verdict, release.looks) == ("undecided", len(LOOKS))
        assert "too little traffic" in release.reason
        assert (release.state, served(client)) == ("promoted", (run.generation, None))
        assert ok(client.get("/admin/generations"))["previous"] == refresh.generation


@pytest.mark.parametrize(("was_calibrated", "state"), [(True, "dropped"), (False, "promoted")])
def test_a_canary_that_only_looks_worse_is_dropped_unless_it_is_the_first_with_click_rates(was_calibrated, state):
    def manifest(calibrated):
        return SimpleNamespace(recipe=SimpleNamespace(report={"calibrated": calibrated}))

    replica = Mock()
    replica.workspace.active_manifest.return_value = manifest(was_calibrated)
    replica.workspace.generations.manifest.return_value = manifest(True)
    release = Release(verdict="doubtful", reason="")
    judge.Judge(replica, Mock(), Rebuilds())._act(Run(), release, Mock(), Mock())
    acts = {"promoted": replica.activate_build, "dropped": replica.workspace.lifecycle.drop_trial}
    assert [name for name, act in acts.items() if act.called] == [state]


def test_an_operator_overrules_a_trial_even_as_it_is_being_decided(market, clock, log):
    active, lifecycle = scheduled(market, train=True), market.front.workspace.lifecycle
    assert (active.release, served(market)) == (None, (active.generation, None))  # no events have come so far
    for act in ("remove", "take over", "swap", "roll back"):
        log.stamp = act
        run = start_trial(market)
        seen = lifecycle.state()
        method, route, body, expected = {
            "remove": ("DELETE", "canary", None, (seen.active, None)),
            "take over": ("PUT", "canary", {"generation": run.generation, "share": 0.2}, (seen.active, run.generation)),
            "swap": ("POST", "swap", {"generation": "g000001"}, ("g000001", None)),
            "roll back": ("POST", "rollback", None, (active.generation, None)),
        }[act]
        ok(market.request(method, f"/admin/{route}", json=body))
        with pytest.raises(ConflictError):
            lifecycle.activate_build(run.generation, seen, scheduled=True)
        lifecycle.drop_trial()
        clock.ahead += LAST_LOOK if act == "take over" else 0
        assert ended(market, run).state == "overruled"
        assert scheduled(market, train=True).state == "skipped"
        assert served(market) == expected
        ok(market.delete("/admin/canary"))


def test_only_the_lease_holder_judges_and_it_takes_up_what_a_dead_one_left(trained, clock):
    with serving(trained) as client:
        run = start_trial(client)
    with serving(trained, rebuilds={"here": False}) as other:
        runs = other.front.runs
        runs.save(runs.get(run.id).model_copy(update={"state": "running", "generation": None, "release": None}))
        clock.ahead = LAST_LOOK
        other.service.manager._work()
        assert served(other) == ("g000001", run.generation)
        workspace = other.service.workspace
        with managing(workspace, replica=NoReplica(workspace, CPU), undecided="drop"):
            wait_until(lambda: read_run(other, run.id).release)
            assert ended(other, run).state == "dropped"
        assert (read_run(other, run.id).generation, served(other)) == (run.generation, ("g000001", None))
