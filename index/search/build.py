"""Writing an index's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from index.search.queries import Queries
from towers.progress import Progress, silent


@dataclass(frozen=True)
class Built:
    order: np.ndarray  # int64 [n]: stored row i is input row order[i]
    report: dict[str, Any]


def build_index(
    folder: Path,
    vectors: np.ndarray,
    matrix: scipy.sparse.csr_array,
    device: torch.device,
    *,
    sample: Queries | None = None,
    recall_floor: float = 0.98,
    progress: Progress = silent,
) -> Built:
    folder.mkdir(parents=True, exist_ok=True)
    order = np.arange(len(vectors))[::-1].copy()
    np.save(folder / "vectors.npy", np.asarray(vectors, np.float32)[order])
    scipy.sparse.save_npz(folder / "matrix.npz", matrix[order], compressed=False)
    return Built(order, {"kind": "flat", "recall": 1.0})
