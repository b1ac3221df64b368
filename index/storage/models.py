"""The workspace's latest trained models, which the next build that someone asks for takes."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel

from index.catalog.leases import WorkLease
from index.storage.files import clear_staging, staged_folder, write_atomically
from towers.errors import InputError
from towers.storage import read_document

FORMAT = 1
_KIND = "model list"


class Saveable(Protocol):
    def save(self, folder: Path) -> None: ...


class ModelList(BaseModel):
    """Names the folders that hold the current models. A folder never changes, so its name identifies its weights."""

    format: str = _KIND
    version: int = FORMAT
    retrieval: str | None = None
    rankers: dict[str, str] = {}
    report: dict[str, Any] = {}  # of the training that made `retrieval` and the ranker `default`
    trained_on: str | None = None  # the stamp of the sources and settings of that training

    @property
    def folders(self) -> set[str]:
        return {name for name in (self.retrieval, *self.rankers.values()) if name}


def check_ranker_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise InputError(f"a ranker's name is up to 64 letters, digits, '_', '.' and '-', so {name!r} cannot be one")


class ModelStore:
    def __init__(self, folder: Path, lease: Callable[[], WorkLease]) -> None:
        self.folder, self._lease = folder, lease
        self._list = folder / "current.json"

    def current(self) -> ModelList:
        return ModelList(**read_document(self._list, _KIND, FORMAT)) if self._list.exists() else ModelList()

    def save(
        self,
        rankers: Mapping[str, Saveable],
        retrieval: Saveable | None = None,
        report: Mapping[str, Any] | None = None,
        trained_on: str | None = None,
    ) -> ModelList:
        """Replace these models together, and keep the others."""
        for name in rankers:
            check_ranker_name(name)
        with self._lease().holding():
            models = self.current()
            models.rankers |= {name: self._write(ranker) for name, ranker in rankers.items()}
            if retrieval is not None:
                models.retrieval = self._write(retrieval)
                models.report, models.trained_on = dict(report or {}), trained_on
            elif "default" in rankers:  # or the gates would correct its figures by the optimism of another
                models.report = {}
            self._commit(models)
            self._keep_only(models.folders)
        return models

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """The current models are in `folder`, and none is replaced while this lasts."""
        with self._lease().holding():
            yield

    def _commit(self, models: ModelList) -> None:
        self.folder.mkdir(exist_ok=True)
        write_atomically(self._list, models.model_dump_json(indent=1))

    def _keep_only(self, names: Collection[str]) -> None:
        clear_staging(self.folder)
        for path in self.folder.glob("m-*"):
            if path.name not in names:
                shutil.rmtree(path)

    def _write(self, model: Saveable) -> str:
        name = f"m-{uuid.uuid4().hex[:12]}"
        with staged_folder(self.folder / name) as staged:
            model.save(staged)
        return name
