"""Bytes to text, whatever the encoding and the line ends."""

import codecs
import io
import re
from collections.abc import Callable, Iterator

from towers.errors import InputError

BLOCK_CHARACTERS = 1 << 22
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_LATIN_PAGES = ["cp1250", "cp1254", "cp1257", "mac_roman"]  # too alike to tell apart from a column of names
_OTHER_PAGES = ["cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5"]
_ENOUGH_BYTES = 60  # with this floor, 480 samples of names in six languages gave no wrong guess
_UNDECODED = re.compile("[\udc00-\udcff]")
_ESCAPE = "adframe-escape"
# What other code pages look like when read as Windows-1252: runs of accents, or signs and capitals inside words.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f]{4}|[\xc0-\xff]{3}(?![A-Za-z])|[\ufffdƒ†‡\u02c6‰\u2039\u203a\u02dc¤¦¨¬¯\xb8¶Ÿýþ]"
    r"|[A-Za-z][¢£¥§±¹³¼½¾¿÷\u201a„šž][a-z]|[a-z][À-ÖØ-ÞŠŒŽ]"
)


def text_blocks(
    stream: io.BufferedReader, name: str, encoding: str | None, note: Callable[[str], None]
) -> Iterator[str]:
    """Whole lines, a few megabytes at a time, each ending in `\\n`."""
    # One setting serves all of a workspace's files, so `encoding` is only for those that show no encoding of their own.
    declared = _marked_encoding(stream.peek())
    if encoding and b"\0" in "\n".encode(encoding):
        wide = codecs.lookup(encoding).name
        wide += "" if wide.endswith("e") else "-le"
        declared, encoding = declared or (wide if b"\0" in stream.peek() else None), None
    if _is_no_table(stream.peek()[:1000].decode(declared or "latin-1", "replace")):
        raise InputError(f"{name}: is not a table: give CSV, TSV, JSON Lines, Parquet or an Excel workbook")
    codecs.register_error(_ESCAPE, _escape)
    reader = io.TextIOWrapper(stream, declared or "utf-8", errors=_ESCAPE, newline=None)
    code_page, only_ascii, line = None, True, 1
    while block := reader.read(BLOCK_CHARACTERS) + reader.readline():
        if not block.isascii():
            if only_ascii and not declared and _UNDECODED.search(block):
                code_page = encoding or _guess_code_page(block, name, line)
                if not encoding:
                    note(f"{name}: is not UTF-8, and was read as {code_page}; set read.encoding if that is wrong")
            if code_page:
                block = block.encode(errors="surrogateescape").decode(code_page, _ESCAPE)
            if bad := _UNDECODED.search(block):
                raise _undecodable(name, line, bad, code_page or declared or "UTF-8")
            block, only_ascii = block.removeprefix("\ufeff").replace("\n\ufeff", "\n"), False
        line += block.count("\n")
        yield block if block.endswith("\n") else block.removesuffix("\x1a") + "\n"


def _is_no_table(head: str) -> bool:
    """Binary data, or the web page that a failed download leaves."""
    is_markup = re.match(r"\W*<(!doctype|html|\?xml)", head, re.IGNORECASE)
    return bool(is_markup) or head.startswith("\0") or len(re.findall(r"[\x02-\x08\x0e-\x19]", head)) > 10


def _escape(error: UnicodeError) -> tuple[str, int]:
    """As `surrogateescape`, which gives up on the bytes below 128 that a broken UTF-16 file leaves."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


def _marked_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for encoding, high, low in (("utf-16-le", head[1:64:2], head[:64:2]), ("utf-16-be", head[:64:2], head[1:64:2])):
        if high.count(0) > len(high) / 2 and 0 not in low:
            return encoding
    return None


def _guess_code_page(block: str, name: str, line: int) -> str:
    bad = _UNDECODED.search(block)
    assert bad
    words = " ".join(word for word in dict.fromkeys(re.split(r'[\n\t ,;"]', block)) if not word.isascii())[:20_000]
    undecoded = len(_UNDECODED.findall(words))
    if len(re.findall(r"[^\x00-\x7f]", words)) >= 2 * undecoded:  # UTF-8 with a few bytes of something else
        raise _undecodable(name, line, bad, "UTF-8")
    data = words.encode(errors="surrogateescape")
    if len(_NOT_WESTERN.findall(data.decode("cp1252", "replace"))) <= words.count(" ") // 50:
        return "cp1252"
    from charset_normalizer import from_bytes

    guess = from_bytes(data, cp_isolation=_LATIN_PAGES + _OTHER_PAGES).best()
    if guess and guess.encoding in _OTHER_PAGES and undecoded >= _ENOUGH_BYTES:
        return guess.encoding
    raise _undecodable(name, line, bad, "UTF-8", guess.encoding if guess else "cp1252")


def _undecodable(name: str, first_line: int, bad: re.Match[str], tried: str, guess: str = "cp1252") -> InputError:
    line = first_line + bad.string.count("\n", 0, bad.start())
    return InputError(
        f"{name}, line {line}: byte 0x{ord(bad[0]) & 0xFF:02x} is not {tried}: "
        f"save the file as UTF-8, or set read.encoding (such as {guess})"
    )
