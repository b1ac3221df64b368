"""The executor beside its peers. Times are in microseconds, and a column that starts with x is the peer's over ours."""

import os
import time
from itertools import product
from unittest import mock

import torch

from benchmarks.ctr import peers
from benchmarks.ctr.cases import BATCH, CORNERS, GRID, TABLES, Case, spread_out
from benchmarks.ctr.harness import Harness, Measure, Row, busy_microseconds, checked_error, microseconds, with_means
from benchmarks.report import publish
from kernels import dpiframe
from towers.ctr import MODELS, Slot, example_inputs

_LIMITS = {"float32": 5e-6, "half": 1e-2}
_ADS, _USERS = 1000, (1, 4, 8, 32, 128)
# Criteo's 39 tables, of which 20 are the user's, and one of those a history of 50.
_USER_SLOTS = [Slot(size, 50 if field == 15 else 1, ad=field >= 20) for field, size in enumerate(TABLES["criteo"])]


def grid(harness: Harness) -> None:
    publish("ctr", with_means(harness.run(_grid_case, GRID)), harness.device)


def _grid_case(case: Case, device: torch.device) -> Measure:
    model, inputs = case.build(device), case.inputs(device)
    ours = {precision: dpiframe.compile(model, inputs[0], precision) for precision in _precisions(device)}
    errors = {f"{p} error": checked_error(fast(*inputs[0]), model(*inputs[0]), _LIMITS[p]) for p, fast in ours.items()}
    fields = model.get_submodule("embeddings")
    lookup = dpiframe.compile(fields, inputs[0])
    checked_error(lookup(*inputs[0]), fields(*inputs[0]), 0)

    def measure() -> list[Row]:
        times = microseconds({"eager": model, **ours, "eager lookup": fields, "lookup": lookup}, inputs, 45)
        ratios = {f"x {precision}": times["eager"] / times[precision] for precision in ours}
        return [{"case": str(case), **times, **ratios, "x lookup": times["eager lookup"] / times["lookup"], **errors}]

    return measure


def _precisions(device: torch.device) -> list[str]:
    return list(_LIMITS) if device.type == "cuda" else ["float32"]


def compiled(harness: Harness) -> None:
    if harness.device.type == "cpu":
        publish("ctr-onnxruntime", with_means(harness.run(_onnx_case, CORNERS)), harness.device)
        return
    rows = harness.run(_compiled_case, list(product(_LIMITS, CORNERS)))
    for number, precision in enumerate(_LIMITS):
        part = rows[number * len(CORNERS) : (number + 1) * len(CORNERS)]
        publish(f"ctr-compiled-{precision}", with_means(part), harness.device)


def _compiled_case(item: tuple[str, Case], device: torch.device) -> Measure:
    precision, case = item
    model, inputs = case.build(device), case.inputs(device)
    calls: dict[str, peers.Call] = {
        "torch.compile": peers.torch_compiled(model, inputs[0], one_table=True, half=precision == "half"),
        "dpiframe": dpiframe.compile(model, inputs[0], precision),
    }
    expected = model(*inputs[1])
    errors = {
        f"{name} error": checked_error(call(*inputs[1]), expected, _LIMITS[precision]) for name, call in calls.items()
    }
    if precision == "float32":
        calls["with TF32"] = peers.torch_compiled(model, inputs[0], one_table=True, half=False, tf32=True)
        errors["with TF32 error"] = checked_error(calls["with TF32"](*inputs[1]), expected, _LIMITS["half"])

    def measure() -> list[Row]:
        times = microseconds(calls, inputs, 1000)
        ratios = {f"x {peer}": times[peer] / times["dpiframe"] for peer in times if peer != "dpiframe"}
        return [{"case": str(case), **times, **ratios, **errors}]

    return measure


def forms(harness: Harness) -> None:
    """Apart from `compiled`, since `torch.compile` takes up to a minute on each case with a table for each field."""
    publish("ctr-forms", with_means(harness.run(_forms_case, list(product(_LIMITS, CORNERS)))), harness.device)


def _forms_case(item: tuple[str, Case], device: torch.device) -> Measure:
    precision, case = item
    model, inputs = case.build(device), case.inputs(device)
    calls = {
        name: peers.torch_compiled(model, inputs[0], one_table=name == "one table", half=precision == "half")
        for name in ("table a field", "one table")
    }
    for call in calls.values():
        checked_error(call(*inputs[1]), model(*inputs[1]), _LIMITS[precision])

    def measure() -> list[Row]:
        times = microseconds(calls, inputs, 300)
        return [{"case": f"{case} {precision}", **times, "x": times["table a field"] / times["one table"]}]

    return measure


def _onnx_case(case: Case, device: torch.device) -> Measure:
    model, inputs = case.build(device), case.inputs(device)
    calls: dict[str, peers.Call] = {
        "eager": model,
        "table a field": peers.onnx_runtime(model, inputs[0]),
        "one table": peers.onnx_runtime(peers.with_one_table(model), inputs[0]),
        "dpiframe": dpiframe.compile(model, inputs[0]),
    }
    for call in calls.values():
        checked_error(call(*inputs[1]), model(*inputs[1]))

    def measure() -> list[Row]:
        times = microseconds(calls, inputs)
        ratio = min(times["table a field"], times["one table"]) / times["dpiframe"]
        return [{"case": str(case), **times, "x faster form": ratio}]

    return measure


def shared(harness: Harness) -> None:
    publish("ctr-shared", with_means(harness.run(_shared_case, list(MODELS))), harness.device)


def _shared_case(name: str, device: torch.device) -> Measure:
    torch.manual_seed(0)
    with device:
        model = spread_out(MODELS[name](_USER_SLOTS, dim=16, hidden=(512,) * 3))
    drawn = [[x.to(device) for x in example_inputs(_USER_SLOTS, _ADS, seed=seed)] for seed in range(8)]
    once = [(ids[:1], numbers[:1], *ads) for ids, numbers, *ads in drawn]
    repeated = [(ids.repeat(_ADS, 1), numbers.repeat(_ADS, 1), *ads) for ids, numbers, *ads in once]
    plain = dpiframe.compile(model, repeated[0])
    sharing = dpiframe.compile(model, once[0], shared=("user_ids", "user_numbers"))
    for answer in (plain(*repeated[0]), sharing(*once[0])):
        checked_error(answer, model(*repeated[0]))

    def measure() -> list[Row]:
        times = microseconds({"eager": model, "repeated": plain}, repeated) | microseconds({"shared": sharing}, once)
        gains = {f"x {peer}": times[peer] / times["shared"] for peer in ("eager", "repeated")}
        return [{"model": name, **times, **gains}]

    return measure


def users(harness: Harness) -> None:
    publish("ctr-users", harness.run(_users_case, _precisions(harness.device)), harness.device)


def _users_case(precision: str, device: torch.device) -> Measure:
    """The DCNv2 of `shared`, with each user repeated beside their 1,000 ads, as the server calls it on a GPU."""
    torch.manual_seed(0)
    with device:
        model = spread_out(MODELS["dcnv2"](_USER_SLOTS, dim=16, hidden=(512,) * 3))
    ids, numbers, *ads = (x.to(device) for x in example_inputs(_USER_SLOTS, _USERS[-1] * _ADS))
    rows = (*(x[: _USERS[-1]].repeat_interleave(_ADS, 0) for x in (ids, numbers)), *ads)
    inputs = {count: tuple(x[: count * _ADS] for x in rows) for count in _USERS}
    fast = dpiframe.compile(model, inputs[1], precision)
    for given in inputs.values():
        checked_error(fast(*given), model(*given), _LIMITS[precision])

    def measure() -> list[Row]:
        calls: dict[str, peers.Call] = {"eager": model, "dpiframe": fast}
        return [
            {"precision": precision, "users": count, **microseconds(calls, [inputs[count]], 15)} for count in _USERS
        ]

    return measure


def batches(harness: Harness) -> None:
    cases = [Case(model, "criteo", 16, 512) for model in ("dcnv2", "deepfm")]
    publish("ctr-batches", harness.run(_batches_case, cases), harness.device)


def _batches_case(case: Case, device: torch.device) -> Measure:
    model = case.build(device)
    inputs = {rows: case.inputs(device, rows, 8) for rows in (1, 16, 128, 1024, BATCH, 4096, 16384)}
    ours = {precision: dpiframe.compile(model, inputs[1][0], precision) for precision in _precisions(device)}
    for (precision, fast), given in product(ours.items(), inputs.values()):
        checked_error(fast(*given[0]), model(*given[0]), _LIMITS[precision])

    def measure() -> list[Row]:
        table = []
        for rows, given in inputs.items():
            times = microseconds({"eager": model, **ours}, given, 30)
            table.append({"case": str(case), "batch": rows, **times, "x float32": times["eager"] / times["float32"]})
        for row, given in zip(table, inputs.values(), strict=True) if device.type == "cuda" else ():
            # Last, since a process launches more slowly once it has been profiled.
            row["eager busy"] = busy_microseconds(model, given[:3])
            row["float32 busy"] = busy_microseconds(ours["float32"], given)
        return table

    return measure


def cost(harness: Harness) -> None:
    """Each model in a new process, with the driver's cache of compiled code turned off."""
    cases = [case for case in CORNERS if case.dim == 32]
    with mock.patch.dict(os.environ, CUDA_CACHE_DISABLE="1"), Harness(harness.device, len(cases)) as fresh:
        publish("ctr-cost", fresh.run(_cost_case, cases), harness.device)


def _cost_case(case: Case, device: torch.device) -> Measure:
    model, (given,) = case.build(device), case.inputs(device, count=1)
    model(*given)
    weights = sum(weight.nbytes for weight in model.parameters()) / 2**20

    def measure() -> list[Row]:
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        fast = dpiframe.compile(model, given)
        fast.warm(BATCH)
        row = {"case": str(case), "seconds": time.perf_counter() - started, "weights MiB": weights}
        if device.type == "cuda":
            fast.warm(*range(1, BATCH))
            row |= {"peak MiB": torch.cuda.max_memory_reserved() / 2**20, "1.3 x weights + 256": 1.3 * weights + 256}
        return [row]

    return measure
