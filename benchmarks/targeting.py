"""Search with a targeting rule on every ad, beside the same search with none. Evaluating the rules is timed."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.report import publish
from benchmarks.retrieval.measure import RECALL_FLOOR, K
from benchmarks.retrieval.workload import Workload
from benchmarks.targeting_rules import CHUNK, make_rules, make_users
from benchmarks.timing import median_seconds
from index.rules.language import passes
from index.rules.targeting import Targeting
from index.search import Hits, Plan, Queries, SearchIndex
from index.search.arrange import group_into_lists, read_vectors
from index.search.tuning import tune
from index.storage.files import staged_folder
from kernels.device import select_device
from kernels.masks.bits import full_mask
from kernels.search.contents import Contents
from kernels.search.inverted_list import build_inverted_list
from towers.users import Profiles

BATCHES = {1: 32, 32: 4}  # users in a batch: batches to rotate through
_CHECKED_RULES = 2_000
_CHECKED_QUERIES = 4

Batch = tuple[Queries, list[dict[str, Any]]]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks targeting", description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--ads", type=int, help="10,000,000 on a GPU and 1,000,000 on a CPU by default")
    parser.add_argument("--eligible", type=float, nargs="+", default=[0.3, 0.01, 0.0001], help="shares of the ads")
    parser.add_argument("--folder", type=Path, help="keep the compiled rules here, and reuse what is there")
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args(arguments)
    device = select_device(options.device)
    size = options.ads or (10_000_000 if device.type == "cuda" else 1_000_000)
    workload, rows = Workload(size, device), []
    index = _build_index(workload)
    batches = {
        users: [(workload.queries(users, seed=seed), make_users(users, seed)) for seed in range(1, count + 1)]
        for users, count in BATCHES.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        for eligible in options.eligible:
            targeting = Targeting.load(_prepare_rules(folder, size, eligible), device)
            _check_rules(targeting, size, eligible, device)
            for users, rotation in batches.items():
                rows.append(
                    {"ads": size, "users": users} | _measure(index, targeting, rotation, device, options.repeats)
                )
    publish("targeting", rows, device)


def _build_index(workload: Workload) -> SearchIndex:
    """As `build_index` builds it, with no files. It is tuned without rules, as a generation's is."""
    vectors, lists, order = group_into_lists(read_vectors(workload.vectors, workload.device))
    postings = build_inverted_list(workload.indptr(), workload.features.view(-1), workload.columns, order)
    contents = Contents(vectors, postings, lists)
    return SearchIndex(contents, tune(SearchIndex(contents), workload.queries(96, seed=10**6), RECALL_FLOOR)[0])


def _prepare_rules(folder: Path, size: int, eligible: float) -> Path:
    path = folder / f"rules-{size}-{eligible}"
    if not path.exists():
        rules, started = make_rules(size, eligible), time.perf_counter()
        targeting = Targeting.compile(rules, torch.device("cpu"))
        print(f"compiled {size:,} rules ({rules.nbytes / 1e6:,.0f} MB) in {time.perf_counter() - started:.1f} s")
        with staged_folder(path) as staged:
            targeting.save(staged)
    return path


def _check_rules(targeting: Targeting, size: int, eligible: float, device: torch.device) -> None:
    rules = [json.loads(text) for text in make_rules(min(size, CHUNK), eligible)[:_CHECKED_RULES].to_pylist()]
    users, live = make_users(4), full_mask(size, device)
    together = targeting.mask(Profiles.of(users), live)
    for user, mask in zip(users, together, strict=True):
        if _flags(mask, len(rules)).tolist() != [passes(rule, user) for rule in rules]:
            raise AssertionError("the compiled rules disagree with the plain evaluator")
        if not torch.equal(mask, targeting.mask(Profiles.of([user]), live)[0]):
            raise AssertionError("a user's mask depends on the batch")


def _measure(
    index: SearchIndex, targeting: Targeting, batches: list[Batch], device: torch.device, repeats: int
) -> dict[str, Any]:
    live = full_mask(index.size, device)

    def mask(step: int) -> Tensor:
        return targeting.mask(Profiles.of(batches[step % len(batches)][1]), live)

    def search(step: int, plan: Plan, targeted: bool) -> Hits:
        return index.search(batches[step % len(batches)][0], K, plan=plan, mask=mask(step) if targeted else None)

    shares, recalls, plans = [], [], []
    for step, (queries, _) in enumerate(batches):
        exact, faiss = search(step, "exact", True), search(step, "faiss", True)
        plans += faiss.plans
        for query, words in enumerate(mask(step)):
            flags = _flags(words, index.size)
            count = min(K, int(flags.sum()))
            found, proposed = (_eligible_rows(hits.rows[query], flags, count) for hits in (exact, faiss))
            if step < _CHECKED_QUERIES and query == 0:
                scores = index.scores(queries.part(0, 1))[0]
                if not torch.equal(scores[found], scores[flags].topk(count).values):
                    raise AssertionError("the exact plan disagrees with scoring every eligible ad")
            shares.append(float(flags.sum()) / index.size)
            recalls.append(float(torch.isin(found, proposed).float().mean()) if len(found) else 1.0)

    calls = {
        "untargeted": lambda step: search(step, "exact", False),
        "rules": mask,
        "exact": lambda step: search(step, "exact", True),
        "faiss": lambda step: search(step, "faiss", True),
    }
    seconds = median_seconds(calls, device, repeats=repeats)
    return {
        "eligible %": 100 * float(np.mean(shares)),
        "untargeted exact us": 1e6 * seconds["untargeted"],
        "rules alone us": 1e6 * seconds["rules"],
        "rules + exact us": 1e6 * seconds["exact"],
        "over untargeted": seconds["exact"] / seconds["untargeted"],
        "rules + faiss us": 1e6 * seconds["faiss"],
        "faiss recall": float(np.mean(recalls)),
        "ran as faiss %": 100 * plans.count("faiss") / len(plans),
    }


def _eligible_rows(rows: Tensor, flags: Tensor, count: int) -> Tensor:
    rows = rows[rows >= 0]
    if len(rows.unique()) != count or len(rows) != count or not flags[rows].all():
        raise AssertionError("an answer is short, or holds an ineligible or repeated ad")
    return rows


def _flags(words: Tensor, size: int) -> Tensor:
    return (words[:, None] >> torch.arange(32, dtype=torch.int32, device=words.device) & 1).bool().view(-1)[:size]
