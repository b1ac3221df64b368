// Matrix products and attention within a row, on tensor cores. The row's warps share out the tiles.
//
// With EXACT, each number is split into two TF32 parts, and three of their four products are added. TF32 has float's
// range, so nothing is scaled. A thread takes the inputs 2t and 2t + 1 of both operands, which it reads as one pair.

#define UNROLLED(counter, count) _Pragma("unroll") for (int counter = 0; counter < (count); ++counter)

// As `View` in routines.py. Rows past the last repeat it. Inputs past the last are zero, and are not written.
template <class Cell, int BATCH_, int ROWS_, int INPUTS_, int PER_BATCH, int PER_ROW, int PER_INPUT, int PER_STEP, bool PAIRED>
struct Matrix {
  static constexpr int BATCH = BATCH_, ROWS = ROWS_, INPUTS = INPUTS_;
  Cell* cells;
};
struct Absent {};

#define MATRIX_TEMPLATE template <class Cell, int B, int R, int K, int PER_BATCH, int PER_ROW, int PER_INPUT, int PER_STEP, bool PAIRED>
#define MATRIX Matrix<Cell, B, R, K, PER_BATCH, PER_ROW, PER_INPUT, PER_STEP, PAIRED>

// The thread's two of the eight inputs of a step.
MATRIX_TEMPLATE DEVICE Vec<float, 2> read_pair(MATRIX matrix, int b, int row, int step) {
  const int own = threadIdx.x % 4 * 2;
  const Cell* cells = matrix.cells + b * PER_BATCH + (row < R ? row : R - 1) * PER_ROW + step * PER_STEP + own * PER_INPUT;
  const bool whole = step * 8 + 8 <= K;
  Vec<float, 2> pair = {};
  if (PAIRED && (whole || step * 8 + own + 1 < K)) pair = load<float, 2, true>(cells);
  else UNROLLED(n, 2) if (whole || step * 8 + own + n < K) convert(pair.at[n], cells[n * PER_INPUT]);
  return pair;
}
DEVICE Vec<float, 2> read_pair(Absent, int, int, int) { return {}; }

MATRIX_TEMPLATE DEVICE void write_pair(MATRIX matrix, int b, int row, int step, Vec<float, 2> pair) {
  const int own = threadIdx.x % 4 * 2;
  if (row >= R) return;
  Cell* cells = matrix.cells + b * PER_BATCH + row * PER_ROW + step * PER_STEP + own * PER_INPUT;
  if (PAIRED && step * 8 + own + 1 < K) store<true>(cells, pair);
  else UNROLLED(n, 2) if (step * 8 + own + n < K) cells[n * PER_INPUT] = pair.at[n];
}

template <int N> struct Fragment { unsigned high[N], low[N]; };

// Rounding may turn a NaN into zero. With EXACT, the low part still carries it.
template <bool EXACT> DEVICE void split_tf32(float x, unsigned& high, unsigned& low) {
  high = (unsigned)__float_as_int(x) + 0x1000 & 0xffffe000;
  low = __float_as_int(x - __int_as_float(high));
  if (!EXACT && x != x) high = 0x7fc00000;
}

template <bool EXACT> DEVICE Fragment<4> left_fragment(Vec<float, 2> upper, Vec<float, 2> lower) {
  Fragment<4> left;
  UNROLLED(n, 2) {
    split_tf32<EXACT>(upper.at[n], left.high[2 * n], left.low[2 * n]);
    split_tf32<EXACT>(lower.at[n], left.high[2 * n + 1], left.low[2 * n + 1]);
  }
  return left;
}

template <bool EXACT> DEVICE Fragment<2> right_fragment(Vec<float, 2> pair) {
  Fragment<2> right;
  UNROLLED(n, 2) split_tf32<EXACT>(pair.at[n], right.high[n], right.low[n]);
  return right;
}

// Tensor cores round their sums down, so each exact step starts from zero, and is added outside them.
template <bool EXACT> DEVICE void accumulate(float (&sums)[4], const Fragment<4>& left, const Fragment<2>& right) {
  if constexpr (EXACT) {
    float step[4] = {};
    multiply_tf32(step, left.low, right.high);
    multiply_tf32(step, left.high, right.low);
    multiply_tf32(step, left.high, right.high);
    UNROLLED(n, 4) sums[n] += step[n];
  } else {
    multiply_tf32(sums, left.high, right.high);
  }
}

// A warp takes DOWN x ACROSS tiles at a time.
template <bool EXACT, int WARPS, int DOWN, int ACROSS, bool RELU, class Left, class Right, class Bias, class Result>
DEVICE void matmul(Left left, Right right, Bias bias, Result result) {
  constexpr int BANDS = (Left::ROWS + 16 * DOWN - 1) / (16 * DOWN), PANELS = (Right::ROWS + 8 * ACROSS - 1) / (8 * ACROSS);
  const int g = threadIdx.x % 32 / 4;
  _Pragma("unroll 1") for (int task = threadIdx.x / 32; task < Left::BATCH * BANDS * PANELS; task += WARPS) {
    const int b = task / (BANDS * PANELS), top = task / PANELS % BANDS * 16 * DOWN + g, first = task % PANELS * ACROSS;
    float sums[DOWN][ACROSS][4] = {};
    _Pragma("unroll 4") for (int step = 0; step < (Left::INPUTS + 7) / 8; ++step) {
      Fragment<2> columns[ACROSS];
      UNROLLED(j, ACROSS) columns[j] = right_fragment<EXACT>(read_pair(right, b, (first + j) * 8 + g, step));
      UNROLLED(i, DOWN) {
        const int row = top + 16 * i;
        const auto rows = left_fragment<EXACT>(read_pair(left, b, row, step), read_pair(left, b, row + 8, step));
        UNROLLED(j, ACROSS) accumulate<EXACT>(sums[i][j], rows, columns[j]);
      }
    }
    UNROLLED(j, ACROSS) UNROLLED(i, DOWN) UNROLLED(r, 2) {
      const int row = top + 16 * i + 8 * r;
      auto y = op_add(Vec<float, 2>{{sums[i][j][2 * r], sums[i][j][2 * r + 1]}}, read_pair(bias, b, row, first + j));
      if (RELU) y = op_max(y, Vec<float, 2>{});
      write_pair(result, b, row, first + j, y);
    }
  }
}

// As `Attention` in attention.py. A warp takes 16 queries of a head, and its keys TILES * 8 at a time. Scores stay in
// registers: what was summed so far is rescaled when a larger one comes.
template <bool EXACT, int WARPS, int TILES, bool MASKED, bool MASKED_BY, bool SAFE,
          class Queries, class Keys, class Values, class Bias, class Mask, class Result>
DEVICE void attention(float scale, float fill, Queries q, Keys k, Values v, Bias bias, Mask mask, Result result) {
  constexpr int BANDS = (Queries::ROWS + 15) / 16, KEYS = Keys::ROWS, WIDE = (Values::ROWS + 7) / 8;
  constexpr float LOG2_E = 1.4426950408889634f;
  const float none = __int_as_float(0xff800000);
  const int g = threadIdx.x % 32 / 4, own = threadIdx.x % 4 * 2;
  _Pragma("unroll 1") for (int task = threadIdx.x / 32; task < Queries::BATCH * BANDS; task += WARPS) {
    const int b = task / BANDS, row = task % BANDS * 16 + g;
    float sums[WIDE][4] = {};
    Vec<float, 2> top = splat<float, 2>(none), total = {};  // of the thread's two rows
    _Pragma("unroll 1") for (int first = 0; first * 8 < KEYS; first += TILES) {
      float scores[TILES][4] = {};
      _Pragma("unroll 4") for (int step = 0; step < (Queries::INPUTS + 7) / 8; ++step) {
        const auto rows = left_fragment<EXACT>(read_pair(q, b, row, step), read_pair(q, b, row + 8, step));
        UNROLLED(j, TILES) {
          accumulate<EXACT>(scores[j], rows, right_fragment<EXACT>(read_pair(k, b, (first + j) * 8 + g, step)));
        }
      }
      const auto old_top = top;
      UNROLLED(j, TILES) UNROLLED(r, 2) {
        const auto added = read_pair(bias, b, row + 8 * r, first + j), truth = read_pair(mask, b, row + 8 * r, first + j);
        UNROLLED(n, 2) {
          float& score = scores[j][2 * r + n];
          score = score * scale + added.at[n];
          if (MASKED && (truth.at[n] != 0) == MASKED_BY) score = fill;
          if ((first + j) * 8 + 8 > KEYS && (first + j) * 8 + own + n >= KEYS) score = none;
          top.at[r] = larger(top.at[r], score);
        }
      }
      top = across_warp<false, 1, 4>(top);
      UNROLLED(r, 2) {
        const float shift = top.at[r] == none ? 0 : top.at[r];
        if (TILES * 8 < KEYS) {
          const float kept = two_to_the((old_top.at[r] - shift) * LOG2_E);
          total.at[r] *= kept;
          UNROLLED(w, WIDE) UNROLLED(n, 2) sums[w][2 * r + n] *= kept;
        }
        UNROLLED(j, TILES) UNROLLED(n, 2) {
          float& score = scores[j][2 * r + n];
          score = two_to_the((score - shift) * LOG2_E);
          total.at[r] += score;
        }
      }
      UNROLLED(j, TILES) {
        const auto weights = left_fragment<EXACT>({{scores[j][0], scores[j][1]}}, {{scores[j][2], scores[j][3]}});
        UNROLLED(w, WIDE) accumulate<EXACT>(sums[w], weights, right_fragment<EXACT>(read_pair(v, b, w * 8 + g, first + j)));
      }
    }
    total = across_warp<true, 1, 4>(total);
    UNROLLED(r, 2) {
      const float share = SAFE && total.at[r] == 0 ? 0 : 1 / total.at[r];
      UNROLLED(w, WIDE) write_pair(result, b, row + 8 * r, w, {{sums[w][2 * r] * share, sums[w][2 * r + 1] * share}});
    }
  }
}
