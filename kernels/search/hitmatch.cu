// HitMatch: hits[q][row] is the sum of query q's fixed-point weights over the features that the row has.
// Sums of integers do not depend on their order, so every run gives the same bits.
// peaks[q][tile] is no less than any sum in the tile, which lets the faiss plan pass over most sums unread.

#include "batch.cuh"
#include "inverted_list.cuh"

#define TILE_THREADS 512
#define ROUND 256  // features looked up at a time

// A block sums one tile for one query in shared memory. The postings of all its features are cut into 16-byte pieces
// and dealt out to the threads, so the work is even however uneven the lists are.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, 3)
add_frequent(const Query* queries, const int2* terms, const unsigned* offsets, const unsigned* words, int tiles,
             long long stride, int* hits, int* peaks) {
    extern __shared__ int4 tile_sums[];
    __shared__ unsigned pieces_before[ROUND + 1], warp_sums[32];
    __shared__ int4 segments[ROUND];  // the first piece, the postings to skip in it, the postings, the weight
    int* sums = (int*)tile_sums;
    const int q = blockIdx.x, tile = blockIdx.y + blockIdx.z * gridDim.y;  // a tile's queries run together, sharing L2
    const int first = queries[q].first, last = queries[q].last;
    if (queries[q].k == 0 || tile >= tiles) return;
    const int quads = min((long long)TILE, stride - (long long)tile * TILE) / 4;
    for (int i = threadIdx.x; i < quads; i += TILE_THREADS) tile_sums[i] = make_int4(0, 0, 0, 0);
    if (threadIdx.x == 0) pieces_before[0] = 0;

    for (int round = first; round < last; round += ROUND) {
        unsigned pieces = 0;
        if (threadIdx.x < min(ROUND, last - round)) {
            int2 term = terms[round + threadIdx.x];
            u64 record = offsets[term.x];
            if (is_frequent(offsets[term.x + 1] - record, tiles)) {
                unsigned begin = words[record + tile], count = words[record + tile + 1] - begin;
                u64 start = 2 * (record + tiles + 1) + begin;
                segments[threadIdx.x] = make_int4(start / 8, start % 8, count, term.y);
                pieces = count ? (start % 8 + count + 7) / 8 : 0;
            }
        }
        pieces = block_prefix_sum(pieces, warp_sums);
        if (threadIdx.x < ROUND) pieces_before[threadIdx.x + 1] = pieces;
        __syncthreads();

        const unsigned total = pieces_before[ROUND];
        for (unsigned piece = threadIdx.x; piece < total; piece += TILE_THREADS) {
            int owner = 0;
#pragma unroll
            for (int step = ROUND / 2; step; step /= 2)
                if (pieces_before[owner + step] <= piece) owner += step;
            const int4 segment = segments[owner];
            const unsigned within = piece - pieces_before[owner], posting = 8 * within - segment.y;
            const uint4 packed = __ldg((const uint4*)words + ((unsigned)segment.x + within));
            const unsigned pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
            for (int i = 0; i < 8; ++i)
                if (posting + i < (unsigned)segment.z)
                    atomicAdd(sums + ((pairs[i / 2] >> (i % 2 * 16)) & 0xffff), segment.w);
        }
        __syncthreads();
    }

    int4* out = (int4*)(hits + q * stride + (long long)tile * TILE);
    int greatest = 0;
    for (int i = threadIdx.x; i < quads; i += TILE_THREADS) {
        const int4 four = out[i] = tile_sums[i];
        greatest = max(max(greatest, max(four.x, four.y)), max(four.z, four.w));
    }
    greatest = __reduce_max_sync(FULL_WARP, greatest);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = greatest;
    __syncthreads();
    if (threadIdx.x < 32) {
        greatest = __reduce_max_sync(FULL_WARP, threadIdx.x < TILE_THREADS / 32 ? warp_sums[threadIdx.x] : 0u);
        if (threadIdx.x == 0) peaks[q * tiles + tile] = greatest;
    }
}

// Rare features hold a few thousandths of a query's postings, so they go straight to the finished sums.
extern "C" __global__ void add_rare(const Query* queries, const int2* terms, const unsigned* offsets,
                                    const unsigned* words, int tiles, int row_bits, long long stride, int* hits,
                                    int* peaks) {
    const int q = blockIdx.y;
    for (int at = queries[q].first + blockIdx.x; at < queries[q].last; at += gridDim.x) {
        const int2 term = terms[at];
        const unsigned length = offsets[term.x + 1] - offsets[term.x];
        if (is_frequent(length, tiles)) continue;
        const unsigned* record = words + offsets[term.x];
        for (unsigned bit = threadIdx.x * row_bits; bit + row_bits <= 32 * length; bit += blockDim.x * row_bits) {
            unsigned number = __funnelshift_r(record[bit / 32], record[bit / 32 + 1], bit) & ((1u << row_bits) - 1);
            if (!number) continue;
            int* peak = peaks + q * tiles + (number - 1) / TILE;
            const int known = *(volatile int*)peak, sum = atomicAdd(hits + q * stride + number - 1, term.y) + term.y;
            if (sum > known) atomicMax(peak, sum);
        }
    }
}
