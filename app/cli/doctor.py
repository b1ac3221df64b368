"""`adframe doctor`: what is installed, and whether it can serve on the device."""

import platform
from importlib import metadata
from typing import Any

import typer

from app import __version__
from app.cli.options import AsJson, Device

_LIBRARIES = ("torch", "faiss-cpu", "faiss-gpu", "cupy-cuda12x", "cupy-cuda13x", "numba", "numpy", "pyarrow", "fastapi")


def doctor(as_json: AsJson = False, device: Device = None) -> None:
    """Report on devices and libraries, and try a search and a ranker on the device."""
    import torch

    from app.cli.terminal import print_json
    from index.self_test import self_test
    from kernels.device import describe_device, select_device

    libraries = {found.name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    gpus = [describe_device(torch.device("cuda", number)) for number in range(torch.cuda.device_count())]
    report: dict[str, Any] = {"adframe": __version__, "python": platform.python_version(), **libraries}
    report |= {"cuda": torch.version.cuda, "gpus": gpus}
    problems = []
    if {"faiss-cpu", "faiss-gpu"} <= libraries.keys():
        problems.append("faiss-cpu and faiss-gpu overwrite each other: uninstall both, and install one")
    try:
        chosen = select_device(device or "auto")
        report["device"] = describe_device(chosen)
        report["backends"] = self_test(chosen)
    except Exception as error:
        problems.append(str(error))
    if as_json:
        print_json({**report, "problems": problems})
    else:
        for name, value in report.items():
            print(f"{name:<13} {_shown(value) or 'none'}")
        if not problems:
            print("A search and a ranker ran, and agree with plain arithmetic.")
    if problems:
        typer.echo("\n".join(f"error: {problem}" for problem in problems), err=True)
        raise typer.Exit(1)


def _shown(value: Any) -> Any:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {text}" for key, text in value.items())
    return ", ".join(value) if isinstance(value, list) else value
