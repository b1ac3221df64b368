"""What a search takes and what it gives."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

Plan = Literal["faiss", "exact"]


@dataclass(frozen=True)
class Queries:
    """A batch on the host. Query `q` weighs `features[offsets[q]:offsets[q + 1]]`, which are distinct columns."""

    vectors: np.ndarray  # float32 [b, d]
    offsets: np.ndarray  # int64 [b + 1]
    features: np.ndarray  # int64 [nnz]
    weights: np.ndarray  # float32 [nnz]
    boost_weights: np.ndarray | None = None  # float32 [b]: adds boost_weights[q] * boost[row]

    def __len__(self) -> int:
        return len(self.vectors)


@dataclass(frozen=True)
class Hits:
    """Best first, equal scores by ascending row. Past the eligible count, rows are -1 and scores -inf."""

    rows: Tensor  # int64 [b, k]
    scores: Tensor  # float32 [b, k]
    plans: list[str]  # what really ran for each query
