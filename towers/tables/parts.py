"""The files behind a source: one file, a folder, a glob or a URL."""

import bz2
import gzip
import hashlib
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from towers.errors import InputError

HEAD_BYTES = 1 << 16
_UNPACKERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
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
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        filesystem.invalidate_cache()
        info = filesystem.info(path) if filesystem.exists(path) else None
        if info and info["type"] != "directory":
            return [Part(name, path, filesystem, info, sheet=sheet)]
        root, found = (path, filesystem.find(path, detail=True)) if info else _expand(filesystem, path, name)
    except InputError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise InputError(f"{name}: cannot be read: {_cause(error)}") from None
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
            with open_part(part) as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
    return digest.hexdigest()[:32]


class _Source(io.RawIOBase):
    """Fills each read, so that `peek` sees a whole head even of a pipe, and reports any failure as the part's."""

    def __init__(self, stream: Any, name: str) -> None:
        self._stream, self._name = stream, name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        try:
            while size < len(buffer) and (data := self._stream.read(len(buffer) - size)):
                buffer[size : size + len(data)] = data
                size += len(data)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{self._name}: is damaged or cut short: {_cause(error)}") from None
        return size


@contextmanager
def open_part(part: Part) -> Iterator[io.BufferedReader]:
    """The part's bytes from start to end, unpacked. Contents decide, since names often lie."""
    with ExitStack() as stack:

        def buffered(stream: Any) -> io.BufferedReader:
            return io.BufferedReader(_Source(stack.enter_context(stream), part.name), HEAD_BYTES)

        try:
            if isinstance(part.filesystem, LocalFileSystem):  # whose own files cannot be pipes
                stream = buffered(Path(part.path).open("rb"))  # noqa: SIM115
            else:
                stream = buffered(part.filesystem.open(part.path, "rb", **({"block_size": 0} if _is_web(part) else {})))
        except Exception as error:
            raise InputError(f"{part.name}: cannot be read: {_cause(error)}") from None
        try:
            if stream.peek().startswith(b"PK\x03\x04"):
                file = stack.enter_context(_spooled(stream))
                stream = buffered(_zip_member(file, part.name))
            for magic, unpack in _UNPACKERS.items():
                if re.match(magic, stream.peek()):
                    stream = buffered(unpack(stream))
            yield stream
        except _DAMAGE as error:
            raise InputError(f"{part.name}: is damaged or cut short: {_cause(error)}") from None


@contextmanager
def random_access(part: Part, stream: io.BufferedReader) -> Iterator[IO[bytes]]:
    """The bytes of an unread `stream` in a file that can seek: the part itself if it can, or else a copy."""
    if part.info["type"] == "file" and not _is_web(part):
        with part.filesystem.open(part.path, "rb") as file:
            if file.read(64) == stream.peek()[:64]:
                file.seek(0)
                yield file
                return
    with _spooled(stream) as file:
        yield file


@contextmanager
def _spooled(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.seek(0)
        yield file


def _zip_member(file: IO[bytes], name: str) -> IO[bytes]:
    """The one file in an archive; or the archive itself if it is a workbook."""
    archive = zipfile.ZipFile(file)
    members = [m for m in archive.namelist() if not any(not s or _NOT_DATA.fullmatch(s) for s in m.split("/"))]
    if "[Content_Types].xml" in members or "mimetype" in members:
        file.seek(0)
        return file
    if len(members) != 1:
        raise InputError(f"{name}: holds {len(members)} files, not one: unpack it, and name the file or its folder")
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # a password, or a method that zipfile lacks
        raise InputError(f"{name}: cannot be unpacked: {error}") from None


def _expand(filesystem: Any, pattern: str, name: str) -> tuple[str, dict[str, Any]]:
    if name.startswith(("http://", "https://")):
        raise InputError(f"{name}: the server cannot be reached, or does not give this file")
    if not re.search(r"[*?[]", pattern):
        raise InputError(f"{name}: no such file or folder")
    found: dict[str, Any] = {}
    for path, info in filesystem.glob(pattern, detail=True).items():
        found |= filesystem.find(path, detail=True) if info["type"] == "directory" else {path: info}
    if not found:
        raise InputError(f"{name}: no file matches")
    return _glob_root(pattern), found


def _glob_root(pattern: str) -> str:
    return re.split(r"[*?[]", pattern)[0].rpartition("/")[0] or "."


def _partition(folders: list[str]) -> dict[str, str | None]:
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: None if value in ("", "__HIVE_DEFAULT_PARTITION__") else value for key, value in pairs}


def _natural_order(path: str) -> tuple[list[Any], str]:
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", path))], path


def _is_web(part: Part) -> bool:
    return part.path.startswith(("http://", "https://"))


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or re.sub(r"\?\S+", "", str(error)) or type(error).__name__
