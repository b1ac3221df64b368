"""The sizes in which the mask kernels are launched."""

BLOCK = (256,)
WORDS_A_WARP = 8


def grid(work: int, a_warp: int) -> tuple[int]:
    """Enough blocks for each warp to take `a_warp` pieces of the work."""
    return (-(-work // (a_warp * BLOCK[0] // 32)),)
