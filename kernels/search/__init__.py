"""Top-k search by inner product plus HitMatch. Each `.cu` file has its Numba twin in the `.py` file of the same name."""
