"""`adframe events`: what `/v1/events` has counted, also while a server runs."""

import sys

import typer

from app.cli.options import Folder

commands = typer.Typer(help="Export the events that were sent to the service.", no_args_is_help=True)


@commands.command("export")
def export_events(folder: Folder) -> None:
    """Print every event that is kept, with its user and the fields that it was served with, as JSON Lines."""
    from pydantic_core import to_json

    from app.settings import load_settings, open_workspace
    from index.delivery.archive import exported

    with open_workspace(folder, load_settings(folder)) as workspace:
        events = exported(workspace.database, workspace.event_files)
        sys.stdout.buffer.writelines(to_json(event) + b"\n" for event in events)
    sys.stdout.buffer.flush()
