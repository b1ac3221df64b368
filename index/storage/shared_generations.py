"""A fleet's generations: their files in the bucket, their list in the catalogue, and a checked copy on each machine."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock

from index.catalog.database import Database, get_document, put_document
from index.catalog.tables import generations
from index.errors import DamagedError, NotFoundError, check_format
from index.generation.manifest import FORMAT, NAME, Manifest, read_manifest
from index.lifecycle import Lifecycle, read_state
from index.presence import generations_served
from index.storage.bucket import Bucket
from index.storage.files import checksum, clear_staging, remove_folder, staged_folder
from index.storage.generations import GenerationStore, Lease, generation_id, number_of, stored_ids

LAST_NUMBER = "last_generation"
_PARENT = "generations"


class SharedGenerationStore(GenerationStore):
    """A generation exists once its row does. That write is fenced, so a builder that lost its lease adds none.

    `folder` is only a cache: whatever is missing or changed there is fetched again.
    """

    def __init__(self, folder: Path, database: Database, bucket: Bucket) -> None:
        super().__init__(folder)
        self._database, self._bucket = database, bucket

    def ids(self) -> list[str]:
        with self._database.read() as connection:
            return _listed(connection)

    def next_id(self) -> str:
        """Counted in the catalogue, so that a builder that was given up for dead never writes into another's files."""
        self._bucket.claim()
        with self._database.write() as connection:
            number = (get_document(connection, LAST_NUMBER) or 0) + 1
            put_document(connection, LAST_NUMBER, number)
        return generation_id(number)

    @contextlib.contextmanager
    def publishing(self, generation: str) -> Iterator[Path]:
        with contextlib.ExitStack() as until_renamed, staged_folder(self.folder / generation) as folder:
            yield folder
            row = self.upload(folder)
            until_renamed.enter_context(self._cache_lock())
            with self._database.write() as connection:
                connection.execute(generations.insert().values(row))
            self._discard(generation)

    def upload(self, folder: Path) -> dict[str, Any]:
        """Returns the row that would publish it. The manifest goes last, so a folder that has one is whole."""
        manifest = read_manifest(folder)
        for files in (list(manifest.files), [NAME]):
            self._bucket.put(f"{_PARENT}/{manifest.id}", folder, files)
        return {
            "id": manifest.id,
            "format": FORMAT,
            "checksum": checksum(folder / NAME),
            "manifest": manifest.model_dump_json(),
            "folders": json.dumps([path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_dir()]),
        }

    def manifest(self, generation: str) -> Manifest:
        return Manifest.model_validate_json(self._row(generation).manifest)

    def lease(self, generation: str) -> Lease:
        row = self._row(generation)
        if lease := self._cached(generation, row.checksum):
            return lease
        with self._cache_lock():
            if lease := self._cached(generation, row.checksum):  # another worker fetched it meanwhile
                return lease
            self._trim_cache()
            # Apart from the builds' staging, which a builder on this machine clears whenever it starts.
            clear_staging(downloads := self.folder / ".downloads")
            with staged_folder(self.folder / generation, within=downloads) as folder:
                for name in json.loads(row.folders):
                    (folder / name).mkdir(parents=True, exist_ok=True)
                files = Manifest.model_validate_json(row.manifest).files | {NAME: row.checksum}
                self._bucket.get(f"{_PARENT}/{generation}", folder, files)
                self._discard(generation)
            return Lease(self.folder / generation)

    def prune(self, keep: int, lifecycle: Lifecycle) -> None:
        """Also removes the files of builds that never finished."""
        # Listed before the fenced write. If that passes, none of these can be a later builder's upload.
        uploaded = self._bucket.folders(_PARENT)
        with self._database.write() as connection:
            listed = _listed(connection)
            kept = {*listed[-keep:], *read_state(connection).in_use, *generations_served(self._database, connection)}
            connection.execute(generations.delete().where(generations.c.id.in_(set(listed) - kept)))
        with self._cache_lock():
            self._trim_cache()
        self._bucket.remove(_PARENT, uploaded - kept)

    def check_kept(self, connection: sa.Connection, generation: str) -> None:
        if generation not in _listed(connection):
            raise NotFoundError(f"generation {generation} was removed by retention just now")

    def marks(self, connection: sa.Connection) -> dict[str, set[str]]:
        rows = connection.execute(sa.select(generations).where(generations.c.format <= FORMAT))
        return {row.id: Manifest.model_validate_json(row.manifest).marks for row in rows}

    def check_reachable(self) -> None:
        self._bucket.claim()

    def _row(self, generation: str) -> sa.Row[Any]:
        with self._database.read() as connection:
            listed = _listed(connection)
            query = sa.select(generations).where(generations.c.id == generation)
            row = connection.execute(query).first() if generation in listed else None
        if row is None:
            raise self._not_found(generation)
        check_format(f"generation {generation}", row.format, FORMAT)
        return row

    def _cached(self, generation: str, digest: str) -> Lease | None:
        with contextlib.suppress(DamagedError, NotFoundError, OSError):
            if checksum(self.folder / generation / NAME) == digest:
                return super().lease(generation)
        return None

    def _cache_lock(self) -> FileLock:
        self.folder.mkdir(exist_ok=True)
        return FileLock(self.folder / ".lock")

    def _discard(self, generation: str) -> None:
        if (self.folder / generation).exists():
            remove_folder(self.folder / generation)

    def _trim_cache(self) -> None:
        for generation in set(stored_ids(self.folder)) - set(self.ids()):
            with self._unleased(generation) as free:
                if free:
                    remove_folder(self.folder / generation)


def _listed(connection: sa.Connection) -> list[str]:
    return sorted(connection.scalars(sa.select(generations.c.id)), key=number_of)
