"""From every rank's share to the result that one engine would give."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import replace

from index.engine.auction import Candidates, choose
from index.engine.explain import outcome
from index.query.batches import QueryBatch
from index.query.messages import RECOMMENDED, RETRIEVED, Query, Result
from index.shards.part import Share
from towers.packed import pack_texts, unpack_texts

CountAhead = Callable[[Query, float, int], int]
_OF_THE_SLICE = ("value", "ctr", "bid", "retrieval_rank")  # what only the merged list can tell


def merge(query: Query, shares: Sequence[Share], count_ahead: CountAhead) -> Result:
    results = [share.result for share in shares]
    if refusal := next((result for result in results if result.fault), None):
        return refusal
    merged = replace(
        results[0],
        unused_fields=_on_every_rank([result.unused_fields for result in results]),
        unheld_fields=_on_every_rank([result.unheld_fields for result in results]),
    )
    if query.route == "score":
        return replace(merged, figures=np.fmax.reduce([np.frombuffer(own.figures) for own in results]).tobytes())
    merged.plan = "faiss" if any(result.plan == "faiss" for result in results) else "exact"
    candidates, ids = _best_overall(query, shares), unpack_texts(b"".join(result.ids for result in results))
    if query.explained is not None:
        found = [ids[place] for place in candidates.places[0].tolist()]
        explanation = _explanation(query, shares, candidates, found, count_ahead)
        return replace(merged, ids=b"", figures=b"", records=[], explanation=explanation)
    _, cells = choose(candidates, QueryBatch([query]))
    places, records = candidates.places.take(cells).tolist(), [*chain(*(result.records for result in results))]
    merged.ids = pack_texts(ids[place] for place in places).tobytes()
    merged.figures = candidates.figures(cells).tobytes()
    merged.records = [records[place] for place in places] if records else []
    return merged


def _on_every_rank(lists: Sequence[list[str]]) -> list[str]:
    common = set(lists[0]).intersection(*lists)
    return [name for name in lists[0] if name in common]


def _best_overall(query: Query, shares: Sequence[Share]) -> Candidates:
    """Places number all ranks' ads, one rank after another."""
    names = RECOMMENDED if query.ranks else RETRIEVED
    figures = np.frombuffer(b"".join(share.result.figures for share in shares)).reshape(-1, len(names))
    columns = dict(zip(names, figures.T, strict=True))
    orders = np.frombuffer(b"".join(share.orders for share in shares), np.int64)
    places = np.lexsort((orders, -columns["score"]))[None, : query.candidates]
    candidates = Candidates(np.array([places.size]), places, columns["score"][places])
    if not query.ranks:
        return candidates
    advertisers = np.frombuffer(b"".join(share.advertisers for share in shares), np.uint64)
    return candidates._replace(ctr=columns["ctr"][places], bids=columns["bid"][places], advertisers=advertisers[places])


def _explanation(
    query: Query, shares: Sequence[Share], candidates: Candidates, ids: list[str], count_ahead: CountAhead
) -> dict[str, Any]:
    """The ad's own rank knows whether it is eligible, and its score."""
    owner = next(share for share in shares if share.result.explanation)
    account = owner.result.explanation
    if not account["eligible"]:
        return account
    position = ids.index(query.explained) if query.explained in ids else None
    ahead = 0 if position is not None else count_ahead(query, account["score"], owner.explained_order)
    own = {name: value for name, value in account.items() if name not in _OF_THE_SLICE}
    return own | outcome(query, candidates, position, ahead)


def merge_fields(descriptions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The models' fields are the same on every rank. Those of rules and filters depend on its ads."""
    fields: dict[tuple[str, bool], dict[str, Any]] = {}
    for entry in chain.from_iterable(description["fields"] for description in descriptions):
        key = (entry["name"], entry["role"] == "ad")
        fields[key] = max(fields.get(key, entry), entry, key=lambda field: len(field["used_by"]))
    return {
        **descriptions[0],
        "fields": sorted(fields.values(), key=lambda field: field["name"] if field["role"] == "rules_only" else ""),
        "filter_fields": sorted({name for description in descriptions for name in description["filter_fields"]}),
    }
