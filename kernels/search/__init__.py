"""Top-k search by inner product plus HitMatch. Each `.cu` file has a Numba twin of the same name."""
