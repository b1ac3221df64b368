"""Writing files so that a crash leaves the old state or the new, and checking them afterwards."""

import contextlib
import hashlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

STAGING_PREFIX = ".staging-"
_PIECE_BYTES = 1 << 22


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str, *, mode: int = 0o644) -> None:
    staged = path.with_name(f"{STAGING_PREFIX}{uuid.uuid4().hex}")
    try:
        with os.fdopen(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            file.write(text)
        sync(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
    sync(path.parent)


@contextlib.contextmanager
def staged_folder(target: Path, *, within: Path | None = None) -> Iterator[Path]:
    """A folder to fill, which becomes `target` whole if the block succeeds and vanishes if it does not."""
    staged = (within or target.parent) / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
    staged.mkdir(parents=True)
    try:
        yield staged
        for path in (*staged.rglob("*"), staged):
            sync(path)
        staged.rename(target)
        sync(target.parent)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Remove a folder so that no reader sees part of it under its own name."""
    doomed = folder.rename(folder.with_name(f"{STAGING_PREFIX}{uuid.uuid4().hex}"))
    shutil.rmtree(doomed, ignore_errors=True)


def clear_staging(folder: Path) -> None:
    """Remove what killed writers left. The caller holds the lock that those writers take."""
    for path in folder.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def checksum(path: Path | str) -> str:
    """`hashlib.file_digest` would take the GIL from a serving process sixteen times as often."""
    digest = hashlib.sha256()
    with io.FileIO(path) as file:
        piece = np.empty(min(os.fstat(file.fileno()).st_size + 1, _PIECE_BYTES), np.uint8).data
        while count := file.readinto(piece):
            digest.update(piece[:count])
    return digest.hexdigest()


def checksums(folder: Path) -> dict[str, str]:
    """SHA-256 of every file below `folder`, by relative name. `pathlib` would hold the GIL for milliseconds."""
    paths = sorted(f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    with ThreadPoolExecutor(4) as pool:
        large = {path: pool.submit(checksum, path) for path in paths if os.lstat(path).st_size > _PIECE_BYTES}
        small = {path: checksum(path) for path in paths if path not in large}
        return {path.removeprefix(f"{folder}/"): small.get(path) or large[path].result() for path in paths}
