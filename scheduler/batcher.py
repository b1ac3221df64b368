"""Who goes into the next batch, and who is refused. No tensor is in sight here."""

from collections import defaultdict, deque

from msgspec import Struct
from pydantic import Field

from index.config import Section
from index.errors import OverloadedError
from index.query.messages import DEFAULT_CANDIDATES, Query

CPU_BATCH, GPU_BATCH = 32, 128  # beside a GPU, half of the engine's time for 32 queries is the same for any number
_BATCH_SECONDS = 0.25  # a change waits for the batch under way, which on a CPU could take a second
_CANDIDATES_A_PASS = 250  # a filter's pass can need a bit for every ad, so few of the largest share a batch


class Limits(Section):
    body_bytes: int = Field(default=16 * 2**20, ge=1)
    admin_body_bytes: int = Field(default=16 * 2**20, ge=1)  # parsing it holds a front end for up to half a second
    audience_body_bytes: int = Field(default=400 * 2**20, ge=1)  # ten million UUIDs. It is parsed in short steps
    body_seconds: float = Field(default=30, gt=0)  # a body that brings nothing for this long is given up
    batch: int | None = Field(default=None, ge=1)  # the default follows the device
    queue: int = Field(default=2048, ge=1)
    wait_seconds: float = Field(default=0.5, gt=0)  # a request that would wait longer is refused at once
    deadline_seconds: float = Field(default=5, gt=0)  # one that has waited longer is dropped


class Load(Struct, array_like=True, gc=False):
    """What the engine tells a front end with each batch's results."""

    others: int = 0  # queries of other front ends that are waiting
    seconds: float = 0.0  # that a query has lately taken
    awake: float = 0.0  # seconds for which the front end should poll after sending, since it has a core to itself

    def admit(self, unanswered: int, limits: Limits) -> None:
        """The front end refuses, since the engine could not until its batch had ended.

        With nothing `unanswered` it would hear no more of the engine, so it then takes one request in any case.
        """
        depth = unanswered + self.others
        too_slow = depth >= (limits.batch or CPU_BATCH) and depth * self.seconds > limits.wait_seconds
        if unanswered and (depth >= limits.queue or too_slow):
            raise OverloadedError(f"{depth} requests are waiting already; try again shortly")


class Waiting(Struct, gc=False):
    sender: bytes
    number: int
    query: Query


class Batcher:
    """The engine's queue. A batch is whatever has arrived, so a lone request never waits for company."""

    def __init__(self, limits: Limits, default_batch: int = CPU_BATCH) -> None:
        self._limits, self._most = limits, limits.batch or default_batch
        self._queue: deque[Waiting] = deque()
        self._by_sender: dict[bytes, int] = defaultdict(int)
        self._seconds = 0.0

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, sender: bytes, queries: list[tuple[int, Query]]) -> None:
        self._queue += [Waiting(sender, number, query) for number, query in queries]
        self._by_sender[sender] += len(queries)

    def take(self, now: float) -> tuple[list[Waiting], list[Waiting]]:
        """The next batch, and those whose deadline has passed. Large or slow queries fill a batch sooner."""
        batch: list[Waiting] = []
        late = []
        most = min(self._most, _BATCH_SECONDS / self._seconds) if self._seconds else self._most
        room = self._most * DEFAULT_CANDIDATES
        earliest = now - self._limits.deadline_seconds
        while self._queue and len(batch) < most and room > 0:
            item = self._queue.popleft()
            query = item.query
            self._by_sender[item.sender] -= 1
            if query.arrived < earliest:
                late.append(item)
            else:
                batch.append(item)
                room -= max(query.size, _CANDIDATES_A_PASS * len(query.filter.passes)) if query.filter else query.size
        return batch, late

    def record(self, answered: int, seconds: float) -> None:
        if answered:
            self._seconds += min(0.5, 0.02 * answered) * (seconds / answered - self._seconds)

    def load(self, sender: bytes, awake: float = 0.0) -> Load:
        return Load(len(self._queue) - self._by_sender[sender], self._seconds, awake)
