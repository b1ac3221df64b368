"""The DPIFrame executor beside its peers."""

import argparse
import importlib.util
import os

import torch

from benchmarks.ctr import ablations, speed, torchrec_peer, wide
from benchmarks.ctr.harness import Harness
from kernels.device import select_device
from kernels.errors import DeviceError

PARTS = {
    "grid": (speed.grid, "the paper's 48 cases beside eager PyTorch"),
    "compiled": (speed.compiled, "eight of them beside torch.compile in a CUDA graph, or ONNX Runtime on a CPU"),
    "wide": (wide.wide, "AutoInt, BST, DIN, xDeepFM and DLRM beside torch.compile, or eager PyTorch on a CPU"),
    "torchrec": (torchrec_peer.torchrec, "the lookup and DLRM beside TorchRec, which must be installed (CPU)"),
    "forms": (speed.forms, "torch.compile with a table for each field, and with the one table that it is given (GPU)"),
    "shared": (speed.shared, "one user and 1,000 ads"),
    "users": (speed.users, "up to 128 users with 1,000 ads each (GPU)"),
    "batches": (speed.batches, "batches of 1 to 16,384"),
    "cost": (speed.cost, "time to compile with a cold cache, and device memory"),
    "parts": (ablations.parts, "each part of the method left out, with and without graphs (GPU)"),
    "lookup": (ablations.lookup, "threads laid over the lookup's output, or over its input (GPU)"),
    "timeline": (ablations.timeline, "a picture of the streams (GPU)"),
}
_GPU_ONLY = ("forms", "users", "parts", "lookup", "timeline")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks ctr",
        epilog="\n".join(f"  {name:<9} {about}" for name, (_, about) in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=["grid"], help="see below; grid by default")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--workers",
        type=int,
        default=min(4, os.cpu_count() or 1),
        help="processes that prepare a GPU's cases at once, before each is timed alone; 1 needs the least memory",
    )
    options = parser.parse_args(arguments)
    try:
        device = select_device(options.device)
    except DeviceError as error:
        parser.error(str(error))
    for name in options.parts:
        if name not in PARTS or (name in _GPU_ONLY and device.type != "cuda"):
            parser.error(f"{name} needs a GPU" if name in PARTS else f"no part is named {name}")
        if name == "torchrec" and (device.type != "cpu" or not importlib.util.find_spec("torchrec")):
            parser.error("torchrec needs --device cpu, and the packages torchrec and fbgemm-gpu-cpu")
    with torch.no_grad(), Harness(device, options.workers if device.type == "cuda" else 1) as harness:
        for name in options.parts:
            PARTS[name][0](harness)
