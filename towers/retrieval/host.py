"""The user's side of `Network`, compiled for the host: a request cannot wait for forty eager PyTorch calls."""

import math

import numba
import numpy as np
import torch

from towers.retrieval.crosses import CENTRES, COLUMNS, FLOORS, PACES, RECENT, Tallies
from towers.retrieval.network import FAINT, POOLS, Network


class UserSide:
    """Immutable, and safe to share between threads."""

    def __init__(self, network: Network, rows: np.ndarray, kinds: np.ndarray) -> None:
        shape, tower = network.shape, network.user_tower
        with torch.no_grad():
            # The constant 1, the tower's two first maps and IPNN are all linear in the fields: one matrix does them.
            (linear, hidden), (bias, hidden_bias) = (part.split(tower.sizes) for part in tower.first.parameters())
            ipnn = torch.kron(network.user_mix, torch.eye(shape.width))
            first = torch.cat([torch.zeros_like(linear[:1]), linear, ipnn, hidden]).T
            bias = torch.cat([torch.ones(1), bias, torch.zeros(len(ipnn)), hidden_bias])
            members = network.user_members
            fields = (members.T @ torch.arange(len(members), dtype=members.dtype)).long()
            self._dim, self._rows, self._kinds = shape.dim, rows, kinds
            self._field_share = 1 / math.sqrt(max(shape.kinds - 1, 1))
            self._tower = _arrays(
                network.user_table, network.user_starts, fields, network.table, first, bias, tower.second.weight.T
            )
            gates = torch.cat([network.gate_in, network.gate_habit[:, None]], 1).transpose(1, 2)
            gate_bias = network.gate_bias - torch.from_numpy(CENTRES) @ network.gate_in
            self._habit, *self._gate = _arrays(network.habit, gates, gate_bias, network.gate_out)

    def vectors(self, ids: np.ndarray, tallies: Tallies) -> np.ndarray:
        vectors = np.empty((len(ids), self._dim), np.float32)
        _embed(ids, *tallies, self._rows, self._kinds, self._field_share, *self._tower, vectors)
        return vectors

    def weights(self, tallies: Tallies) -> np.ndarray:
        """The entries are laid out by kind, each column contiguous, so that the gates' loops run over entries."""
        entries = len(tallies.features)
        order, bounds = np.empty(entries, np.int32), np.zeros(len(self._gate[0]) + 2, np.int64)
        inputs, weights = np.empty((COLUMNS + 3, entries), np.float32), np.empty(entries, np.float32)
        _lay_out(tallies.features, tallies.counts, self._rows, self._kinds, self._habit, FLOORS, order, bounds, inputs)
        np.log(inputs[:COLUMNS], out=inputs[:COLUMNS])
        _weigh(inputs, order, bounds, *self._gate, weights)
        return weights


def _arrays(*tensors: torch.Tensor) -> tuple[np.ndarray, ...]:
    return tuple(tensor.detach().contiguous().numpy() for tensor in tensors)


@numba.njit(nogil=True, cache=True, fastmath=True, inline="always")
def _add(total: np.ndarray, weight: float, vector: np.ndarray) -> None:
    for place in range(len(vector)):
        total[place] += np.float32(weight) * vector[place]


@numba.njit(nogil=True, cache=True, fastmath=True)
def _embed(  # type: ignore[no-untyped-def]
    ids, offsets, features, counts, totals, rows, kinds, field_share,
    user_table, user_starts, user_fields, table, first, bias, second, vectors,
):  # fmt: skip
    width, dim = table.shape[1], vectors.shape[1]
    profile = len(first) // width - POOLS
    for user in range(len(ids)):
        fields, values = np.zeros((profile + POOLS, width), np.float32), np.zeros(profile + POOLS, np.float32)
        for column in range(ids.shape[1]):
            if ids[user, column] > 0:
                _add(fields[user_fields[column]], 1.0, user_table[user_starts[column] + ids[user, column]])
                values[user_fields[column]] += 1
        for pace in range(PACES):
            values[profile + pace] = math.sqrt(totals[user, pace])
            values[profile + PACES + pace] = math.sqrt(totals[user, pace]) / field_share
        for entry in range(offsets[user], offsets[user + 1]):
            for pace in range(PACES):
                if counts[entry, RECENT + pace] >= np.float32(FAINT) and rows[features[entry]] > 0:
                    pool = profile + (PACES if kinds[features[entry]] else 0)
                    _add(fields[pool + pace], counts[entry, RECENT + pace], table[rows[features[entry]]])
        outputs = np.zeros(len(bias), np.float32)
        _add(outputs, 1.0, bias)
        for field in range(len(fields)):
            for place in range(width if values[field] > 0 else 0):
                _add(outputs, fields[field, place] / values[field], first[field * width + place])
        for unit in range(len(second)):
            if outputs[dim + unit] > 0:
                _add(outputs[1:], outputs[dim + unit], second[unit])
        for place in range(dim):
            vectors[user, place] = outputs[place]


@numba.njit(nogil=True, cache=True)
def _lay_out(features, counts, rows, kinds, habit, floors, order, bounds, inputs):  # type: ignore[no-untyped-def]
    """A counting sort, after which kind `k` lies from `bounds[k]` up to `bounds[k + 1]`."""
    for feature in features:
        bounds[kinds[feature] + 2] += 1
    for kind in range(2, len(bounds)):
        bounds[kind] += bounds[kind - 1]
    for entry in range(len(features)):
        place = np.uint64(bounds[kinds[features[entry]] + 1])
        bounds[kinds[features[entry]] + 1] += 1
        order[place], inputs[COLUMNS, place] = entry, habit[rows[features[entry]]]
        for column in range(COLUMNS):
            inputs[column, place] = counts[entry, column] + floors[column]


@numba.njit(nogil=True, cache=True, fastmath=True)
def _weigh(inputs, order, bounds, gates, bias, gate_out, weights):  # type: ignore[no-untyped-def]
    """The last two rows of `inputs` are scratch. Places are unsigned, or Numba's check for negative ones stops SIMD."""
    hidden, total = inputs[-2], inputs[-1]
    for kind in range(len(gates)):
        start, end = np.uint64(bounds[kind]), np.uint64(bounds[kind + 1])
        for place in range(start, end):
            total[place] = 0
        for unit in range(gates.shape[1] if end > start else 0):
            for place in range(start, end):
                hidden[place] = bias[kind, unit]
            for column in range(0, COLUMNS + 1, 3):
                a, b, c = gates[kind, unit, column], gates[kind, unit, column + 1], gates[kind, unit, column + 2]
                x, y, z = inputs[column], inputs[column + 1], inputs[column + 2]
                for place in range(start, end):
                    hidden[place] += a * x[place] + b * y[place] + c * z[place]
            for place in range(start, end):
                total[place] += max(hidden[place], np.float32(0)) * gate_out[kind, unit]
    for place in range(len(order)):
        weights[order[place]] = total[place]
