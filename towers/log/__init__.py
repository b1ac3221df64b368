"""What training reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from towers.schema import Schema

RECORDED_AT = "\0recorded_at"
"""The time of events that the service recorded. In a log with no times it still orders them, after the other rows."""
OWN_PROFILE = "\0own_profile"
"""A column that events may have: true where the row holds its whole profile, so that a missing cell stays missing."""
BID = "\0bid"
"""A column that the ads may have: each one's bid, or 0 if it is paused. No model reads it."""


@dataclass(frozen=True)
class Log:
    """Ads, users and events, conformed to the schema.

    Ids are text, the label is 0 or 1, and times are epoch seconds. `events` starts a fresh pass over the events, in
    parts, each time that it is called: the same rows in the same order, which need not be the order of time. Events
    hold the context fields, and may hold user fields too, which then take the place of the profile's. A field of type
    `history` holds the ads that the row's user had clicked before it.

    `interactions` are organic events, such as purchases. They are read in the same way and have no label: they teach
    retrieval and histories, and say nothing of click rates. They may lack any field. Where a workspace has only
    interactions, `events` yields no tables.
    """

    schema: Schema
    ads: pa.Table
    users: pa.Table | None
    events: Callable[[], Iterator[pa.Table]]
    interactions: Callable[[], Iterator[pa.Table]] | None = None
