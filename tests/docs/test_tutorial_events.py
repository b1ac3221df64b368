"""The page's own steps. Only its waits are shortened: the trial's length, and the minute until a training."""

import csv
from datetime import timedelta

from scheduler.rebuilds.judge import Judge
from scheduler.rebuilds.schedule import StandardCron


def test_the_tutorial_goes_from_serving_through_events_to_a_release(reader, monkeypatch):
    monkeypatch.setenv("ADFRAME_TRAINING", '{"epochs": 6, "dim": 16}')
    loaded, begin = [], Judge.begin

    def compile_first(judge, run, generation, began):  # or a busy machine would spend the short trial on that
        loaded.append(judge._replica._load(generation))
        begin(judge, run, generation, began)

    def soon_and_then_no_more(cron, previous, now):
        return now + timedelta(seconds=3600 if loaded else 2)

    monkeypatch.setattr(Judge, "begin", compile_first)
    monkeypatch.setattr(StandardCron, "get_next_fire_time", soon_and_then_no_more)
    reader.replace["CANARY_SECONDS=60"] = "CANARY_SECONDS=6"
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
