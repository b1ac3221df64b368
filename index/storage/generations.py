"""The folder of generations: naming, leases and retention."""

import contextlib
import fcntl
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from index.errors import DamagedError, NotFoundError
from index.generation.manifest import Manifest, read_manifest, verify
from index.lifecycle import Lifecycle
from index.storage.files import remove_folder, staged_folder

_ID = re.compile(r"g[0-9]{6,12}")


class Lease:
    """Keeps a generation's files from being removed, by any process, for as long as this object lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        self.manifest = read_manifest(folder)


class GenerationStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def ids(self) -> list[str]:
        """Oldest first."""
        return stored_ids(self.folder)

    def next_id(self) -> str:
        """Retention never removes the newest, so no id comes twice."""
        return generation_id(max(map(number_of, self.ids()), default=0) + 1)

    def publishing(self, generation: str) -> contextlib.AbstractContextManager[Path]:
        """A folder to fill, manifest and all. The generation exists once the block has succeeded."""
        return staged_folder(self.folder / generation)

    def manifest(self, generation: str) -> Manifest:
        return read_manifest(self._path(generation))

    def lease(self, generation: str) -> Lease:
        """Hold a generation, after checking every file against the manifest."""
        try:
            lease = Lease(self._path(generation))
            verify(lease.folder, lease.manifest)
        except OSError as error:
            raise DamagedError(f"generation {generation} cannot be read: {error}") from error
        return lease

    def prune(self, keep: int, lifecycle: Lifecycle) -> None:
        """Remove all but the newest `keep`, those in use, and those that some process has leased."""
        for generation in self.ids()[:-keep]:
            with self._unleased(generation) as free:
                # Asked only now: a swap holds its lease until it has committed, so none can slip in between.
                if free and generation not in lifecycle.state().in_use:
                    remove_folder(self.folder / generation)

    def check_kept(self, connection: sa.Connection, generation: str) -> None:
        """Called in the transaction that starts serving a generation, which retention may have removed just before."""
        self._path(generation)

    def marks(self, connection: sa.Connection) -> dict[str, set[str]]:
        """Those of each generation whose manifest can be read."""
        found = {}
        for generation in self.ids():
            with contextlib.suppress(DamagedError, NotFoundError):
                found[generation] = self.manifest(generation).marks
        return found

    def check_reachable(self) -> None:
        """Raises if a build could not be stored now. A folder is always there."""

    @contextlib.contextmanager
    def _unleased(self, generation: str) -> Iterator[bool]:
        """Whether no process has leased it. If so, none can during the block."""
        descriptor, free = os.open(self.folder / generation, os.O_RDONLY), False
        try:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                free = True
            yield free
        finally:
            os.close(descriptor)

    def _path(self, generation: str) -> Path:
        if not _ID.fullmatch(generation) or not (self.folder / generation).is_dir():
            raise self._not_found(generation)
        return self.folder / generation

    def _not_found(self, generation: str) -> NotFoundError:
        return NotFoundError(f"there is no generation {generation!r:.60}; there are: {', '.join(self.ids()) or 'none'}")


def stored_ids(folder: Path) -> list[str]:
    return sorted((path.name for path in folder.glob("g*") if _ID.fullmatch(path.name)), key=number_of)


def generation_id(number: int) -> str:
    return f"g{number:06d}"


def number_of(generation: str) -> int:
    return int(generation[1:])
