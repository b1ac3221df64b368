// Masks of the rows whose code lies in [low, low + span) and, where there is a table, has its bit set in that.

typedef unsigned int u32;
typedef long long i64;

constexpr int WORDS_AHEAD = 8;

__device__ inline bool is_wanted(int code, int low, u32 span, const unsigned char* table) {
    u32 at = code - low;
    return at < span && (!table || table[at >> 3] >> (at & 7) & 1);
}

// One code a row.
extern "C" __global__ void match_rows(
    const int* __restrict__ codes, i64 count, int low, u32 span, const unsigned char* __restrict__ table,
    u32* __restrict__ mask
) {
    int lane = threadIdx.x & 31, held[WORDS_AHEAD];
    i64 first = WORDS_AHEAD * (((i64)blockIdx.x * blockDim.x + threadIdx.x) >> 5);
#pragma unroll
    for (int i = 0; i < WORDS_AHEAD; i++) held[i] = 32 * (first + i) + lane < count ? codes[32 * (first + i) + lane] : -1;
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < WORDS_AHEAD; i++) {
        u32 bits = __ballot_sync(0xffffffffu, is_wanted(held[i], low, span, table));
        if (lane == i) word = bits;
    }
    if (lane < WORDS_AHEAD && 32 * (first + lane) < count) mask[first + lane] = word;
}

// Any number of codes a row. A thread takes a run of them, and writes once a word. `mask` starts at zero.
extern "C" __global__ void match_pairs(
    const int* __restrict__ codes, const int* __restrict__ rows, i64 count, int low, u32 span,
    const unsigned char* __restrict__ table, u32* mask
) {
    i64 first = WORDS_AHEAD * ((i64)blockIdx.x * blockDim.x + threadIdx.x);
    int word = 0;
    u32 bits = 0;
    for (i64 at = first; at < first + WORDS_AHEAD && at < count; at++) {
        if (!is_wanted(codes[at], low, span, table)) continue;
        int row = rows[at];
        if (bits && row >> 5 != word) atomicOr(mask + word, bits), bits = 0;
        word = row >> 5;
        bits |= 1u << (row & 31);
    }
    if (bits) atomicOr(mask + word, bits);
}
