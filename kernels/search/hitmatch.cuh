// A query's HitMatch sums lie in two planes: every row's upper 16 bits, and then every row's lower 16. The upper plane
// alone nearly always bounds a score closely enough, so a pass over all the rows reads half of the bytes.

#define LOW_SPAN 65536.0f  // the worth of 1 in the upper plane

// `sums` is the query's own, and `rows` the length of a plane.
__device__ inline int read_sum(const unsigned short* sums, long long rows, long long row) {
    return (unsigned)sums[row] << 16 | sums[rows + row];
}

__device__ inline void write_sum(unsigned short* sums, long long rows, long long row, unsigned sum) {
    sums[row] = sum >> 16;
    sums[rows + row] = sum;
}

// The `i`th sum of eight neighbouring rows, from their 16 bytes of each plane.
__device__ inline int sum_of(const uint4& highs, const uint4& lows, int i) {
    const unsigned high[4] = {highs.x, highs.y, highs.z, highs.w}, low[4] = {lows.x, lows.y, lows.z, lows.w};
    return __byte_perm(low[i / 2], high[i / 2], i % 2 ? 0x7632 : 0x5410);
}
