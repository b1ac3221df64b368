"""The right to do one kind of work, such as building, which one process has at a time."""

import contextlib
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock, Timeout

from index.catalog.database import Database, Fence, fenced
from index.catalog.tables import leases
from index.errors import UnavailableError

_POLL_SECONDS = 0.1


class WorkLease(ABC):
    fence: Fence | None = None  # for the writes that only the holder may make

    @property
    @abstractmethod
    def held(self) -> bool: ...

    @abstractmethod
    def acquire(self) -> bool:
        """Take it if it is free. Returns whether this object holds it."""

    @abstractmethod
    def release(self) -> None: ...

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Wait for it. If it is lost during the block, the block's later writes to the catalogue fail."""
        while not self.acquire():
            time.sleep(_POLL_SECONDS)
        try:
            with fenced(self.fence):
                yield
        finally:
            self.release()


class FileLease(WorkLease):
    """For one machine. It ends with its process and never before, so it needs no fence."""

    def __init__(self, path: Path) -> None:
        self._lock = FileLock(path, blocking=False, thread_local=False)

    @property
    def held(self) -> bool:
        return self._lock.is_locked

    def acquire(self) -> bool:
        with contextlib.suppress(Timeout):
            if not self.held:
                self._lock.acquire()
        return self.held

    def release(self) -> None:
        self._lock.release()


class DatabaseLease(WorkLease):
    """For a fleet. A thread renews it, and anyone may take it once it has run out by the database's clock.

    Taking it is a write in turn, and so is each fenced write. So no write of an old holder commits after that, however
    long the holder was frozen and whatever its own clock says.
    """

    def __init__(self, database: Database, name: str, seconds: float) -> None:
        self._database, self._name, self._seconds = database, name, seconds
        taken = sa.select(leases.c.holder).where(leases.c.name == name, leases.c.expires_at >= database.now)
        self._holders = database.prepare(taken)
        self._ended = threading.Event()
        self._ended.set()
        self._renewer: threading.Thread | None = None

    @property
    def held(self) -> bool:
        return not self._ended.is_set()

    def acquire(self) -> bool:
        if self.held:
            return True
        if self._holders():
            return False
        now, named = self._database.now, leases.c.name == self._name
        fence = Fence(self._name, uuid.uuid4().hex)
        with self._database.write() as connection:
            connection.execute(leases.delete().where(named, leases.c.expires_at < now))
            if connection.scalar(sa.select(leases.c.holder).where(named)):
                return False
            connection.execute(leases.insert().values(**fence._asdict(), expires_at=now + self._seconds))
        self.fence, self._ended = fence, threading.Event()
        self._renewer = threading.Thread(target=self._renew, args=(fence, self._ended), daemon=True)
        self._renewer.start()
        return True

    def release(self) -> None:
        self._ended.set()
        if self._renewer and self.fence:
            self._renewer.join()
            with contextlib.suppress(UnavailableError), self._database.write_aside() as connection:
                connection.execute(leases.delete().where(self.fence.holds()))

    def _renew(self, fence: Fence, ended: threading.Event) -> None:
        renewal = leases.update().where(fence.holds()).values(expires_at=self._database.now + self._seconds)
        while not ended.wait(self._seconds / 5):
            with contextlib.suppress(UnavailableError), self._database.write_aside() as connection:
                if not connection.execute(renewal).rowcount:
                    ended.set()
