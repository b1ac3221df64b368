"""How every benchmark times a call."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from kernels.device import synchronize

_LONGEST_BLOCK = 50


def median_seconds(
    calls: Mapping[str, Callable[[int], object]], device: torch.device, *, repeats: int = 30, warmup: int = 3
) -> dict[str, float]:
    """The median time of each call and the wait for its result.

    A call receives a counter, with which it rotates through its inputs. The calls take turns in blocks, so that a
    slow spell of the machine falls on all of them.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    block = max(1, min(_LONGEST_BLOCK, repeats // 3))
    for first in range(0, repeats, block):
        for name, call in calls.items():
            for step in range(warmup if first == 0 else 1):
                call(repeats + step)
            for step in range(first, min(first + block, repeats)):
                synchronize(device)
                started = time.perf_counter()
                call(step)
                synchronize(device)
                samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in samples.items()}
