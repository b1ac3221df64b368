"""One generation, loaded on a device and following the catalogue."""

import time
from collections.abc import Collection, Iterator, Sequence
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from index.ads import show
from index.engine.overlay import Overlay, Owns
from index.engine.rankers import CompiledRanker, RankerCache
from index.engine.segment import Query, Segment, SegmentMaker, load_segment
from index.engine.user_tower import shared_tower
from index.errors import ConflictError, ModelMismatchError
from index.generation.embedder import Embedder
from index.query.requests import Request, Retrieve, as_features
from index.storage.generations import Lease
from index.workspace import Workspace
from kernels.device import free_bytes, loading
from towers.errors import InputError
from towers.names import Names, unpack_texts
from towers.retrieval.model import Readings
from towers.schema import User
from towers.storage import read_arrow

_RESIDENT = ("search", "targeting", "encoded")  # the folders that end up in the device's memory
_HEADROOM = 1.5  # for copies made while loading, and scratch
_ATTRIBUTES = {"id", "advertiser", "campaign", "bid"}
_NO_FEATURES = as_features({})


class Generation:
    """A reference to this object is the lease: its memory and its files are free once the last one is dropped."""

    def __init__(self, workspace: Workspace, lease: Lease, rankers: RankerCache, owns: Owns | None = None) -> None:
        self._lease, self.manifest, self.database = lease, lease.manifest, workspace.database
        self.id, self.device = self.manifest.id, rankers.device
        folder, recipe = lease.folder, self.manifest.recipe
        self.schema = recipe.columns
        with loading(self.device):
            self.embedder = Embedder(folder, recipe, self.manifest.dim)
            self._tower = shared_tower(self.embedder.model, self.device) if self.embedder.model else None
            own_features = read_arrow(folder / "own_features.arrow")["name"]
            self.features = Names(pa.chunked_array([self.embedder.feature_names, *own_features.chunks]))
            self.rankers = {name: rankers.get(folder, recipe, name) for name in recipe.rankers}
            plain = {name: compiled.ranker for name, compiled in self.rankers.items()}
            self.maker = SegmentMaker(self.embedder, self.features, plain, self.schema.ad_id, self.device)
            base = self._load_base(folder)
            base.eligibility.refresh(time.time())
            if self.database.remote:
                _ = base.eligibility.positive_rules  # now, and not in the first batch of an outage
        cap = workspace.config.overlay.cap
        self.overlay = Overlay(base, self.manifest.position, self.maker, self.database, cap, owns)
        if self.manifest.staged:
            staged = read_arrow(folder / "staged.arrow").to_pydict()
            self.overlay.reconcile(dict(zip(staged["id"], staged["digests"], strict=True)))
        self.overlay.catch_up()
        model_fields = self.embedder.model.user_fields if self.embedder.model else ()
        self._read_by_models = {field.name for field in model_fields}.union(*(r.input_names for r in plain.values()))
        self._read_by_models |= {self.schema.user_id, *([self.schema.time] if self.schema.time else [])}

    def ranker(self, name: str | None) -> tuple[str, CompiledRanker]:
        """The named ranker; or else `default`, or the only one."""
        if not self.rankers:
            raise ConflictError(f"generation {self.id} has no ranker: train or import one, and build again")
        if name is None:
            name = next(iter(self.rankers)) if len(self.rankers) == 1 else "default"
        if name not in self.rankers:
            raise InputError(f"ranker: there is no {show(name)}; name one of {', '.join(self.rankers)}")
        return name, self.rankers[name]

    def check(self, request: Request) -> None:
        """Refuse what this generation cannot answer."""
        if request.model not in (None, self.manifest.recipe.model):
            raise ModelMismatchError(f"model: {show(request.model)} was named, but {self.manifest.recipe.model} serves")
        if not isinstance(request, Retrieve):
            return
        if request.vector is not None and len(request.vector) != self.manifest.dim:
            raise InputError(f"vector has {len(request.vector)} numbers, but the ads' vectors have {self.manifest.dim}")
        if request.vector is None and request.features is None and not self.embedder.model and self.manifest.embedded:
            raise InputError("vector or features is needed: the ads bring their own, so no tower here can embed a user")

    def queries(self, requests: Sequence[Retrieve], users: Sequence[User]) -> tuple[list[Query], Readings | None]:
        """A request that brings a vector or features is taken at its word. The user tower makes those of the others.

        If it made them all, its readings come too, for the ranker.
        """
        model = self.embedder.model
        raw = [model is not None and request.vector is None and request.features is None for request in requests]
        readings = model.read(list(compress(users, raw)), self._tower) if model and any(raw) else None
        made = _made_queries(list(compress(requests, raw)), readings)
        sent = self._sent_queries([request for request, is_raw in zip(requests, raw, strict=True) if not is_raw])
        return [next(made if is_raw else sent) for is_raw in raw], readings if all(raw) else None

    def unused(self, fields: Collection[str]) -> list[str]:
        """The user fields that no model and no rule reads. Call it under the overlay's lock."""
        if self._read_by_models.issuperset(fields):
            return []
        others = [name for name in fields if name not in self._read_by_models]
        return [
            name
            for name in others
            if not any(name in eligibility.targeting.fields for eligibility in self.overlay.eligibilities)
        ]

    def unheld(self, fields: set[str]) -> list[str]:
        """Those of a filter's fields that no ad has. Call it under the overlay's lock."""
        eligibilities = self.overlay.eligibilities
        return sorted(
            name for name in fields - _ATTRIBUTES if not any(name in one.values.fields for one in eligibilities)
        )

    def filter_fields(self) -> set[str]:
        """The fields that a filter can test. Call it under the overlay's lock."""
        return _ATTRIBUTES.union(*(eligibility.values.fields for eligibility in self.overlay.eligibilities))

    def describe_fields(self) -> dict[str, Any]:
        with self.overlay.lock:
            eligibilities, filter_fields = self.overlay.eligibilities, sorted(self.filter_fields())
        model = self.embedder.model
        readers = {"retrieval": (*model.user_fields, *model.ad_fields)} if model else {}
        readers |= {f"ranker:{name}": compiled.ranker.fields for name, compiled in self.rankers.items()}
        fields: dict[tuple[str, bool], dict[str, Any]] = {}
        for reader, read in readers.items():
            for field in read:
                entry: dict[str, Any] = {"name": field.name, "type": field.type, "role": field.role, "used_by": []}
                fields.setdefault((field.name, field.role == "ad"), entry)["used_by"].append(reader)
        for name in sorted(set().union(*(eligibility.targeting.fields for eligibility in eligibilities))):
            entry = {"name": name, "type": None, "role": "rules_only", "used_by": []}
            fields.setdefault((name, False), entry)["used_by"].append("targeting")
        return {
            "user_id": self.schema.user_id,
            "time": self.schema.time,
            "dim": self.manifest.dim,
            "fields": list(fields.values()),
            "filter_fields": filter_fields,
            "rankers": {name: {"calibrated": c.ranker.calibrated} for name, c in self.rankers.items()},
        }

    def _sent_queries(self, requests: Sequence[Retrieve]) -> Iterator[Query]:
        features = [request.features or _NO_FEATURES for request in requests]
        found = self.features.find_packed(np.concatenate([names for names, _ in features]))
        all_known, end = not len(found) or found[found.argmin()] >= 0, 0  # a third of the time of `min`
        for request, (names, weights) in zip(requests, features, strict=True):
            vector = np.zeros(self.manifest.dim, np.float32) if request.vector is None else request.vector
            columns, end, unknown = found[end : end + len(weights)], end + len(weights), {}
            if not all_known and not (known := columns >= 0).all():
                texts = unpack_texts(names)
                unknown = {texts[place]: weights.item(place) for place in np.flatnonzero(~known).tolist()}
                columns, weights = columns[known], weights[known]
            yield Query(vector, columns, weights, unknown, request.weight_of_bids(trained=False))

    def _load_base(self, folder: Path) -> Segment:
        files = (path for name in _RESIDENT for path in (folder / name).iterdir())
        needed, free = _HEADROOM * sum(path.stat().st_size for path in files), free_bytes(self.device)
        if needed > free:
            raise ConflictError(
                f"generation {self.id} needs about {needed / 2**20:,.0f} MiB on {self.device}, "
                f"and {free / 2**20:,.0f} MiB are free"
            )
        return load_segment(folder, list(self.rankers), self.device)


def _made_queries(requests: Sequence[Retrieve], readings: Readings | None) -> Iterator[Query]:
    assert readings
    vectors, offsets, columns, weights = readings.queries
    for request, vector, (first, end) in zip(requests, vectors, pairwise(offsets.tolist()), strict=True):
        yield Query(vector, columns[first:end], weights[first:end], {}, request.weight_of_bids(trained=True))
