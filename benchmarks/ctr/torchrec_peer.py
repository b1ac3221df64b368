"""Beside TorchRec on a CPU: the lookup of one id a field, the lookup of ragged bags, and DLRM.

It needs `torchrec` and the `fbgemm-gpu-cpu` that was built for the installed PyTorch. Times are in microseconds.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.ctr import wide
from benchmarks.ctr.cases import BATCH, Case
from benchmarks.ctr.harness import Harness, Measure, Row, checked_error, side_by_side, with_means
from benchmarks.ctr.wide_models import DLRM, WIDTH
from benchmarks.report import publish
from kernels import dpiframe

_FORMS = ("plain", "fused", "inference")  # of its collection of tables; the last two run FBGEMM's kernels


class _Pooled(nn.Module):
    def __init__(self, bags: nn.ModuleList) -> None:
        super().__init__()
        self.bags = bags

    def forward(self, offsets: Tensor, ids: Sequence[Tensor]) -> Tensor:
        return torch.cat([bag(ids[k], offsets[k]) for k, bag in enumerate(self.bags)], 1)


def torchrec(harness: Harness) -> None:
    publish("ctr-torchrec", with_means(harness.run(_case, ["lookup", "bags", "DLRM"])), harness.device)


def _case(job: str, device: torch.device) -> Measure:
    """TorchRec is given its own input type, ready made."""
    inputs: Sequence[tuple[Any, ...]]
    peers: dict[str, Callable[..., Tensor]]
    if job == "lookup":
        case = Case("dcn", "criteo", WIDTH, 256)
        model, inputs = case.build(device).get_submodule("embeddings"), case.inputs(device)
        tables = list(model.parameters())
        theirs = [(_jagged(torch.arange(BATCH).expand(len(tables), -1), list(ids.long().T)),) for ids, *_ in inputs]
    else:
        model, inputs = wide.build("DLRM", device), wide.draw_inputs("DLRM", device)
        assert isinstance(model, DLRM)
        tables = list(model.bags.parameters())
        theirs = [(numbers, _jagged(offsets, ids)) for numbers, offsets, ids in inputs]
        if job == "bags":
            model, inputs, theirs = _Pooled(model.bags), [given[1:] for given in inputs], [x[1:] for x in theirs]
    if isinstance(model, DLRM):
        peers = {form: _dlrm(model, _collection(tables, form)) for form in _FORMS}
    else:
        peers = {form: partial(_look_up, _collection(tables, form)) for form in _FORMS}
    contestants: dict[str, Any] = {form: (peer, theirs) for form, peer in peers.items()}
    contestants["ours"] = (dpiframe.compile(model, inputs[0]), inputs)
    for call, given in contestants.values():
        checked_error(call(*given[1]).flatten(1), model(*inputs[1]).flatten(1))

    def measure() -> list[Row]:
        times = side_by_side(contestants, device, repeats=60)
        return [{"job": job, **times, "x fastest form": min(times[form] for form in _FORMS) / times["ours"]}]

    return measure


def _look_up(collection: nn.Module, features: Any) -> Tensor:
    return collection(features).values()


def _jagged(offsets: Tensor, ids: Sequence[Tensor]) -> Any:
    from torchrec import KeyedJaggedTensor

    lengths = offsets.diff(append=torch.tensor([[len(own)] for own in ids])).flatten()
    features = KeyedJaggedTensor([f"field{k}" for k in range(len(ids))], torch.cat(list(ids)), lengths=lengths)
    features.offsets()
    return features.sync()


def _collection(weights: Sequence[Tensor], form: str) -> nn.Module:
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, quant
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    tables = [
        EmbeddingBagConfig(len(weight), WIDTH, f"table{k}", feature_names=[f"field{k}"])
        for k, weight in enumerate(weights)
    ]
    cpu = torch.device("cpu")
    if form == "inference":  # left in float32
        raw = {table.name: (weight.view(torch.uint8), None) for table, weight in zip(tables, weights, strict=True)}
        return quant.EmbeddingBagCollection(tables, False, cpu, table_name_to_quantized_weights=raw).eval()
    if form == "fused":
        collection = FusedEmbeddingBagCollection(tables, torch.optim.SGD, {"lr": 0.0}, device=cpu)
    else:
        collection = EmbeddingBagCollection(tables, device=cpu)
    for table, weight in zip(tables, weights, strict=True):
        collection.state_dict()[f"embedding_bags.{table.name}.weight"].copy_(weight)
    return collection.eval()


def _dlrm(model: DLRM, collection: nn.Module) -> Callable[..., Tensor]:
    """TorchRec's own model, with our model's weights."""
    from torchrec.models import dlrm

    bottom, top = ([m for m in part.modules() if isinstance(m, nn.Linear)] for part in (model.bottom, model.top))
    widths = ([layer.out_features for layer in layers] for layers in (bottom, top))
    twin = dlrm.DLRM(collection, bottom[0].in_features, *widths).eval()
    own = [m for part in (twin.dense_arch, twin.over_arch) for m in part.modules() if isinstance(m, nn.Linear)]
    for layer, source in zip(own, [*bottom, *top], strict=True):
        layer.load_state_dict(source.state_dict())
    twin.inter_arch.triu_indices.copy_(model.pairs)
    return lambda numbers, features: twin(numbers, features).sigmoid()
