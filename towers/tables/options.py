"""The settings that settle what a file leaves open."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import NonNegativeInt

from towers.errors import InputError
from towers.values import as_list, decode_list

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. With no `encoding` it is UTF-8, and whatever else is None is detected."""

    separator: str | None = None  # the characters, or a name: tab, comma, semicolon, pipe, space
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None  # the other one then groups thousands
    header: bool | None = None
    column_names: Sequence[str] | str | None = None
    sheet: str | None = None  # a name, or a number from 1
    day_first: bool | None = None
    skip_rows: NonNegativeInt | None = None  # lines above the header
    quotes: bool | None = None  # false if `"` is an ordinary character
    format: Literal["csv", "jsonl", "parquet", "excel"] | None = None
    compression: Literal["gzip", "bz2", "xz", "zstd", "zip", "none"] | None = None  # or else as the name ends
    as_written: Sequence[str] | str | None = None  # objects that stay one column, and headers that keep their `:type`
    ads: "ReadOptions | None" = None  # what differs for this source
    users: "ReadOptions | None" = None
    events: "ReadOptions | None" = None
    interactions: "ReadOptions | None" = None

    def __post_init__(self) -> None:
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator.lower(), self.separator)
            if not separator or set(separator) & set('"\r\n\0'):
                raise InputError(f"read.separator is {self.separator!r}: give one such as ';', '::' or 'tab'")
            object.__setattr__(self, "separator", separator)
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except LookupError:
                raise InputError(f"read.encoding is {self.encoding!r}: give one such as utf-8 or cp1252") from None
        for key in ("column_names", "as_written"):
            if (names := getattr(self, key)) is not None:
                object.__setattr__(self, key, tuple(str(name).strip() for name in as_list(decode_list(names), ",")))

    def of(self, source: str | None, named: Iterable[str] = ()) -> "ReadOptions":
        """The options for a source such as `ads`, or for another table. Columns that a setting `named` stay whole."""
        own = vars(getattr(self, source) or DETECT) if source else {}
        options = replace(self, **{key: value for key, value in own.items() if value is not None})
        return replace(options, as_written=(*(options.as_written or ()), *named))


DETECT = ReadOptions()
