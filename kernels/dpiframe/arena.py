"""Local memory for a step that multiplies matrices. It holds whole layers, so a value gives way once it is dead."""

from collections.abc import Mapping, Sequence

from kernels.dpiframe.graph import Node

ARENA_BYTES = 80 * 1024  # every GPU from compute capability 8.0 on allows a block 99 KiB
_ALIGNMENT = 64


def place(
    nodes: Sequence[Node], readers: Mapping[Node, Sequence[Node]], sizes: Mapping[Node, int], stored: set[Node]
) -> dict[Node, int]:
    """The first byte of each node in `sizes` that fits. A step computes `nodes` in order.

    A node that is neither in `sizes` nor `stored` is computed where it is read, which prolongs its sources' lives.
    """
    turn = {node: number for number, node in enumerate(nodes)}
    last_read: dict[Node, int] = {}
    for node in reversed(nodes):
        inside = [reader for reader in readers[node] if reader in turn]
        reads = [turn[reader] if reader in sizes or reader in stored else last_read[reader] for reader in inside]
        last_read[node] = max(reads, default=turn[node])
    starts: dict[Node, int] = {}
    for node in sorted(sizes, key=lambda node: (-sizes[node], turn[node])):
        start = 0
        alive = [other for other in starts if turn[other] <= last_read[node] and turn[node] <= last_read[other]]
        for other in sorted(alive, key=starts.__getitem__):
            if start + sizes[node] > starts[other]:
                start = max(start, starts[other] + sizes[other] + -sizes[other] % _ALIGNMENT)
        if start + sizes[node] <= ARENA_BYTES:
            starts[node] = start
    return starts
