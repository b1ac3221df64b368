// Which rows the scan reads: `masks` has a bit for each query and row, and `wanted` the union of each 32 queries'.
// The exact plan opens every eligible row. The faiss plan opens the lists that Faiss found, scans them for a
// threshold, and then opens the rows that HitMatch lifts to within reach of it.

#include "batch.cuh"
#include "hitmatch.cuh"
#include "inverted_list.cuh"

__device__ inline unsigned present_rows(int word, int size) {
    return size - 32 * word >= 32 ? FULL_WARP : (1u << (size - 32 * word)) - 1;
}

__device__ inline unsigned eligible_rows(const Query& query, int word, int size) {
    return (query.mask ? __ldg(query.mask + word) : FULL_WARP) & present_rows(word, size);
}

// Here and in `open_within_reach`, a row of the grid takes `slots` queries, which are 32 if there are several rows.
extern "C" __global__ void reset_masks(const Query* __restrict__ queries, int slots, int size, int words, int open,
                                       unsigned* __restrict__ masks, unsigned* __restrict__ wanted) {
    __shared__ const unsigned* given[32];
    __shared__ bool opened[32];
    const long long first_slot = 32 * blockIdx.y;
    if (const int q = threadIdx.x; q < 32) {
        opened[q] = open && q < slots && queries[first_slot + q].k;
        given[q] = opened[q] ? queries[first_slot + q].mask : nullptr;
    }
    __syncthreads();
    const int word = blockIdx.x * blockDim.x + threadIdx.x;
    if (word >= words) return;
    unsigned own[32], anyone = 0;  // all are read before any is written, so that the reads overlap
#pragma unroll
    for (int q = 0; q < 32; ++q) own[q] = given[q] ? __ldg(given[q] + word) : FULL_WARP;
#pragma unroll
    for (int q = 0; q < 32; ++q) {
        own[q] &= opened[q] ? present_rows(word, size) : 0;
        if (q < slots) masks[(first_slot + q) * words + word] = own[q];
        anyone |= own[q];
    }
    wanted[(long long)blockIdx.y * words + word] = anyone;
}

// A warp opens one of the lists that Faiss found.
extern "C" __global__ void open_lists(const Query* queries, const long long* nearest, int probes, const int* starts,
                                      int size, int words, unsigned* masks, unsigned* wanted) {
    const long long q = blockIdx.y;
    const int probe = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (queries[q].k == 0 || probe >= probes || nearest[q * probes + probe] < 0) return;
    const int begin = starts[nearest[q * probes + probe]], end = starts[nearest[q * probes + probe] + 1];
    for (int word = begin / 32 + threadIdx.x % 32; 32 * word < end; word += 32) {
        unsigned mask = eligible_rows(queries[q], word, size);
        if (begin > 32 * word) mask &= FULL_WARP << (begin - 32 * word);
        if (end < 32 * word + 32) mask &= (1u << (end - 32 * word)) - 1;
        if (mask) atomicOr(masks + q * words + word, mask), atomicOr(wanted + q / 32 * words + word, mask);
    }
}

// A warp multiplies one centroid by one query.
extern "C" __global__ void score_lists(const float* vectors, const float* centroids, int lists, int width,
                                       float* list_scores) {
    const long long q = blockIdx.y, list = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (list >= lists) return;
    float sum = 0;
    for (int column = threadIdx.x % 32; column < width; column += 32)
        sum += vectors[q * width + column] * centroids[list * width + column];
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(FULL_WARP, sum, distance);
    if (threadIdx.x % 32 == 0) list_scores[q * lists + list] = sum;
}

// A thread takes eight rows. `places` holds a row's list in its lower half and its radius, a bfloat16, in the upper.
extern "C" __global__ void open_within_reach(const Query* __restrict__ queries, int slots,
                                             const uint4* __restrict__ places, const float* __restrict__ list_scores,
                                             int list_stride, const uint4* __restrict__ hits, const int* peaks,
                                             int size, int words, int probed_all, Tally* tallies,
                                             unsigned* __restrict__ masks, unsigned* __restrict__ wanted) {
    __shared__ Query batch[32];
    __shared__ float thresholds[32];
    __shared__ int tile_peaks[32];
    const int first_slot = 32 * blockIdx.y;
    list_scores += first_slot * list_stride;
    if (const int q = threadIdx.x, slot = first_slot + q; q < slots) {
        batch[q] = queries[slot];
        thresholds[q] = tallies[slot].threshold;
        tile_peaks[q] = peaks[slot * ((size - 1) / TILE + 1) + blockIdx.x * blockDim.x / (TILE / 8)];
        if (blockIdx.x == 0) tallies[slot].narrowed = probed_all || thresholds[q] > MINUS_INFINITY;
    }
    __syncthreads();
    const long long group = blockIdx.x * blockDim.x + threadIdx.x, groups = 4ll * words;
    if (group >= groups) return;
    const uint4 low = places[2 * group], high = places[2 * group + 1];
    const unsigned place[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    float boosts[8] = {}, least_boost = 0, most_boost = 0, radius = 0;
    bool one_list = true;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        if (queries[0].boost && 8 * group + i < size) boosts[i] = queries[0].boost[8 * group + i];
        least_boost = fminf(least_boost, boosts[i]), most_boost = fmaxf(most_boost, boosts[i]);
        radius = fmaxf(radius, upper_bfloat(place[i]));
        one_list &= (place[i] & 0xffff) == (place[0] & 0xffff);
    }
    const auto reaches = [&](int q, unsigned list, float radius, int hit, float boost) {
        const Query& query = batch[q];
        const float dense = __fmaf_rn(radius, query.reach, list_scores[q * list_stride + list] * query.list_scale);
        return __fadd_rn(sparse_score(hit, query.hit_unit, boost, query.boost_weight), dense) >= thresholds[q];
    };

    // First with the most that any of the eight could have, which rules out most groups before their sums are read.
    unsigned hopeful = 0, anyone = 0;
#pragma unroll 8
    for (int q = 0; q < slots; ++q) {
        const float boost = batch[q].boost_weight < 0 ? least_boost : most_boost;
        const bool possible = batch[q].k && (reaches(q, place[0] & 0xffff, radius, tile_peaks[q], boost) || !one_list);
        hopeful |= (unsigned)possible << q;
    }
    for (; hopeful; hopeful &= hopeful - 1) {
        const int q = __ffs(hopeful) - 1;
        const unsigned eligible = eligible_rows(batch[q], group / 4, size) >> (group % 4 * 8) & 0xff;
        if (!eligible) continue;
        const uint4 highs = hits[2 * (first_slot + q) * groups + group], any_lows = {~0u, ~0u, ~0u, ~0u};
        unsigned mask = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i)
            mask |= reaches(q, place[i] & 0xffff, upper_bfloat(place[i]), sum_of(highs, any_lows, i), boosts[i]) << i;
        mask &= eligible;
        if (mask) atomicOr(masks + ((first_slot + q) * groups + group) / 4, mask << (group % 4 * 8));
        anyone |= mask;
    }
    if (anyone) atomicOr(wanted + (blockIdx.y * groups + group) / 4, anyone << (group % 4 * 8));
}
