"""`adframe ads`: the catalogue from and to files, also while a server runs."""

import sys
from typing import Annotated

import typer

from app.cli.options import AsJson, Device, Folder, Read, Table, read_settings

commands = typer.Typer(help="Import and export ads.", no_args_is_help=True)


@commands.command("import")
def import_ads(
    folder: Folder,
    source: Table,
    prune: Annotated[bool, typer.Option("--prune", help="Delete the ads that the file lacks.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")] = False,
    read: Read = None,
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Merge a file of ads into the catalogue. A file that is refused changes nothing."""
    from app.cli.terminal import job_in, print_json
    from index.sources import ads

    with job_in(folder, device=device or "cpu", read=read_settings(read)) as job:
        counts = ads.import_ads(
            job.workspace, source, prune=prune, dry_run=dry_run, progress=job.progress, warn=job.warn
        )
    figures = {name: getattr(counts, name) for name in ("created", "updated", "unchanged", "deleted")}
    if as_json:
        print_json({**figures, "dry_run": dry_run})
    else:
        summary = ", ".join(f"{count:,} {name}" for name, count in figures.items())
        print(f"Dry run, so nothing was stored: {summary}" if dry_run else summary)


@commands.command("export")
def export_ads(folder: Folder, device: Device = None) -> None:
    """Print every ad, whole, as JSON Lines."""
    from pydantic_core import to_json

    from app.cli.terminal import job_in
    from index.catalog.ads import all_ads

    with job_in(folder, device=device or "cpu") as job:
        for ads in all_ads(job.workspace.database):
            sys.stdout.buffer.writelines(to_json(ad.to_record()) + b"\n" for ad in ads)
    sys.stdout.buffer.flush()
