"""Recorded events in the log of training and of the gates."""

import time
from collections import Counter

import numpy as np
import pytest

from index.catalog.users import UserChange, erase_user, write_users
from index.delivery import archive
from index.delivery.events import check_event
from index.delivery.ledger import record, token_key
from index.delivery.profile_changes import log_profile_changes
from index.delivery.tokens import Occasion, Tokens
from index.delivery.totals import fold
from index.engine.replica import Replica
from index.rebuild import _training_stamp, up_to_date
from index.sources import log_merging
from index.sources.log import has_log, load_log
from tests.index.sources.test_log import ADS, BOUGHT, BRIEF, DAY, EVENTS, T, make, rows
from tests.workspaces import CPU, ask, build, ignore, job_for, opened
from towers.errors import InputError
from towers.log.clicks import Joiner, read_clicks
from towers.progress import silent

HOUR = 3_600
LATER = (T // DAY + 10) * DAY
FIELDS = {
    "device": {"role": "context"},
    "age": {"role": "user", "type": "numeric"},
    "likes": {"role": "user", "type": "multi", "separator": "|"},
}


@pytest.fixture
def any_clicks_do(monkeypatch):
    monkeypatch.setattr(log_merging, "FEWEST_CLICKS", 1)


def serve(workspace, at, user, ads, **fields):
    tokens = Tokens(token_key(workspace.database))
    return tokens.issue(Occasion(at, "g1", "default", user, fields), [(ad, "", "", 0.1, 0.1) for ad in ads])


def send(workspace, at, shown=(), clicked=(), others=()):
    sent = [{"type": "impression", "token": token} for token in shown]
    sent += [{"type": "click", "token": token} for token in clicked]
    tokens = Tokens(token_key(workspace.database))
    events = [check_event(event, tokens, workspace.config.delivery, at) for event in (*sent, *others)]
    with workspace.database.write() as connection:
        record(connection, events, at, 10)


def show(workspace, at, user, ads, clicked="", **fields):
    tokens = serve(workspace, at, user, ads, **fields)
    send(workspace, at, tokens, [tokens[ads.index(ad)] for ad in clicked])


def bought(user, ad):
    return {"type": "interaction", "id": f"{user}/{ad}", "user_id": user, "ad": ad}


def store_oldest(workspace):
    fold(workspace.database)
    due = archive.due_batches(workspace.database, time.time() + DAY)
    archive.archive(workspace.database, workspace.event_files, due)


def read(workspace, warn=ignore, **span):
    """The impressions as user, ad and label, and the interactions as user and ad."""
    log = load_log(workspace, warn=warn, **span)
    shown = sorted(f"{row['user_id']}{row['ad_id']}{row[log.schema.label]:.0f}" for row in rows(log.events))
    return " ".join(shown), " ".join(sorted(row["user_id"] + row["ad_id"] for row in rows(log.interactions)))


def test_each_token_is_one_row_whatever_the_order_and_place_of_its_events(tmp_path, any_clicks_do):
    make(tmp_path, ads=ADS)
    random, sent, expected = np.random.default_rng(0), [], Counter()
    with opened(tmp_path, fields=FIELDS) as workspace:
        for number in range(60):
            at, user, device = LATER + 180 * number, ["u", "v", "gone", None][number % 4], f"d{number}"
            for rank, token in enumerate(serve(workspace, at, user, "abc", device=device), 1):
                kinds = [["impression"], ["impression", "click"], ["click"], []][random.integers(4)]
                slot = int(random.integers(9)) if number % 3 else None
                for kind in kinds * 2:
                    sent.append((at + random.integers(2 * HOUR), {"type": kind, "token": token, "position": slot}))
                sent.append((at, {"type": "conversion", "token": token, "id": token[:20]}))
                if kinds and user != "gone":
                    expected[
                        user, "abc"[rank - 1], at, device, str(rank if slot is None else slot), "click" in kinds
                    ] += 1
        for number, (at, event) in enumerate(sorted(sent, key=lambda each: each[0])):
            send(workspace, float(at), others=[event])
            if number == len(sent) // 2:
                erase_user(workspace.database, "gone")
        store_oldest(workspace)
        store_oldest(workspace)
        due = archive.due_batches(workspace.database, time.time())
        with pytest.MonkeyPatch.context() as patch:  # a crash leaves the third hour in both places
            patch.setattr(workspace.database, "write", lambda: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                archive.archive(workspace.database, workspace.event_files, due)
        assert len(workspace.event_files.names()) == 3
        log = load_log(workspace, warn=ignore)
        show(workspace, LATER + DAY, "u", "ab")  # too late for this log's passes
        names = ("user_id", "ad_id", log.schema.time, "device", "position", log.schema.label)
        assert Counter(tuple(row[name] for name in names) for row in rows(log.events)) == expected
        assert not rows(log.interactions)


def test_a_requests_fields_are_read_as_serving_reads_them_and_the_profile_gives_the_rest(tmp_path):
    make(tmp_path, ads=ADS, events=EVENTS, users="user_id,age,likes\nu,30,x|y\n")
    with opened(tmp_path, fields=FIELDS) as workspace:
        show(workspace, LATER, "u", "a", "a", device=7.0, age="41", likes="p|q")
        show(workspace, LATER + 1, "u", "a", device={"not": "text"}, likes="['cut', 'sho")
        show(workspace, LATER + 2, "u", "a")
        show(workspace, LATER + 3, "u", "a", likes=[])
        joiner = Joiner(load_log(workspace, warn=ignore))
        found = joiner.user_columns(list(joiner.events())[-1].table).select(list(FIELDS)).to_pylist()
    assert [tuple(row.values()) for row in found] == [
        ("7", 41, ["p", "q"]),
        (None, 30, ["['cut', 'sho"]),
        (None, 30, ["x", "y"]),
        (None, 30, ["x", "y"]),
    ]


def test_fresh_impressions_wait_with_their_clicks_and_keep_a_training_due(tmp_path, monkeypatch):
    make(tmp_path, ads=ADS, events=EVENTS)
    now, warnings = time.time(), []
    with opened(tmp_path) as workspace:
        stamps = [_training_stamp(workspace)]
        show(workspace, now - 60, "w", "ab", "a")
        send(workspace, now - 60, others=[bought("w", "d")])
        assert read(workspace, warnings.append) == ("ua1 ub0 uc1 va0", "wd")
        assert "2 recorded impressions still wait" in warnings[0]
        stamps.append(_training_stamp(workspace))
        monkeypatch.setattr(time, "time", lambda: now + 3 * HOUR)
        assert read(workspace) == ("ua1 ub0 uc1 va0 wa1 wb0", "wd")
        stamps.append(_training_stamp(workspace))
        store_oldest(workspace)
        monkeypatch.setattr(time, "time", lambda: now + 4 * HOUR)
        assert _training_stamp(workspace) == stamps[-1]
        show(workspace, now, "w", "c")
        assert len({*stamps, _training_stamp(workspace)}) == 4


def test_clicks_with_no_impressions_beside_them_leave_the_rates_alone(tmp_path, monkeypatch):
    make(tmp_path, ads=ADS, events=BOUGHT)
    warnings = []
    with opened(tmp_path) as workspace:
        send(workspace, LATER, clicked=serve(workspace, LATER, "x", "c"))
        show(workspace, LATER + HOUR, "y", "ab", "a")
        assert read(workspace, warnings.append) == ("ub1 ud1 wa1", "xc ya")
        assert "1 of the 2 recorded impressions" in warnings[0]
        monkeypatch.setattr(log_merging, "FEWEST_CLICKS", 1)
        assert read(workspace) == ("ya1 yb0", "ub ud wa xc")


def test_impressions_whose_clicks_are_never_sent_leave_the_rates_alone(tmp_path):
    make(tmp_path, ads=ADS, events=EVENTS)
    with opened(tmp_path) as workspace:
        show(workspace, LATER, "y", "abc")
        assert read(workspace) == ("ua1 ub0 uc1 va0", "")


def test_events_that_are_also_in_the_files_count_once(tmp_path):
    make(tmp_path, ads=ADS, events=EVENTS, interactions=BOUGHT)
    warnings = []
    with opened(tmp_path) as workspace:
        show(workspace, T + 9, "u", "abc", "ac")
        send(workspace, T + 24, others=[bought("u", "d")])
        show(workspace, LATER, "x", "ab", "a")
        send(workspace, LATER, others=[bought("x", "d")])
        assert read(workspace, warnings.append) == ("ua1 ub0 uc1 va0 xa1 xb0", "ub ud wa xd")
        assert [warning.split()[0] for warning in warnings] == ["sources.events", "sources.interactions"]
        show(workspace, T + 15, "y", "abc", "abc")  # now most of that span's clicks are in no file
        assert "ya1" in read(workspace)[0]


def test_a_file_of_the_recorded_clicks_does_not_hide_their_impressions(tmp_path, any_clicks_do):
    make(tmp_path, ads=ADS, events=BOUGHT)
    warnings = []
    with opened(tmp_path) as workspace:
        show(workspace, T + 9, "u", "abcd", "bd")
        assert read(workspace, warnings.append) == ("ua0 ub1 uc0 ud1", "wa")
        assert "from the recorded events alone" in warnings[0]


def test_the_window_counts_back_from_recorded_events_and_older_files_are_not_read(tmp_path, any_clicks_do):
    make(tmp_path, ads=ADS, interactions=BOUGHT)
    with opened(tmp_path, training={"window_days": 2}) as workspace:
        for day, user in enumerate("pqrst"):
            show(workspace, LATER + day * DAY, user, "ab", "a")
            store_oldest(workspace)
        assert read(workspace, until=LATER + 2 * DAY) == ("pa1 pb0 qa1 qb0", "")
        (spoiled := tmp_path / workspace.event_files.names()[0]).write_text("not to be read")
        workspace.event_files.put(spoiled)
        assert read(workspace) == ("sa1 sb0 ta1 tb0", "")
        assert read(workspace, since=LATER + 4 * DAY) == ("ta1 tb0", "")


def test_after_files_with_no_times_recorded_events_keep_their_order(tmp_path, any_clicks_do):
    make(tmp_path, ads=ADS, interactions="user_id,ad_id\nu,d\n")
    with opened(tmp_path) as workspace:
        send(workspace, LATER + 5, others=[bought("u", "b")])
        show(workspace, LATER, "u", "ac", "a")
        log = load_log(workspace, warn=ignore)
        joiner = Joiner(log)
        assert log.schema.time is None
        assert joiner.ads["ad_id"].take(read_clicks(joiner, silent).ads).to_pylist() == ["d", "a", "b"]


def test_with_no_files_there_is_a_log_once_a_known_ad_is_clicked(tmp_path):
    make(tmp_path, ads=ADS)
    with opened(tmp_path) as workspace:
        with pytest.raises(InputError, match="no events to learn from"):
            load_log(workspace, warn=ignore)
        show(workspace, LATER, "u", "az", "z")
        assert not has_log(workspace)
        show(workspace, LATER, "u", "ab", "b")
        assert has_log(workspace)


def test_a_workspace_of_purchases_learns_click_rates_from_its_impressions(tmp_path):
    random, ads = np.random.default_rng(0), [f"a{number}" for number in range(8)]
    purchases = [(f"u{user}", str(ad)) for user in range(40) for ad in random.choice(ads, 3, replace=False)]
    make(tmp_path, ads="\n".join(["ad_id", *ads, ""]))
    rates, noticed = {"phone": 0.8, "desk": 0.3}, np.array([1, 0.6, 0.5, 0.3])
    with opened(tmp_path, training=BRIEF, fields={"device": {"role": "context"}}) as workspace:
        job = job_for(workspace)
        send(workspace, LATER - DAY, others=[bought(*purchase) for purchase in purchases])
        assert not job.train()["calibrated"]
        build(workspace)
        assert up_to_date(workspace, ignore, train=True, keep_inputs=False)
        shown, clicked = [], []
        for number in range(1_200):
            device, page = str(random.choice(list(rates))), random.permutation(ads)[:4].tolist()
            tokens = serve(workspace, LATER + 10 * number, f"u{number % 300}", page, device=device)
            shown += tokens
            clicked += np.array(tokens)[random.random(4) < rates[device] * noticed].tolist()
        send(workspace, LATER + 4 * HOUR, shown, clicked)
        changes = [UserChange(f"u{user}", {"device": "phone"}) for user in range(100)]
        write_users(workspace.database, changes, create=True, before_write=log_profile_changes)
        assert not up_to_date(workspace, ignore, train=True, keep_inputs=False)
        manifest = job.refresh(train=True)
        gates = {gate.gate: gate for gate in manifest.gates}
        assert manifest.accepted, gates
        assert "impressions" in gates["events"].detail
        assert gates["logloss"].passed
        assert manifest.recipe.report["recorded_events"] == len(shown) + len(purchases)
        replica = Replica(workspace, CPU)
        replica.swap(manifest.id)
        for device, rate in rates.items():
            answer = ask(replica, "recommend", user={"user_id": "u1", "device": device}, k=8)
            assert answer["calibrated"]
            assert "warnings" not in answer
            assert np.mean([ad["ctr"] for ad in answer["ads"]]) == pytest.approx(rate * noticed.mean(), rel=0.3)
        assert job.evaluate(split="time")["calibration"] == pytest.approx(1, abs=0.25)
