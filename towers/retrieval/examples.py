"""A log's users as they were at any click, with neighbours that do not foretell their own clicks."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from towers.log.clicks import Clicks, Joiner, spans
from towers.retrieval.crosses import Histories, Links
from towers.retrieval.inputs import Inputs, fit_inputs, recount
from towers.retrieval.neighbours import FOLDS, Neighbours, find_neighbours
from towers.tables.arrays import list_lengths, whole


@dataclass(frozen=True)
class Examples:
    joiner: Joiner
    clicks: Clicks
    inputs: Inputs
    matrix: scipy.sparse.csr_array
    links: Links  # with a table of neighbours for each fold, made without that fold's users

    @classmethod
    def before(cls, joiner: Joiner, clicks: Clicks, ends: np.ndarray, history_length: int) -> "Examples":
        """All that is counted of ads is counted from each user's clicks before `ends`."""
        starts = clicks.offsets[:-1]
        rows, offsets = spans(starts, ends), np.append(0, (ends - starts).cumsum())
        earlier = Clicks(
            clicks.users, offsets, clicks.ads[rows], clicks.times[rows], clicks.coded.take(rows), clicks.counts
        )
        neighbours, folds = find_neighbours(earlier, len(joiner.ads))
        inputs, matrix = fit_inputs(joiner, clicks, earlier, neighbours, history_length)
        return cls(joiner, clicks, inputs, matrix, _with_folds(inputs.links, folds))

    def recounted(self) -> "Examples":
        """The same, counted from every click."""
        neighbours, folds = find_neighbours(self.clicks, len(self.joiner.ads))
        inputs = recount(self.inputs, self.matrix, self.clicks, neighbours)
        return dataclasses.replace(self, inputs=inputs, links=_with_folds(inputs.links, folds))

    def queries(self, users: np.ndarray, anchors: np.ndarray) -> tuple[np.ndarray, Histories, np.ndarray]:
        """The fields and history at each anchor click, and the first click of that moment."""
        clicks, inputs, nows = self.clicks, self.inputs, self.clicks.times[anchors]
        starts, firsts = clicks.before(clicks.users[users], nows, inputs.history_length)
        ads, times, ends, columns = clicks.ads, clicks.times, firsts, clicks.columns(anchors)
        if inputs.history_field:
            lists = whole(columns[inputs.history_field.name])
            ads, lengths = self.joiner.find_ads(lists.flatten()), list_lengths(lists)
            times, ends = np.full(len(ads), np.nan), lengths.cumsum()
            starts = ends - lengths.clip(max=inputs.history_length)
        pauses, tables = np.full(len(users), inputs.longest_pause), users % FOLDS * self.matrix.shape[0]
        ids = inputs.encoder.encode_table(self.joiner.user_columns(columns)).ids
        return ids, Histories(ads, times, starts, ends, nows, pauses, tables), firsts


def _with_folds(links: Links, folds: Neighbours) -> Links:
    return links._replace(neighbour_offsets=folds.offsets, neighbours=folds.ads, neighbour_weights=folds.weights)
