"""What front ends and the engine send each other, over two ZeroMQ sockets in a folder that only they can read.

Queries have a socket of their own, so that a health check or a pause never waits behind a batch. Each item has its
sender's number, and the answers may come in any order and grouping. Messages are MessagePack.
"""

from pathlib import Path
from typing import Any, NamedTuple, cast

import zmq
from msgspec import Struct

from index.errors import Fault
from index.query.messages import Query, Result
from scheduler.batcher import Load

_READABLE = int(zmq.POLLIN)  # arithmetic on the enum takes a microsecond


class Addresses(NamedTuple):
    queries: str
    control: str

    @classmethod
    def within(cls, folder: Path) -> "Addresses":
        return cls(f"ipc://{folder}/queries", f"ipc://{folder}/control")


def configure(context: zmq.Context[Any]) -> None:
    """For either side. At a high-water mark answers would be dropped, and admission bounds what is queued anyway."""
    for option in (zmq.LINGER, zmq.SNDHWM, zmq.RCVHWM):
        context.setsockopt(option, 0)


def has_message(socket: zmq.Socket[bytes]) -> bool:
    """In a fifth of the time of `poll`."""
    return bool(cast(int, socket.get(zmq.EVENTS)) & _READABLE)


class Call(Struct):
    """Of a method of `app.engine.control.Control`."""

    method: str
    arguments: dict[str, Any]


class Return(Struct):
    value: Any = None
    fault: Fault | None = None


Queries = list[tuple[int, Query]]
Results = tuple[list[tuple[int, Result]], Load]
Calls = list[tuple[int, Call]]
Returns = tuple[list[tuple[int, Return]], None]
