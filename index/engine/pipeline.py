"""Answering a batch of queries from one generation: terms, masks, search, ranking and the auction."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from index.engine.auction import Candidates, choose
from index.engine.explain import explain
from index.engine.generation import Generation
from index.engine.scoring import score_ads
from index.engine.timings import Timings
from index.engine.view import View
from index.errors import Fault
from index.query.batches import QueryBatch, ResultBatch
from index.query.messages import Query, Result
from index.rules.language import tested_fields
from index.search import Plan
from index.search.tuning import K_RANGES
from kernels.search.contents import plans_of
from kernels.transfer import to_host
from towers.errors import InputError


class _Pass(NamedTuple):
    """Queries that agree in this share one pass, whatever their users, filters, exclusions, caps and k."""

    route: str
    ranker: str | None
    plan: Plan
    brings_terms: bool
    k_range: int  # the index is tuned for each range, so a query is searched alike in any company
    alone: int | None  # the number of one that shares nothing: an explanation, or raw rows


def answer(generation: Generation, queries: Sequence[Query], timings: Timings) -> list[Result]:
    """A query at fault gets its error, and the others are unharmed."""
    results = [Result(generation=generation.id, model=generation.manifest.recipe.model) for _ in queries]
    passes: dict[_Pass, list[int]] = defaultdict(list)
    for number, query in enumerate(queries):
        try:
            ranker = generation.check(query)
        except InputError as error:
            results[number].fault = Fault.of(error)
            continue
        results[number].calibrated = ranker is not None and generation.rankers[ranker].ranker.calibrated
        alone = number if query.explained is not None or query.rows is not None else None
        k_range = bisect_left(K_RANGES, query.size)
        passes[_Pass(query.route, ranker, query.plan, query.brings_terms, k_range, alone)].append(number)
    with generation.overlay.lock:
        view = View(generation.overlay, time.time())
        for kind, numbers in passes.items():
            batch, own = QueryBatch([queries[number] for number in numbers]), [results[number] for number in numbers]
            if kind.route == "score":
                _score(generation, view, batch, kind.ranker or "", own)
                timings.lap("rank")
            else:
                _retrieve(generation, view, batch, kind, own, timings)
            for query, result in zip(batch.queries, own, strict=True):
                result.partial = query.partial
                result.unused_fields = generation.unused(query.sent_fields)
                result.unheld_fields = generation.unheld(set(tested_fields(query.filter))) if query.filter else []
            timings.lap("respond")
    return results


def _retrieve(
    generation: Generation, view: View, batch: QueryBatch, kind: _Pass, results: Sequence[Result], timings: Timings
) -> None:
    terms, readings = generation.terms(batch)
    timings.lap("encode")
    found = view.search(batch, terms, kind.plan)
    timings.lap("search")
    wanted = {"places": found.rows, "scores": found.scores}
    if found.scanned is not None:
        wanted["scanned"] = found.scanned
    if kind.ranker:
        ads = view.encoded(kind.ranker, found.rows)
        wanted["ctr"], unknown = generation.rankers[kind.ranker].for_users(batch.users, ads, readings, batch.sizes)
        timings.unknown_values.update(unknown)
        timings.ranked_users += len(batch)
    arrays = dict(zip(wanted, to_host(list(wanted.values())), strict=True))  # here a batch waits for the device
    timings.lap("rank" if kind.ranker else "search")

    places = arrays["places"]
    candidates = Candidates(np.minimum(batch.sizes, np.count_nonzero(places >= 0, 1)), places, arrays["scores"])
    if kind.ranker:
        candidates = candidates._replace(ctr=arrays["ctr"].reshape(places.shape), bids=view.bids(places))
        if any(query.per_advertiser for query in batch.queries):
            candidates = candidates._replace(advertisers=view.advertisers(places))
    plans = plans_of(arrays["scanned"].tolist() if "scanned" in arrays else None, len(batch))
    for result, plan in zip(results, plans, strict=True):
        result.plan = plan
    if kind.alone is None:
        _winners(view, batch, candidates).share_out(batch, results)
    else:
        results[0].explanation = explain(generation, view, batch, terms, candidates)


def _winners(view: View, batch: QueryBatch, candidates: Candidates) -> ResultBatch:
    offsets, cells = choose(candidates, batch)
    places = candidates.places.take(cells)
    records = view.records(places) if any(query.with_records for query in batch.queries) else ()
    return ResultBatch(offsets, view.ids(places), candidates.figures(cells), records)


def _score(generation: Generation, view: View, batch: QueryBatch, ranker: str, results: Sequence[Result]) -> None:
    if (rows := batch.queries[0].rows) is None:
        for result, scores, size in zip(results, score_ads(generation, view, batch, ranker), batch.sizes, strict=True):
            result.figures = scores[:size].tobytes()
        return
    try:
        results[0].figures = generation.rankers[ranker].for_rows(batch.users[0], rows).astype(np.float64).tobytes()
    except InputError as error:
        results[0].fault = Fault.of(InputError(f"rows: {error}"))
