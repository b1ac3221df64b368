"""A searchable set of ads: the generation's own, or some that have changed since."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse
import torch

from index.ad_tables import field_table, stored_table
from index.ads import Ad
from index.engine.eligibility import Eligibility
from index.generation.embedder import Embedder, join_postings
from index.rules.ad_values import AdValues
from index.rules.targeting import Targeting
from index.search import Queries, SearchIndex
from index.storage.arrays import read_array
from kernels.jit import jit
from kernels.ranking import Encoded
from kernels.search.subset import Subset
from towers.names import Names
from towers.packed import NO_TEXTS, Packed
from towers.stack import AnyRanker


class Terms(NamedTuple):
    """A batch's side of the score, in the generation's numbering of features."""

    queries: Queries
    names: Packed = NO_TEXTS  # of features that callers sent. One that only a changed ad could have is numbered -1


@dataclass(frozen=True, eq=False)
class Segment:
    eligibility: Eligibility
    index: SearchIndex
    encoded: Mapping[str, Encoded]
    columns: Subset | None = None  # the generation's features that these ads have; None for all of them
    new_features: Names | None = None  # numbered after `columns`

    def features_of(self, terms: Terms) -> np.ndarray:
        """In this segment's numbering, or -1."""
        if self.columns is None:
            return terms.queries.features
        known = self.columns.find(terms.queries.features)
        if not (self.new_features and len(terms.names)):
            return known
        new = self.new_features.find_packed(terms.names)
        return np.where(new < 0, known, new + len(self.columns))

    def queries(self, terms: Terms) -> Queries:
        """With only the features that this segment has, in its numbering."""
        whole = terms.queries
        if self.columns is None and not len(terms.names):
            return whole
        offsets, columns, weights = _without_absent(whole.offsets, self.features_of(terms), whole.weights)
        return Queries(whole.vectors, offsets, columns, weights, whole.boost_weights)


@jit()
def _without_absent(offsets: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    ends, kept_columns, kept_weights, kept = offsets.copy(), columns.copy(), weights.copy(), 0
    for query in range(len(offsets) - 1):
        for at in range(offsets[query], offsets[query + 1]):
            kept_columns[kept], kept_weights[kept] = columns[at], weights[at]
            kept += columns[at] >= 0
        ends[query + 1] = kept
    return ends, kept_columns[:kept], kept_weights[:kept]


def load_segment(folder: Path, rankers: Sequence[str], device: torch.device) -> Segment:
    """The generation's own ads. Their table stays on the disk, and is read as rows are asked for."""
    with pa.memory_map(str(folder / "ads.arrow")) as source:
        ads = pa.ipc.open_file(source).read_all()
    eligibility = Eligibility(
        ads, Targeting.load(folder / "targeting", device), AdValues.load(folder / "values", device), device
    )

    def read(name: str, dtype: type) -> torch.Tensor:
        return read_array(folder / "encoded" / f"{name}.npy", np.dtype(dtype), (len(ads), None), device)

    encoded = {name: (read(f"{name}.ids", np.int32), read(f"{name}.numbers", np.float32)) for name in rankers}
    return Segment(eligibility, SearchIndex.load(folder / "search", device), encoded)


@dataclass(frozen=True)
class SegmentMaker:
    """Makes segments of changed ads with one generation's models."""

    embedder: Embedder
    features: Names
    rankers: Mapping[str, AnyRanker]
    id_name: str
    device: torch.device

    def eligibility(self, ads: Sequence[Ad]) -> Eligibility:
        stored = stored_table(ads)
        return self._eligibility(stored, field_table(stored, self.id_name))

    def segment(self, ads: Sequence[Ad]) -> Segment:
        stored = stored_table(ads)
        fields = self._fields(stored)
        vectors, postings = self.embedder.embed(ads, fields)
        matrix, new_features = join_postings([postings], self.features)
        used, local = np.unique(matrix.indices, return_inverse=True)
        compact = scipy.sparse.csr_array((matrix.data, local, matrix.indptr), (len(ads), len(used)))
        return Segment(
            self._eligibility(stored, fields),
            SearchIndex.from_arrays(vectors, compact, self.device),
            {name: _encoded(ranker.encode_ads(fields), self.device) for name, ranker in self.rankers.items()},
            Subset(used[used < len(self.features)].astype(np.int64)),
            Names(new_features),
        )

    def encode(self, ranker: str, ads: Sequence[Ad]) -> Encoded:
        return _encoded(self.rankers[ranker].encode_ads(self._fields(stored_table(ads))), self.device)

    def _fields(self, stored: pa.Table) -> pa.Table:
        read = itertools.chain(self.embedder.fields, *(ranker.input_names for ranker in self.rankers.values()))
        return field_table(stored, self.id_name, read)

    def _eligibility(self, stored: pa.Table, fields: pa.Table) -> Eligibility:
        targeting = Targeting.compile(stored["targeting"], self.device)
        return Eligibility(stored, targeting, AdValues.build([fields], self.device), self.device)


def _encoded(arrays: Sequence[np.ndarray], device: torch.device) -> Encoded:
    ids, numbers = (torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays)
    return ids, numbers
