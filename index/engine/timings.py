"""What a batch did, for metrics."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable


class Timings:
    """A device works behind the host, so its time lands in the stage that waits."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.unknown_values: Counter[str] = Counter()
        self.ranked_users = 0
        self.between_stages: Callable[[], None] | None = None  # other work, whose time is not counted
        self._mark = time.perf_counter()

    def resume(self) -> None:
        """The time since the last lap was another batch's."""
        self._mark = time.perf_counter()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[stage] += now - self._mark
        self._mark = now
        if self.between_stages:
            self.between_stages()
            self.resume()
