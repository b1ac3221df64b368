"""`adframe serve` under `torchrun`: rank 0 speaks HTTP, and every rank holds a slice of the ads."""

import contextlib
import os
import signal
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from app import server
from app.logs import configure_logging
from app.process import tune_allocators, tune_interpreter
from app.settings import load_settings, open_workspace
from index.shards.group import Group
from index.shards.leader import Leader
from index.shards.member import Member, follow
from index.shards.slicing import Shard
from kernels.device import select_device
from scheduler.rebuilds.builder import THREADS, THREADS_ARE_A_SHARE
from towers.errors import InputError


def serve(root: Path, flags: Mapping[str, Any]) -> None:
    settings = load_settings(root, flags)
    settings.check_guarded()
    if settings.workers > 1:
        raise InputError(f"workers is {settings.workers}, and under torchrun each rank is one process: use --workers 1")
    device = _own_device(settings.device)
    group = _join()
    if group.shard.rank == 0:
        _mark_torchruns_threads()
        with Leader(group) as leader:
            server.serve(root, {**flags, "device": str(device)}, make_replica=leader.replica)
        return
    for number in (signal.SIGTERM, signal.SIGINT):  # torchrun signals all at once, and rank 0 has requests to finish
        signal.signal(number, signal.SIG_IGN)
    configure_logging(root)
    with open_workspace(root, settings) as workspace:
        tune_allocators()
        tune_interpreter()
        follow(group, Member(workspace, device, settings.precision, group.shard))


def _mark_torchruns_threads() -> None:
    """torchrun gives each rank one thread, unless it was itself started with a number."""
    with contextlib.suppress(psutil.Error):
        launcher = next((one for one in psutil.Process().parents() if "LOCAL_RANK" not in one.environ()), None)
        if launcher and THREADS not in launcher.environ():
            os.environ[THREADS_ARE_A_SHARE] = "1"


def _own_device(name: str) -> torch.device:
    """The GPU with this rank's number on its machine, unless one device is named for all."""
    device = select_device(name)
    if name in ("auto", "cuda") and device.type == "cuda":
        return select_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    return device


def _join() -> Group:
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:  # on one machine, nothing else need reach it
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store may outlive a group
    return Group(dist.PrefixStore(f"adframe/{attempt}", store), Shard(rank, size))
