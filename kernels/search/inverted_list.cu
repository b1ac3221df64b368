// Builds the inverted list from chunks of rows whose postings have been sorted by feature.

#include "../sums.cuh"
#include "inverted_list.cuh"

#define COUNTER_BITS 12
#define SPREAD_WARPS 8

// Counts each feature's postings. A block keeps counters for the first features that it meets, which are mostly the
// frequent ones: counting those in global memory queues the whole GPU behind a few addresses.
extern "C" __global__ void count_postings(const int* indices, long long count, int* counts) {
    __shared__ int owners[1 << COUNTER_BITS], counters[1 << COUNTER_BITS];
    for (int slot = threadIdx.x; slot < 1 << COUNTER_BITS; slot += blockDim.x) owners[slot] = -1, counters[slot] = 0;
    __syncthreads();
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const int feature = indices[i], slot = feature * 2654435761u >> (32 - COUNTER_BITS);
        const int owner = atomicCAS(owners + slot, -1, feature);
        if (owner < 0 || owner == feature) atomicAdd(counters + slot, 1);
        else atomicAdd(counts + feature, 1);
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < 1 << COUNTER_BITS; slot += blockDim.x)
        if (counters[slot]) atomicAdd(counts + owners[slot], counters[slot]);
}

// A warp copies one stored row's features, and notes the row beside each.
extern "C" __global__ void list_postings(const long long* indptr, const int* indices, const long long* order,
                                         const long long* starts, int first_row, int rows, int* features, int* owners) {
    int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (row >= rows) return;
    row += first_row;
    long long from = indptr[order[row]], to = starts[row] - starts[first_row], count = starts[row + 1] - starts[row];
    for (long long i = threadIdx.x % 32; i < count; i += 32) {
        features[to + i] = indices[from + i];
        owners[to + i] = row;
    }
}

// Run before placing, it makes cursors[f] + i the place in f's list of sorted posting i. Run after, it undoes that
// and counts the chunk in.
extern "C" __global__ void move_cursors(const int* features, int count, int after, int* cursors) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    int feature = features[i];
    if (after && (i == count - 1 || features[i + 1] != feature)) cursors[feature] += i + 1;
    if (!after && (i == 0 || features[i - 1] != feature)) cursors[feature] -= i;
}

extern "C" __global__ void place_postings(const int* features, const long long* sorting, const int* owners, int count,
                                          const int* cursors, const unsigned* offsets, int tiles, int row_bits,
                                          unsigned* words) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    int feature = features[i];
    unsigned row = owners[sorting[i]], place = cursors[feature] + i;
    unsigned* record = words + offsets[feature];
    if (is_frequent(offsets[feature + 1] - offsets[feature], tiles)) {
        ((unsigned short*)(record + tiles + 1))[place] = row % TILE;
        bool ends_tile = i == count - 1 || features[i + 1] != feature || owners[sorting[i + 1]] / TILE != row / TILE;
        if (ends_tile) record[row / TILE + 1] = place + 1;
    } else {
        unsigned bit = place * row_bits;
        unsigned long long shifted = (unsigned long long)(row + 1) << (bit % 32);
        atomicOr(record + bit / 32, (unsigned)shifted);
        if (shifted >> 32) atomicOr(record + bit / 32 + 1, (unsigned)(shifted >> 32));
    }
}

// A tile with no posting ends where the one before it does.
extern "C" __global__ void close_directories(const unsigned* offsets, const long long* frequent, int count, int tiles,
                                             unsigned* words) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    unsigned* directory = words + offsets[frequent[i]];
    unsigned end = 0;
    for (int tile = 1; tile <= tiles; ++tile) {
        if (directory[tile]) end = directory[tile];
        else directory[tile] = end;
    }
}

// Reorders a frequent feature's postings within each tile, so that HitMatch's additions meet less often in one of the
// 32 banks of shared memory. A warp adds every eighth posting at once. So the postings are taken in rounds, one from
// each bank that has any left, and dealt to positions 0, 8, 16 and on, then to 1, 9, 17 and on. A block takes a
// feature, and a warp a tile.
extern "C" __global__ void spread_over_banks(const unsigned* offsets, const long long* features, int tiles,
                                             unsigned* words) {
    __shared__ unsigned all_bits[SPREAD_WARPS][TILE / 1024][32];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const auto bits = all_bits[warp];  // a bit for each row of the tile, with a column for each bank
    unsigned* directory = words + offsets[features[blockIdx.x]];
    for (int tile = warp; tile < tiles; tile += SPREAD_WARPS) {
        unsigned short* places = (unsigned short*)(directory + tiles + 1) + directory[tile];
        const unsigned count = directory[tile + 1] - directory[tile];
        if (count <= 8) continue;
        for (int word = 0; word < TILE / 1024; ++word) bits[word][lane] = 0;
        __syncwarp();
        bool repeated = false;
        for (unsigned at = lane; at < count; at += 32) {
            const unsigned place = places[at], bit = 1u << (place / 32 % 32);
            repeated |= atomicOr(&bits[place / 1024][place % 32], bit) & bit;
        }
        __syncwarp();
        if (__any_sync(FULL_WARP, repeated)) continue;  // a row that has the feature twice would lose one

        const unsigned depth = count / 8, in_longer = count % 8 * (depth + 1);
        unsigned word = 0, left = bits[0][lane];
        for (unsigned dealt = 0; dealt < count;) {
            while (!left && word + 1 < TILE / 1024) left = bits[++word][lane];
            const unsigned round = __ballot_sync(FULL_WARP, left), turn = dealt + __popc(round & ((1u << lane) - 1));
            const unsigned column = turn < in_longer ? turn / (depth + 1) : count % 8 + (turn - in_longer) / depth;
            const unsigned line = turn < in_longer ? turn % (depth + 1) : (turn - in_longer) % depth;
            if (left) places[8 * line + column] = 1024 * word + 32 * (__ffs(left) - 1) + lane;
            left &= left - 1;
            dealt += __popc(round);
        }
    }
}
