// Pooling a bag of any length. `bags.py` makes the entries.

struct Line { int input, line; };
struct alignas(16) Bag { Table table; Line ids, offsets, weights; i64 padding; };
enum class Mode { sum, mean, max };

// `inputs` are the inputs' addresses, and `lengths` the sizes of their last dimensions.
// Offsets that are out of order or past the ids give NaN, as a bad id does, and nothing is read for them.
template <int N, bool aligned, Mode MODE, bool WEIGHTED, class Id, class Offset>
DEVICE Vec<float, N> pool_bag(const Bag* entry, int column, const i64* inputs, const i64* lengths, i64 row) {
  constexpr int AT_ONCE = 4;  // reads in flight
  const Bag bag = *entry;
  const i64 count = lengths[bag.ids.input], bounds = lengths[bag.offsets.input];
  const Offset* offsets = (const Offset*)inputs[bag.offsets.input] + bag.offsets.line * bounds;
  const Id* ids = (const Id*)inputs[bag.ids.input] + bag.ids.line * count;
  const float* weights = (const float*)inputs[bag.weights.input] + bag.weights.line * count;
  const i64 first = offsets[row], end = row + 1 < bounds ? offsets[row + 1] : count;
  if (first < 0 || end < first || end > count || lengths[bag.weights.input] != count) {
    return splat<float, N>(__int_as_float(0x7fc00000));
  }
  auto total = splat<float, N>(MODE == Mode::max ? __int_as_float(0xff800000) : 0);
  int taken = 0;
  for (i64 start = first; start < end; start += AT_ONCE) {
    _Pragma("unroll") for (int k = 0; k < AT_ONCE; ++k) {
      const i64 place = start + k < end ? start + k : end - 1, id = ids[place];
      auto vector = lookup<N, aligned>(&entry->table, column, splat<i64, N>(id));
      if (WEIGHTED) vector = op_mul(vector, splat<float, N>(weights[place]));
      const bool counts = start + k < end && (id != bag.padding || id < 0);
      LANES total.at[n] = counts ? combine<MODE != Mode::max>(total.at[n], vector.at[n]) : total.at[n];
      taken += counts;
    }
  }
  if (!taken) return {};
  return MODE == Mode::mean ? op_div(total, splat<float, N>(taken)) : total;
}
