"""The arguments and flags that several commands take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer


def _reachable(source: str) -> str:
    from index.storage.bucket import check_credentials

    check_credentials(source)
    return source


Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The workspace.", show_default=False)]
Table = Annotated[str, typer.Argument(metavar="F", help="A file, folder, glob or URL.", callback=_reachable)]
Host = Annotated[str | None, typer.Option(help="The address to listen on; 127.0.0.1 by default.")]
Port = Annotated[int | None, typer.Option(min=0, max=65535, help="8000 by default.")]
Device = Annotated[str | None, typer.Option(metavar="auto|cpu|cuda[:N]", help="Where to compute; auto by default.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
Force = Annotated[bool, typer.Option("--force", help="Override the gates.")]
Ignore = Annotated[list[str] | None, typer.Option(metavar="C,..", help="Columns to leave out.")]
Read = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A [read] setting, such as ads.encoding=cp1252.")
]


def names(lists: Sequence[str] | None) -> tuple[str, ...]:
    """The names in a flag that is repeated, separated by commas, or both."""
    return tuple(name.strip() for text in lists or () for name in text.split(",") if name.strip())


def read_settings(pairs: Sequence[str] | None) -> dict[str, Any] | None:
    """`ads.encoding=cp1250` is nested as the file nests it."""
    settings: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        source, _, key = key.strip().removeprefix("read.").rpartition(".")
        if not equals or not isinstance(section := settings.setdefault(source, {}) if source else settings, dict):
            raise typer.BadParameter(f"{pair!r} is not KEY=VALUE or SOURCE.KEY=VALUE", param_hint="--read")
        section[key] = value
    return settings or None
