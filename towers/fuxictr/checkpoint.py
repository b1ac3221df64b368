"""Finding and reading a checkpoint's files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from towers.errors import InputError

TABLES = "embedding_layer.embedding_layer.embedding_layers"
FIRST_ORDER = {"WideDeep": "lr_layer", "DeepFM": "fm.lr_layer"}


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # of the weights
    data_folder: Path  # holds the feature map, the vocabulary and the scalers
    settings: dict[str, Any]  # `Base`, the experiment and the data set, overlaid in that order
    features: dict[str, dict[str, Any]]  # the feature map as the model saw it
    vocabularies: dict[str, dict[str, int]]
    state: dict[str, torch.Tensor]

    def refusal(self, what: str) -> InputError:
        return InputError(f"{self.path} cannot be imported: {what}")

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self.state:
            raise self.refusal(f"it has no tensor {name}, which its configuration calls for")
        return self.state[name]


def read_checkpoint(place: Path) -> Checkpoint:
    """The files may lie together, or in sub-folders as FuxiCTR leaves them."""
    if not place.exists():
        raise InputError(f"{place} does not exist")
    path, folder = (place, place.parent) if place.is_file() else (_only_model(place), place)
    if place.is_file() and place.resolve().parent.parent.name == "checkpoints":
        folder = place.resolve().parents[2]
    experiments = _configuration(folder, "model_config", path.stem)
    settings = (experiments.get("Base") or {}) | experiments[path.stem]
    dataset = settings["dataset_id"]
    settings |= _configuration(folder, "dataset_config", dataset)[dataset]
    maps = {found: _read(found) for found in sorted(folder.rglob("feature_map.json"))}
    found = next((found for found, content in maps.items() if content["dataset_id"] == dataset), None)
    if found is None:
        raise InputError(f"{folder} has no feature_map.json of the data set {dataset!r}: copy it there")
    features = {name: spec for entry in maps[found]["features"] for name, spec in entry.items()}
    features = {name: features[name] for name in settings.get("use_features") or features}
    for name, override in by_name(settings.get("feature_specs") or ()).items():
        features[name] |= override
    return Checkpoint(path, found.parent, settings, features, _read(found.parent / "feature_vocab.json"), _state(path))


def by_name(entries: Any) -> dict[str, dict[str, Any]]:
    """A list under `name` stands for several fields."""
    named: dict[str, dict[str, Any]] = {}
    for entry in entries:
        for name in entry["name"] if isinstance(entry["name"], list) else [entry["name"]]:
            named[str(name)] = named.get(str(name), {}) | entry
    return named


def _only_model(folder: Path) -> Path:
    paths = sorted(path for path in folder.rglob("*.model") if path.is_file() and not path.name.startswith("."))
    if not paths:
        raise InputError(f"{folder} holds neither a FuxiCTR .model file nor a saved ranker")
    if len(paths) > 1:
        raise InputError(f"{folder} holds {len(paths)} checkpoints: give the path of one, such as {paths[0]}")
    return paths[0]


def _configuration(folder: Path, kind: str, entry: str) -> dict[str, Any]:
    """The file that has `entry`, with the `Base` of a file beside it if it has none."""
    paths = [*sorted(folder.rglob(f"{kind}.yaml")), *sorted(folder.rglob(f"{kind}/*.yaml"))]
    if not paths:
        raise InputError(f"{folder} has no {kind}.yaml: copy it there from FuxiCTR's config folder")
    contents = {path: _read(path) for path in paths}
    for path, content in contents.items():
        if entry in content:
            bases = [other["Base"] for at, other in contents.items() if at.parent == path.parent and "Base" in other]
            return {"Base": bases[0] if bases else {}} | content
    names = ", ".join(str(name) for content in contents.values() for name in content if name != "Base")
    raise InputError(f"{paths[0]} has no entry {entry!r}; it has {names or 'none'}")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a mapping of names")
    return content


def _state(path: Path) -> dict[str, torch.Tensor]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch.load raises a different kind for each way that a file can be damaged
        raise InputError(
            f"{path} is damaged, or holds more than tensors; pickled objects are never run, so save the model's "
            "state_dict()"
        ) from error
    if not isinstance(state, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in state.values()):
        raise InputError(f"{path} is not a plain state_dict")
    for name, tensor in state.items():
        if not tensor.isfinite().all():
            raise InputError(f"{path}: {name} holds NaN or infinity")
    return {name: tensor.detach().float() if tensor.is_floating_point() else tensor for name, tensor in state.items()}
