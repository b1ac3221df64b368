"""What the caller gets: `init`, `train`, `build` and `serve` with default settings, judged over HTTP.

`clicks` looks for each user's held-out click among the ten ads returned. `markets` gives what those ten truly earn, as
a share of what the best ten would. `cost` times a recommendation for a stored user, on the first log and first market.
"""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import orjson

from benchmarks.funnel.cases import ClickCase, MarketCase, means
from benchmarks.funnel.markets import SHAPES
from benchmarks.funnel.product import Product
from benchmarks.report import hardware, publish
from benchmarks.service.load import Load, Result, apply_load
from kernels.device import select_device

Case = ClickCase | MarketCase
Row = dict[str, Any]
PARTS = ("clicks", "markets", "cost")
_CALLERS, _SPELLS, _SPELL_SECONDS = (1, 16), 3, 1.0


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    device = select_device(options.device)
    machine, rows = hardware(device), []
    threads = max(1, machine["cores"] // options.jobs) if options.jobs > 1 else None
    checkouts = [*([] if options.alone else [Path(__file__).parents[2]]), *options.checkout]
    products = [Product(checkout.resolve(), str(device), threads) for checkout in checkouts]

    def record(row: Row) -> None:
        rows.append(row)
        print(json.dumps(row), flush=True)
        if options.json:
            options.json.write_text(json.dumps({"hardware": machine, "jobs": options.jobs, "rows": rows}, indent=1))

    with tempfile.TemporaryDirectory() as scratch:
        keep = (options.keep or Path(scratch)).resolve()
        judged, timed = _cases(options, keep)
        for row in _quality(judged, products, options.jobs, keep, record):
            record(row)
        with ThreadPoolExecutor(options.jobs) as pool:
            pending = [
                [pool.submit(each.workspace, case.inputs, seed, keep) for each in products] for case, seed in timed
            ]
        for (case, _), workspaces in zip(timed, pending, strict=True):
            roots = [workspace.result()[0] for workspace in workspaces]
            for name in options.cost_devices or [str(device)]:
                for row in _cost(case, [dataclasses.replace(p, device=name, threads=None) for p in products], roots):
                    record(row)
    for part in options.parts:
        table = [row for row in rows if row["part"] == part and "seed" not in row]
        if table:
            publish(f"funnel_{part}", [{key: row[key] for key in row if key != "part"} for row in table], device)
    if failures := sum("error" in row for row in rows):
        sys.exit(f"{failures} runs failed, and are left out of the means")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks funnel", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    add(
        "--data", nargs="+", action="extend", default=[], metavar="[NAME=]FOLDER", help="with events, ads and any users"
    )
    add("--markets", nargs="*", choices=list(SHAPES), default=list(SHAPES))
    add("--validation", action="store_true", help="drop each user's last click, and judge the one before")
    add("--seeds", type=int, default=3, help="how many; a seed sets the training and the market")
    add("--first-seed", type=int, default=0)
    add("--device", default="auto")
    add("--cost-devices", nargs="+", metavar="DEVICE", help="where `cost` serves, if not where it trained")
    add("--jobs", type=int, default=1, help="runs side by side, which divide the cores")
    add("--json", type=Path, help="a file of every row, written as each run ends")
    add("--checkout", type=Path, action="append", default=[], help="another source tree, measured beside this one")
    add("--alone", action="store_true", help="leave this source tree out")
    add("--keep", type=Path, help="a folder for inputs, workspaces and peers, used again while nothing has changed")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(sorted(unknown))}")
    if "clicks" in options.parts and not options.data:
        parser.error("clicks needs --data")
    if options.alone and not options.checkout:
        parser.error("--alone needs --checkout")
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    for checkout in options.checkout:
        if not (checkout / "app").is_dir():  # or the installed packages would be measured under its name
            parser.error(f"{checkout} is not a source tree of adframe")
    options.parts = options.parts or PARTS
    return options


def _cases(options: argparse.Namespace, keep: Path) -> tuple[list[tuple[Case, int]], list[tuple[Case, int]]]:
    """Those to judge and those to time, each with its seed."""
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    judged: list[tuple[Case, int]] = []
    timed: list[tuple[Case, int]] = []
    cost = "cost" in options.parts
    for number, data in enumerate(options.data if "clicks" in options.parts else options.data[:cost]):
        name, _, folder = data.rpartition("=")
        log = ClickCase(name or Path(folder).name, Path(folder), keep, options.validation)
        judged += [(log, seed) for seed in seeds if "clicks" in options.parts]
        timed += [(log, seeds[0])] if cost and not number else []
    if "markets" in options.parts:
        judged += [(MarketCase(name, seed, keep), seed) for name in options.markets for seed in seeds]
    if cost and options.markets:
        timed.append((MarketCase(options.markets[0], seeds[0], keep), seeds[0]))
    return judged, timed


def _quality(
    cases: list[tuple[Case, int]], products: list[Product], jobs: int, keep: Path, record: Callable[[Row], None]
) -> Iterator[Row]:
    """Records each run as it ends, and yields the means over the seeds."""

    def run(case: Case, seed: int, product: Product) -> tuple[Row, Row]:
        root, cost = product.workspace(case.inputs, seed, keep)
        with product.serve(root) as server:
            measured = case.measure(server)
        return (case.peers() if isinstance(case, MarketCase) else {}) | measured, cost

    groups: dict[tuple[str, Product], list[tuple[Case, Row, Row]]]
    with ThreadPoolExecutor(jobs) as pool:
        runs = {pool.submit(run, *case, product): (*case, product) for case in cases for product in products}
        groups = {(case.name, product): [] for case, _, product in runs.values()}
        for done in as_completed(runs):
            case, seed, product = runs[done]
            row = _label(case.part, case, product) | {"seed": seed}
            if done.exception():
                record(row | {"error": repr(done.exception())})
                continue
            measured, cost = done.result()
            groups[case.name, product].append((case, measured, cost))
            record(row | case.figures([measured]) | cost)
    for (_, product), group in groups.items():
        if group:
            (case, *_), measures, costs = zip(*group, strict=True)
            row = _label(case.part, case, product) | {"seeds": len(group)}
            yield row | case.figures(list(measures)) | means(list(costs))


def _cost(case: Case, products: list[Product], roots: list[Path]) -> Iterator[Row]:
    """The checkouts take turns in short spells, so that a busy host slows them alike."""
    bodies = [orjson.dumps({"user": request["user"]}) for request in case.requests]
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        servers = [stack.enter_context(product.serve(root)) for product, root in zip(products, roots, strict=True)]
        for callers in _CALLERS:
            loads = [Load(server.port, "/v1/recommend", bodies, _SPELL_SECONDS, callers) for server in servers]
            _, *spells = [[apply_load(pool, 1, load) for load in loads] for _ in range(1 + _SPELLS)]  # one warms up
            for product, results in zip(products, zip(*spells, strict=True), strict=True):
                row = _label("cost", case, product) | {"device": product.device, "callers": callers}
                yield row | Result.of(results).columns()


def _label(part: str, case: Case, product: Product) -> Row:
    return {"part": part, "case": case.name, "checkout": product.checkout.name}
