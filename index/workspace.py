"""A workspace: one folder with the settings, the catalogue, the models and the generations."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import sqlalchemy as sa
from filelock import FileLock

from index.catalog.database import Database
from index.config import Config
from index.files import clear_staging
from index.generation.store import GenerationStore
from index.lifecycle import Lifecycle
from index.models import ModelStore


class Workspace:
    def __init__(self, root: Path, config: Config) -> None:
        self.root = root.resolve()
        self.config = config
        self.schema = config.to_schema()
        self.database = Database(sa.URL.create("sqlite", database=str(self.root / "catalog.db")))
        self.models = ModelStore(self.root / "models")
        self.generations = GenerationStore(self.root / "generations")
        self.lifecycle = Lifecycle(self.database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def locate(self, source: str) -> str:
        """A source as a URL or an absolute path."""
        return source if "://" in source else str(self.root / source)

    def vector_length(self) -> int | None:
        """The length that an ad's own vector must have, once a generation has settled it."""
        active = self.lifecycle.state().active
        return (self.generations.manifest(active).dim or None) if active else None

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Be the one process that reads sources and writes generations. The others wait here."""
        with FileLock(self.root / ".build.lock"):
            clear_staging(self.generations.folder)
            yield
