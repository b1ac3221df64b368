"""Small logs with a known structure."""

import numpy as np
import pyarrow as pa

from towers.log import Log
from towers.schema import Field, Schema

BRANDS = 10
FIELDS = (
    Field("brand", "categorical", "ad"),
    Field("price", "numeric", "ad"),
    Field("tags", "multi", "ad", "|"),
    Field("country", "categorical", "user"),
    Field("age", "numeric", "user"),
    Field("interests", "multi", "user", "|"),
    Field("placement", "categorical", "context"),
)
SCHEMA = Schema(label="click", time="time", fields=FIELDS)


def ads_table(count):
    """Ad `a{n}` has the brand `b{n % BRANDS}`."""
    return pa.Table.from_pylist(
        [
            {"ad_id": f"a{n}", "brand": f"b{n % BRANDS}", "price": float(n % 37), "tags": [f"t{n % 3}", "all"][: n % 3]}
            for n in range(count)
        ]
    )


def users_table(count):
    """User `person{n}` lives in `c{n % 2}`."""
    rows = [
        {"user_id": f"person{n}", "country": f"c{n % 2}", "age": 20.0 + n % 7, "interests": ["x", "y", "z"][: n % 4]}
        for n in range(count)
    ]
    return pa.Table.from_pylist(rows)


def taste_events(users=100, ads=300, each=30, seed=0):
    """User `n` is shown each ad once at most, and clicks mostly on the brand `n % BRANDS`, and more in search."""
    random, rows = np.random.default_rng(seed), []
    for user in range(users):
        liked = np.arange(ads) % BRANDS == user % BRANDS
        chances = np.where(liked, 12.0, 1.0)
        for ad in random.choice(ads, each, replace=False, p=chances / chances.sum()):
            time, placement = 3600.0 * random.integers(200), random.choice(["feed", "search"])
            click = float(random.random() < (0.9 if liked[ad] else 0.1) * (1 if placement == "search" else 0.5))
            rows.append(
                {"user_id": f"person{user}", "ad_id": f"a{ad}", "click": click, "time": time, "placement": placement}
            )
    return pa.Table.from_pylist(rows).take(random.permutation(len(rows)))


def log_of(events, *, ads=300, users=100, schema=SCHEMA, part=700):
    def parts():
        return (events.slice(first, part) for first in range(0, len(events), part))

    return Log(schema, ads_table(ads), users_table(users) if users else None, parts)
