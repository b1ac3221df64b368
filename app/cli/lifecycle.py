"""The lifecycle from a shell. Running servers follow within moments."""

from typing import Annotated

import typer

from app.cli.options import AsJson, Device, Folder, Force


def generations(folder: Folder, as_json: AsJson = False, device: Device = None) -> None:
    """List the generations, oldest first."""
    from app.cli.terminal import job_in, print_json
    from app.listing import list_generations

    with job_in(folder, device=device or "cpu") as job:
        listing = list_generations(job.workspace)
    if as_json:
        return print_json(listing)
    roles = {
        listing.previous: "previous",
        listing.canary.generation if listing.canary else None: "canary",
        listing.active: "active, pinned" if listing.pinned else "active",
    }
    for entry in listing.generations:
        about = entry.error or f"{entry.created_at:.19}Z  {entry.ads:>11,} ads  {entry.model}"
        print(
            f"{entry.id}  {about}  {roles.get(entry.id, '' if entry.accepted or entry.error else 'rejected')}".rstrip()
        )
    return None


def swap(
    folder: Folder,
    generation: Annotated[str, typer.Argument(metavar="ID", show_default=False)],
    force: Force = False,
    device: Device = None,
) -> None:
    """Check a generation's files and make it active. This lifts the pin."""
    from app.cli.terminal import job_in
    from index.engine.replica import check_accepted
    from index.sources.staging import apply_staged

    with job_in(folder, device=device or "cpu") as job:
        check_accepted(job.workspace, generation, force=force)
        lease = job.workspace.generations.lease(generation)
        apply_staged(job.workspace, generation)
        job.workspace.lifecycle.swap(lease.manifest.id)
    print(generation)


def rollback(folder: Folder, device: Device = None) -> None:
    """Make the previous generation active, and pin its models, vectors and matrix."""
    from app.cli.terminal import job_in
    from index.engine.replica import rollback_target

    with job_in(folder, device=device or "cpu") as job:
        state = job.workspace.lifecycle.state()
        lease = job.workspace.generations.lease(rollback_target(job.workspace, state))
        job.workspace.lifecycle.roll_back(lease.manifest.id, state)
    print(lease.manifest.id)
