"""Bytes to text: by the byte-order mark, or else as UTF-8 or `read.encoding`."""

import codecs
import io
import re
from collections.abc import Iterator

import webencodings

from towers.errors import InputError
from towers.tables.line_ends import LineEnds

BLOCK_BYTES = 1 << 22
_ADVICE = "set read.encoding, or for one source read.ads.encoding, read.users.encoding and so on"
# The web page that a failed download leaves, UTF-16 with no mark, and binary data.
_NO_TABLE = re.compile(r"(?is)\W*<(!doctype|html|\?xml)|.?\0.?\0|ARROW1|SQLite f|%PDF|(?=.*[\0\2-\x08]).*\ufffd")


def text_blocks(stream: io.BufferedReader, name: str, encoding: str | None, ends: LineEnds | None) -> Iterator[str]:
    """Whole lines, a few megabytes at a time, each ending in `\\n`."""
    codec = codecs.lookup(encoding or "utf-8")
    codec = codecs.lookup("utf-16-le") if codec.name == "utf-16" else codec  # which Python reads only after a mark
    fallback = webencodings.Encoding(codec.name, codec)
    if _NO_TABLE.match(head := webencodings.decode(stream.peek()[:1000], fallback)[0][:-1]):
        raise InputError(
            f"{name}: is not a table: give CSV, JSON, Parquet or Excel. If it is packed, set read.compression; "
            f"if it is UTF-16, {_ADVICE}"
        )
    decoder = webencodings.IncrementalDecoder(fallback, errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, rest = 1, ""
    try:
        while data := stream.read(BLOCK_BYTES) + stream.readline(BLOCK_BYTES):
            text = decoder.decode(data)
            if decoder.encoding is fallback and codec.name != "utf-8":
                # Most code pages decode any bytes at all, so a setting meant for another file would pass unnoticed.
                utf8 = data.decode(errors="surrogateescape")
                if utf8 != text and not re.search("[\0\udc80-\udcff]", utf8):
                    raise InputError(f"{name}: is UTF-8, which {codec.name} would garble: {_ADVICE}")
            is_last = not stream.peek()
            block = rest + newlines.decode(text, is_last).replace("\ufeff", "")  # joined files have marks inside
            end = block.rfind("\n") + 1
            block, rest = block[:end], block[end:].removesuffix("\x1a")
            line += block.count("\n")
            if is_last and not (ends and ends.holds_back(name, head, rest)):
                rest += decoder.decode(b"", final=True)
                block += rest and rest + "\n"
            if block:
                yield block
    except UnicodeDecodeError as error:
        line += max(error.object.count(end, 0, error.start) for end in b"\r\n")
        raise InputError(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not {decoder.encoding.name.upper()}: "
            f"save the file as UTF-8, or {_ADVICE}. Excel writes cp1252 in Western Europe and the Americas"
        ) from None
