// From the scan's bounds to each query's k best rows, in order. A group is eight neighbouring rows.

#include "batch.cuh"
#include "hitmatch.cuh"

#define SELECT_THREADS 1024
#define DIGIT_BITS 11
#define TIE_ROUNDS 16
#define FOLDED_BUCKETS (32 * SELECT_THREADS)

// Unsigned numbers in the order of the floats. No score maps to 0.
__device__ inline unsigned to_ordered(float value) {
    unsigned bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline float from_ordered(unsigned key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// Greater is better: by score, then by the lower row.
__device__ inline u64 row_key(unsigned ordered_score, unsigned row) { return (u64)ordered_score << 32 | ~row; }

// Radix selection by one block among the keys, k or more, that `for_each` shows to its threads. It returns the k-th
// greatest, or stops early at a value that no more than `enough` keys reach.
template <class Key, class ForEach>
__device__ Key kth_greatest(ForEach for_each, unsigned k, unsigned enough) {
    __shared__ unsigned counts[2 * SELECT_THREADS], warp_sums[32], chosen[3];
    Key prefix = 0, settled = 0;
    unsigned above = 0;
    for (int left = 8 * sizeof(Key); left > 0;) {
        left = max(left - DIGIT_BITS, 0);
        counts[threadIdx.x] = counts[threadIdx.x + SELECT_THREADS] = 0;
        __syncthreads();
        for_each([&](Key key) {
            if ((key & settled) == prefix) atomicAdd(counts + (unsigned)((key & ~settled) >> left), 1u);
        });
        __syncthreads();
        const unsigned digit = 2 * (SELECT_THREADS - threadIdx.x) - 1, high = counts[digit], low = counts[digit - 1];
        const unsigned through = above + block_prefix_sum(high + low, warp_sums), before = through - high - low;
        if (before < k && k <= through) {
            const bool in_high = k <= before + high;
            chosen[0] = in_high ? digit : digit - 1;
            chosen[1] = in_high ? before : before + high;
            chosen[2] = in_high ? before + high : through;
        }
        __syncthreads();
        prefix |= (Key)chosen[0] << left;
        settled = ~(Key)0 << left;
        above = chosen[1];
        if (chosen[2] <= enough) break;
    }
    return prefix;
}

// A bit for each of a word's four groups that has an eligible row and an upper bound above the threshold, or at it.
__device__ inline unsigned groups_reaching(unsigned mask, const float4* uppers, float threshold, bool or_equal) {
    if (!mask) return 0;
    const float4 four = *uppers;
    const float upper[4] = {four.x, four.y, four.z, four.w};
    unsigned reaching = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
        reaching |= ((mask >> 8 * i & 0xff) && (upper[i] > threshold || (or_equal && upper[i] == threshold))) << i;
    return reaching;
}

// A query with no vector has bounds that are its scores, and millions of rows can tie. Ties go to the lowest rows, so
// this looks for a first few words that hold k rows at the threshold or above. It returns `words` if there are none.
__device__ inline int words_for_ties(const unsigned* masks, const float4* uppers, int words, float threshold,
                                     unsigned k) {
    unsigned found = 0;
    for (int first = 0; first < min(words, TIE_ROUNDS * SELECT_THREADS); first += SELECT_THREADS) {
        const int word = first + threadIdx.x;
        const unsigned reaching = groups_reaching(word < words ? masks[word] : 0, uppers + word, threshold, true);
        for (int i = 0; i < 4; ++i) found += __syncthreads_count(reaching >> i & 1);
        if (found >= k) return first + SELECT_THREADS;
    }
    return words;
}

// The last of the earlier hits' scores, in the query's unit. Like `reported_score`, it must not flush a denormal.
__device__ inline float score_to_beat(const Query& query) {
    if (!query.earlier_rows) return MINUS_INFINITY;
    double last;
    asm("cvt.f64.f32 %0, %1;" : "=d"(last) : "f"(query.earlier_scores[query.k - 1]));
    return last / query.unscale;
}

// About the k-th greatest bucket, which k different rows are proven to reach; minus infinity if fewer are filled.
extern "C" __global__ void __launch_bounds__(SELECT_THREADS)
find_threshold(const Query* queries, const float4* buckets, int bucket_count, const unsigned* masks,
               const float4* uppers, int words, Tally* tallies) {
    const int q = blockIdx.x, quads = bucket_count / 4;
    if (queries[q].k == 0) return;
    const float4 none = make_float4(MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY, MINUS_INFINITY);
    unsigned keys[32];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const int at = i * SELECT_THREADS + threadIdx.x, twin = at + FOLDED_BUCKETS / 4;
        const float4 a = at < quads ? buckets[q * quads + at] : none;
        const float4 b = twin < quads ? buckets[q * quads + twin] : none;
        keys[4 * i] = to_ordered(fmaxf(a.x, b.x));
        keys[4 * i + 1] = to_ordered(fmaxf(a.y, b.y));
        keys[4 * i + 2] = to_ordered(fmaxf(a.z, b.z));
        keys[4 * i + 3] = to_ordered(fmaxf(a.w, b.w));
    }
    // With eight buckets for each result, few results share one, and a quarter of the keys is enough.
    const bool few = 8 * queries[q].k <= FOLDED_BUCKETS / 4;
#pragma unroll
    for (int i = 8; i < 32; ++i) keys[i % 8] = few ? max(keys[i % 8], keys[i]) : keys[i % 8];
    const auto for_each = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < 32; ++i)
            if (i < 8 || !few) visit(keys[i]);
    };
    // A threshold that a few more reach will do, unless the bounds are scores and may tie with it.
    const unsigned k = queries[q].k, enough = queries[q].slack ? k + k / 16 : 0;
    const float kth = from_ordered(max(kth_greatest<unsigned>(for_each, k, enough), to_ordered(MINUS_INFINITY)));
    const float threshold = fmaxf(score_to_beat(queries[q]), kth);
    const long long own = (long long)q * words;
    const int tie_words = queries[q].slack ? words : words_for_ties(masks + own, uppers + own, words, threshold, k);
    if (threadIdx.x == 0) {
        Tally& tally = tallies[q];
        tally.threshold = threshold, tally.tie_words = tie_words;
        tally.scanned = tally.groups = tally.candidates = 0;
    }
}

// Lists the groups whose upper bound reaches the threshold. They lie close together, and the list spreads them out.
extern "C" __global__ void collect_groups(const Query* queries, const unsigned* masks, const float4* uppers, int words,
                                          Tally* tallies, int* groups) {
    const long long q = blockIdx.y;
    if (queries[q].k == 0) return;
    const float threshold = tallies[q].threshold;
    const int lane = threadIdx.x % 32, tie_words = tallies[q].tie_words;
    unsigned scanned = 0;
    for (int word = blockIdx.x * blockDim.x + threadIdx.x; word - lane < words; word += gridDim.x * blockDim.x) {
        const unsigned mask = word < words ? masks[q * words + word] : 0;
        unsigned reaching = groups_reaching(mask, uppers + q * words + word, threshold, word < tie_words);
        scanned += __popc(mask);
        if (!__any_sync(FULL_WARP, reaching)) continue;
        const unsigned through = warp_prefix_sum(__popc(reaching));
        unsigned at = lane == 31 ? atomicAdd(&tallies[q].groups, through) : 0;
        at = __shfl_sync(FULL_WARP, at, 31) + through - __popc(reaching);
        for (; reaching; reaching &= reaching - 1) groups[4 * q * words + at++] = 4 * word + __ffs(reaching) - 1;
    }
    __shared__ unsigned warp_sums[32];
    scanned = block_prefix_sum(scanned, warp_sums);
    if (threadIdx.x == blockDim.x - 1 && scanned) atomicAdd(&tallies[q].scanned, scanned);
}

__device__ inline float2 widen(unsigned two_halves) {
    float2 pair;
    asm("{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(two_halves));
    return pair;
}

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

// The query times a row's halves, or 0 for row -1. Four neighbouring lanes share the row. Every lane must call this.
__device__ inline float half_product(const Query& query, const float4* vector, const uint4* halves, int width,
                                     long long row) {
    float sum = 0;
    if (row >= 0 && query.vector_scale != 0) {
#pragma unroll 4
        for (int column = threadIdx.x % 4; column < width / 8; column += 4) {
            const uint4 packed = halves[row * (width / 8) + column];
            const float2 a = widen(packed.x), b = widen(packed.y), c = widen(packed.z), d = widen(packed.w);
            const float4 low = vector[2 * column], high = vector[2 * column + 1];
            sum = fmaf(b.y, low.w, fmaf(b.x, low.z, fmaf(a.y, low.y, fmaf(a.x, low.x, sum))));
            sum = fmaf(d.y, high.w, fmaf(d.x, high.z, fmaf(c.y, high.y, fmaf(c.x, high.x, sum))));
        }
    }
    sum += __shfl_xor_sync(FULL_WARP, sum, 1);
    return sum + __shfl_xor_sync(FULL_WARP, sum, 2);
}

// A row's score in the query's unit.
__device__ inline float full_score(const Query& query, float product, float scale, int hit, float boost) {
    const float dense = __fmul_rn(product, scale * query.vector_scale);
    return __fadd_rn(sparse_score(hit, query.hit_unit, boost, query.boost_weight), dense);
}

// Saturates instead of overflowing. CuPy compiles with denormals flushed, which this conversion must not do.
__device__ inline float reported_score(const Query& query, float score) {
    const double largest = 3.4028234663852886e38, value = fmin(fmax(score * query.unscale, -largest), largest);
    float reported;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(reported) : "d"(value));
    return reported;
}

// A warp scores four groups. Rows that reach the threshold go into `candidates` while there is room, and every row's
// ordered score (or 0) replaces its HitMatch sum, for when there is not.
extern "C" __global__ void rescore(const Query* queries, const float4* vectors, const uint4* halves,
                                   const float* scales, int width, const unsigned char* masks, const int* groups,
                                   int words, int room, Tally* tallies, unsigned short* hits, u64* candidates) {
    const long long q = blockIdx.y;
    const Query query = queries[q];
    if (query.k == 0) return;
    const float threshold = tallies[q].threshold;
    const unsigned count = tallies[q].groups, lane = threadIdx.x % 32;
    const long long rows = 32ll * words;
    unsigned short* sums = hits + 2 * q * rows;
    const unsigned warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, warps = gridDim.x * blockDim.x / 32;
    for (unsigned first = warp; first < count; first += 4 * warps) {
        // Each of a row's four lanes looks after that row of one group, so the reads for all four groups overlap.
        const unsigned i = first + lane % 4 * warps;
        const long long group = i < count ? groups[4 * q * words + i] : 0, row = 8 * group + lane / 4;
        const bool eligible = i < count && masks[4 * q * words + group] >> (lane / 4) & 1;
        for (int column = 0; eligible && query.vector_scale != 0 && column < width / 8; column += 8)
            prefetch(halves + row * (width / 8) + column);
        const int hit = eligible ? read_sum(sums, rows, row) : 0;
        const float scale = eligible ? scales[row] : 0, boost = eligible && query.boost ? query.boost[row] : 0;
        float product = 0;
        for (unsigned turn = 0; turn < 4 && first + turn * warps < count; ++turn) {
            const int from = lane / 4 * 4 + turn, shared_row = __shfl_sync(FULL_WARP, eligible ? (int)row : -1, from);
            const float sum = half_product(query, vectors + q * width / 4, halves, width, shared_row);
            if (turn == lane % 4) product = sum;
        }
        const float score = full_score(query, product, scale, hit, boost);
        const bool reaches = eligible && score >= threshold;
        if (i < count) write_sum(sums, rows, row, reaches ? to_ordered(score) : 0);
        const unsigned reaching = __ballot_sync(FULL_WARP, reaches);
        unsigned at = lane == 0 && reaching ? atomicAdd(&tallies[q].candidates, __popc(reaching)) : 0;
        at = __shfl_sync(FULL_WARP, at, 0) + __popc(reaching & ((1u << lane) - 1));
        if (reaches && at < room) candidates[q * room + at] = row_key(to_ordered(score), row);
    }
}

// A bitonic sort of a warp's keys, which leaves the greatest in lane 0.
__device__ inline u64 sorted_in_warp(u64 key) {
#pragma unroll
    for (int run = 2; run <= 32; run *= 2) {
#pragma unroll
        for (int distance = run / 2; distance; distance /= 2) {
            const u64 other = __shfl_xor_sync(FULL_WARP, key, distance);
            const bool falling = !(threadIdx.x % 32 & run), is_first = !(threadIdx.x & distance);
            key = falling == is_first ? max(key, other) : min(key, other);
        }
    }
    return key;
}

// Keeps the best candidates: k of them or all, and at most `spare` more. Each 32 are left in order, and the
// last 32 are padded with 0.
extern "C" __global__ void __launch_bounds__(SELECT_THREADS)
keep_best(const Query* queries, const u64* candidates, const int* groups, const uint4* scores, int words, int room,
          int spare, Tally* tallies, u64* kept) {
    __shared__ unsigned kept_count;
    const long long q = blockIdx.x;
    const unsigned k = queries[q].k, count = tallies[q].candidates, group_count = tallies[q].groups;
    if (k == 0) return;
    const auto for_each = [&](auto visit) {
        if (count <= room) {
            for (unsigned i = threadIdx.x; i < count; i += SELECT_THREADS) visit(candidates[q * room + i]);
            return;
        }
#pragma unroll 2
        for (unsigned i = threadIdx.x; i < group_count; i += SELECT_THREADS) {
            const unsigned group = groups[4 * q * words + i];
            const uint4 highs = scores[8 * q * words + group], lows = scores[(8 * q + 4) * words + group];
#pragma unroll
            for (int j = 0; j < 8; ++j)
                if (const unsigned ordered = sum_of(highs, lows, j)) visit(row_key(ordered, 8 * group + j));
        }
    };
    if (threadIdx.x == 0) kept_count = 0;
    __syncthreads();
    const u64 least = count > k + spare ? kth_greatest<u64>(for_each, k, k + spare) : 0;
    for_each([&](u64 key) {
        if (key >= least) kept[q * room + atomicAdd(&kept_count, 1u)] = key;
    });
    __syncthreads();
    if (threadIdx.x == 0) tallies[q].kept = kept_count;
    for (unsigned at = threadIdx.x; at - at % 32 < kept_count; at += SELECT_THREADS)
        kept[q * room + at] = sorted_in_warp(at < kept_count ? kept[q * room + at] : 0);
}

__device__ inline float key_score(const Query& query, u64 key) {
    return reported_score(query, from_ordered(key >> 32));
}

// How many of the earlier hits have this score or a better one.
__device__ inline int earlier_ahead(const Query& query, float score) {
    int low = 0;
    for (int high = query.earlier_rows ? query.k : 0; low < high;) {
        const int middle = (low + high) / 2;
        if (to_ordered(query.earlier_scores[middle]) >= to_ordered(score)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// Write the earlier hits, padding and all, each as many places down as there are keys with a better score.
__device__ inline void write_earlier(const Query& query, const u64* keys, unsigned count) {
    for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < query.k; at += gridDim.x * blockDim.x) {
        const float score = query.earlier_scores[at];
        int place = at;
#pragma unroll 8
        for (unsigned i = 0; i < count; ++i) place += to_ordered(key_score(query, keys[i])) > to_ordered(score);
        if (place < query.k) query.rows[place] = query.earlier_rows[at], query.scores[place] = score;
    }
}

// How many of a warp's `others`, which fall from lane to lane, are greater than `key`.
__device__ inline unsigned count_greater(u64 others, u64 key) {
    unsigned greater = 0;
#pragma unroll
    for (int step = 16; step; step /= 2)
        if (__shfl_sync(FULL_WARP, others, greater + step - 1) > key) greater += step;
    return greater + (__shfl_sync(FULL_WARP, others, greater) > key);
}

// A key's place is the number of greater keys. Counting them takes the whole GPU, where a sort would take one block.
extern "C" __global__ void write_in_order(const Query* queries, const u64* kept, int room, const Tally* tallies) {
    __shared__ unsigned places[32];
    const Query& query = queries[blockIdx.y];
    if (query.k == 0) return;
    const u64* keys = kept + (long long)blockIdx.y * room;
    const unsigned count = tallies[blockIdx.y].kept, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (unsigned first = 32 * blockIdx.x; first < count; first += 32 * gridDim.x) {
        const u64 key = keys[first + lane];
        if (warp == 0) places[lane] = 0;
        __syncthreads();
        unsigned greater = 0;
#pragma unroll 4
        for (unsigned run = 32 * warp; run < count; run += blockDim.x) greater += count_greater(keys[run + lane], key);
        atomicAdd(places + lane, greater);
        __syncthreads();
        if (warp != 0 || !key) continue;
        const float score = key_score(query, key);
        const int place = places[lane] + earlier_ahead(query, score);
        if (place < query.k) query.rows[place] = query.first_row + ~(unsigned)key, query.scores[place] = score;
    }
    if (query.earlier_rows) return write_earlier(query, keys, count);
    for (int place = count + blockIdx.x * blockDim.x + threadIdx.x; place < query.k; place += gridDim.x * blockDim.x) {
        query.rows[place] = -1;
        query.scores[place] = MINUS_INFINITY;
    }
    if (query.scanned && blockIdx.x == 0 && threadIdx.x == 0)
        *query.scanned = tallies[blockIdx.y].narrowed ? (int)tallies[blockIdx.y].scanned : -1;
}

// Every row's score, exactly as a search reports it.
extern "C" __global__ void score_all(const Query* queries, const float4* vectors, const uint4* halves,
                                     const float* scales, int width, const unsigned short* hits, int words,
                                     float* scores) {
    const long long q = blockIdx.y, row = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 4;
    const long long rows = 32ll * words;
    if (row >= rows) return;
    const int hit = read_sum(hits + 2 * q * rows, rows, row);
    const float product = half_product(queries[q], vectors + q * width / 4, halves, width, row);
    const float score = full_score(queries[q], product, scales[row], hit, 0);
    if (threadIdx.x % 4 == 0) scores[q * rows + row] = reported_score(queries[q], score);
}
