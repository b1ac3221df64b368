"""What turns raw ads and users into a network's inputs, and how it is counted from a log."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import scipy.sparse

from towers.encoder import Encoder
from towers.log.clicks import Clicks, Joiner
from towers.retrieval.crosses import Links
from towers.retrieval.features import RANGES, AdFeatures
from towers.retrieval.neighbours import Neighbours
from towers.schema import Field

MIN_CLICKS = 3  # for a feature to have an embedding
MAX_EMBEDDED = 250_000  # the most clicked features; the others still take part in HitMatch
MIN_USERS = 3  # for a profile value to have an embedding, so that none stands for one person
MAX_USER_VALUES = 50_000
_ROWS_AT_ONCE = 250_000


@dataclass(frozen=True)
class Inputs:
    """It holds nothing of any one user."""

    features: AdFeatures
    rows: np.ndarray  # each feature's row of the embedding table, or 0
    links: Links
    encoder: Encoder
    history_field: Field | None  # a field that lists the user's earlier clicks
    history_length: int
    longest_pause: float  # in seconds: training saw few that were longer. -1 if the log had no times


def fit_inputs(
    joiner: Joiner, clicks: Clicks, counted: Clicks, neighbours: Neighbours, history_length: int
) -> tuple[Inputs, scipy.sparse.csr_array]:
    """The inputs, and the features of the log's ads. What they know of ads comes only from the clicks in `counted`."""
    schema = joiner.schema
    features = AdFeatures.fit(schema.ad_id, schema.with_role("ad"), joiner.ads)
    matrix = features.matrix(joiner.ads)
    offsets, indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
    links = Links(offsets, indices, *neighbours, _reach(counted, matrix))
    listed = history_field(joiner, clicks)
    encoder = _fit_encoder(joiner, clicks, [field for field in joiner.user_fields if field != listed])
    pause = _longest_pause(clicks) if schema.time and not listed else -1.0
    return Inputs(features, _rows(counted, matrix), links, encoder, listed, history_length, pause), matrix


def recount(inputs: Inputs, matrix: scipy.sparse.csr_array, counted: Clicks, neighbours: Neighbours) -> Inputs:
    """As `fit_inputs` would have made them from these."""
    links = Links(inputs.links.feature_offsets, inputs.links.features, *neighbours, _reach(counted, matrix))
    return replace(inputs, rows=_rows(counted, matrix), links=links)


def history_field(joiner: Joiner, clicks: Clicks) -> Field | None:
    """The field in which events list their user's earlier clicks, if they do."""
    held = clicks.coded.column_names
    return next((field for field in joiner.user_fields if field.type == "history" and field.name in held), None)


def _rows(clicks: Clicks, matrix: scipy.sparse.csr_array) -> np.ndarray:
    counts = np.bincount(clicks.ads, minlength=matrix.shape[0]) @ matrix
    embedded = np.argsort(-counts, kind="stable")[: min(MAX_EMBEDDED, np.count_nonzero(counts >= MIN_CLICKS))]
    rows = np.zeros(len(counts), np.int32)
    rows[: matrix.shape[0]] = 1  # rarely clicked ads share a row, which tells them from new ads
    rows[embedded] = np.arange(2, len(embedded) + 2)
    return rows


def _reach(clicks: Clicks, matrix: scipy.sparse.csr_array) -> np.ndarray:
    """Users, and not clicks: a count of clicks would give away that the user in hand comes back."""
    ones = np.ones(len(clicks.ads), np.float32)
    clicked = scipy.sparse.csr_array((ones, clicks.ads, clicks.offsets), shape=(len(clicks.users), matrix.shape[0]))
    reach = np.zeros(matrix.shape[1], np.float32)
    for first in range(0, len(clicks.users), _ROWS_AT_ONCE):
        reach += np.bincount((clicked[first : first + _ROWS_AT_ONCE] @ matrix).indices, minlength=len(reach))
    return reach


def _fit_encoder(joiner: Joiner, clicks: Clicks, fields: list[Field]) -> Encoder:
    """A profile counts once, and a context at each click. A number is known by its range."""

    def batches() -> Iterator[pa.Table]:
        for role, rows in (("user", clicks.offsets[1:] - 1), ("context", np.arange(len(clicks.ads)))):
            names = {field.name for field in fields if field.role == role}
            for first in range(0, len(rows) if names else 0, _ROWS_AT_ONCE):
                table = joiner.user_columns(clicks.columns(rows[first : first + _ROWS_AT_ONCE]))
                yield table.select([name for name in table.column_names if name in names])

    fields = [field for field in fields if field.name != joiner.schema.user_id]
    encoder = Encoder.fit(fields, batches(), min_count=MIN_USERS, max_vocabulary=MAX_USER_VALUES, buckets=RANGES)
    return Encoder(coder for coder in encoder.coders if coder.size)


def _longest_pause(clicks: Clicks) -> float:
    known = np.isfinite(clicks.times)
    pauses = np.diff(clicks.times[known])[np.diff(clicks.owners()[known]) == 0]
    return float(np.quantile(pauses[pauses > 0], 0.99)) if (pauses > 0).any() else 0.0
