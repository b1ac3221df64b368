"""How every benchmark prints and stores its figures."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kernels.device import describe_device

Row = Mapping[str, Any]


def hardware(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    return {
        "device": describe_device(device),
        "cpu": names[0].split(":", 1)[1].strip() if names else platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }


def publish(name: str, rows: Sequence[Row], device: torch.device) -> None:
    """Print the rows as a Markdown table under the hardware, and write both to `results/NAME.json`."""
    machine = hardware(device)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    print(f"\n## {name}: " + ", ".join(f"{key} {value}" for key, value in machine.items()))
    for cells in (columns, ["---"] * len(columns), *([_cell(row.get(key)) for key in columns] for row in rows)):
        print("| " + " | ".join(cells) + " |", flush=True)
    results = Path("results")
    results.mkdir(exist_ok=True)
    (results / f"{name}.json").write_text(json.dumps({"hardware": machine, "rows": rows}, indent=1) + "\n")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)
