"""A text file that is still being written, or was cut short, shows it only by its last line."""

import codecs
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from towers.tables.parts import HEAD_BYTES

_BLOCK_BYTES = 1 << 20
_BLANK = " \t\x1a\ufeff"


class LineEnds:
    """For a source that is read again and again: holds back an unterminated last line where there used to be none."""

    def __init__(self, before: Mapping[str, bool]) -> None:
        """`before` is the `terminated` of the last reading. A new file is expected to end as all of those did."""
        self.terminated: dict[str, bool] = {}  # for each text file, whether it is known to end with a line end
        self.held: dict[str, str] = {}  # the last lines that were left out
        self.taken: dict[str, str] = {}  # those that were read although they have no line end
        self._before = before

    def whole_lines(self, name: str, stream: io.BufferedReader) -> io.BufferedReader:
        """The file's bytes, without a line that is held back."""
        encoding = _encoding_of(stream.peek())
        if re.match(r"[\s\ufeff]*(\[\s*[{\]]|\{\s*?\n)", stream.peek().decode(encoding, "replace")):
            return stream  # one JSON value, which does not parse if it is cut
        return io.BufferedReader(_Joined(self._blocks(name, stream, encoding)), HEAD_BYTES)

    def _blocks(self, name: str, stream: io.BufferedReader, encoding: str) -> Iterator[bytes]:
        ends, rest = [end.encode(encoding) for end in "\n\r"], bytearray()
        while block := stream.read(_BLOCK_BYTES):
            if length := max(_through_last(block, end) for end in ends):
                yield bytes(rest) + block[:length]
                rest.clear()
            rest += block[length:]
        line = rest.decode(encoding, "replace")
        expected = self._before.get(name, bool(self._before) and all(self._before.values()))
        self.terminated[name] = expected or not line.strip(_BLANK)
        if line.strip(_BLANK):
            (self.held if expected else self.taken)[name] = line
        if name not in self.held:
            yield bytes(rest)


class _Joined(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        while size < len(buffer) and (rest := self._rest or memoryview(next(self._blocks, b""))):
            part, self._rest = rest[: len(buffer) - size], rest[len(buffer) - size :]
            buffer[size : size + len(part)] = part
            size += len(part)
        return size


def _encoding_of(head: bytes) -> str:
    """Enough of it to find a line end, which is one byte in all but these."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if head.startswith(codecs.encode("\ufeff", encoding)):
            return encoding
    return "utf-16-be" if head[:1] == b"\0" else "utf-16-le" if head[1:2] == b"\0" else "utf-8"


def _through_last(block: bytes, end: bytes) -> int:
    """The length of `block` up to and including its last `end` that is a whole character, or 0."""
    at = block.rfind(end)
    while at > 0 and at % len(end):
        at = block.rfind(end, 0, at + len(end) - 1)
    return at + len(end) if at >= 0 else 0
