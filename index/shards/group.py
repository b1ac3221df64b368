"""Rank 0's calls to the other ranks: JSON over a Gloo process group."""

import enum
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from msgspec.json import decode, encode

from index.errors import Fault, UnavailableError
from index.shards.slicing import Shard

_FOREVER = timedelta(days=36_500)
_JOINING = timedelta(minutes=10)


class Channel(enum.IntEnum):
    """Each carries one call at a time, so that a request or a pause never waits behind a load or a replay."""

    PULSE = 0
    QUERY = 1
    UPDATE = 2
    LOAD = 3
    REPLAY = 4


class Group:
    """Only the pulse has a time limit. Gloo closes every connection when one passes, which ends the other waits too."""

    def __init__(self, store: dist.Store, shard: Shard, patience: float = 30) -> None:
        self.shard = shard
        self.fault: str | None = None  # for good: a rank cannot come back
        self.closed = False
        self._ended: set[Channel] = set()
        self._patience = timedelta(seconds=patience)
        self._locks = {channel: threading.Lock() for channel in Channel}
        self._gloo: Any = dist.ProcessGroupGloo(store, shard.rank, shard.size, _JOINING)

    def call(self, channel: Channel, order: Any, own: Callable[[], Any]) -> list[Any]:
        """On rank 0: every rank's result, with `own()` as the first. If any rank fails, the call does."""
        others = range(1, self.shard.size)
        with self._locks[channel]:
            if channel in self._ended:
                raise UnavailableError("the group is stopping")
            text = encode(order)
            for rank in others:
                self._send(channel, rank, text)
            try:
                first = own()
            finally:
                replies = [self._receive(channel, rank) for rank in others]
        for rank, reply in zip(others, replies, strict=True):
            if "fault" in reply:
                raise Fault(*reply["fault"]).error(f"rank {rank}: ")
        return [first, *(reply["result"] for reply in replies)]

    def obey(self, channel: Channel, carry_out: Callable[[Any], Any]) -> None:
        """On another rank: answer one channel's calls until rank 0 closes the group."""
        while (order := self._receive(channel, 0)) is not None:
            try:
                text = encode({"result": carry_out(order)})
            except Exception as error:
                text = encode({"fault": Fault.of(error)})
            self._send(channel, 0, text)

    def close(self) -> None:
        """On rank 0: let the other ranks end. The pulse goes last, since it is what ends a wait for a lost one."""
        self.closed = True
        for channel in reversed(Channel):
            with self._locks[channel]:
                self._ended.add(channel)
                for rank in range(1, self.shard.size):
                    self._send(channel, rank, b"null", self._patience)

    def _send(self, channel: Channel, rank: int, text: bytes, limit: timedelta | None = None) -> None:
        for tensor in (torch.tensor([len(text)]), torch.frombuffer(bytearray(text), dtype=torch.uint8)):
            self._move(self._gloo.send, tensor, channel, rank, limit)

    def _receive(self, channel: Channel, rank: int) -> Any:
        length = self._move(self._gloo.recv, torch.zeros(1, dtype=torch.int64), channel, rank)
        text = self._move(self._gloo.recv, torch.empty(int(length), dtype=torch.uint8), channel, rank)
        return decode(text.numpy().tobytes())

    def _move(
        self, start: Any, tensor: torch.Tensor, channel: Channel, rank: int, limit: timedelta | None = None
    ) -> torch.Tensor:
        if self.fault is None:
            try:
                start([tensor], rank, channel).wait(limit or (self._patience if channel is Channel.PULSE else _FOREVER))
                return tensor
            except RuntimeError:
                self.fault = self.fault or f"rank {rank} of {self.shard.size} was lost; the group needs a restart"
        raise UnavailableError(self.fault)
