"""What budgets, pacing and frequency caps allow each campaign at one moment."""

from msgspec import Struct

OPEN, SPENT, PACED = range(3)


class Allowances(Struct, frozen=True):
    """A campaign that is not listed is open, and has no cap.

    Give the next one the same `campaigns` and `caps` while they hold, since the engine then looks up no id again.
    """

    campaigns: bytes = b""  # packed ids, each once
    states: bytes = b""  # uint8, for each: `OPEN`, or why its ads are not eligible now
    caps: bytes = b""  # int32, for each: the most impressions for one user, or 0 for any number
