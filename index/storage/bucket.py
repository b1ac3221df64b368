"""The store that a fleet shares: an S3 bucket, or whatever else fsspec can reach."""

import contextlib
import json
import os
import random
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec

from index.catalog.database import Database, get_document, put_document
from index.errors import ConflictError, DamagedError, LeftBehindError, UnavailableError, check_format
from index.storage.files import checksum
from towers.errors import InputError

FORMAT = 1
IDENTITY = "identity"  # the catalogue's document that the store's marker repeats
_MARKER = "store.json"
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_S3 = ("s3://", "s3a://")
_TRANSFERS = 8
_BUSY_STATUSES, _BUSY_ATTEMPTS = (429, 500, 502, 503, 504), 6


def check_credentials(url: str) -> None:
    """Refuse an S3 URL that nothing gives keys for, before a client can ask the cloud's metadata address for some."""
    if not any(part.startswith(_S3) for part in url.split("::")):
        return
    os.environ[_NO_METADATA] = "false" if os.environ.get(_NO_METADATA, "").lower() == "false" else "true"
    try:
        import botocore.exceptions
        import botocore.session
    except ImportError:
        raise InputError(f"{url} needs the extra `s3`: install adframe[s3]") from None
    try:
        if os.environ[_NO_METADATA] == "false" or botocore.session.get_session().get_credentials():
            return
    except botocore.exceptions.BotoCoreError as error:
        raise InputError(f"the credentials for {url} cannot be used: {error}") from None
    raise InputError(
        f"{url} needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a web identity; "
        f"or {_NO_METADATA}=false, to take the role of this cloud machine"
    )


class Bucket:
    """Folders go in once and never change. The catalogue says which are whole, and holds their checksums."""

    def __init__(self, url: str, database: Database, timeout: float) -> None:
        self.url, self._database, self._timeout = url, database, timeout
        check_credentials(url)
        options: dict[str, Any] = {"auto_mkdir": True} if url.startswith("file://") or "://" not in url else {}
        if url.startswith(_S3):
            limits = {"connect_timeout": timeout, "read_timeout": timeout, "retries": {"total_max_attempts": 1}}
            options = {"config_kwargs": limits | {"max_pool_connections": 64}}
        try:
            self._files, self._root = fsspec.url_to_fs(url, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            raise InputError(f"store_url {url} cannot be used: {error}") from None
        self._root = self._root.rstrip("/")
        if url.startswith(_S3):
            self._files.retries = 2  # with botocore's own turned off above, a request waits twice at most
            with self._reaching():
                self._files.s3.meta.events.register("needs-retry.s3", _wait_if_busy, unique_id="adframe")

    def claim(self) -> None:
        """Check that the store answers and is this catalogue's, or make it so. Two would remove each other's files."""
        if self._is_ours():
            return
        with self._database.write() as connection:
            identity = get_document(connection, IDENTITY) or uuid.uuid4().hex
            put_document(connection, IDENTITY, identity)
        with self._reaching():
            if self.folders("generations") or self.folders("models"):
                raise ConflictError(f"the store {self.url} holds files that are not this catalogue's; name another")
            self._files.makedirs(self._root, exist_ok=True)
            marker = {"format": "store", "version": FORMAT, "catalog": identity}
            self._files.pipe_file(f"{self._root}/{_MARKER}", json.dumps(marker).encode())

    def folders(self, parent: str) -> set[str]:
        with self._reaching(), contextlib.suppress(FileNotFoundError):
            return {path.rstrip("/").rpartition("/")[2] for path in self._files.ls(f"{self._root}/{parent}", False)}
        return set()

    def put(self, name: str, folder: Path, files: Iterable[str]) -> None:
        with self._reaching():
            _each(lambda file: self._files.put_file(str(folder / file), f"{self._root}/{name}/{file}"), files)

    def get(self, name: str, folder: Path, files: Mapping[str, str]) -> None:
        """Fill `folder` with these files, each checked against its checksum."""

        def fetch(file: str) -> None:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            try:
                self._files.get_file(f"{self._root}/{name}/{file}", str(folder / file))
            except FileNotFoundError:
                if not self._is_ours():
                    raise ConflictError(f"{self.url} is not this catalogue's store: check store_url") from None
                raise DamagedError(f"{name} is damaged in the store: {file} is missing") from None
            if checksum(folder / file) != files[file]:
                raise DamagedError(f"{name} is damaged in the store: {file} does not match its checksum")

        with self._reaching():
            _each(fetch, files)

    def download(self, name: str, path: Path) -> None:
        """One file that holds its own checksums."""
        with self._reaching(), contextlib.suppress(FileNotFoundError):
            return self._files.get_file(f"{self._root}/{name}", str(path))
        raise FileNotFoundError(f"{name} is not in the store {self.url}")

    def remove(self, parent: str, names: Iterable[str]) -> None:
        """Remove what can be of these folders, and then raise if any is left. The caller's next turn finds it again."""
        left = {}
        for name in names:
            started = time.monotonic()
            try:
                self._remove(f"{self._root}/{parent}/{name}")
            except UnavailableError as error:
                left[f"{parent}/{name}"] = error.__cause__
                if time.monotonic() - started >= self._timeout:  # a silent store would be waited for once a folder
                    break
        if left:
            name, cause = min(left.items())
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise LeftBehindError(f"{name}{more} could not be removed from the store {self.url}: {cause}")

    def _remove(self, path: str) -> None:
        with self._reaching(), contextlib.suppress(FileNotFoundError):
            self._files.rm(path, recursive=True)
            _each(self._files.rm_file, self._files.find(path))  # s3fs drops the errors of single files above

    def _is_ours(self) -> bool:
        """False for a store that nobody has claimed."""
        with self._reaching():
            try:
                text = self._files.cat_file(f"{self._root}/{_MARKER}")
            except FileNotFoundError:
                return False
        try:
            marker = json.loads(text)
            version, owner = int(marker["version"]), marker.get("catalog")
        except (ValueError, KeyError, TypeError):
            raise ConflictError(f"{self.url}/{_MARKER} is damaged, or is not adframe's") from None
        check_format("the store", version, FORMAT)
        if owner != self._database.document(IDENTITY):
            raise ConflictError(f"the store {self.url} belongs to another catalogue; name another")
        return True

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (InputError, UnavailableError):
            raise
        except Exception as error:  # each file system and HTTP library has classes of its own
            cause = str(error) or type(error).__name__
            raise UnavailableError(f"the store {self.url} cannot be used now: {cause}") from error


def _wait_if_busy(response: Any, attempts: int, **_: Any) -> float | None:
    """Seconds until botocore sends a request again. Its own retries would also wait again for a silent store."""
    if response and response[0].status_code in _BUSY_STATUSES and attempts < _BUSY_ATTEMPTS:
        return random.uniform(0.025, 0.05) * 2**attempts
    return None


def _each(transfer: Callable[[str], None], files: Iterable[str]) -> None:
    """The first failure cancels the transfers that have not begun."""
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(transfer, files))
