"""The user's side of `Network`, compiled for the host: a request cannot wait for forty eager PyTorch calls."""

import math

import numba
import numpy as np
import torch

from towers.retrieval.crosses import COLUMNS, PACES, RECENT, Tallies, gate_inputs
from towers.retrieval.network import FAINT, GATE_WIDTH, POOLS, Network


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
            self._gate = _arrays(
                network.habit, network.gate_in, network.gate_bias, network.gate_habit, network.gate_out
            )

    def vectors(self, ids: np.ndarray, tallies: Tallies) -> np.ndarray:
        vectors = np.empty((len(ids), self._dim), np.float32)
        _embed(ids, *tallies, self._rows, self._kinds, self._field_share, *self._tower, vectors)
        return vectors

    def weights(self, tallies: Tallies) -> np.ndarray:
        weights, hidden = np.empty(len(tallies.features), np.float32), np.empty(GATE_WIDTH, np.float32)
        _weigh(tallies.features, gate_inputs(tallies.counts), self._rows, self._kinds, *self._gate, hidden, weights)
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


@numba.njit(nogil=True, cache=True, fastmath=True)
def _weigh(  # type: ignore[no-untyped-def]
    features, inputs, rows, kinds, habit, gate_in, gate_bias, gate_habit, gate_out, hidden, weights
):
    for entry in range(len(features)):
        kind, own = kinds[features[entry]], habit[rows[features[entry]]]
        for unit in range(len(hidden)):
            hidden[unit] = gate_bias[kind, unit] + own * gate_habit[kind, unit]
        for column in range(COLUMNS):
            value = inputs[entry, column]
            for unit in range(len(hidden)):
                hidden[unit] += value * gate_in[kind, column, unit]
        weight = np.float32(0)
        for unit in range(len(hidden)):
            weight += max(hidden[unit], np.float32(0)) * gate_out[kind, unit]
        weights[entry] = weight
