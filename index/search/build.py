"""Building an index: arranging its rows, tuning the faiss plan, and writing its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from index.search import storage
from index.search.arrange import group_into_lists, invert, read_vectors
from index.search.search_index import SearchIndex, check_rows
from index.search.tuning import tune
from kernels.search.contents import Contents, Queries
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
    """Write into `folder` the index of the rows' vectors and their 0/1 features.

    `sample` holds real queries to tune on. Without it, some are made up from the rows.
    """
    check_rows(vectors, matrix)
    if not 0 < recall_floor <= 1:
        raise ValueError(f"the recall floor must be above 0 and at most 1, not {recall_floor}")
    grouped, lists, order = group_into_lists(read_vectors(vectors, device, progress), progress)
    progress("inverting features", 0, 0)
    contents = Contents(grouped, invert(matrix, device, order), lists)
    settings, ranges = tune(SearchIndex(contents), sample, recall_floor, progress)
    progress("writing the index", 0, 0)
    storage.write(folder, contents, settings)
    postings = int(matrix.indptr[-1])
    report = {
        "kind": storage.kind(contents),
        "rows": grouped.size,
        "dim": grouped.dim,
        "lists": len(lists or ()),
        "features": matrix.shape[1],
        "postings": postings,
        "bytes_per_posting": round(contents.postings.nbytes / postings, 3) if postings else None,
        "recall_floor": recall_floor,
        "recall": min((entry["recall"] for entry in ranges), default=1.0),
        "tuned_on": "sample" if sample is not None and len(sample) else "rows",
        "ranges": ranges,
    }
    return Built(order.cpu().numpy(), report)
