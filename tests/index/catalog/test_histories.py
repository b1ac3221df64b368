"""Histories under posted events and readings of a log."""

import json
import random

import pytest

from index.catalog.histories import read_history, with_log, with_posted


def test_posted_entries_end_as_a_stable_sort_of_them_all():
    rng, text, entries = random.Random(0), None, []
    for call in range(30):
        posted = [(f"{call}-{number}", call + rng.randrange(20)) for number in range(rng.randrange(15))]
        text = with_posted(text, posted, 10)
        entries = sorted(entries + posted, key=lambda entry: entry[1])
        assert list(zip(*read_history(text), strict=True)) == entries[-10:]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ((["a", "b"], [100, 900]), ["a", "posted", "b"]),
        ((["a", "b"], [None, None]), ["a", "b", "posted"]),
        ((["a", "posted", "b"], [100, 502, 900]), ["a", "posted", "b"]),
        ((["a", "posted", "posted"], [100, 498, 503]), ["a", "posted", "posted"]),
        ((["a", "posted"], [100, 900]), ["a", "posted", "posted"]),
        ((["a", "b", "c", "d"], [100, 700, 800, 900]), ["b", "c", "d"]),
    ],
)
def test_a_reading_of_the_log_keeps_what_was_posted(log, expected):
    text = with_posted(json.dumps([["a", "corrected"], [100, 200]]), [("posted", 500)], 3)
    for _ in range(2):
        text = with_log(text, log, 3, ())
        assert read_history(text)[0] == expected
