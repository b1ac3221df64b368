"""The commands of a fleet: several machines on one PostgreSQL database and one store."""

import typer

from app.cli.options import Device, Folder, Host, Port

commands = typer.Typer(help="Share a workspace between machines.", no_args_is_help=True)


def builder(folder: Folder, host: Host = None, port: Port = None, device: Device = None) -> None:
    """Run the schedule and the rebuilds, and serve only metrics. Give the servers ADFRAME_REBUILDS__HERE=false."""
    from app.builder import run_builder
    from app.settings import load_settings

    run_builder(folder, load_settings(folder, {"host": host, "port": port, "device": device}))


@commands.command()
def move(folder: Folder) -> None:
    """Move a one-machine workspace into ADFRAME_DATABASE_URL and ADFRAME_STORE_URL."""
    from app.cli.terminal import Terminal
    from app.fleet import move_to_fleet

    with Terminal() as terminal:
        summary = move_to_fleet(folder, terminal.progress, terminal.warn)
    print(summary)


@commands.command()
def settings(folder: Folder) -> None:
    """Print the adframe.toml that processes with an empty folder start with."""
    from app.fleet import shared_settings

    print(shared_settings(folder), end="")


@commands.command()
def configure(folder: Folder) -> None:
    """Make this folder's adframe.toml the one that processes with an empty folder start with."""
    from app.fleet import share_settings

    share_settings(folder)
    print("The fleet's processes take these settings when they next start.")
