"""The measurements. Each yields the rows of one table."""

import contextlib
import dataclasses
import itertools
import json
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import orjson
import torch

from benchmarks.report import Row
from benchmarks.service import servers, workload
from benchmarks.service.load import Load, Result, apply_load
from benchmarks.service.servers import Server
from index.generation.manifest import read_manifest, write_manifest

RECOMMEND, RETRIEVE = "/v1/recommend", "/v1/retrieve"
_SWAPPING_SECONDS = 4  # several swaps of a million ads
_SOAK_SECONDS = 25 * 60
TURNS = 5


@dataclasses.dataclass(frozen=True)
class Bench:
    market: Path
    real: Path
    vectors: Path
    ads: int  # of the market
    imported: int
    device: torch.device
    seconds: float
    workers: Sequence[int]
    pool: Executor
    generators: int
    callers: Sequence[int]
    checkout: Path | None

    def load(
        self, server: Server, path: str, bodies: Sequence[bytes], connections: int, rate: float | None = None
    ) -> Result:
        return apply_load(self.pool, self.generators, Load(server.port, path, bodies, self.seconds, connections, rate))

    def in_turns(self, path: str, rivals: Sequence[tuple[Server, Sequence[bytes]]], callers: int = 1) -> list[Result]:
        """The rivals take turns, since a machine's speed drifts."""
        short = dataclasses.replace(self, seconds=self.seconds / TURNS)
        turns = [[short.load(server, path, bodies, callers) for server, bodies in rivals] for _ in range(TURNS)]
        return [Result.of(own) for own in zip(*turns, strict=True)]


def recommend(bench: Bench) -> Iterator[Row]:
    """`/v1/recommend` beside the peer; then at a fixed rate, quiet and during swaps."""
    second = second_generation(bench.market)
    bodies = {plan: workload.recommendations(plan) for plan in ("faiss", "exact")}
    with servers.adframe(bench.market, bench.device) as ours, servers.peer(bench.market, bench.device) as peer:
        ours.wait()
        peer.wait()
        _check_agreement(ours, peer, bodies["exact"][:8])
        alone, *lone = bench.in_turns(RECOMMEND, [(peer, bodies["exact"]), *((ours, own) for own in bodies.values())])
        most = bench.load(peer, RECOMMEND, bodies["exact"], 4)
        for connections, result in ((1, alone), (4, most)):
            yield {"server": "peer", "connections": connections, **result.columns(), "host MiB": peer.host_mib()}
        floor = bench.load(peer, "/empty/1500", bodies["exact"], 64)  # it shows how fast this host is
        yield {"server": "empty route", "connections": 64, **floor.columns()}
        for (plan, single), connections in itertools.product(zip(bodies, lone, strict=True), (1, 16, 64)):
            result = single if connections == 1 else bench.load(ours, RECOMMEND, bodies[plan], connections)
            ratio = alone.p50 / result.p50 if connections == 1 else result.rate / max(alone.rate, most.rate)
            yield {
                "server": plan,
                "connections": connections,
                **result.columns(),
                "host MiB": ours.host_mib(),
                "over the peer": ratio,
            }
        stages = ("encode", "search", "rank", "respond")
        seconds = {stage: ours.metric(f'stage_seconds_sum{{stage="{stage}"}}') for stage in stages}
        count = ours.metric("batch_size_sum")
        print("engine microseconds a request:", {stage: round(1e6 * total / count) for stage, total in seconds.items()})
        rate, turns = result.rate / 3, itertools.cycle([second, "g000001"])

        longer = dataclasses.replace(bench, seconds=max(bench.seconds, _SWAPPING_SECONDS))

        def swap() -> None:
            ours.call("POST", "/admin/swap", orjson.dumps({"generation": next(turns)}))

        for name, work in (("quiet", lambda: time.sleep(0.1)), ("during swaps", swap)):
            with meanwhile(work) as times:
                result = longer.load(ours, RECOMMEND, bodies["faiss"], 16, rate)
            time.sleep(0.3)
            memory = {"host MiB": ours.host_mib(), "device MiB": ours.metric("device_bytes") / 2**20}
            swapped = {"seconds a swap": float(np.median(times))} if work is swap else {}
            yield {"server": f"faiss, fixed rate, {name}", "connections": 16, **result.columns(), **memory, **swapped}


def building(bench: Bench) -> Iterator[Row]:
    """`/v1/recommend` at a fixed rate, quiet and from start to end of a rebuild on the serving device."""
    bodies = workload.recommendations("faiss")
    with servers.adframe(bench.market, bench.device) as ours, ThreadPoolExecutor(1) as admin:
        ours.wait()
        rate = bench.load(ours, RECOMMEND, bodies, 16).rate / 3
        yield {"while": "quiet", **bench.load(ours, RECOMMEND, bodies, 16, rate).columns()}
        started, build, spells = time.monotonic(), admin.submit(ours.rebuild), []
        while not build.done():
            spells.append(bench.load(ours, RECOMMEND, bodies, 16, rate))
        build.result()
        spells.sort(key=lambda spell: spell.p99)
        errors = sum(spell.errors for spell in spells)
        for name, spell in (("median", spells[len(spells) // 2]), ("worst", spells[-1])):
            yield {
                "while": f"building, {name} spell",
                **spell.columns(),
                "errors": errors,
                "build s": time.monotonic() - started,
            }


def retrieve(bench: Bench) -> Iterator[Row]:
    """`/v1/retrieve` with k = 100 beside an empty route, by front ends."""
    bodies = [orjson.dumps(body) for body in orjson.loads((bench.vectors / "bodies.json").read_bytes())[0]]
    with contextlib.ExitStack() as stack:
        empty = stack.enter_context(servers.peer())
        started = {
            count: stack.enter_context(servers.adframe(bench.vectors, bench.device, count)) for count in bench.workers
        }
        for server in (empty, *started.values()):
            server.wait()
        size = len(orjson.dumps(started[bench.workers[0]].call("POST", RETRIEVE, bodies[0])))
        floor = bench.load(empty, f"/empty/{size}", bodies, 64)
        yield {"server": "empty route", "connections": 64, **floor.columns()}
        for count, server in started.items():
            for connections in (1, 64) if count == 1 else (64 * count,):
                result = bench.load(server, RETRIEVE, bodies, connections)
                share = {"of the empty route": result.rate / floor.rate} if connections > 1 else {}
                yield {
                    "server": f"{count} front end{'s' * (count > 1)}",
                    "connections": connections,
                    **result.columns(),
                    **share,
                }


def overhead(bench: Bench) -> Iterator[Row]:
    """What the way to the engine and back costs: a retrieval of 10 among 1,000 ads, in turns with `/healthz`."""
    root = bench.vectors.with_name("vectors-1000")
    if not (root / "steps.json").exists():
        workload.prepare_vectors(root, 1_000, bench.device)
    queries = orjson.loads((root / "bodies.json").read_bytes())[0]
    calls = {RETRIEVE: [orjson.dumps({"vector": query["vector"], "k": 10}) for query in queries], "/healthz": [b""]}
    short = dataclasses.replace(bench, seconds=bench.seconds / TURNS)
    with servers.adframe(root, bench.device) as ours:
        ours.wait()
        turns = [[short.load(ours, path, bodies, 1) for path, bodies in calls.items()] for _ in range(TURNS)]
    results = [Result.of(own) for own in zip(*turns, strict=True)]
    for path, result in zip(calls, results, strict=True):
        yield {"route": path, **result.columns(), "over /healthz": result.p50 / results[-1].p50}


def changes(bench: Bench) -> Iterator[Row]:
    """From files to serving; then bulk changes while requests are served, and what the overlay costs a query."""
    for step, (seconds, peak) in json.loads((bench.vectors / "steps.json").read_text()).items():
        yield {"what": f"adframe {step}", "seconds": seconds, "MiB": peak / 2**20}
    queries, changed = orjson.loads((bench.vectors / "bodies.json").read_bytes())
    bodies = {
        plan: [orjson.dumps({**query, "k": 1000, "plan": plan}) for query in queries] for plan in ("exact", "faiss")
    }
    copy = shutil.copytree(bench.vectors, bench.vectors.with_name("changed"), copy_function=link_or_copy)
    try:
        with servers.adframe(copy, bench.device) as ours:
            yield {"what": "adframe serve, until ready", "seconds": ours.wait(), "MiB": ours.host_mib()}
            with servers.adframe(bench.vectors, bench.device) as unchanged:
                unchanged.wait()
                for name, ads in (
                    ("bids", [{"id": ad["id"], "bid": 2} for ad in changed]),
                    ("vectors and features", changed),
                ):
                    batches = [orjson.dumps({"ads": ads[first : first + 2500]}) for first in range(0, len(ads), 2500)]
                    with meanwhile(lambda: ours.call("POST", RETRIEVE, bodies["faiss"][0])) as times:
                        started = time.monotonic()
                        for batch in batches:
                            ours.call("POST", "/admin/ads", batch)
                        seconds = time.monotonic() - started
                    yield {
                        "what": f"{len(ads):,} new {name}",
                        "ads/s": len(ads) / seconds,
                        "p50 ms": 1e3 * float(np.median(times)),
                    }
                time.sleep(2)  # the overlay merges once changes pause
                for plan, sent in bodies.items():
                    before, after = (own.p50 for own in bench.in_turns(RETRIEVE, [(unchanged, sent), (ours, sent)]))
                    yield {"what": f"{plan} with that overlay", "p50 ms": 1e3 * after, "over none": after / before}
    finally:
        shutil.rmtree(copy)


def soak(bench: Bench) -> Iterator[Row]:
    """Requests, changes and rebuilds, for long enough that memory levels off. It is read after each swap."""
    bodies, random = workload.recommendations("faiss"), np.random.default_rng(0)
    end = time.monotonic() + _SOAK_SECONDS
    with servers.adframe(bench.market, bench.device) as ours:
        ours.wait()
        rate = bench.load(ours, RECOMMEND, bodies, 8).rate / 5

        def change() -> None:
            ads = [{"id": int(ad), "fields": {"ad0": int(random.integers(16))}} for ad in random.integers(0, 5000, 20)]
            ours.call("POST", "/admin/ads", orjson.dumps({"ads": ads}))
            time.sleep(0.25)

        with meanwhile(change) as times, ThreadPoolExecutor(1) as admin:
            while time.monotonic() < end:
                build, spells = admin.submit(ours.rebuild), []
                while not build.done():
                    spells.append(bench.load(ours, RECOMMEND, bodies, 8, rate))
                yield {
                    "generation": build.result(),
                    "requests": round(sum(spell.rate * bench.seconds for spell in spells)),
                    "errors": sum(spell.errors for spell in spells),
                    "ads changed so far": 20 * len(times),
                    "host MiB": ours.host_mib(),
                    "device MiB": ours.metric("device_bytes") / 2**20,
                }


@contextlib.contextmanager
def meanwhile(work: Callable[[], object], pause: float = 0) -> Iterator[list[float]]:
    """Repeats `work` for as long as the block runs, and collects its times."""
    stop, times = threading.Event(), []

    def repeat() -> None:
        while not stop.is_set():
            started = time.monotonic()
            work()
            times.append(time.monotonic() - started)
            stop.wait(pause)

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield times
        finally:
            stop.set()
            repeating.result()


def _check_agreement(ours: Server, peer: Server, bodies: Sequence[bytes]) -> None:
    """Half precision moves a few ads across the edge of the 1,000 candidates, so one in ten may differ."""
    shared = 0
    for body in bodies:
        mine, theirs = ({ad["id"]: ad["value"] for ad in s.call("POST", RECOMMEND, body)["ads"]} for s in (ours, peer))
        shared += sum(abs(value - theirs.get(ad, -1)) < 1e-4 for ad, value in mine.items())
    if shared < 9 * len(bodies):
        raise AssertionError(f"only {shared} of {10 * len(bodies)} recommended ads agree with the peer's")


def second_generation(root: Path) -> str:
    """A copy of the first under another id. A swap loads it like any other, and no second build is waited for."""
    first, second = root / "generations/g000001", root / "generations/g000002"
    if not second.exists():
        shutil.copytree(first, second, copy_function=link_or_copy)
        write_manifest(second, read_manifest(first).model_copy(update={"id": second.name}))
    return second.name


def link_or_copy(source: str, target: str) -> None:
    """Arrays are never written again."""
    if Path(source).suffix in (".npy", ".npz", ".arrow", ".safetensors"):
        Path(target).hardlink_to(source)
    else:
        shutil.copy(source, target)
