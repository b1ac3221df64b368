"""From every rank's share to the answer that one process would give."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from index.engine.auction import Ranked, choose
from index.engine.explain import fate
from index.engine.listing import RECOMMENDED, RETRIEVED, Listing
from index.engine.pipeline import Answer
from index.query.requests import Explain, Recommend, Request, Retrieve
from index.shards.group import unpack_error
from towers.errors import InputError
from towers.names import pack_texts

CountAhead = Callable[[Explain, float, int], int]
_OF_THE_SLICE = ("value", "ctr", "bid", "retrieval_rank", "warnings")  # what only the merged list can tell


class _Candidates:
    """All ranks' ads, one rank after another. `places` are those of the best overall."""

    def __init__(self, shares: Sequence[Answer], count: int) -> None:
        self._columns = {name: list(chain.from_iterable(s["ads"][name] for s in shares)) for name in shares[0]["ads"]}
        self.places = np.lexsort((self._columns["order"], -np.array(self._columns["score"])))[:count]

    def column(self, name: str, places: np.ndarray) -> list[Any]:
        return [self._columns[name][place] for place in places.tolist()]

    def ranked(self) -> Ranked:
        figures = (np.array(self._columns[name])[self.places] for name in ("score", "ctr", "bid"))
        return Ranked(self.places, *figures)

    def ads(self, places: np.ndarray, names: tuple[str, ...]) -> Listing:
        figures = np.column_stack([np.array(self.column(name, places), np.float64) for name in names])
        fields = self.column("fields", places) if self._columns["fields"] else None
        return Listing(pack_texts(self.column("id", places)), names, figures, fields)


def merge(request: Request, shares: Sequence[Answer], count_ahead: CountAhead) -> Answer | InputError:
    if refusal := next((share for share in shares if "error" in share), None):
        return unpack_error(refusal)
    if not isinstance(request, Retrieve):
        by_ad = zip(*(share["scores"] for share in shares), strict=True)
        body = {**shares[0], "scores": [next((s for s in scores if s is not None), None) for scores in by_ad]}
    else:
        candidates = _Candidates(shares, request.searched)
        if isinstance(request, Explain):
            body = _explained(request, shares, candidates, count_ahead)
        elif isinstance(request, Recommend):
            chosen = choose(candidates, candidates.ranked(), request)
            body = {**shares[0], "ads": candidates.ads(candidates.places[chosen], RECOMMENDED)}
        else:
            body = {**shares[0], "ads": candidates.ads(candidates.places, RETRIEVED)}
        body["plan"] = "faiss" if any(share["plan"] == "faiss" for share in shares) else "exact"
    body.pop("warnings", None)
    return {**body, "warnings": warnings} if (warnings := _warnings(shares)) else body


def _explained(request: Explain, shares: Sequence[Answer], candidates: _Candidates, count_ahead: CountAhead) -> Answer:
    """The ad's own rank knows whether it is eligible, and its score."""
    account, order = next(share["account"] for share in shares if "account" in share)
    if not account["eligible"]:
        return account
    ids = candidates.column("id", candidates.places)
    position = ids.index(request.ad) if request.ad in ids else None
    ranked = candidates.ranked() if request.ranks else None
    own = {name: value for name, value in account.items() if name not in _OF_THE_SLICE}
    ahead = 0 if position is not None else count_ahead(request, account["score"], int(order[0]))
    return own | fate(candidates, request, position, ahead, ranked)


def _warnings(shares: Sequence[Answer]) -> list[str]:
    """A user's field was ignored only if every rank ignored it."""
    lists = [share.get("warnings", ()) for share in shares]
    distinct = dict.fromkeys(chain.from_iterable(lists))
    return [text for text in distinct if not text.startswith("user.") or all(text in texts for texts in lists)]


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
