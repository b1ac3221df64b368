"""An index's files: `search.json` and plain NumPy arrays, the same from either device."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from index.errors import check_format
from index.search.arrange import flat_lists
from index.storage.arrays import read_array
from kernels.search.contents import Contents, Lists, Probe
from kernels.search.inverted_list import InvertedList, spread_over_banks
from kernels.search.vectors import encode, padded_shape

_VERSION = 1
_MANIFEST = "search.json"


class Setting(NamedTuple):
    """How the faiss plan searches for up to `k` rows. With no probe, `exact` runs instead."""

    k: int
    probe: Probe | None


class Description(NamedTuple):
    size: int
    dim: int
    kind: str
    settings: list[Setting]


def kind(contents: Contents) -> str:
    return "ivf" if contents.lists is not None and not contents.lists.flat else "flat"


def write(folder: Path, contents: Contents, settings: Sequence[Setting]) -> None:
    vectors, postings, lists = contents.vectors, contents.postings, contents.lists
    arrays = {"halves": vectors.halves, "scales": vectors.scales, "offsets": postings.offsets, "words": postings.words}
    if lists is not None and lists.radii is not None:
        spread = torch.from_numpy(lists.spread)
        arrays |= {"centroids": lists.centroids, "starts": lists.starts, "radii": lists.radii, "spread": spread}
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array.cpu().numpy())
    manifest = {
        "version": _VERSION,
        "size": vectors.size,
        "dim": vectors.dim,
        "kind": kind(contents),
        "settings": [{"k": k, "probe": probe and probe._asdict()} for k, probe in settings],
    }
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def describe(folder: Path) -> Description:
    manifest = json.loads((folder / _MANIFEST).read_text())
    check_format(folder / _MANIFEST, manifest["version"], _VERSION)
    settings = [Setting(entry["k"], entry["probe"] and Probe(**entry["probe"])) for entry in manifest["settings"]]
    return Description(manifest["size"], manifest["dim"], manifest["kind"], settings)


def read(folder: Path, device: torch.device) -> tuple[Contents, list[Setting]]:
    size, dim, stored_kind, settings = describe(folder)

    def load(name: str, dtype: type, *shape: int | None) -> Tensor:
        return read_array(folder / f"{name}.npy", np.dtype(dtype), shape, device)

    rows, width = padded_shape(size, dim)
    vectors = encode(size, dim, load("halves", np.float16, rows, width), load("scales", np.float32, rows))
    postings = InvertedList(size, load("offsets", np.int32, None), load("words", np.int32, None))
    if stored_kind == "ivf":
        starts, spread = load("starts", np.int32, None), load("spread", np.float32, dim, dim).cpu().numpy()
        centroids = load("centroids", np.float32, len(starts) - 1, width)
        lists: Lists | None = Lists(centroids, starts, load("radii", np.float32, size), spread)
    else:
        lists = flat_lists(vectors)
    return Contents(vectors, spread_over_banks(postings), lists), settings
