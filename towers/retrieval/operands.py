"""A batch as the flat arrays that the network reads. All index work is done here, on the host, and ahead of the step.

Rows of zeros at the end of any array change neither the loss nor a gradient, so a GPU can be given fixed shapes.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from kernels.jit import jit
from towers.retrieval.batches import Batch
from towers.retrieval.crosses import COLUMNS, PACES, RECENT, Tallies
from towers.retrieval.inputs import Inputs
from towers.retrieval.network import FAINT, POOLS

BLOCK = 256  # entries of one kind, which pass through its gate together


class Operands(NamedTuple):
    """Arrays on the host, or tensors on a device. Three names with one prefix are the parts of a `Bags`."""

    ids: Any  # the encoded user fields of each query. This array alone must not be padded
    pool_rows: Any
    pool_bags: Any
    pool_weights: Any
    ad_rows: Any
    ad_bags: Any
    ad_weights: Any
    stands_for: Any  # each ad stands for this many: one over its chance of being there
    features: Any  # those that some ad has, after one that none has. HitMatch's weights are [features, queries]
    match_rows: Any  # the ads' places in `features`
    match_bags: Any
    match_weights: Any
    gate_kinds: Any  # as `gate_blocks` gives them
    gate_rows: Any
    gate_cells: Any
    gate_counts: Any
    target_queries: Any  # with its place among the ads, each target is a distinct cell of the scores
    target_places: Any
    target_weights: Any
    target_log_chances: Any


def operands_of(batch: Batch, inputs: Inputs, hitmatch: bool) -> Operands:
    ads, kinds = batch.ads, inputs.features.kinds
    offsets, indices = ads.indptr.astype(np.int64), ads.indices.astype(np.int64)
    rows, bags, shares = _ad_bags(offsets, indices, batch.as_new, inputs.rows, kinds, len(inputs.features.sizes))
    if not hitmatch:
        offsets, indices = offsets[:1], indices[:0]
    # Only features that some competing ad has can matter, and those are few enough for a dense matrix of weights.
    places = np.zeros(len(kinds), np.int32)
    features, match_rows, match_bags, ones = _matches(offsets, indices, places)
    _, targets, copies = np.unique(batch.queries * ads.shape[0] + batch.places, return_index=True, return_inverse=True)
    return Operands(
        batch.ids,
        *pool_bags(batch.tallies, inputs),
        rows,
        bags,
        shares,
        np.exp(-batch.log_chances),
        features,
        match_rows,
        match_bags,
        ones,
        *gate_blocks(batch.tallies, inputs, places),
        batch.queries[targets],
        batch.places[targets],
        np.bincount(copies, batch.weights).astype(np.float32),
        batch.log_chances[batch.places[targets]],
    )


def pool_bags(tallies: Tallies, inputs: Inputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, bags and weights that sum the users' histories into `POOLS` bags each."""
    return _pool_bags(*tallies, inputs.rows, inputs.features.kinds, len(inputs.features.sizes))


def gate_blocks(
    tallies: Tallies, inputs: Inputs, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The entries whose feature has a place other than 0, in blocks of one kind.

    Gives each block's kind, each entry's row of the tables and cell of [places, users], and the counts as
    [blocks, COLUMNS, BLOCK]. What fills up a block has cell 0.
    """
    features = inputs.features
    return _gate_blocks(*tallies[:3], places, inputs.rows, features.kinds, len(features.sizes))


@jit(nogil=True)
def _ad_bags(offsets, features, as_new, rows, kinds, kind_count):  # type: ignore[no-untyped-def]
    """As `bags_of`, but without the ids of the ads that count as new."""
    bags, members = np.empty(len(features), np.int64), np.zeros(len(as_new) * kind_count, np.float32)
    found = rows[features].astype(np.int64)
    for ad in range(len(as_new)):
        for entry in range(offsets[ad], offsets[ad + 1]):
            kind = kinds[features[entry]]
            bags[entry] = ad * kind_count + kind
            members[bags[entry]] += 1
            if as_new[ad] and kind == 0:
                found[entry] = 0
    kept = np.flatnonzero(found)
    return found[kept], bags[kept], np.float32(1) / members[bags[kept]]


@jit(nogil=True)
def _matches(offsets, features, places):  # type: ignore[no-untyped-def]
    """Number the distinct features in `places`, from 1. Gives them, and a bag of their numbers for each ad."""
    distinct, count = np.zeros(len(features) + 1, np.int64), 1
    rows, bags = np.empty(len(features), np.int64), np.empty(len(features), np.int64)
    for ad in range(len(offsets) - 1):
        for entry in range(offsets[ad], offsets[ad + 1]):
            feature = features[entry]
            if not places[feature]:
                places[feature] = count
                distinct[count] = feature
                count += 1
            rows[entry] = places[feature]
            bags[entry] = ad
    return distinct[:count], rows, bags, np.ones(len(features), np.float32)


@jit(nogil=True, error_model="numpy")
def _pool_bags(offsets, features, counts, totals, rows, kinds, kind_count):  # type: ignore[no-untyped-def]
    room, size = len(features) * PACES + 1, 0
    found, bags, weights = np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room, counts.dtype)
    of_fields = 1 / math.sqrt(max(kind_count - 1, 1))
    for user in range(len(totals)):
        scales = 1 / np.sqrt(totals[user])
        for entry in range(uint64(offsets[user]), uint64(offsets[user + 1])):
            if counts[entry, RECENT + PACES - 1] < FAINT:  # the slowest pace has the largest count
                continue
            row, of_field = rows[features[entry]], kinds[features[entry]] > 0
            for pace in range(PACES):  # with no branch: one that is not kept is written over
                count = counts[entry, RECENT + pace]
                found[size] = row
                bags[size] = user * POOLS + of_field * PACES + pace
                weights[size] = count * scales[pace] * (of_fields if of_field else 1.0)
                size += (count >= FAINT) & (row > 0)
    return found[:size], bags[:size], weights[:size]


@jit(nogil=True)
def _gate_blocks(offsets, features, counts, places, rows, kinds, kind_count):  # type: ignore[no-untyped-def]
    sizes, users = np.zeros(kind_count, np.int64), len(offsets) - 1
    for feature in features:
        sizes[kinds[feature]] += places[feature] > 0
    blocks = (sizes + BLOCK - 1) // BLOCK
    slots, room = (blocks.cumsum() - blocks) * BLOCK, blocks.sum() * BLOCK
    found, cells, entries = np.zeros(room, np.int64), np.zeros(room, np.int64), np.zeros(room, np.uint64)
    for user in range(users):
        for entry in range(uint64(offsets[user]), uint64(offsets[user + 1])):
            feature = uint64(features[entry])
            if places[feature]:
                slot = uint64(slots[kinds[feature]])
                slots[kinds[feature]] += 1
                found[slot] = rows[feature]
                cells[slot] = np.int64(places[feature]) * users + user
                entries[slot] = entry
    shape = (blocks.sum(), BLOCK)
    copied = np.empty((blocks.sum(), COLUMNS, BLOCK), counts.dtype)
    for block, own in enumerate(entries.reshape(shape)):
        for column in range(COLUMNS):
            for slot in range(BLOCK):
                copied[block, column, slot] = counts[own[slot], column]
    return np.arange(kind_count).repeat(blocks), found.reshape(shape), cells.reshape(shape), copied
