"""Money is stored and summed in whole millionths of the bid's unit."""

MILLION = 1_000_000
MAX_AMOUNT = 1e9  # that one click is charged, or one conversion is worth: a sum of them must fit in 64 bits
MAX_BUDGET = 1e12


def millionths(amount: float) -> int:
    return round(amount * MILLION)


def in_units(count: float) -> float:
    return count / MILLION
