"""A program that makes the workspace of real requests: the market, whose ads have advertisers and campaigns.

It is run by its path, with the source tree that is to make the workspace on `PYTHONPATH`. So it uses only what every
tree's benchmark has. Its arguments are the folder, the ads, the advertisers, the campaigns, the device, and any
options of the market.
"""

import sys
from pathlib import Path

import pyarrow as pa

from benchmarks.service import workload
from index.workspace import Workspace
from kernels.device import select_device


def main(root: str, ads: str, advertisers: str, campaigns: str, device: str, *options: str) -> None:
    fill = workload._fill_catalog

    def fill_with_owners(workspace: Workspace, table: pa.Table) -> None:
        fill(workspace, table)
        with workspace.database.write() as connection:
            owners = f"advertiser = 'v' || (id % {int(advertisers)}), campaign = 'c' || (id % {int(campaigns)})"
            connection.exec_driver_sql(f"UPDATE ads SET {owners} WHERE advertiser IS NULL")

    workload._fill_catalog = fill_with_owners  # type: ignore[assignment]
    workload.prepare_market(Path(root), int(ads), select_device(device), **dict.fromkeys(options, True))


if __name__ == "__main__":
    main(*sys.argv[1:])
