"""Being asked to stop."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Each SIGTERM and SIGINT so far. Not an event, whose lock the interrupted thread may hold."""
    signals: list[int] = []
    stopping = (signal.SIGTERM, signal.SIGINT)
    before = [signal.signal(number, lambda number, _: signals.append(number)) for number in stopping]
    try:
        yield signals
    finally:
        for number, handler in zip(stopping, before, strict=True):
            signal.signal(number, handler)
