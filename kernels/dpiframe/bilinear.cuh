// y[o, d] = sum over m of narrow[m, d] * (sum over h of weight[o, h, m] * wide[h, d]), for each row of the batch.
//
// A position is one d of one row. A warp takes 64 positions and 32 outputs, and never waits for another. For each 16
// inputs of `wide`, which it scales and splits into halves once, it goes through every m. `bilinear.py` lays the
// weights out in that order, so that a thread reads its part of a tile as 16 bytes.

DEVICE void split_halves(float x, float y, unsigned& high, unsigned& low) {
  const unsigned short first = half_bits(x), second = half_bits(y);
  high = first | (unsigned)second << 16;
  low = half_bits(x - half_value(first)) | (unsigned)half_bits(y - half_value(second)) << 16;
}

// A block has ROWS rows of the batch, which has `rows`.
template <bool EXACT, int ROWS, int POSITIONS, int WIDE, int NARROW, int OUTPUTS>
DEVICE void bilinear(i64 rows, const float* wide, const float* narrow, const float4* weights, float* result) {
  constexpr int DOWN = 4, ACROSS = 4, STEPS = (WIDE + 15) / 16;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, own = lane % 4 * 2;
  const i64 first_row = (i64)blockIdx.x * ROWS;
  const int count = (rows - first_row < ROWS ? rows - first_row : ROWS) * POSITIONS;
  if (warp * 64 >= count) return;
  wide += first_row * WIDE * POSITIONS;
  narrow += first_row * NARROW * POSITIONS;
  result += first_row * OUTPUTS * POSITIONS;
  // Where the thread's position p starts in a matrix of so many channels. Positions past the last repeat it.
  const auto start = [&](int p, int channels) {
    const int position = warp * 64 + 8 * p + g < count ? warp * 64 + 8 * p + g : count - 1;
    return position / POSITIONS * channels * POSITIONS + position % POSITIONS;
  };

  // The factors are [m, g, p], and take over the power of two that `wide` is divided by.
  float* factors = (float*)local_memory + warp * NARROW * 64 + g * 8;
  Vec<float, 2 * DOWN> scale = {};
  _Pragma("unroll 4") for (int h = lane % 4; h < WIDE; h += 4)
    UNROLLED(p, 2 * DOWN) scale.at[p] = larger(scale.at[p], fabsf(wide[start(p, WIDE) + h * POSITIONS]));
  const auto unit = op_unit(across_warp<false, 1, 4>(scale));
  scale = op_invert(unit);
  _Pragma("unroll 2") for (int m = lane % 4; m < NARROW; m += 4)
    UNROLLED(p, 2 * DOWN) factors[m * 64 + p] = narrow[start(p, NARROW) + m * POSITIONS] * unit.at[p];
  __syncwarp();

  weights += (i64)blockIdx.y * STEPS * NARROW * ACROSS * 32 + lane;
  float sums[DOWN][ACROSS][4] = {};
  float4 next[ACROSS];
  UNROLLED(j, ACROSS) next[j] = __ldg(weights + j * 32);
  _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step) {
    Fragment<4> left[DOWN];
    UNROLLED(p, 2 * DOWN) UNROLLED(part, 2) {
      float x[2];
      UNROLLED(n, 2) {
        const int h = step * 16 + part * 8 + own + n;
        x[n] = WIDE % 16 == 0 || h < WIDE ? wide[start(p, WIDE) + h * POSITIONS] * scale.at[p] : 0;
      }
      split_halves(x[0], x[1], left[p / 2].high[2 * part + p % 2], left[p / 2].low[2 * part + p % 2]);
    }
    _Pragma("unroll 2") for (int m = 0; m < NARROW; ++m) {
      Fragment<2> right[ACROSS];
      memcpy(right, next, sizeof next);
      weights += ACROSS * 32;  // at the very end, into a spare tile
      UNROLLED(j, ACROSS) next[j] = __ldg(weights + j * 32);
      const auto factor = load<float, 2 * DOWN, true>(factors + m * 64);
      UNROLLED(j, ACROSS) UNROLLED(i, DOWN) {
        float part[4] = {};
        if (EXACT) multiply_halves(part, left[i].low, right[j].high);
        if (EXACT) multiply_halves(part, left[i].high, right[j].low);
        multiply_halves(part, left[i].high, right[j].high);
        UNROLLED(n, 4) sums[i][j][n] += factor.at[2 * i + n / 2] * part[n];
      }
    }
  }
  UNROLLED(p, 2 * DOWN) UNROLLED(j, ACROSS) UNROLLED(n, 2) {
    const int output = (blockIdx.y * ACROSS + j) * 8 + own + n;
    if (warp * 64 + 8 * p + g < count && output < OUTPUTS) {
      result[start(p, OUTPUTS) + output * POSITIONS] = sums[p / 2][j][p % 2 * 2 + n];
    }
  }
}
