// Prefix sums over a warp and over a block.

typedef unsigned long long u64;

#define FULL_WARP 0xffffffffu

__device__ inline unsigned warp_prefix_sum(unsigned value) {
    for (int distance = 1; distance < 32; distance *= 2) {
        unsigned before = __shfl_up_sync(FULL_WARP, value, distance);
        if ((threadIdx.x & 31) >= distance) value += before;
    }
    return value;
}

// The inclusive sum over the block's threads. `warp_sums` has 32 entries, and is in use until the next barrier.
__device__ inline unsigned block_prefix_sum(unsigned value, unsigned* warp_sums) {
    unsigned lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
    value = warp_prefix_sum(value);
    if (lane == 31) warp_sums[warp] = value;
    __syncthreads();
    return value + __reduce_add_sync(FULL_WARP, lane < warp ? warp_sums[lane] : 0u);
}
