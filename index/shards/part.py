"""One rank's slice of a generation, and its share of each answer."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from index.engine.candidates import View
from index.engine.eligibility import Audience
from index.engine.explain import all_scores
from index.engine.generation import Generation
from index.engine.listing import Listing
from index.engine.pipeline import Answer, Tally, answer_batch
from index.engine.rankers import RankerCache
from index.engine.segment import Segment
from index.query.requests import Explain, Recommend, Request, Retrieve
from index.query.users import resolve_user, stored_users, user_id
from index.shards.group import pack_error
from index.shards.slicing import Shard, write_slice
from index.storage.generations import Lease
from index.workspace import Workspace
from towers.errors import InputError
from towers.names import unpack_texts


class Part(Generation):
    """An ad's *order* settles equal scores as one process would: it is its row in the whole generation."""

    def __init__(self, workspace: Workspace, lease: Lease, rankers: RankerCache, shard: Shard) -> None:
        self._shard = shard
        super().__init__(workspace, lease, rankers, shard.owns)

    def shares(self, requests: Sequence[Request], tally: Tally | None = None) -> list[Answer]:
        """For each request: this slice's answer with its candidates as columns, or an error."""
        explained = [request for request in requests if self._explains(request)]
        with self.overlay.lock:
            answers = answer_batch(self, [*map(_uncapped, requests), *explained], tally)
            view, accounts = View(self.overlay, time.time()), iter(answers[len(requests) :])
            shares = []
            for request, share in zip(requests, answers, strict=False):
                account = next(accounts) if self._explains(request) else None
                if isinstance(share, InputError):
                    shares.append(pack_error(share))
                    continue
                if isinstance(request, Retrieve):
                    share["ads"] = self._columns(view, request, share["ads"])
                if isinstance(request, Explain) and isinstance(account, dict):
                    order = self._orders(view, self._places(view, [request.ad])) if account["eligible"] else None
                    share["account"] = [account, order]
                shares.append(share)
        return shares

    def count_ahead(self, request: Explain, score: float, order: int) -> int:
        """How many of this slice's eligible ads come before an ad with this score and order."""
        key = user_id(request, self.schema)
        stored = stored_users(self.database, [key])
        user = resolve_user(request, (stored or {}).get(key or ""), self.schema)
        audience = Audience(user.fields, request.filter, request.exclude or (), stored is None)
        with self.overlay.lock:
            view = View(self.overlay, time.time())
            scores, eligible = all_scores(view, self.queries([request], [user])[0][0], audience)
            tied = np.flatnonzero((eligible & (scores == score)).numpy())
            return int((eligible & (scores > score)).sum()) + int((self._orders(view, tied) < order).sum())

    def _load_base(self, folder: Path) -> Segment:
        """What the segment reads later it has mapped or opened by then, so the files can go at once."""
        with tempfile.TemporaryDirectory(prefix="adframe-shard-") as scratch:
            self._rows = write_slice(folder, Path(scratch), self._shard, self.schema.ad_id, list(self.rankers))
            return super()._load_base(Path(scratch))

    def _explains(self, request: Request) -> bool:
        return isinstance(request, Explain) and self._shard.owns(request.ad)

    def _columns(self, view: View, request: Retrieve, ads: Listing) -> dict[str, Any]:
        ids = unpack_texts(ads.ids)
        places = self._places(view, ids)
        columns: dict[str, Any] = {name: ads.column(name) for name in ads.names}
        columns |= {"id": ids, "order": self._orders(view, places).tolist(), "fields": ads.fields or ()}
        if getattr(request, "per_advertiser", None):
            columns["advertiser"] = view.column("advertiser", places)
        return columns

    def _places(self, view: View, ids: list[str]) -> np.ndarray:
        places = self.overlay.base.eligibility.ids.find(ids)
        for segment, start in zip(view.segments[1:], view.starts[1:], strict=False):
            rows = segment.eligibility.ids.find(ids)
            places = np.where((rows >= 0) & segment.eligibility.present[rows], start + rows, places)
        return places

    def _orders(self, view: View, places: np.ndarray) -> np.ndarray:
        orders = self.manifest.ads + places * self._shard.size + self._shard.rank  # changed ads come last
        in_base = places < view.starts[1]
        orders[in_base] = self._rows[places[in_base]]
        return orders


def _uncapped(request: Request) -> Request:
    """The request for all of a slice's candidates. The floor and the caps apply once the best overall are known."""
    if not isinstance(request, Recommend):
        return request
    kind = Recommend if request.ranks else Retrieve
    changes = {"k": request.searched, "candidates": request.searched, "per_advertiser": None, "min_value": None}
    given: dict[str, Any] = vars(request) | changes
    return kind.model_construct(**{name: given[name] for name in kind.model_fields})
