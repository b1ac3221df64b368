"""The user's side of `Network`, compiled for the host: a request cannot wait for forty eager PyTorch calls.

A batch is one call, because each release of the GIL costs a wait to get it back.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numba import float32, int32, uint64

from kernels.jit import jit
from kernels.search.contents import Queries
from towers.retrieval.crosses import CENTRES, COLUMNS, FLOORS, MAX_FEATURES, PACES, RECENT, Latest, Links, tally_user
from towers.retrieval.inputs import Inputs
from towers.retrieval.network import FAINT, GATE_WIDTH, POOLS, Network

_BLOCK = 32  # entries whose logarithms are taken together: their columns fill whole vectors
_BLOCK_FLOORS = np.tile(FLOORS, _BLOCK)
_GATE_ROWS = COLUMNS + 3  # then the habit's weights, the bias, and the output's weights


class _Tower(NamedTuple):
    """The constant 1, the tower's two first maps and IPNN are all linear in the fields: they are one row of outputs."""

    bias: np.ndarray  # [outputs]: the vector, then the hidden units
    profile: np.ndarray  # [user values, outputs]: each value's embedding, already through that map
    starts: np.ndarray  # for each column of the ids: its first row of `profile`,
    fields: np.ndarray  # and its field
    table: np.ndarray  # [embedded features, width]
    pooled: np.ndarray  # [POOLS * width, outputs]
    second: np.ndarray  # [hidden units, tower_dim - 1]


class _Gates(NamedTuple):
    rows: np.ndarray  # each feature's row of the tower's `table`, and of `habit`
    kinds: np.ndarray  # of each feature
    habit: np.ndarray
    gates: np.ndarray  # [kinds, _GATE_ROWS, GATE_WIDTH], flat, so that the compiler knows the strides


class UserSide:
    """Immutable, and safe to share between threads. `arrays` and `sizes` are all that a GPU's twin needs."""

    def __init__(self, network: Network, inputs: Inputs) -> None:
        tower, shape = _fold_tower(network), network.shape
        gates = _Gates(inputs.rows, inputs.features.kinds, network.habit.numpy(), _fold_gates(network))
        self.arrays: dict[str, np.ndarray] = {**inputs.links._asdict(), **tower._asdict(), **gates._asdict()}
        self.sizes = (shape.dim, shape.kinds, shape.hitmatch)
        # Plain tuples: 14 arrays took Numba 1.4 µs to accept in those, and 2.9 µs in named ones.
        self._model = ((*inputs.links,), (*tower,), (*gates,), self.sizes)

    def __call__(self, ids: np.ndarray, latest: Sequence[np.ndarray]) -> Queries:
        """User `u` has the encoded fields `ids[u]`. `latest` has the parts of a `Latest`."""
        return Queries(*_embed(ids, (*latest,), *self._model))


def _fold_tower(network: Network) -> _Tower:
    shape, tower = network.shape, network.user_tower
    (linear, hidden), (bias, hidden_bias) = (part.split(tower.sizes) for part in tower.first.parameters())
    ipnn = torch.kron(network.user_mix, torch.eye(shape.width))
    first = torch.cat([torch.zeros_like(linear[:1]), linear, ipnn, hidden]).T
    *maps, pooled = first.split([shape.width] * len(shape.user_sizes) + [POOLS * shape.width])
    values = [table @ part for table, part in zip(network.user_table.split(shape.user_sizes), maps, strict=True)]
    tensors = (
        torch.cat([torch.ones(1), bias, torch.zeros(len(ipnn)), hidden_bias]),
        torch.cat([pooled[:0], *values]),
        network.user_starts,
        torch.from_numpy(np.arange(len(maps)).repeat(shape.user_widths)),
        network.table,
        pooled,
        tower.second.weight.T,
    )
    return _Tower(*(tensor.contiguous().numpy() for tensor in tensors))


def _fold_gates(network: Network) -> np.ndarray:
    bias = network.gate_bias - torch.from_numpy(CENTRES) @ network.gate_in
    return torch.cat([network.gate_in, torch.stack([network.gate_habit, bias, network.gate_out], 1)], 1).numpy().ravel()


@jit(nogil=True)
def _embed(ids, latest, links, tower, gate, sizes):  # type: ignore[no-untyped-def]
    (rows, kinds, habit, gates), (dim, kind_count, hitmatch), users = gate, sizes, len(ids)
    latest, links, tower = Latest(*latest), Links(*links), _Tower(*tower)
    ends, pools = np.zeros(users + 1, np.int64), np.zeros((users, POOLS, tower.table.shape[1]), np.float32)
    features, weights = np.empty(users * MAX_FEATURES + 1, np.int64), np.empty(users * MAX_FEATURES, np.float32)
    counts, totals = np.empty((MAX_FEATURES + 1, COLUMNS), np.float32), np.empty(PACES, np.float32)
    for user in range(users):
        clicked, size = tally_user(latest, user, 0, links, features[ends[user] :], counts, totals)
        own = features[ends[user] : ends[user] + size]
        own_rows, own_kinds = _take(rows, own), _take(kinds, own)
        _pool(tower.table, counts, totals, own_rows[:clicked], own_kinds, kind_count, pools[user])
        if hitmatch:
            _weigh(gates, counts.reshape(-1), _take(habit, own_rows), own_kinds, weights[ends[user] :])
            ends[user + 1] = ends[user] + size
    vectors = np.empty((users, dim), np.float32)
    for user in range(users):  # apart from the tallies, which would push the tower's weights out of the cache
        _run_tower(tower, ids[user], pools[user].reshape(-1), vectors[user])
    return vectors, ends, features[: ends[-1]], weights[: ends[-1]]


@jit(nogil=True)
def _take(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`values[places]`, in a loop so plain that its cache misses overlap."""
    taken = np.empty(len(places), values.dtype)
    for number in range(len(places)):
        taken[number] = values[uint64(places[number])]
    return taken


@jit(nogil=True, fastmath=True)
def _add_rows(total: np.ndarray, matrix: np.ndarray, rows: np.ndarray, weights: np.ndarray, count: int) -> None:
    """Add the first `count` weighted rows, four at a time. `rows` and `weights` need room for three more.

    Places are unsigned throughout this file, or Numba's check for negative ones stops SIMD.
    """
    for spare in range(count, count + 3):
        rows[spare], weights[spare] = 0, 0
    for first in range(0, count, 4):
        a, b, c, d = weights[first], weights[first + 1], weights[first + 2], weights[first + 3]
        w, x, y, z = rows[first], rows[first + 1], rows[first + 2], rows[first + 3]
        for place in range(uint64(matrix.shape[1])):
            total[place] += a * matrix[w, place] + b * matrix[x, place] + c * matrix[y, place] + d * matrix[z, place]


@jit(nogil=True, fastmath=True, error_model="numpy")
def _pool(table, counts, totals, rows, kinds, kind_count, pools):  # type: ignore[no-untyped-def]
    """Add to `pools` the embeddings of the clicked ads' ids, and of their fields, at each pace."""
    chosen, weights = np.empty((POOLS, len(rows) + 3), np.uint32), np.empty((POOLS, len(rows) + 3), np.float32)
    for pace in range(PACES):
        ids = fields = uint64(0)
        for entry in range(len(rows)):  # with no branch: each entry is written to both, and kept by one at most
            row, count, of_field = rows[entry], counts[entry, RECENT + pace], kinds[entry] > 0
            chosen[pace, ids], weights[pace, ids] = row, count
            chosen[PACES + pace, fields], weights[PACES + pace, fields] = row, count
            kept = (count >= float32(FAINT)) & (row > 0)
            ids, fields = ids + uint64(kept > of_field), fields + uint64(kept & of_field)
        for pool, size, shares in ((pace, ids, 1), (PACES + pace, fields, max(kind_count - 1, 1))):
            _add_rows(pools[pool], table, chosen[pool], weights[pool], np.int64(size))
            for place in range(table.shape[1] if size else 0):
                pools[pool, place] /= float32(math.sqrt(totals[pace] * shares))


@jit(nogil=True, fastmath=True, error_model="numpy")
def _run_tower(tower, ids, pools, vector):  # type: ignore[no-untyped-def]
    bias, profile, starts, fields, _, pooled, second = tower
    room = max(len(ids), len(pools), len(second)) + 3
    rows, weights = np.empty(room, np.uint32), np.empty(room, np.float32)
    outputs, values = bias.copy(), np.zeros(len(ids), np.float32)
    for column in range(len(ids)):
        values[fields[column]] += ids[column] > 0
    for column in range(len(ids)):
        rows[column], weights[column] = starts[column] + ids[column], (ids[column] > 0) / max(values[fields[column]], 1)
    _add_rows(outputs, profile, rows, weights, len(ids))
    for place in range(len(pools)):
        rows[place], weights[place] = place, pools[place]
    _add_rows(outputs, pooled, rows, weights, len(pools))
    active = 0
    for unit in range(len(second)):
        rows[active], weights[active] = unit, outputs[len(vector) + unit]
        active += outputs[len(vector) + unit] > 0
    _add_rows(outputs[1:], second, rows, weights, active)
    for place in range(len(vector)):
        vector[place] = outputs[place]


@jit(nogil=True, fastmath=True, error_model="numpy", inline="always")
def _log(number: np.float32) -> np.float32:
    """Of a positive, normal number, to float32's precision. Unlike libm's, it compiles to vector instructions."""
    bits = np.float32(number).view(np.int32)
    exponent = int32(bits - int32(0x3F3504F3)) >> int32(23)  # leaves a mantissa between the roots of 1/2 and of 2
    mantissa = np.int32(bits - int32(exponent << int32(23))).view(np.float32)
    ratio = (mantissa - float32(1)) / (mantissa + float32(1))
    square = ratio * ratio
    series = float32(2) + square * (float32(2 / 3) + square * (float32(2 / 5) + square * float32(2 / 7)))
    return float32(int32(exponent)) * float32(math.log(2)) + ratio * series


@jit(nogil=True, fastmath=True, error_model="numpy")
def _weigh(gates, counts, habits, kinds, weights):  # type: ignore[no-untyped-def]
    """Each entry's gate. `counts` is flat, and becomes the logarithms."""
    for first in range(0, len(habits), _BLOCK):
        entries, start = min(_BLOCK, len(habits) - first), uint64(first * COLUMNS)
        for place in range(uint64(entries * COLUMNS)):
            counts[start + place] = _log(counts[start + place] + _BLOCK_FLOORS[place])
    for entry in range(len(habits)):
        gate, inputs, total = kinds[entry] * _GATE_ROWS * GATE_WIDTH, entry * COLUMNS, float32(0)
        for unit in range(gate, gate + GATE_WIDTH):
            hidden = gates[uint64(unit + (COLUMNS + 1) * GATE_WIDTH)]
            hidden += habits[entry] * gates[uint64(unit + COLUMNS * GATE_WIDTH)]
            for column in range(COLUMNS):
                hidden += counts[uint64(inputs + column)] * gates[uint64(unit + column * GATE_WIDTH)]
            total += max(hidden, float32(0)) * gates[uint64(unit + (COLUMNS + 2) * GATE_WIDTH)]
        weights[entry] = total
