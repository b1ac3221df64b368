"""A fleet's latest models: their files in the bucket and their list in the catalogue, so that any process can build."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from index.catalog.database import Database, put_document
from index.catalog.leases import WorkLease
from index.errors import LeftBehindError, check_format
from index.storage.bucket import Bucket
from index.storage.files import checksums, staged_folder
from index.storage.models import FORMAT, ModelList, ModelStore

DOCUMENT = "models"
_PARENT = "models"


class SharedModelStore(ModelStore):
    """`folder` is only a cache, which `held` fills and checks."""

    def __init__(self, folder: Path, lease: Callable[[], WorkLease], database: Database, bucket: Bucket) -> None:
        super().__init__(folder, lease)
        self._database, self._bucket = database, bucket

    def current(self) -> ModelList:
        return ModelList(**self._document()["list"])

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with super().held():
            files = self._document()["files"]
            self._keep_only(files)
            for name, expected in files.items():
                if checksums(self.folder / name) != expected:
                    shutil.rmtree(self.folder / name, ignore_errors=True)
                    with staged_folder(self.folder / name) as staged:
                        self._bucket.get(f"{_PARENT}/{name}", staged, expected)
            yield

    def upload(self, models: ModelList, *, again: bool = False) -> dict[str, Any]:
        """Send those that the bucket lacks, or all `again`. Returns the document that would make them current."""
        self._bucket.claim()
        sent = {} if again else self._document()["files"]
        files = {name: sent.get(name) or checksums(self.folder / name) for name in models.folders}
        for name in files.keys() - sent.keys():
            self._bucket.put(f"{_PARENT}/{name}", self.folder / name, files[name])
        return {"list": models.model_dump(mode="json"), "files": files}

    def _commit(self, models: ModelList) -> None:
        document = self.upload(models)
        uploaded = self._bucket.folders(_PARENT)  # before the fenced write, so none is a later holder's upload
        with self._database.write() as connection:
            put_document(connection, DOCUMENT, document)
        try:
            self._bucket.remove(_PARENT, uploaded - models.folders)
        except LeftBehindError as error:
            logging.getLogger("adframe").warning("%s", error)

    def _document(self) -> dict[str, Any]:
        document = self._database.document(DOCUMENT) or {"list": {}, "files": {}}
        check_format("the model list", document["list"].get("version", FORMAT), FORMAT)
        return document
