"""A checkpoint's settings and tensors under this project's names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from towers.ctr import MODELS, Slot
from towers.ctr.layers import ACTIVATIONS
from towers.encoder import Encoder
from towers.fuxictr.checkpoint import FIRST_ORDER, TABLES, Checkpoint

_MODELS = {"DCN": "dcn", "DCNv2": "dcnv2", "WideDeep": "widedeep", "DeepFM": "deepfm"}
_PERCEPTRONS = {
    "DCN": {"deep": "dnn"},
    "DCNv2": {"deep": "parallel_dnn", "stacked": "stacked_dnn"},
    "WideDeep": {"deep": "dnn"},
    "DeepFM": {"deep": "mlp"},
}
_NEGLIGIBLE = 1e-30  # regularisation leaves subnormal weights, which a CPU multiplies very slowly


def read_architecture(checkpoint: Checkpoint) -> dict[str, Any]:
    """Absent settings take the defaults of FuxiCTR's model zoo."""
    given, model = checkpoint.settings, checkpoint.settings["model"]
    if model not in _MODELS:
        raise checkpoint.refusal(f"its model is {model}, and those supported are {', '.join(_MODELS)}")
    if given.get("task", "binary_classification") != "binary_classification":
        raise checkpoint.refusal(f"its task is {given['task']}, and a ranker needs binary_classification")
    key = "hidden_activations" if model in FIRST_ORDER else "dnn_activations"
    stated = given.get(key, "relu")
    activation, *others = {str(name).lower() for name in (stated if isinstance(stated, list) else [stated]) or ["relu"]}
    if others or activation not in ACTIVATIONS:
        raise checkpoint.refusal(f"it has {key}: {stated}; supported is one of {', '.join(ACTIVATIONS)} throughout")
    dim = given.get("embedding_dim", 10)
    dims = {
        name: spec.get("embedding_dim", dim) for name, spec in checkpoint.features.items() if spec["type"] != "meta"
    }
    if len(set(dims.values())) > 1:
        odd = next(name for name in dims if dims[name] != dim)
        raise checkpoint.refusal(f"field {odd!r} has its own embedding_dim, and all fields must have the same")
    settings = {"dim": max(dims.values()), "activation": activation, "batch_norm": bool(given.get("batch_norm"))}
    if model in FIRST_ORDER:
        settings["hidden"] = given.get("hidden_units", [64, 64, 64])
    else:
        settings["cross_layers"] = given.get("num_cross_layers", 3)
        settings["hidden"] = given.get("dnn_hidden_units" if model == "DCN" else "parallel_dnn_hidden_units") or []
    if model == "DCNv2":
        settings["structure"] = given.get("model_structure", "parallel")
        settings["stacked_hidden"] = given.get("stacked_dnn_hidden_units") or []
        if given.get("use_low_rank_mixture"):
            settings |= {"experts": given.get("num_experts", 4), "rank": given.get("low_rank", 32)}
    return {"model": _MODELS[model], "settings": settings}


def convert_weights(
    checkpoint: Checkpoint, architecture: dict[str, Any], encoder: Encoder, slots: Sequence[Slot]
) -> dict[str, Tensor]:
    """Every tensor of the checkpoint must find a place of its shape, and every place a tensor."""
    model, settings = checkpoint.settings["model"], architecture["settings"]
    with torch.device("meta"):
        places = MODELS[architecture["model"]](slots, **settings).state_dict()
    unused = set(checkpoint.state)

    def take(name: str) -> Tensor:
        unused.discard(name)
        return checkpoint.tensor(name)

    tensors = {}
    prefixes = {"embeddings": TABLES} | ({"wide": f"{FIRST_ORDER[model]}.{TABLES}"} if model in FIRST_ORDER else {})
    for ours, theirs in prefixes.items():
        for number, coder in enumerate(encoder.coders):
            table = take(f"{theirs}.{coder.field.name}.weight")
            tensors[f"{ours}.tables.{number}.weight"] = table if coder.size else table.T
    for ours, theirs in _PERCEPTRONS[model].items():
        # Dropout layers shift FuxiCTR's numbers, so layers are paired by their order.
        layers = zip(_numbers(places, f"{ours}."), _numbers(checkpoint.state, f"{theirs}.mlp."), strict=False)
        for number, their_number in layers:
            for name in (name for name in places if name.startswith(f"{ours}.{number}.")):
                tensors[name] = take(f"{theirs}.mlp.{their_number}.{name.rpartition('.')[2]}")
    if model == "DeepFM":
        head = f"deep.{_numbers(tensors, 'deep.')[-1]}.bias"
        tensors[head] = tensors[head] + take("fm.lr_layer.bias")
    elif model != "WideDeep":
        tensors |= {"head.weight": take("fc.weight"), "head.bias": take("fc.bias")}
        tensors |= _cross_network(model, settings, take)

    if unused:
        raise checkpoint.refusal(f"its configuration has no place for the tensor {min(unused)}")
    for name, place in places.items():
        if name not in tensors or tensors[name].shape != place.shape:
            found = list(tensors[name].shape) if name in tensors else "none"
            raise checkpoint.refusal(
                f"its configuration gives {_spoken(name, encoder)} the shape {list(place.shape)}, and it holds {found}"
            )
    return {name: tensor.masked_fill(tensor.abs() < _NEGLIGIBLE, 0).contiguous() for name, tensor in tensors.items()}


def _cross_network(model: str, settings: dict[str, Any], take: Callable[[str], Tensor]) -> dict[str, Tensor]:
    tensors, experts = {}, settings.get("experts", 0)
    if experts:
        tensors["cross.gate.weight"] = torch.cat([take(f"crossnet.gating.{k}.weight") for k in range(experts)])
    for i in range(settings["cross_layers"]):
        if model == "DCN":
            tensors[f"cross.weights.{i}.weight"] = take(f"crossnet.cross_net.{i}.weight.weight")
            tensors[f"cross.biases.{i}"] = take(f"crossnet.cross_net.{i}.bias")
        elif not experts:
            tensors |= {
                f"cross.layers.{i}.{part}": take(f"crossnet.cross_layers.{i}.{part}") for part in ("weight", "bias")
            }
        else:
            tensors[f"cross.down.{i}.weight"] = take(f"crossnet.V_list.{i}").transpose(1, 2).flatten(0, 1)
            tensors[f"cross.up.{i}.weight"] = take(f"crossnet.U_list.{i}").transpose(0, 1).flatten(1)
            tensors[f"cross.up.{i}.bias"] = take(f"crossnet.bias.{i}").flatten()
            tensors |= {
                f"cross.mix.{i * experts + k}.weight": mix for k, mix in enumerate(take(f"crossnet.C_list.{i}"))
            }
    return tensors


def _numbers(tensors: dict[str, Any], prefix: str) -> list[int]:
    return sorted({int(name.removeprefix(prefix).partition(".")[0]) for name in tensors if name.startswith(prefix)})


def _spoken(name: str, encoder: Encoder) -> str:
    return f"the table of {encoder.coders[int(name.split('.')[2])].field.name!r}" if ".tables." in name else name
