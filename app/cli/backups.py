"""`adframe backup` and `adframe restore`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from app.cli.options import Folder


def _local(folder: Path) -> Path:
    if re.match(r"[a-z0-9]+:/", str(folder)):
        raise typer.BadParameter("a backup is a folder on this machine, and no URL: copy it with the store's own tool")
    return folder


To = Annotated[Path, typer.Argument(metavar="TO", help="A new or an empty folder.", callback=_local)]
From = Annotated[Path, typer.Argument(metavar="FROM", help="What `adframe backup` made.", callback=_local)]


def backup(folder: Folder, target: To) -> None:
    """Copy a workspace or a fleet whole, also while it serves."""
    from app.backup import back_up
    from app.cli.terminal import Terminal

    with Terminal() as terminal:
        summary = back_up(folder, target, terminal.progress, terminal.warn)
    print(summary)


def restore(origin: From, folder: Folder) -> None:
    """Put a backup in a new folder, or over a stopped workspace or fleet, whose pauses, deletes and erasures stay."""
    from app import restore as restoring
    from app.cli.terminal import Terminal

    with Terminal() as terminal:
        summary = restoring.restore(origin, folder, terminal.progress, terminal.warn)
    print(summary)
