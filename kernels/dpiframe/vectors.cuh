// The vocabulary of the generated kernels: short vectors of float or of 64-bit integers.

#include "hardware.cuh"

using i64 = long long;
struct half { unsigned short bits; };
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec { T at[N]; };
template <int N> struct Words { i64 at[N]; };
struct alignas(16) Table { const float* data; unsigned stride, length; };

#define LANES _Pragma("unroll") for (int n = 0; n < N; ++n)

template <class To, class From> DEVICE void convert(To& to, From from) { to = from; }
DEVICE void convert(float& to, half from) { to = half_value(from.bits); }
DEVICE void convert(half& to, float from) { to.bits = half_bits(from); }

template <class T, int N> DEVICE Vec<T, N> splat(T x) {
  Vec<T, N> v;
  LANES v.at[n] = x;
  return v;
}

template <class T, int N, class Cell> DEVICE Vec<T, N> load_one(const Cell* cell) {
  T x;
  convert(x, *cell);
  return splat<T, N>(x);
}

template <class T, int N, bool aligned, class Cell> DEVICE Vec<T, N> load(const Cell* cells) {
  Vec<Cell, N> raw;
  if (aligned) raw = *reinterpret_cast<const Vec<Cell, N>*>(cells);
  else LANES raw.at[n] = cells[n];
  Vec<T, N> v;
  LANES convert(v.at[n], raw.at[n]);
  return v;
}

// For what the kernel never writes, and which the compiler may therefore read early.
template <class T, int N, class Cell> DEVICE Vec<T, N> load_unchanging(const Cell* cells) {
  if constexpr (sizeof(Cell) * N % 16) return load<T, N, true>(cells);
  else {
    float4 raw[sizeof(Cell) * N / 16];
    _Pragma("unroll") for (int n = 0; n < sizeof raw / 16; ++n) raw[n] = __ldg(reinterpret_cast<const float4*>(cells) + n);
    Vec<Cell, N> v;
    memcpy(&v, raw, sizeof raw);
    return load<T, N, false>(v.at);
  }
}

template <bool aligned, class Cell, class T, int N> DEVICE void store(Cell* cells, Vec<T, N> v) {
  Vec<Cell, N> raw;
  LANES convert(raw.at[n], v.at[n]);
  if (aligned) *reinterpret_cast<Vec<Cell, N>*>(cells) = raw;
  else LANES cells[n] = raw.at[n];
}

// Writes [low, high, high], `part` cells apart, where v = high + low to 22 bits.
template <bool aligned, int N> DEVICE void store_split(half* cells, int part, Vec<float, N> v) {
  Vec<float, N> low;
  LANES low.at[n] = v.at[n] - half_value(half_bits(v.at[n]));
  store<aligned>(cells, low);
  store<aligned>(cells + part, v);
  store<aligned>(cells + 2 * part, v);
}

// A kernel cannot raise an error, so a bad id reads row 0 and gives NaN, which reaches that row's result.
template <int N, bool aligned> DEVICE Vec<float, N> lookup(const Table* entry, int column, Vec<i64, N> id) {
  const float4 raw = __ldg(reinterpret_cast<const float4*>(entry));
  Table table;
  memcpy(&table, &raw, sizeof table);
  const bool good = (unsigned long long)id.at[0] < table.length;
  const float* cells = table.data + (unsigned long long)(good ? (unsigned)id.at[0] : 0u) * table.stride + column;
  Vec<float, N> v;
  if constexpr (aligned && N == 4) *reinterpret_cast<float4*>(&v) = __ldg(reinterpret_cast<const float4*>(cells));
  else LANES v.at[n] = __ldg(cells + n);
  LANES v.at[n] = good ? v.at[n] : __int_as_float(0x7fc00000);
  return v;
}

DEVICE i64 larger(i64 a, i64 b) { return a > b ? a : b; }

#define UNARY(name, Result, expression) \
  template <class T, int N> DEVICE Vec<Result, N> op_##name(Vec<T, N> x) { \
    Vec<Result, N> v; \
    LANES { const T a = x.at[n]; v.at[n] = expression; } \
    return v; \
  }
#define BINARY(name, Result, expression) \
  template <class T, int N> DEVICE Vec<Result, N> op_##name(Vec<T, N> x, Vec<T, N> y) { \
    Vec<Result, N> v; \
    LANES { const T a = x.at[n], b = y.at[n]; v.at[n] = expression; } \
    return v; \
  }

UNARY(abs, float, fabsf(a))
UNARY(sqrt, float, sqrtf(a))
UNARY(exp, float, expf(a))
UNARY(expm1, float, expm1f(a))
UNARY(log, float, logf(a))
UNARY(log1p, float, log1pf(a))
UNARY(tanh, float, tanhf(a))
UNARY(erf, float, erff(a))
UNARY(float, float, (float)a)
UNARY(wrap, i64, (int)a)
UNARY(int, i64, a == a ? (i64)a : -1)
// The power of two that divides `a`, a row's largest size, into [2^14, 2^15); and the inverse of such a power.
UNARY(unit, float, __int_as_float((int)larger((i64)(__float_as_int(a) >> 23 & 255) - 14, 1LL) << 23))
UNARY(invert, float, __int_as_float((254 << 23) - __float_as_int(a)))
BINARY(add, T, a + b)
BINARY(sub, T, a - b)
BINARY(mul, T, a * b)
BINARY(div, T, a / b)
BINARY(pow, T, powf(a, b))
BINARY(max, T, larger(a, b))
BINARY(min, T, a < b || a != a ? a : b)
BINARY(quotient, T, a / b)
BINARY(remainder, T, a % b + (a % b < 0 ? b : 0))
BINARY(lt, i64, a < b)
BINARY(le, i64, a <= b)
BINARY(eq, i64, a == b)
BINARY(ne, i64, a != b)

template <class T, int N> DEVICE Vec<T, N> op_where(Vec<i64, N> holds, Vec<T, N> a, Vec<T, N> b) {
  LANES a.at[n] = holds.at[n] ? a.at[n] : b.at[n];
  return a;
}

template <bool sum, class T> DEVICE T combine(T a, T b) { return sum ? a + b : larger(a, b); }

template <bool sum, class T, int N> DEVICE Vec<T, 1> across_lanes(Vec<T, N> v) {
  LANES if (n) v.at[0] = combine<sum>(v.at[0], v.at[n]);
  return {{v.at[0]}};
}

// Combines the threads of a warp whose numbers differ by `first`, 2 * `first`, and so on up to, not including, `last`.
template <bool sum, int first, int last, class T, int N> DEVICE Vec<T, N> across_warp(Vec<T, N> v) {
  _Pragma("unroll") for (int distance = first; distance < last; distance *= 2)
    LANES v.at[n] = combine<sum>(v.at[n], __shfl_xor_sync(0xffffffffu, v.at[n], distance));
  return v;
}

template <int threads> DEVICE void row_barrier() {
  if (threads > 32) __syncthreads();
  else if (threads > 1) __syncwarp();
}

// Combines all lanes of all of a row's threads, and gives each of them the result.
template <bool sum, int threads, class T, int N> DEVICE Vec<T, 1> across_row(Vec<T, N> v, T* partials) {
  Vec<T, 1> total = across_warp<sum, 1, (threads < 32 ? threads : 32)>(across_lanes<sum>(v));
  if (threads > 32) {
    if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = total.at[0];
    __syncthreads();
    total.at[0] = partials[0];
    _Pragma("unroll") for (int warp = 1; warp < threads / 32; ++warp) total.at[0] = combine<sum>(total.at[0], partials[warp]);
  }
  return total;
}
