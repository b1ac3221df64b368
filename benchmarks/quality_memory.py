"""The peak memory of `adframe train`, for one epoch, as a simulated log grows."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from benchmarks.report import publish

_LOGS = ["1000000:20000", "6000000:20000"]
_ADS, _USERS, _PART_ROWS = 2_000, 20_000, 250_000
_CONTEXT = {"placement": 6, "page": 5_000, "browser": 300}  # each field's values
_AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Safari/537.36 Build/"
_PREFIXES = {"placement": "slot-", "page": "https://news.example.com/sections/world/articles/2026/", "browser": _AGENT}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks quality_memory", description=__doc__)
    parser.add_argument("logs", nargs="*", default=_LOGS, metavar="EVENTS:CLICKS")
    rows = []
    for log in parser.parse_args(arguments).logs:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(_measure(Path(folder), *map(int, log.split(":"))))
        print(rows[-1], flush=True)
    publish("quality_memory", rows, torch.device("cpu"))


def _measure(folder: Path, events: int, clicks: int) -> dict[str, Any]:
    size = write_log(folder, events, clicks)
    _run("init", folder / "workspace", "--ads", folder / "ads.parquet", "--events", folder / "events")
    seconds, peak = _run("train", folder / "workspace", "--device", "cpu")
    return {
        "events": events,
        "clicks": clicks,
        "log GiB": size / 2**30,
        "peak GiB": peak / 2**30,
        "cpu seconds": seconds,
    }


def write_log(folder: Path, events: int, clicks: int) -> int:
    """Parquet parts, in no order of time, with about so many clicks. Gives the events' bytes in memory."""
    random, size = np.random.default_rng(0), 0
    ads = {"ad_id": _texts("a", np.arange(_ADS)), "brand": _texts("b", np.arange(_ADS) % 50)}
    pq.write_table(pa.table(ads), folder / "ads.parquet")
    (folder / "events").mkdir()
    for first in range(0, events, _PART_ROWS):
        rows = min(_PART_ROWS, events - first)
        part = pa.table(
            {
                "user_id": _texts("u", random.integers(_USERS, size=rows)),
                "ad_id": _texts("a", random.integers(_ADS, size=rows)),
                "click": (random.random(rows) < clicks / events).astype(np.int8),
                "time": 1_800_000_000 + random.integers(30 * 86_400, size=rows),
                **{
                    name: _texts(_PREFIXES[name], random.integers(count, size=rows)) for name, count in _CONTEXT.items()
                },
            }
        )
        pq.write_table(part, folder / "events" / f"part-{first // _PART_ROWS}.parquet")
        size += part.nbytes
    return size


def _texts(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def _run(*arguments: object) -> tuple[float, int]:
    """A command's CPU seconds and peak resident bytes."""
    command, settings = [sys.executable, "-m", "app", *map(str, arguments)], {"ADFRAME_TRAINING__EPOCHS": "1"}
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"adframe {arguments[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
