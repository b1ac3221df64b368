"""The settings that settle what a file leaves open."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from towers.errors import InputError

FORMATS = ("csv", "jsonl", "parquet", "excel")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. Whatever is None is detected."""

    separator: str | None = None  # one character, or its name: tab, comma, semicolon, pipe, space
    encoding: str | None = None
    decimal: str | None = None  # "." or ","; the other one then groups thousands
    header: bool | None = None
    column_names: Sequence[str] | None = None
    sheet: str | None = None  # a name, or a number from 1
    day_first: bool | None = None
    skip_rows: int | None = None  # lines above the header
    quotes: bool | None = None  # false if `"` is an ordinary character
    format: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator.lower(), self.separator)
            if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
                raise InputError(f"read.separator is {self.separator!r}: give one character, such as ';', or 'tab'")
            object.__setattr__(self, "separator", separator)
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise InputError(f"read.encoding is {self.encoding!r}: give one such as utf-8 or cp1252") from None
        if self.decimal not in (None, ".", ","):
            raise InputError(f"read.decimal is {self.decimal!r}: give '.' or ','")
        if self.column_names is not None:
            names = self.column_names.split(",") if isinstance(self.column_names, str) else self.column_names
            object.__setattr__(self, "column_names", tuple(name.strip() for name in names))
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InputError(f"read.skip_rows is {self.skip_rows}: give the number of lines above the header")
        if self.format not in (None, *FORMATS):
            raise InputError(f"read.format is {self.format!r}: give one of {', '.join(FORMATS)}")


DETECT = ReadOptions()
