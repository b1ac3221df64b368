"""Ads' features as rows of one width, which a compiled model can read."""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from towers.retrieval.inputs import Inputs

MOST_VALUES = 32  # of one field of one ad that the ranker reads


def known_features(inputs: Inputs) -> scipy.sparse.csr_array:
    """Ads x features, for the ads that training knew."""
    links = inputs.links
    shape = (len(links.feature_offsets) - 1, len(inputs.rows))
    return scipy.sparse.csr_array((np.ones(len(links.features), bool), links.features, links.feature_offsets), shape)


def fit_widths(inputs: Inputs) -> list[int]:
    """For each kind of feature, the most that one ad has."""
    kinds, places = _places(known_features(inputs), inputs)[1:]
    widths = np.ones(len(inputs.features.sizes), np.int64)
    np.maximum.at(widths, kinds, places + 1)
    return widths.clip(max=MOST_VALUES).tolist()


def columns_of(widths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(widths, initial=0))]


def lay_out(matrix: scipy.sparse.csr_array, inputs: Inputs, widths: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each ad's features, counted from 1, and their rows of the embedding tables. In both, 0 is none."""
    ads, kinds, places = _places(matrix, inputs)
    kept = places < np.take(widths, kinds)
    cells = ads[kept], (np.cumsum([0, *widths])[kinds] + places)[kept]
    features, rows = np.zeros((2, matrix.shape[0], sum(widths)), np.int32)
    features[cells], rows[cells] = matrix.indices[kept] + 1, inputs.rows[matrix.indices[kept]]
    return features, rows


def _places(matrix: scipy.sparse.csr_array, inputs: Inputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each entry: its ad, its kind, and how many of that ad and kind come before it."""
    ads, kinds = np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr)), inputs.features.kinds[matrix.indices]
    groups, entries = ads * len(inputs.features.sizes) + kinds, np.arange(len(ads))
    return ads, kinds, entries - np.maximum.accumulate(entries * (np.diff(groups, prepend=-1) > 0))
