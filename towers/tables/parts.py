"""The files behind a source: one file, a folder, a glob or a URL."""

import hashlib
import io
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import fsspec
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem

from towers.errors import InputError

_HEAD_BYTES = 1 << 16
_SILENT_SECONDS = 120  # a server may take any time for a file, but not for its next bytes
_NOT_DATA = re.compile(r"[_.].*|~\$.*|readme.*|licen[cs]e.*|thumbs\.db|desktop\.ini|.*(\.md|\.crc|_\$folder\$)", re.I)
_SHEET = re.compile(r"(.*\.(?:xls[xmb]?|ods))#(.+)", re.I)
_STAMPS = ("mtime", "created", "ETag", "etag", "LastModified", "Last-Modified", "last_modified", "updated")


@dataclass(frozen=True)
class Part:
    """One file of a table. `name` is for messages, and holds no secret from a URL."""

    name: str
    path: str
    filesystem: Any
    info: dict[str, Any]
    partition: dict[str, str | None] = field(default_factory=dict)  # from the `key=value` folders above it
    sheet: str | None = None


def list_parts(source: str | Path) -> list[Part]:
    """In order of name, with `part-2` before `part-10`."""
    url, sheet = match.groups() if (match := _SHEET.fullmatch(str(source))) else (str(source), None)
    name = re.sub(r"(?<=://)[^/@]*@|\?.*", "", url) if "://" in url else url
    if not url:
        raise InputError("the name of a file is empty")
    with _failure_as(f"{name}: cannot be read"):
        filesystem, path = fsspec.core.url_to_fs(url, **web_options() if _is_web(url) else {})
        filesystem.invalidate_cache()
        info = filesystem.info(path) if filesystem.exists(path) else None
        if info and info["type"] != "directory":
            return [Part(name, path, filesystem, info, sheet=sheet)]
        if not info and _is_web(url):
            raise InputError(f"{name}: the server cannot be reached, or does not give this file")
        found: dict[str, Any] = {}
        for place, about in ({path: info} if info else filesystem.glob(path, detail=True)).items():
            found |= filesystem.find(place, detail=True) if about["type"] == "directory" else {place: about}
    if not info and not found:
        raise InputError(f"{name}: {'no file matches' if '*' in path else 'no such file or folder'}")
    root = path if info else _glob_root(path)
    parts = []
    for path in sorted(found, key=_natural_order):
        steps = path[len(root) :].strip("/").split("/")
        if "_delta_log" in steps or ".hoodie" in steps:
            raise InputError(f"{name}: a Delta or Hudi table keeps deleted rows in its files: export it as Parquet")
        if not any(_NOT_DATA.fullmatch(step) and ("=" not in step or step[0] == ".") for step in steps):
            shown = "/".join([name.rstrip("/") if info else _glob_root(name), *steps]).removeprefix("./")
            parts.append(Part(shown, path, filesystem, found[path], _partition(steps[:-1]), sheet))
    if not parts:
        raise InputError(f"{name}: holds no files to read (names that start with _ or . are skipped)")
    return parts


def fingerprint(source: str | Path) -> str:
    """Changes when any part does. It reads no contents, unless a server gives neither a time nor an ETag."""
    digest = hashlib.sha256()
    for part in list_parts(source):
        stamps = [part.info[key] for key in _STAMPS if part.info.get(key)]
        digest.update(ascii((part.path.rpartition("/")[2], part.partition, part.info.get("size"), stamps)).encode())
        if not stamps:
            with open_part(part, "none") as stream:
                hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()[:32]


@contextmanager
def open_part(part: Part, compression: str | None) -> Iterator[io.BufferedReader]:
    """The part's bytes, unpacked as `compression` or else its name says. Any failure is reported as the part's."""
    compression = compression or fsspec.utils.infer_compression(part.name) or "none"
    with _failure_as(f"{part.name}: cannot be read"):
        is_local = isinstance(part.filesystem, LocalFileSystem)  # whose own files cannot be pipes
        file = io.FileIO(part.path) if is_local else part.filesystem.open(part.path)
    fault = f"{part.name}: is damaged or cut short, or packed otherwise than its name says (see read.compression)"
    with file, _failure_as(fault), ExitStack() as stack:
        if compression == "zip":
            file = _only_member(zipfile.ZipFile(stack.enter_context(random_access(part, file))), part.name)
        elif compression != "none":
            file = compr[compression](file, mode="rb")
        yield stack.enter_context(io.BufferedReader(file, _HEAD_BYTES))


@contextmanager
def random_access(part: Part, stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """An unread `stream` if it is the stored file itself, or else a copy that can seek."""
    is_stored = isinstance(getattr(stream, "raw", stream), io.FileIO | fsspec.spec.AbstractBufferedFile)
    if is_stored and stream.seekable() and not _is_web(part.path):
        yield stream
        return
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.seek(0)
        yield file


def _only_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """fsspec would read the first file, and leave out the others without a word."""
    members = [m for m in archive.namelist() if not any(not s or _NOT_DATA.fullmatch(s) for s in m.split("/"))]
    if len(members) != 1:
        raise InputError(f"{name}: holds {len(members)} files, not one: unpack it, and name the file or its folder")
    return archive.open(members[0])


def _glob_root(pattern: str) -> str:
    return re.split(r"[*?[]", pattern)[0].rpartition("/")[0] or "."


def _partition(folders: list[str]) -> dict[str, str | None]:
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: None if value in ("", "__HIVE_DEFAULT_PARTITION__") else value for key, value in pairs}


def _natural_order(path: str) -> tuple[list[Any], str]:
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", path))], path


def _is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def web_options() -> dict[str, Any]:
    from aiohttp import ClientTimeout  # whose default ends a healthy download after 300 s

    timeout = ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    return {"block_size": 0, "client_kwargs": {"timeout": timeout}}


@contextmanager
def _failure_as(fault: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each file system and each format has errors of its own
        cause = getattr(error, "strerror", None) or re.sub(r"\?\S+", "", str(error)) or type(error).__name__
        raise InputError(f"{fault}: {cause}") from None
