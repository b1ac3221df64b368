"""The settings that settle what a file leaves open."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from towers.errors import InputError
from towers.values import as_list, decode_list

_CHOICES = {
    "decimal": (".", ","),
    "format": ("csv", "jsonl", "parquet", "excel"),
    "compression": ("gzip", "bz2", "xz", "zstd", "zip", "none"),
}
SOURCES = ("ads", "users", "events", "interactions")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. With no `encoding` it is UTF-8, and whatever else is None is detected."""

    separator: str | None = None  # the characters, or a name: tab, comma, semicolon, pipe, space
    encoding: str | None = None
    decimal: str | None = None  # "." or ","; the other one then groups thousands
    header: bool | None = None
    column_names: Sequence[str] | str | None = None
    sheet: str | None = None  # a name, or a number from 1
    day_first: bool | None = None
    skip_rows: int | None = None  # lines above the header
    quotes: bool | None = None  # false if `"` is an ordinary character
    format: str | None = None
    compression: str | None = None  # where the name does not end in .gz or the like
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
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise InputError(f"read.encoding is {self.encoding!r}: give one such as utf-8 or cp1252") from None
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in (None, *choices):
                raise InputError(f"read.{key} is {getattr(self, key)!r}: give one of {', '.join(map(repr, choices))}")
        for key in ("column_names", "as_written"):
            if (names := getattr(self, key)) is not None:
                object.__setattr__(self, key, tuple(str(name).strip() for name in as_list(decode_list(names), ",")))
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InputError(f"read.skip_rows is {self.skip_rows}: give the number of lines above the header")

    def of(self, source: str | None, named: Iterable[str] = ()) -> "ReadOptions":
        """The options for one of `SOURCES`, or for some other table. Columns that a setting has `named` stay whole."""
        options = {key: value for key, value in asdict(self).items() if key not in SOURCES}
        if source and (own := getattr(self, source)):
            options |= {key: getattr(own, key) for key in options if getattr(own, key) is not None}
        options["as_written"] = (*(options["as_written"] or ()), *named)
        return ReadOptions(**options)


DETECT = ReadOptions()
