"""A group whose ranks are threads of this process, joined by Gloo on loopback."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

from index.shards.group import Group
from index.shards.leader import Leader
from index.shards.member import Member, follow
from index.shards.slicing import Shard
from tests import workspaces
from tests.workspaces import CPU


@contextlib.contextmanager
def group_of(size, workspace, patience=60, others=None):
    """Yields rank 0's replica, with the other ranks' `members` and the futures of their `lives` as attributes."""
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as threads:
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)):
            first, *rest = threads.map(lambda rank: Group(store, Shard(rank, size), patience), range(size))
        members = [Member(others or workspace, CPU, "float32", group.shard) for group in rest]
        lives = [threads.submit(follow, *pair) for pair in zip(rest, members, strict=True)]
        with Leader(first) as leader:
            replica = leader.replica(workspace, CPU)
            replica.members, replica.lives = [leader.member, *members], lives
            yield replica


def answers(replica, asked):
    """One batch of (route, body). A refusal comes as its class and its message."""
    return [[type(own), str(own)] if isinstance(own, Exception) else own for own in workspaces.answers(replica, asked)]


def nearly(value):
    """The same structure, in which floats may differ by rounding."""
    if isinstance(value, dict):
        return {key: nearly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [nearly(item) for item in value]
    return pytest.approx(value, rel=1e-5, abs=1e-6) if isinstance(value, float) else value
