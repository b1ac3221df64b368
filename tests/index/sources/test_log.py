"""Interactions beside events, the window of training, and columns that a log gains later."""

import json
from functools import partial

import numpy as np
import pytest

from app import creation
from index.catalog.ads import all_ads
from index.catalog.users import erase_user, get_users
from index.engine.replica import Replica
from index.rebuild import _latest_training
from index.sources import reading
from index.sources.log import load_log
from index.sources.sync import changed_sources
from tests.workspaces import CPU, ask, build, create, ignore, job_for, opened
from towers.errors import InputError
from towers.tables import read_batches

T, DAY = 1_700_000_000, 86_400
ADS = "ad_id,bid,status\na,2,active\nb,3,paused\nc,1,active\nd,1,active\n"
EVENTS = f"user_id,ad_id,click,time\nu,a,1,{T + 10}\nu,b,0,{T + 20}\nu,c,1,{T + 30}\nv,a,0,{T + 40}\n"
BOUGHT = f"user_id,ad_id,time\nu,d,{T + 25}\nw,a,{T + 1}\nu,b,{T + 5}\n"
BRIEF = {"epochs": 1, "dim": 8}


def make(root, warn=ignore, hints=None, ad_columns=(), **texts):
    for name, text in texts.items():
        (root / f"{name}.csv").write_text(text)
    return create(root, warn, hints, ad_columns=ad_columns, **{name: root / f"{name}.csv" for name in texts})


def histories(workspace):
    with workspace.database.read() as connection:
        return {key: "".join(user.history) for key, user in get_users(connection, "uvw").items() if user.history}


def rows(read):
    return [row for table in read() for row in table.to_pylist()]


@pytest.mark.parametrize(
    ("header", "hints"),
    [
        ("user_id,ad_id,time", {}),
        ("User ID,Ad-Id,TIME", {}),
        ("customer_id,product_id,purchased_at", {}),
        ("buyer,thing,when", {"interaction_columns": {"user_id": "buyer", "ad_id": "thing", "time": "when"}}),
        ("ad_id,user_id,time", {"interaction_columns": {"user_id": "ad_id", "ad_id": "user_id"}}),
    ],
)
def test_interactions_join_the_events_however_they_name_their_keys(tmp_path, header, hints):
    make(tmp_path, hints=hints, ads=ADS, events=EVENTS, interactions=BOUGHT.replace("user_id,ad_id,time", header))
    warnings = []
    with opened(tmp_path) as workspace:
        assert histories(workspace) == {"u": "badc", "w": "a"}
        erase_user(workspace.database, "w")
        log = load_log(workspace, warn=warnings.append)
        assert rows(log.interactions) == [
            {"user_id": "u", "ad_id": "d", "time": T + 25},
            {"user_id": "u", "ad_id": "b", "time": T + 5},
        ]
        assert [row["click"] for row in rows(log.events)] == [1, 0, 1, 0]
        log = load_log(workspace, since=T + 10, until=T + 30, warn=ignore)
        assert [row["ad_id"] for row in rows(log.interactions) + rows(log.events)] == ["d", "a", "b"]
    assert not warnings


def test_a_key_takes_the_place_of_a_column_with_its_name(tmp_path):
    bought = f"buyer,user_id,ad_id,time\nu,v,d,{T}\n"
    make(tmp_path, hints={"interaction_columns": {"user_id": "buyer"}}, events=EVENTS, interactions=bought)
    with opened(tmp_path) as workspace:
        assert histories(workspace) == {"u": "dac"}


def test_with_no_times_the_interactions_come_first(tmp_path):
    make(tmp_path, hints={"ignore": ["time"]}, events=EVENTS, interactions="user_id,ad_id\nu,d\nu,b\n")
    with opened(tmp_path) as workspace:
        assert histories(workspace) == {"u": "dbac"}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"interactions": EVENTS}, "interactions.csv, line 3: the column click .* no click.*--events"),
        ({"events": EVENTS, "interactions": f"user_id,ad_id,time,Clicked\nu,a,{T},no\n"}, "line 2: the column Clicked"),
        ({"interactions": BOUGHT, "hints": {"label": "click"}}, "--label names a column of --events"),
        (
            {"events": EVENTS, "interactions": "user_id,ad_id\nu,a\n"},
            r"events have times \(time\) and the interactions",
        ),
        ({"events": EVENTS, "interactions": "user_id,ad_id,time\nu,a,\n"}, "and the interactions have none"),
        ({"events": "user_id,ad_id\nu,a\n", "interactions": BOUGHT}, "interactions have times .* events have none"),
        ({"events": EVENTS, "interactions": "user_id,ad_id,paid\n"}, "no rows to find their time by"),
        ({"events": EVENTS, "interactions": BOUGHT + "u,a,soon\n"}, "interactions.csv, line 5, column time"),
        ({"events": EVENTS, "interactions": f"who,ad_id,time\nu,a,{T}\n"}, "--interaction-columns user_id=COLUMN"),
        (  # the ads' product is not their id
            {"ads": "ad_id,sku\na,x\n", "events": EVENTS, "interactions": f"user_id,sku,time\nu,x,{T}\n"},
            "--interaction-columns ad_id=COLUMN",
        ),
        ({"events": EVENTS + f"u,d,,{T}\n"}, "line 6, column click.*--interactions"),
        ({"events": EVENTS, "hints": {"interaction_columns": {"time": "at"}}}, "needs --interactions"),
    ],
)
def test_interactions_that_cannot_be_read_rightly_are_refused(tmp_path, given, words):
    with pytest.raises(InputError, match=words):
        make(tmp_path, **given)


def test_a_label_that_the_interactions_gain_is_refused_once_it_marks_a_non_click(tmp_path):
    make(tmp_path, events=EVENTS, interactions=f"user_id,ad_id,time,click\nu,d,{T},1\n")
    with opened(tmp_path) as workspace:
        assert rows(load_log(workspace, warn=ignore).interactions) == [{"user_id": "u", "ad_id": "d", "time": T}]
        (tmp_path / "interactions.csv").write_text(EVENTS)
        with pytest.raises(InputError, match="line 3: the column click"):
            job_for(workspace).read_sources()


@pytest.mark.parametrize("logs", [("events",), ("interactions",), ("events", "interactions")])
def test_a_logs_bid_and_status_reach_neither_the_models_nor_the_ads(tmp_path, logs):
    lines = "".join(f"u,a,{T + row},{row + 0.5},state {row}\n" for row in range(300))
    warnings = []
    make(tmp_path, warnings.append, ads=ADS, **dict.fromkeys(logs, "user_id,ad_id,time,bid,status\n" + lines))
    with opened(tmp_path) as workspace:
        assert workspace.schema.fields == ()
        assert [(ad.bid, ad.status) for ad in next(all_ads(workspace.database))[:2]] == [(2, "active"), (3, "paused")]
    assert not warnings


def test_both_logs_give_the_ads_and_neither_blanks_the_others_fields(tmp_path):
    events = f"user_id,ad_id,click,time,brand,bid\nu,a,1,{T},x,2.5\nu,b,0,{T},y,3\n"
    bought = f"user_id,sku,time,brand,shelf,quantity\nu,a,{T + 1},,top,2\nu,c,{T + 2},z,low,1\n"
    lines = make(tmp_path, ad_columns=("brand", "shelf", "bid"), events=events, interactions=bought)
    assert "interactions: the columns that the events lack are ignored: quantity" in lines
    with opened(tmp_path) as workspace:
        assert [field.name for field in workspace.schema.with_role("ad", "context")] == ["brand", "shelf"]
        assert {ad.id: (ad.bid, json.loads(ad.fields)) for ad in next(all_ads(workspace.database))} == {
            "a": (2.5, {"brand": "x", "shelf": "top"}),
            "b": (3, {"brand": "y"}),
            "c": (1, {"brand": "z", "shelf": "low"}),
        }


def test_a_history_follows_both_logs_and_outlasts_the_rotation_of_one(tmp_path):
    make(tmp_path, ads=ADS, events=EVENTS, interactions=BOUGHT)
    with opened(tmp_path) as workspace:

        def after(name, text):
            assert not changed_sources(workspace)
            (tmp_path / f"{name}.csv").write_text(text)
            job_for(workspace).read_sources()
            return histories(workspace)["u"]

        assert after("interactions", BOUGHT.replace(f"u,d,{T + 25}", f"u,a,{T + 35}\nv,d,{T}")) == "baca"
        assert after("events", f"user_id,ad_id,click,time\nu,d,1,{T + 50}\n") == "bacad"
        assert after("events", f"user_id,ad_id,click,time\nu,b,1,{T + 60}\nu,c,0,{T + 61}\n") == "bacadb"


def clicks(count, header="user_id,ad_id,time,slot", start=T):
    random = np.random.default_rng(0)
    users, ads = random.integers(20, size=count), random.integers(30, size=count)
    return header + "\n" + "".join(f"u{users[n]},a{ads[n]},{start + n},s{n % 3}\n" for n in range(count))


def test_interactions_alone_train_as_a_log_of_clicks_does(tmp_path):
    found = {}
    for source in ("events", "interactions"):
        (root := tmp_path / source).mkdir()
        make(root, **{source: clicks(300)})
        with opened(root, training=BRIEF) as workspace:
            assert not job_for(workspace).train()["calibrated"]
            build(workspace)
            found[source] = ask(Replica(workspace, CPU), "recommend", user={"user_id": "u1", "slot": "s1"})["ads"]
            assert _latest_training(workspace)
            (root / f"{source}.csv").write_text(clicks(301))
            assert not _latest_training(workspace)
    assert found["interactions"] == found["events"]


def test_interactions_alone_may_name_an_id_otherwise_than_the_ads_do(tmp_path):
    make(tmp_path, ads=ADS, interactions=BOUGHT.replace("ad_id", "product_id"))
    with opened(tmp_path) as workspace:
        log = load_log(workspace, warn=ignore)
        assert ([row["ad_id"] for row in rows(log.interactions)], rows(log.events)) == (["d", "a", "b"], [])


def daily(days, label=False):
    return "user_id,ad_id,time" + ",click" * label + "".join(f"\nu,a,{T + day * DAY}" + ",1" * label for day in days)


@pytest.mark.parametrize(
    ("window", "span", "events", "interactions", "warned"),
    [
        (3, {}, [9, 8], [10, 8], ""),
        (2.5, {}, [9, 8], [10, 8], ""),
        (100, {}, [0, 9, 7, 8, 5], [10, 8, 6], ""),
        (3, {"since": 9}, [9], [10], ""),
        (3, {"since": 1}, [9, 8], [10, 8], ""),
        (3, {"until": 8}, [7, 5], [6], ""),
        (1, {}, [], [10], "leaves out all of the events"),
    ],
)
def test_the_window_counts_back_from_the_latest_event(tmp_path, window, span, events, interactions, warned):
    make(tmp_path, events=daily([0, 9, 7, 8, 5], label=True), interactions=daily([10, 8, 6]))
    warnings = []
    with opened(tmp_path, training={"window_days": window}) as workspace:
        log = load_log(workspace, **{key: T + day * DAY for key, day in span.items()}, warn=warnings.append)
        days = [[(row["time"] - T) / DAY for row in rows(read)] for read in (log.events, log.interactions)]
    assert days == [events, interactions]
    assert [warned in warning for warning in warnings] == [True] * bool(warned)


def test_a_wrong_clock_does_not_move_the_window(tmp_path):
    make(tmp_path, events=daily([0, 5, 6]) + "\nu,b,9999-01-01")
    warnings = []
    with opened(tmp_path, training={"window_days": 2}) as workspace:
        assert [row["ad_id"] for row in rows(load_log(workspace, warn=warnings.append).events)] == ["a", "a", "b"]
    assert ["in the future" in warning for warning in warnings] == [True]


def test_the_window_moves_with_the_log_and_a_new_one_is_a_reason_to_train(tmp_path):
    make(tmp_path, events=clicks(200))
    with opened(tmp_path, training=BRIEF | {"window_days": 1}) as workspace:
        (tmp_path / "events.csv").write_text(clicks(200) + clicks(120, "", T + 2 * DAY))
        assert job_for(workspace).train()["events"] == 120
        assert _latest_training(workspace)
    with opened(tmp_path, training=BRIEF | {"window_days": 5}) as workspace:
        assert not _latest_training(workspace)


def test_a_window_needs_times_and_a_length(tmp_path):
    make(tmp_path, events="user_id,ad_id\nu,a\n")
    with opened(tmp_path, training={"window_days": 7}) as workspace:
        for job in (job_for(workspace).train, job_for(workspace).evaluate):
            with pytest.raises(InputError, match="window_days needs a time column"):
                job()
    with pytest.raises(InputError, match="window_days is 0"):
        opened(tmp_path, training={"window_days": 0})


@pytest.fixture
def small_batches(monkeypatch):
    for module in (creation, reading):
        monkeypatch.setattr(module, "read_batches", partial(read_batches, rows=100))


def gaining(folder, form, late):
    """A log of 300 rows, whose last 150 gain the columns that `late` gives."""
    records = [{"user_id": f"u{n % 17}", "ad_id": f"a{n % 29}", "time": T + n} for n in range(300)]
    records[150:] = [record | late(n) for n, record in enumerate(records[150:])]
    if form == "lines":
        lines = [json.dumps(record) for record in records]
        lines[149] += "\n" * 1000  # so that the reader's first piece ends here
        (folder / "log.jsonl").write_text("\n".join(lines))
        return folder / "log.jsonl", "log.jsonl, line 1151"
    for number, part in enumerate((records[:150], records[150:])):
        lines = [part[0], *(map(str, record.values()) for record in part)]
        (folder / f"log-{number}.csv").write_text("\n".join(map(",".join, lines)))
    return folder / "log-*.csv", "log-1.csv, line 2"


@pytest.mark.parametrize("source", ["events", "interactions"])
@pytest.mark.parametrize("form", ["files", "lines"])
def test_a_column_after_the_sample_is_reported_at_init_and_at_every_reading(tmp_path, small_batches, form, source):
    log, place = gaining(tmp_path, form, lambda n: {"device": f"d{n % 2}"})
    at_init, at_train = [], []
    create(tmp_path, at_init.append, **{source: log})
    with opened(tmp_path) as workspace:
        read = getattr(load_log(workspace, warn=at_train.append), source)
        assert len(rows(read) + rows(read)) == 600
    assert at_init == at_train
    assert [f"{place}: the column device first appears here" in warning for warning in at_init] == [True]


@pytest.mark.parametrize("form", ["files", "lines"])
def test_a_late_column_within_the_sample_is_a_field_and_is_noted(tmp_path, form):
    log, place = gaining(tmp_path, form, lambda n: {"device": f"d{n % 2}"})
    lines = create(tmp_path, events=log)
    assert "context fields: device (categorical)" in lines
    assert sum("device first appears at" in line and place in line for line in lines) == 1


def test_a_late_column_is_learned_once_it_is_named(tmp_path, small_batches):
    create(tmp_path, events=gaining(tmp_path, "files", lambda n: {"device": f"d{n % 2}"})[0])
    warnings = []
    with opened(tmp_path, training=BRIEF, fields={"device": {"role": "context"}}) as workspace:
        job_for(workspace, warn=warnings.append).train()
        build(workspace)
        assert "device" in [field["name"] for field in Replica(workspace, CPU).arms.active.describe_fields()["fields"]]
    assert not any("device" in warning for warning in warnings)


def test_a_late_label_stops_the_log_from_passing_for_clicks(tmp_path, small_batches):
    log, _ = gaining(tmp_path, "files", lambda n: {"click": int(n < 60)})
    with pytest.raises(InputError, match=r"log-1.csv, line 62: the column click .*--interactions"):
        create(tmp_path, events=log)
