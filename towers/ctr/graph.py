"""A user's own module as data: a JSON list of allowed PyTorch operators, and its tensors.

Loading one imports nothing and generates no code. Every name is looked up in the tables below.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, fx, nn

from towers.ctr.embeddings import FieldEmbeddings, Slot, regroup
from towers.errors import InputError

_LAYERS = {  # with the attributes that their constructors take
    "Linear": "in_features out_features bias",
    "Bilinear": "in1_features in2_features out_features bias",
    "Embedding": "num_embeddings embedding_dim padding_idx",
    "EmbeddingBag": "num_embeddings embedding_dim mode padding_idx",
    "Conv1d": "in_channels out_channels kernel_size stride padding dilation groups bias padding_mode",
    "BatchNorm1d": "num_features eps affine",
    "LayerNorm": "normalized_shape eps elementwise_affine bias",
    "RMSNorm": "normalized_shape eps elementwise_affine",
    "MultiheadAttention": "embed_dim num_heads kdim vdim batch_first",
    "Flatten": "start_dim end_dim",
    "Dropout": "p",
    "Softmax": "dim",
    "PReLU": "num_parameters",
    "LeakyReLU": "negative_slope",
    "ELU": "alpha",
    "GELU": "approximate",
    "Softplus": "beta threshold",
    **dict.fromkeys(["Identity", "ReLU", "SELU", "SiLU", "Mish", "Sigmoid", "Tanh"], ""),
}
_OPERATORS = "add sub mul truediv floordiv mod pow neg matmul getitem eq ne lt le gt ge and_ or_ invert"
_TENSOR_OPERATORS = (  # as functions of torch, or as methods
    "abs add addmm all amax amin any bmm bool cat chunk clamp clip concat contiguous cos cumsum div einsum eq exp "
    "expand expand_as flatten flip float gather ge gt index_select int le log log1p logit logsumexp long lt "
    "masked_fill matmul max maximum mean min minimum mm mul ne neg ones_like permute pow prod relu repeat reshape "
    "rsqrt sigmoid sign sin size softmax split sqrt square squeeze stack std sub sum t tanh tensordot to transpose "
    "tril triu type_as unbind unflatten unsqueeze var view where zeros_like"
)
_FUNCTIONAL = (
    "dropout elu embedding gelu layer_norm leaky_relu linear log_softmax normalize pad relu "
    "scaled_dot_product_attention selu sigmoid silu softmax softplus tanh"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": getattr(home, name)
    for prefix, home, names in (
        ("operator", operator, _OPERATORS),
        ("torch", torch, _TENSOR_OPERATORS),
        ("functional", nn.functional, _FUNCTIONAL),
    )
    for name in names.split()
    if callable(getattr(home, name, None))
}
_METHODS = frozenset(name for name in _TENSOR_OPERATORS.split() if hasattr(Tensor, name))
_ATTRIBUTES = ("shape", "dtype", "device", "T", "mT")
_DTYPES = {str(dtype): dtype for dtype in (torch.bool, torch.int32, torch.int64, torch.float32)}
_INPUTS = [{"node": number} for number in range(4)]


class GraphModel(nn.Module):
    """Runs a stored graph, and is as traceable as the module that it was made from.

    Nodes are numbered after the four inputs. `slots` may be assigned as `FieldEmbeddings.slots` is.
    """

    def __init__(self, graph: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.graph = graph
        self.slots = self._traced_slots = tuple(Slot(**slot) for slot in graph["slots"])
        self.layers = nn.ModuleList(self._layer(**layer) for layer in graph["layers"])
        self.constants = nn.ParameterList(
            nn.Parameter(tensors[f"constants.{number}"], requires_grad=False) for number in range(graph["constants"])
        )
        self.load_state_dict(tensors, assign=True)

    def _layer(self, kind: str, settings: dict[str, Any]) -> nn.Module:
        if kind != "FieldEmbeddings" and (kind not in _LAYERS or set(settings) - set(_LAYERS[kind].split())):
            raise InputError(f"the layer {kind} with {sorted(settings)} is not one that a ranker may hold")
        with torch.device("meta"):
            return (
                FieldEmbeddings(self.slots, **settings) if kind == "FieldEmbeddings" else getattr(nn, kind)(**settings)
            )

    def forward(self, user_ids: Tensor, user_numbers: Tensor, ad_ids: Tensor, ad_numbers: Tensor) -> Tensor:
        inputs = (user_ids, user_numbers, ad_ids, ad_numbers)
        values: dict[int, Any] = {}

        def resolve(value: Any) -> Any:
            match value:
                case list():
                    return [resolve(item) for item in value]
                case {"node": number}:
                    if number not in values:  # an input that the graph takes apart by itself
                        values[number] = regroup(inputs, self.slots, self._traced_slots, number)
                    return values[number]
                case {"tuple": items}:
                    return tuple(resolve(items))
                case {"slice": bounds}:
                    return slice(*resolve(bounds))
                case {"dtype": name}:
                    return _DTYPES[name]
                case {"float": text}:
                    return float(text)
                case {"ellipsis": _}:
                    return ...
            return value

        for number, node in enumerate(self.graph["nodes"], 4):
            options = {key: resolve(value) for key, value in node["options"].items()}
            arguments = resolve(node["arguments"])
            match node["kind"], node["target"]:
                case "fields", layer:
                    values[number] = self.layers[layer](*inputs)
                case "layer", layer:
                    values[number] = self.layers[layer](*arguments, **options)
                case "constant", constant:
                    values[number] = self.constants[constant]
                case "function", name if name in _FUNCTIONS:
                    values[number] = _FUNCTIONS[name](*arguments, **options)
                case "method", name if name in _METHODS:
                    values[number] = getattr(arguments[0], name)(*arguments[1:], **options)
                case "attribute", name if name in _ATTRIBUTES:
                    values[number] = getattr(arguments[0], name)
                case kind, name:
                    raise InputError(f"the {kind} {name!r} is not one that a ranker may use")
        return resolve(self.graph["output"])


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module) is FieldEmbeddings or super().is_leaf_module(module, name)


def record_graph(module: nn.Module, slots: Sequence[Slot]) -> GraphModel:
    """Trace a module in evaluation mode. Whatever cannot be stored is refused by name."""
    name = type(module).__name__
    try:
        traced = fx.GraphModule(module, _Tracer().trace(module))
    except Exception as error:  # the user's code may raise anything when it is given proxies
        raise InputError(f"torch.fx cannot trace {name}: {error}") from error
    *steps, output = traced.graph.nodes
    if sum(node.op == "placeholder" for node in steps) != 4:
        raise InputError(f"{name}.forward must take user_ids, user_numbers, ad_ids and ad_numbers, and nothing else")
    numbers = {node: number for number, node in enumerate(steps)}
    functions = {function: key for key, function in _FUNCTIONS.items()}
    layers: dict[str, int] = {}
    constants: dict[str, int] = {}
    nodes = []
    for node in steps[4:]:
        kind, target, arguments = node.op, node.target, _as_json(list(node.args), numbers)
        if kind == "call_module":
            kind = "fields" if isinstance(traced.get_submodule(target), FieldEmbeddings) else "layer"
            if kind == "fields" and (arguments != _INPUTS or traced.get_submodule(target).slots != tuple(slots)):
                raise InputError(f"{name}.{target} must be built from all the slots, and given the inputs in order")
            target, arguments = layers.setdefault(target, len(layers)), [] if kind == "fields" else arguments
        elif kind == "get_attr":
            kind, target = "constant", constants.setdefault(target, len(constants))
        elif kind == "call_method" and target in _METHODS:
            kind = "method"
        elif target is getattr and node.args[1] in _ATTRIBUTES:
            kind, target, arguments = "attribute", node.args[1], arguments[:1]
        elif target in functions:
            kind, target = "function", functions[target]
        else:
            raise InputError(f"{name} uses {getattr(target, '__name__', target)}, which a ranker cannot store")
        options = {key: _as_json(value, numbers) for key, value in node.kwargs.items()}
        nodes.append({"kind": kind, "target": target, "arguments": arguments, "options": options})

    tensors = {f"constants.{number}": operator.attrgetter(path)(traced) for path, number in constants.items()}
    for path, number in layers.items():
        tensors |= traced.get_submodule(path).state_dict(prefix=f"layers.{number}.")
    graph = {
        "slots": [asdict(slot) for slot in slots],
        "layers": [_describe(traced.get_submodule(path), f"{name}.{path}") for path in layers],
        "constants": len(constants),
        "nodes": nodes,
        "output": _as_json(output.args[0], numbers),
    }
    try:
        return GraphModel(graph, {key: tensor.detach().clone() for key, tensor in tensors.items()}).eval()
    except RuntimeError as error:
        raise InputError(f"{name} has a layer with a setting that a ranker cannot store: {error}") from error


def _describe(layer: nn.Module, path: str) -> dict[str, Any]:
    kind = type(layer).__name__
    if isinstance(layer, FieldEmbeddings):
        return {"kind": kind, "settings": {"dim": layer.dim, "summed": layer.summed}}
    if kind not in _LAYERS:
        raise InputError(f"{path} is a {kind}, which a ranker cannot store; it stores {', '.join(_LAYERS)}")
    settings = {key: getattr(layer, key) for key in _LAYERS[kind].split()}
    return {"kind": kind, "settings": settings | ({"bias": layer.bias is not None} if "bias" in settings else {})}


def _as_json(value: Any, numbers: Mapping[fx.Node, int]) -> Any:
    match value:
        case fx.Node():
            return {"node": numbers[value]}
        case list():
            return [_as_json(item, numbers) for item in value]
        case tuple():
            return {"tuple": _as_json(list(value), numbers)}
        case slice():
            return {"slice": _as_json([value.start, value.stop, value.step], numbers)}
        case torch.dtype() if str(value) in _DTYPES:
            return {"dtype": str(value)}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
    if value is ...:
        return {"ellipsis": True}
    raise InputError(f"a ranker cannot store the argument {value!r}")
