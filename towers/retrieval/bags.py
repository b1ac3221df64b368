"""Weighted sums of a table's rows: a sparse matrix times a dense one."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from kernels.jit import jit


class Bags(NamedTuple):
    """Weighted rows of a table, each with the number of the sum that it goes into."""

    rows: Tensor
    bags: Tensor
    weights: Tensor
    size: int


def sum_bags(table: Tensor, bags: Bags) -> Tensor:
    """Not `embedding_bag`, whose backward pass sorts. Only training compiles anything."""
    if table.requires_grad and table.is_cpu:
        return _HostSums.apply(table, bags)
    terms = table.index_select(0, bags.rows).mul_(bags.weights.view(-1, 1))
    return table.new_zeros(bags.size, table.shape[1]).index_add_(0, bags.bags, terms)


class _HostSums(torch.autograd.Function):
    """It never holds the terms, which would not fit in a cache. The gradient is the same sum, transposed."""

    @staticmethod
    def forward(context: Any, table: Tensor, bags: Bags) -> Tensor:
        context.transposed = Bags(bags.bags, bags.rows, bags.weights, len(table))
        return _summed(table, bags)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, context.transposed), None


def _summed(table: Tensor, bags: Bags) -> Tensor:
    sums = table.new_zeros(bags.size, table.shape[1])
    _add(table.detach().contiguous().numpy(), bags.rows.numpy(), bags.bags.numpy(), bags.weights.numpy(), sums.numpy())
    return sums


@jit(nogil=True)
def _add(table: np.ndarray, rows: np.ndarray, bags: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    for entry in range(len(rows)):
        row, bag, weight = uint64(rows[entry]), uint64(bags[entry]), weights[entry]
        for column in range(uint64(table.shape[1])):
            sums[bag, column] += weight * table[row, column]
