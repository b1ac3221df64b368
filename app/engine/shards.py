"""`adframe serve` under `torchrun`: rank 0 runs a whole server, and every rank holds a slice of the ads."""

import contextlib
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from app.engine.service import MakeReplica
from app.logs import configure_logging
from app.process import tune_allocators, tune_interpreter
from app.settings import Settings, load_settings, open_workspace
from index.shards.group import Group
from index.shards.leader import Leader
from index.shards.member import Member, follow
from index.shards.slicing import Shard
from kernels.device import select_device
from scheduler.rebuilds.builder import THREADS, THREADS_ARE_A_SHARE


def serve_slice(root: Path, flags: Mapping[str, Any]) -> None:
    """The life of every rank but the first."""
    settings = load_settings(root, flags)
    settings.check_guarded()
    device, group = _own_device(settings.device), _join()
    for number in (signal.SIGTERM, signal.SIGINT):  # torchrun signals all at once, and rank 0 has requests to finish
        signal.signal(number, signal.SIG_IGN)
    configure_logging(root)
    with open_workspace(root, settings) as workspace:
        tune_allocators()
        tune_interpreter()
        follow(group, Member(workspace, device, settings.precision, group.shard))


@contextlib.contextmanager
def lead(settings: Settings) -> Iterator[tuple[torch.device, MakeReplica]]:
    """In rank 0's engine, which takes that rank's place in the group."""
    _mark_torchruns_threads()
    device = _own_device(settings.device)
    with Leader(_join()) as leader:
        yield device, leader.replica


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
