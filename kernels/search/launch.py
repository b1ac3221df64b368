"""The sizes in which the search kernels are launched."""

THREADS = 256


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
