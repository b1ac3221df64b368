"""The folder of generations: naming, leases and retention."""

import contextlib
import fcntl
import os
import re
import weakref
from collections.abc import Collection
from pathlib import Path

from index.errors import DamagedError, NotFoundError
from index.files import remove_folder
from index.generation.manifest import Manifest, read_manifest, verify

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
        return sorted((path.name for path in self.folder.glob("g*") if _ID.fullmatch(path.name)), key=_number)

    def next_id(self) -> str:
        """Retention never removes the newest, so no id comes twice."""
        return f"g{max(map(_number, self.ids()), default=0) + 1:06d}"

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

    def prune(self, keep: int, in_use: Collection[str | None]) -> None:
        """Remove all but the newest `keep`, those `in_use`, and those that some process has leased."""
        for generation in self.ids()[:-keep]:
            if generation not in in_use:
                descriptor = os.open(self.folder / generation, os.O_RDONLY)
                with contextlib.suppress(BlockingIOError), contextlib.ExitStack() as stack:
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_folder(self.folder / generation)

    def _path(self, generation: str) -> Path:
        if not _ID.fullmatch(generation) or not (self.folder / generation).is_dir():
            raise NotFoundError(
                f"there is no generation {generation!r:.60}; there are: {', '.join(self.ids()) or 'none'}"
            )
        return self.folder / generation


def _number(generation: str) -> int:
    return int(generation[1:])
