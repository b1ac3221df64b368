"""The measurements: each checks that the answers agree, and then times both sides in turn."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.retrieval.peers import FaissAlone, Peer, make_peers
from benchmarks.retrieval.workload import DIM, Workload
from benchmarks.timing import median_seconds
from index.search import Queries, SearchIndex
from index.search.arrange import group_into_lists, read_vectors
from index.search.tuning import recall_of, scanned_share, tune
from kernels.search.contents import Contents
from kernels.search.inverted_list import build_inverted_list, spread_over_banks

K, RECALL_FLOOR = 1000, 0.98
_INPUTS = {1: 24, 32: 3, 128: 2}  # different batches to rotate through; the GPU peer holds each as a dense matrix
_ROW_BYTES = DIM + 4  # a row's codes and steps
Row = dict[str, Any]


def label(size: int) -> str:
    return f"{size // 10**6}M" if size % 10**6 == 0 else str(size)


class Case:
    """One workload's index, built as `build_index` builds it but with no files, and its peers."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.device = workload, workload.device
        vectors, lists, self._order = group_into_lists(read_vectors(workload.vectors, self.device))
        self._indptr = workload.indptr()
        self.index = SearchIndex(Contents(vectors, spread_over_banks(self._invert()), lists))
        self._lengths = workload.features.view(-1).bincount(minlength=workload.columns).cpu().numpy()
        self.peers = make_peers(vectors, workload.features[self._order], workload.columns)
        self.index.settings = tuple(tune(self.index, workload.queries(96, seed=10**6), RECALL_FLOOR)[0])

    def _invert(self) -> Any:
        return build_inverted_list(self._indptr, self.workload.features.view(-1), self.workload.columns, self._order)

    def _batches(self, batch: int, weight_scale: float = 1.0) -> list[Queries]:
        count = _INPUTS.get(batch, 4)
        return [self.workload.queries(batch, seed=seed, weight_scale=weight_scale) for seed in range(count)]

    def _row(self, form: str, job: str, batch: int, seconds: float) -> Row:
        return {"ads": label(self.workload.size), "form": form, "job": job, "queries": batch, "µs": 1e6 * seconds}

    def list_building(self) -> Row:
        postings = self.workload.features.view(-1)
        calls = {"ours": lambda _: self._invert(), "sort": lambda _: postings.sort(stable=True)}
        seconds = median_seconds(calls, self.device, repeats=3, warmup=1)
        return {
            **self._row("plain", "building the list", 0, seconds["ours"]),
            **_beside("one sort", seconds["sort"], seconds["ours"]),
            "bytes a posting": self.index.contents.postings.nbytes / len(postings),
        }

    def searching(self, form: str, batch: int, weight_scale: float = 1.0) -> Iterator[Row]:
        index, batches = self.index, self._batches(batch, weight_scale)
        calls: dict[str, Callable[[int], object]] = {
            # After the peer's product, BLAS threads spin on a CPU's cores for a while, and would slow what comes next.
            "rest": lambda _: time.sleep(0.04 if self.device.type == "cpu" else 0),
            "HitMatch": lambda step: index.hitmatch(batches[step % len(batches)]),
            "exact": lambda step: index.search(batches[step % len(batches)], K, plan="exact"),
            "faiss": lambda step: index.search(batches[step % len(batches)], K, plan="faiss"),
        }
        for peer in self.peers:
            calls |= self._peer_calls(peer, batches)
        seconds = median_seconds(calls, self.device, repeats=max(12, len(batches)), warmup=2)
        recall, scanned, narrowed = self._faiss_quality(batches)
        sums = 4 * index.size * batch
        postings = 2 * np.mean([self._lengths[queries.features].sum() for queries in batches])
        moved = {
            "HitMatch": postings + sums,
            "exact": postings + 1.5 * sums + _ROW_BYTES * index.size,
            "faiss": postings + 1.5 * sums + index.size * (4 * narrowed + _ROW_BYTES * min(scanned * batch, 1)),
        }
        for job, size in moved.items():
            names = [peer.hitmatch_name if job == "HitMatch" else peer.job_name for peer in self.peers]
            fastest = min(names, key=seconds.__getitem__)
            row = self._row(form, job, batch, seconds[job]) | _beside(fastest, seconds[fastest], seconds[job])
            if len(names) > 1:
                row["each peer's µs"] = ", ".join(f"{1e6 * seconds[name]:.0f}" for name in names)
            yield (
                row
                | {"GB/s": size / seconds[job] / 1e9}
                | ({"recall": recall, "scanned": scanned} if job == "faiss" else {})
            )

    def _peer_calls(self, peer: Peer, batches: Sequence[Queries]) -> dict[str, Callable[[int], object]]:
        prepared = [peer.prepare(queries) for queries in batches]
        self._check(peer, batches[0], prepared[0])
        return {
            peer.hitmatch_name: lambda step: peer.hitmatch(prepared[step % len(batches)]),
            peer.job_name: lambda step: peer.job(prepared[step % len(batches)], K),
        }

    def _check(self, peer: Peer, queries: Queries, prepared: Any) -> None:
        few = queries.part(0, min(len(queries), 4))
        bare = Queries(0 * few.vectors, few.offsets, few.features, few.weights)
        sums = torch.as_tensor(peer.hitmatch(prepared)).reshape(self.index.size, -1)[:, : len(few)].T
        torch.testing.assert_close(self.index.scores(bare), sums, rtol=0, atol=1e-5)
        best = torch.as_tensor(peer.job(prepared, K))
        torch.testing.assert_close(self.index.search(queries, K, plan="exact").scores, best, rtol=0, atol=4e-3)

    def _faiss_quality(self, batches: Sequence[Queries]) -> tuple[float, float, float]:
        """Its recall, the share of the rows that a query scans, and the share of queries that it narrows."""
        found = [self.index.search(queries, K, plan="faiss") for queries in batches]
        truth = torch.cat([self.index.search(queries, K, plan="exact").scores for queries in batches])
        scanned = float(np.mean([scanned_share(hits, self.index.size) for hits in found]))
        narrowed = float(np.mean([plan == "faiss" for hits in found for plan in hits.plans]))
        return recall_of(torch.cat([hits.scores for hits in found]), truth), scanned, narrowed

    def faiss_alone(self, batches: Sequence[int]) -> Iterator[Row]:
        for ivf in (False, True):
            faiss = FaissAlone(self.index.contents.vectors, ivf=ivf)
            yield from (self._faiss_row(faiss, batch) for batch in batches)
            del faiss

    def _faiss_row(self, faiss: FaissAlone, batch: int) -> Row:
        batches = self._batches(batch)[:9]
        users = [torch.from_numpy(queries.vectors).to(self.device) for queries in batches]
        calls = {"faiss": lambda step: faiss.search(users[step % len(users)], K)}
        seconds = median_seconds(calls, self.device, repeats=9, warmup=1)["faiss"]
        shares = [
            float(torch.isin(true, found).float().mean())
            for queries, vectors in zip(batches, users, strict=True)
            for true, found in zip(
                self.index.search(queries, K, plan="exact").rows, faiss.search(vectors, K), strict=True
            )
        ]
        return self._row("plain", faiss.name, batch, seconds) | {"recall": float(np.mean(shares))}


def _beside(peer: str, peer_seconds: float, seconds: float) -> Row:
    return {"peer": peer, "peer µs": 1e6 * peer_seconds, "ratio": peer_seconds / seconds}


def exact_alone(size: int, device: torch.device, batches: Sequence[int]) -> Iterator[Row]:
    """The exact plan's time and memory on a GPU, at sizes where no peer fits beside it."""
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(device)
    workload = Workload(size, device)
    inputs = {batch: [workload.queries(batch, seed=seed) for seed in range(6)] for batch in batches}
    postings = build_inverted_list(workload.indptr(), workload.features.view(-1), workload.columns)
    # The rows to check: the sums of the last ones lie past every 32-bit offset.
    source, last_features = workload.vectors, workload.features[-K:].cpu().numpy()
    del workload
    torch.cuda.empty_cache()
    index = SearchIndex(Contents(read_vectors(source, device), spread_over_banks(postings)))
    memory = (torch.cuda.memory_allocated(device) - before) / 2**30

    query = inputs[batches[0]][0].part(0, 1)
    sums = (last_features[:, :, None] == query.features).any(1) @ query.weights
    expected = source[size - K :] @ torch.from_numpy(query.vectors[0]).to(device) + torch.from_numpy(sums).to(device)
    scores = index.scores(query)
    torch.testing.assert_close(scores[0, -K:], expected, rtol=0, atol=4e-3)
    for batch, queries in inputs.items():
        last = index.scores(queries[0].part(batch - 1, batch))[0].topk(K).values
        torch.testing.assert_close(index.search(queries[0], K, plan="exact").scores[-1], last, rtol=0, atol=0)
        calls = {"exact": lambda step, queries=queries: index.search(queries[step % len(queries)], K, plan="exact")}
        seconds = median_seconds(calls, device, repeats=12, warmup=2)["exact"]
        yield {
            "ads": label(size),
            "form": "alone",
            "job": "exact",
            "queries": batch,
            "µs": 1e6 * seconds,
            "GiB": memory,
        }
