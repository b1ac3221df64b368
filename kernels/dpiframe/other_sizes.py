"""Whether a model's Python does at other batch sizes what it did at the probes'.

`len(x) // 8` is 0 at both probes, and a branch may be taken at neither. So a model that reads the batch size also runs
on one row and on many. Its calls are compared, and not their operators, which PyTorch itself picks by size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernels.dpiframe.fallback import Shape
from kernels.dpiframe.inputs import probe
from kernels.dpiframe.trace import PROBE_ROWS, OperatorMode, UnsupportedError, leaves_of

MANY_ROWS = 2_048  # past the usual thresholds, and a multiple of the sizes that code pads to


def differs_for_one_row(forward: Callable[..., Any], examples: Sequence[Tensor], shapes: Sequence[Shape]) -> bool:
    """Raises `UnsupportedError` if it differs for many."""

    def run(calls: _Calls, rows: int) -> _Calls:
        inputs = [probe(x, shape, rows) for x, shape in zip(examples, shapes, strict=True)]
        with calls, _Constants(calls):
            forward(*inputs)
        return calls

    first, second = (run(_Calls(), rows) for rows in PROBE_ROWS)

    def differs(rows: int) -> bool:
        firsts, seconds = iter(first.made), iter(second.made)
        calls = _Calls(lambda call: _is_foreseen(next(firsts, None), next(seconds, None), call, rows))
        try:
            return len(run(calls, rows).made) != len(first.made)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the model itself then says what is wrong with such a batch
            return True

    if first.read == second.read:
        return False
    if differs(MANY_ROWS):
        raise UnsupportedError("its Python computes with the batch size, or takes another path for many rows")
    return differs(1)


class _Calls(TorchFunctionMode):
    """A call that is not foreseen is not made, since a bad index would leave a GPU unusable."""

    def __init__(self, is_foreseen: Callable[[Any], bool] = lambda _: True) -> None:
        super().__init__()
        self._is_foreseen = is_foreseen
        self.made: list[Any] = []
        self.read: list[str] = []  # the results that are no tensors, such as shapes

    def note(self, func: Any, *arguments: Any) -> None:
        self.made.append([str(func), _plain(arguments)])
        if not self._is_foreseen(self.made[-1]):
            raise UnsupportedError(f"{func} was not foreseen")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note(func, args, kwargs)
        result = func(*args, **kwargs or {})
        self.read += [repr(leaf) for leaf in leaves_of(result) if not isinstance(leaf, Tensor)]
        return result


class _Constants(OperatorMode):
    """Notes the values of tensors that Python makes, since `from_numpy` and `LongTensor` pass no other hook."""

    def __init__(self, calls: _Calls) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:
            self._calls.note(func, args[0].tolist())
        return func(*args, **kwargs or {})


def _plain(value: Any) -> Any:
    """As nested lists of numbers and text. Anything else, such as a tensor, is None."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, slice):
        return _plain((value.start, value.stop, value.step))
    if isinstance(value, dict | list | tuple | range):
        return [*map(_plain, value.items() if isinstance(value, dict) else value)]
    return value if isinstance(value, int | float | str) else None


def _is_foreseen(first: Any, second: Any, found: Any, rows: int) -> bool:
    """From the probes' values. Where those differ in any other way, the trace has shown that no output needs them."""
    small, large = PROBE_ROWS
    if isinstance(first, list) and isinstance(second, list):
        if not isinstance(found, list):
            return False
        if len(first) == len(second):
            trios = zip(first, second, found, strict=False)
            return len(found) == len(first) and all(_is_foreseen(*trio, rows) for trio in trios)
        first, second, found = map(leaves_of, (first, second, found))
        width = (len(second) - len(first)) // (large - small)
        starts_alike = found[:width] == second[:width] and _steps(found, width) <= _steps(second, width)
        return starts_alike and _is_foreseen(len(first), len(second), len(found), rows)
    if type(first) is type(second) is int:
        per_row, rest = divmod(second - first, large - small)
        return bool(rest) or found == first + per_row * (rows - small)
    return repr(first) != repr(second) or repr(found) == repr(first)


def _steps(values: list[Any], width: int) -> set[Any]:
    """From each row's values to the next row's, in a list that grows with the batch."""
    pairs = zip(values, values[width:], strict=False)
    return {b - a if type(a) is type(b) is int else repr(a) == repr(b) for a, b in pairs}
