"""A process that speaks HTTP, and hands its queries to the engine. It imports neither PyTorch nor Numba."""
