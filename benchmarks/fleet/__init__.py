"""How fast changes spread over three replicas behind a proxy, under load. It needs the servers of `.ci/services`."""

import argparse
import os
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch

from app.creation import Hints, create_workspace
from app.settings import load_settings, open_workspace
from benchmarks.fleet.cluster import Cluster, Load, scratch_database, until
from benchmarks.report import Row, publish
from index.catalog import tables
from index.catalog.users import put_user
from index.config import Sources
from index.rebuild import Job
from index.workspace import Workspace
from towers.progress import silent
from towers.schema import User
from towers.tables import ReadOptions

_CPU = torch.device("cpu")
_DIM = 64


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks fleet", description=__doc__)
    parser.add_argument("--ads", type=int, default=20_000)
    parser.add_argument("--pauses", type=int, default=40)
    parser.add_argument("--swaps", type=int, default=4)
    options = parser.parse_args(arguments)
    if "ADFRAME_TEST_POSTGRES" not in os.environ:
        sys.exit('start the servers first: eval "$(.ci/services start)"')
    with scratch_database(os.environ["ADFRAME_TEST_POSTGRES"]) as url, tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"ADFRAME_DATABASE_URL": url, "ADFRAME_STORE_URL": f"s3://adframe-tests/{uuid.uuid4().hex}"}
        root = Path(scratch)
        query = _create(root, options.ads)
        with open_workspace(root, load_settings(root)) as workspace:
            generations = [Job(workspace, _CPU, silent, print).build().id for _ in range(options.swaps + 1)]
            workspace.lifecycle.start_with(generations[0])
            rows = list(_user_lookups(workspace))
        with Cluster(root) as cluster:
            rows += _spread(cluster, query, options.pauses, generations[1:])
    publish("fleet", rows, _CPU)


def _create(root: Path, ads: int) -> dict[str, Any]:
    """Returns a request whose best ad is `a0`."""
    vectors = np.random.default_rng(0).standard_normal((ads, _DIM), np.float32)
    vectors[0] *= 2
    np.save(root / "vectors.npy", vectors)
    (root / "ids.txt").write_text("".join(f"a{row}\n" for row in range(ads)))
    sources = Sources(vectors=str(root / "vectors.npy"), ad_ids=str(root / "ids.txt"))
    create_workspace(root, sources, Hints(), ReadOptions(), silent, print)
    return {"vector": vectors[0].tolist(), "k": 10, "plan": "exact", "user": {"user_id": "u0"}}


def _user_lookups(workspace: Workspace) -> Iterator[Row]:
    """What a batch of requests pays for its stored users, each with a history of 50."""
    ids = [f"u{number}" for number in range(10_000)]
    with workspace.database.write() as connection:
        for key in ids:
            put_user(connection, key, User({"age": 30}, [f"a{row}" for row in range(50)], [1.7e9] * 50))
    for size in (1, 32):
        seconds = []
        for first in range(0, 300 * size, size):
            started = time.monotonic()
            workspace.database.look_up(tables.users, ids[first : first + size])
            seconds.append(time.monotonic() - started)
        yield _row(f"reading the stored users of a batch of {size}", seconds)


def _spread(cluster: Cluster, query: dict[str, Any], pauses: int, generations: Sequence[str]) -> list[Row]:
    nodes = [cluster.start("serve") for _ in range(3)]
    urls = [node.url() for node in nodes]
    front = cluster.proxy(urls)
    admin, random = cluster.client(front), np.random.default_rng(0)
    with Load([cluster.client(front) for _ in range(6)], query) as load:
        began, paused, swapped = time.monotonic(), [], []
        for _ in range(pauses):
            paused.append(_reach(load, admin.patch("/admin/ads/a0", json={"status": "paused"}), _lacks_best))
            _reach(load, admin.patch("/admin/ads/a0", json={"status": "active"}), lambda one: not _lacks_best(one))
            time.sleep(random.uniform(0, 0.1))  # out of step with the replicas' polling
        for generation in generations:
            response = admin.post("/admin/swap", json={"generation": generation})
            swapped.append(_reach(load, response, _comes_from(generation)))
        nodes[0].process.kill()
        time.sleep(3)
    rate = len(load.answered) / (time.monotonic() - began)
    return [
        _row("from a pause's answer until all three answer without the ad", paused),
        _row("from a swap's answer until all three answer from the new generation", swapped),
        {"what": f"requests meanwhile, {rate:.0f} a second, with one replica killed", "count": len(load.answered)},
        {"what": "failed requests", "count": len(load.failures)},
    ]


def _reach(load: Load, response: httpx.Response, changed: Callable[[dict[str, Any]], bool]) -> float:
    """Seconds from now until each of the three replicas has given an answer that shows the change."""
    response.raise_for_status()
    started, first = time.monotonic(), len(load.answered)

    def times() -> dict[str, float] | None:
        newest_first = reversed(load.answered[first:])
        found = {answer["request_id"].split("-")[0]: at for at, answer in newest_first if changed(answer)}
        return found if len(found) == 3 else None

    return max(until(times).values()) - started


def _lacks_best(answer: dict[str, Any]) -> bool:
    return answer["ads"][0]["id"] != "a0"


def _comes_from(generation: str) -> Callable[[dict[str, Any]], bool]:
    return lambda answer: answer["generation"] == generation


def _row(what: str, seconds: Sequence[float]) -> Row:
    milliseconds = {"median ms": statistics.median(seconds) * 1000, "worst ms": max(seconds) * 1000}
    return {"what": what, "count": len(seconds), **milliseconds}
