// Stands in for tensor_cores.cuh: the warp's threads publish their operands, and each works out its own four sums.

static struct { unsigned left[4], right[2]; } fragments[256];

// `value(word, n)` is the nth of the PER_WORD numbers in a register.
template <int PER_WORD, class Value>
DEVICE void multiply_fragments(float (&sums)[4], const unsigned (&left)[4], const unsigned (&right)[2], Value value) {
  memcpy(fragments[current].left, left, sizeof left);
  memcpy(fragments[current].right, right, sizeof right);
  __syncwarp();
  const auto* warp = fragments + current / 32 * 32;
  for (int n = 0; n < 4; ++n) {
    const int row = current % 32 / 4, column = current % 4 * 2 + n % 2;
    double sum = sums[n];
    for (int word = 0; word < 8; ++word)
      for (int k = 0; k < PER_WORD; ++k)
        sum += (double)value(warp[4 * row + word % 4].left[word / 4 * 2 + n / 2], k) * value(warp[4 * column + word % 4].right[word / 4], k);
    sums[n] = sum;
  }
  __syncwarp();
}

DEVICE void multiply_tf32(float (&sums)[4], const unsigned (&left)[4], const unsigned (&right)[2]) {
  multiply_fragments<1>(sums, left, right, [](unsigned word, int) { return __int_as_float(word & 0xffffe000); });
}

DEVICE void multiply_halves(float (&sums)[4], const unsigned (&left)[4], const unsigned (&right)[2]) {
  multiply_fragments<2>(sums, left, right, [](unsigned word, int n) { return half_value(word >> 16 * n); });
}

DEVICE float two_to_the(float x) { return exp2f(x); }
