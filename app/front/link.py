"""A front end's connection to one of the engine's sockets."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from app.wire import has_message
from index.errors import UnavailableError

Sent = TypeVar("Sent")
Answer = TypeVar("Answer")
_AWAY = "the engine has stopped, and is being started again"
_OPTIONS = {
    zmq.IMMEDIATE: 1,  # nothing is kept for the next engine: its callers have been refused by then
    zmq.RECONNECT_IVL: 20,
    zmq.HEARTBEAT_IVL: 2_000,  # ZeroMQ's own thread answers these, so only a frozen process misses them
    zmq.HEARTBEAT_TIMEOUT: 20_000,
}


class Link(Generic[Sent, Answer]):
    """Each item gets its answer, or `UnavailableError` as soon as the engine is gone. It lives on one event loop."""

    def __init__(self, context: zmq.asyncio.Context, address: str, replies: Any) -> None:
        """`replies` is the type of the engine's messages."""
        self.connected = asyncio.Event()
        self.news: Any = None  # what the engine said of itself in its latest message
        self._decode = msgspec.msgpack.Decoder(replies).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._numbers = itertools.count()
        self._unanswered: dict[int, asyncio.Future[Answer]] = {}
        # Not an asyncio socket, whose futures cost each message as much as sending it.
        self._socket: zmq.Socket[bytes] = cast(Any, context).socket(zmq.DEALER, socket_class=zmq.Socket)
        for option, value in _OPTIONS.items():
            self._socket.set(option, value)
        self._events: Any = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._socket.connect(address)
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._receive)
        self._watching = asyncio.create_task(self._watch())

    async def aclose(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._watching.cancel()
        await asyncio.wait([self._watching])
        self._socket.disable_monitor()
        self._events.close()
        self._socket.close()

    def send(self, items: Sequence[tuple[Sent, asyncio.Future[Answer]]]) -> None:
        """As one message. Each future gets its item's answer."""
        numbered = [(next(self._numbers), item) for item, _ in items]
        message = self._encode(numbered)
        self._unanswered.update((number, future) for (number, _), (_, future) in zip(numbered, items, strict=True))
        try:
            if not self.connected.is_set():
                raise zmq.Again
            self._socket.send(message, zmq.DONTWAIT)
        except zmq.Again:
            self._fail([number for number, _ in numbered])
        self._receive()

    def _receive(self) -> None:
        """ZeroMQ signals only that something has changed, and any use of the socket may take that signal."""
        while has_message(self._socket):
            answers, self.news = self._decode(self._socket.recv())
            for number, answer in answers:
                if (future := self._unanswered.pop(number, None)) and not future.done():
                    future.set_result(answer)

    async def _watch(self) -> None:
        while True:
            if parse_monitor_message(await self._events.recv_multipart())["event"] == zmq.EVENT_DISCONNECTED:
                self.connected.clear()
                self.news = None
                self._fail(list(self._unanswered))
            else:
                self.connected.set()

    def _fail(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if (future := self._unanswered.pop(number, None)) and not future.done():
                future.set_exception(UnavailableError(_AWAY))
