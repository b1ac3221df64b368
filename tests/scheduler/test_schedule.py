from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from scheduler.rebuilds.schedule import Schedule, StandardCron, StoredSchedule


def fires(expression, after, count, zone="UTC"):
    trigger, found = StandardCron(expression, ZoneInfo(zone)), [datetime.fromisoformat(after)]
    for _ in range(count):
        found.append(trigger.get_next_fire_time(found[-1], found[-1]))
    return [time.strftime("%m-%d %H:%M") for time in found[1:]]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("0 3 * * 0", ["01-03 03:00", "01-10 03:00"]),  # 1 January 2027 is a Friday
        ("0 3 * * 7", ["01-03 03:00", "01-10 03:00"]),
        ("0 3 * * mon", ["01-04 03:00", "01-11 03:00"]),
        ("0 0 5 * 1", ["01-04 00:00", "01-05 00:00"]),
        ("@daily", ["01-02 00:00", "01-03 00:00"]),
    ],
)
def test_cron_is_the_standard_one(expression, expected):
    assert fires(expression, "2027-01-01T00:00Z", 2) == expected


def test_a_local_time_fires_once_when_the_clocks_change():
    assert fires("30 2 * * *", "2027-10-30T12:00Z", 2, "Europe/Berlin") == ["10-31 00:30", "11-01 01:30"]
    assert fires("30 2 * * *", "2027-10-31T01:10Z", 1, "Europe/Berlin") == ["11-01 01:30"]
    assert fires("30 2 * * *", "2027-03-27T12:00Z", 2, "Europe/Berlin") == ["03-28 01:00", "03-29 00:30"]


@given(st.integers(0, 59), st.sets(st.integers(0, 23), min_size=1, max_size=3), st.integers(1, 28), st.integers(0, 7))
def test_cron_equals_a_walk_over_the_calendar(minute, hours, day, weekday):
    times = (datetime(2027, 1, 1, 0, minute, tzinfo=UTC) + timedelta(hours=hour) for hour in range(24 * 40))
    due = [t for t in times if t.hour in hours and (t.day == day or t.isoweekday() % 7 == weekday % 7)]
    expression = f"{minute} {','.join(map(str, hours))} {day} * {weekday}"
    assert fires(expression, "2026-12-31T23:59:30Z", 4) == [time.strftime("%m-%d %H:%M") for time in due[:4]]


@pytest.mark.parametrize("cron", ["0 3 31 2 *", "* * * * * *", "61 * * * *", "", "@reboot", "*/0 * * * *"])
def test_a_cron_that_cannot_run_is_refused(cron):
    with pytest.raises(ValidationError, match="cron"):
        Schedule(cron=cron)


@pytest.mark.parametrize("schedule", [Schedule(every_seconds=600), Schedule(cron="*/10 * * * *")])
def test_missed_runs_become_one_and_a_restart_adds_none(schedule):
    def first_run(now):
        fired = datetime(2027, 1, 1, 0, 0, 0, 5, UTC).timestamp()
        return StoredSchedule(schedule=schedule, configured=schedule, fired={"rebuild": fired}).first_run(
            "rebuild", now
        )

    late = datetime(2027, 6, 1, 0, 3, tzinfo=UTC)
    assert first_run(late) == late
    assert first_run(datetime(2027, 1, 1, 0, 3, tzinfo=UTC)).strftime("%H:%M") == "00:10"


@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("Europe/Berlin", "03-27"),
        ("Europe/Berlin", "10-30"),
        ("America/Santiago", "04-03"),
        ("America/Santiago", "09-04"),
    ],
)
def test_a_restart_at_any_time_near_a_change_of_the_clocks_keeps_the_same_runs(zone, day):
    start = datetime.fromisoformat(f"2027-{day}T12:00Z")
    assert len({(start + timedelta(days)).astimezone(ZoneInfo(zone)).utcoffset() for days in (0, 1)}) == 2
    for cron, count in (("*/30 * * * *", 48), ("30 2 * * *", 1), ("30 23 * * *", 1), ("@daily", 1)):
        schedule, runs = Schedule(cron=cron, timezone=zone), set()
        for step in range(24 * 4):
            now = start + timedelta(minutes=15 * step)
            kept = StoredSchedule(schedule=schedule, configured=schedule, fired={"rebuild": now.timestamp()})
            runs.add(kept.first_run("rebuild", now))
        assert sum(run <= start + timedelta(1) for run in runs) == count, cron
