"""The page's own steps. Only its waits are shortened: the trial's length, and the minute until a training."""

import csv
from datetime import timedelta

from scheduler.rebuilds.schedule import StandardCron


def test_the_tutorial_goes_from_serving_through_events_to_a_release(reader, monkeypatch):
    monkeypatch.setenv("ADFRAME_TRAINING", '{"epochs": 6, "dim": 16}')
    monkeypatch.setattr(StandardCron, "get_next_fire_time", lambda _, previous, now: now + timedelta(seconds=2))
    reader.replace["CANARY_SECONDS=60"] = "CANARY_SECONDS=3"
    reader.replace["while not judged:"] = "while not judged and len(client.rebuilds().rebuilds) < 40:"
    reader.follow("tutorial-events.md")

    by_position = list(csv.DictReader(reader.output("/admin/reports").splitlines()))
    assert [row["impressions"] for row in by_position] == ["302", "300", "300", "300", "300"]
    run, (answer,) = reader.names["judged"][-1], reader.answers("/v1/recommend")
    assert reader.output("train_cron").splitlines() == [run.release.state, run.release.verdict, run.release.reason]
    assert min(run.release.canary.clicks, run.release.active.clicks) > 0
    active = reader.server.front.workspace.lifecycle.state().active
    assert (run.release.state, active) in (("promoted", run.generation), ("dropped", "g000001"))
    assert len(answer["ads"]) == 3
