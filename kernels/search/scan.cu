// The 8-bit pass: a proven lower and upper bound on the score of every row that a query's mask lets through.
// Compiled for a WIDTH (a multiple of 64), and for SETS (1, 2 or 4) of eight queries, which share one read of the
// vectors. A larger batch has a block for each 32 queries, and those with the same rows run together, sharing L2.

#include "batch.cuh"
#include "hitmatch.cuh"

constexpr int STEPS = WIDTH / 64;  // of 64 columns, 16 from each of four lanes
constexpr int EARLY_STEPS = STEPS < 2 ? STEPS : 2;  // those that are read a word ahead
// The lower plane of the sums is read only where it could matter this many times more than the 8-bit error does.
constexpr float FINE_RATIO = 4;

// Keeping the codes out of the first cache saves a lone query 2% on an H100.
__device__ inline int4 read_once(const int4* address) {
    int4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.s32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
}

// (16 queries x 32 columns) * (32 columns x 8 rows) on the tensor cores, added to two sums of each of two queries.
__device__ inline void multiply(int* sums, int* other_sums, int2 query, int2 other_query, int2 row) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(other_sums[0]), "+r"(other_sums[1])
        : "r"(query.x), "r"(other_query.x), "r"(query.y), "r"(other_query.y), "r"(row.x), "r"(row.y));
}

// Goes through a warp's words of `wanted`, and leaves out those that are zero.
struct WantedWords {
    const unsigned* wanted;
    int words, warps, base;
    unsigned ahead, pending;  // the next 32 words, one in each lane, and a bit for each that is still to come

    // Returns the word's bits, or 0 after the last.
    __device__ unsigned next(int& word) {
        while (!pending) {
            base += 32 * warps;
            if (base >= words) return 0;
            const int own = base + threadIdx.x % 32 * warps;
            ahead = own < words ? wanted[own] : 0;
            pending = __ballot_sync(FULL_WARP, ahead);
        }
        const int turn = __ffs(pending) - 1;
        pending &= pending - 1;
        word = base + turn * warps;
        return __shfl_sync(FULL_WARP, ahead, turn);
    }
};

// What a lane reads for one word, apart from the codes.
struct Word {
    int number;
    unsigned anyone;  // the rows that any query wants
    unsigned step;    // this and the boost are those of row `lane`
    float boost;
    unsigned eligible[SETS];
    uint4 highs[SETS];
};

// A warp takes 32 rows, one word of the mask, at a time, and reads the next while it works on this one. A lane ends up
// with the sums of one query of each set for the eight rows from `8 * part`. It writes the greatest of their upper
// bounds, and keeps for each of its eight buckets the greatest lower bound that it has seen. The k-th greatest bucket
// is then a floor for the k-th score.
extern "C" __global__ void __launch_bounds__(256, SETS > 1 ? 1 : 2)
scan(const Query* __restrict__ queries, const int4* __restrict__ query_codes, const int4* __restrict__ codes,
     const unsigned* __restrict__ steps, const uint4* __restrict__ hits, const unsigned char* __restrict__ masks,
     const unsigned* __restrict__ wanted, int words, float* __restrict__ uppers, float4* __restrict__ buckets) {
    const int lane = threadIdx.x % 32, part = lane % 4, slot = 32 * blockIdx.x + lane / 4;
    const int warp = (blockIdx.y * blockDim.x + threadIdx.x) / 32, warps = gridDim.y * blockDim.x / 32;
    const float* boost = queries[0].boost;
    const unsigned groups = 4 * words;
    hits += 2ll * slot * groups + part;
    masks += (long long)slot * groups + part;
    uppers += (long long)slot * groups + part;
    codes += (lane / 8 * 8 + lane / 4 % 2) * 4 * STEPS + part;
    query_codes += slot * 4 * STEPS + part;

    bool active[SETS];
    float4 factors[SETS];
    float best[SETS][8];
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
        const Query& query = queries[8 * set + slot];
        active[set] = query.k > 0;
        factors[set] = make_float4(query.code_step, query.slack, query.hit_unit, query.boost_weight);
#pragma unroll
        for (int i = 0; i < 8; ++i) best[set][i] = MINUS_INFINITY;
    }

    const auto read_plane = [&](const Word& word, int set, int plane) {
        return (hits + 4 * word.number)[(u64)(16 * set + plane) * groups];
    };
    // Where every row is wanted, most sums are too, and they are read without waiting for the masks.
    const auto is_dense = [&](const Word& word) { return ALONE || word.anyone == FULL_WARP; };
    WantedWords remaining = {wanted + (long long)blockIdx.x * words, words, warps, warp - 32 * warps};
    const auto read_word = [&] {
        Word word = {};
        word.anyone = remaining.next(word.number);
        const unsigned own = word.anyone >> 8 * part & 0xff;
        if (word.anyone) word.step = steps[32ll * word.number + lane];
        if (word.anyone >> lane & 1 && boost) word.boost = __ldg(boost + 32ll * word.number + lane);
#pragma unroll
        for (int set = 0; set < SETS; ++set) {
            // A lone query's mask is `wanted` itself.
            if (active[set] && own) word.eligible[set] = ALONE ? own : (masks + 4 * word.number)[8ull * set * groups];
            if (active[set] && own && is_dense(word)) word.highs[set] = read_plane(word, set, 0);
        }
        return word;
    };
    const auto read_codes = [&](const Word& word, int step, int4* rows) {
        const int4* first = codes + 32ll * 4 * STEPS * word.number + 4 * step;
        const unsigned own = word.anyone >> (lane / 8 * 8 + lane / 4 % 2);  // a lane reads every second row of eight
#pragma unroll
        for (int i = 0; i < 4; ++i) rows[i] = own >> 2 * i & 1 ? read_once(first + 2 * i * 4 * STEPS) : int4{};
    };
    const auto add_products = [&](int step, const int4* rows, int (*sums)[8]) {
#pragma unroll
        for (int set = 0; set < SETS; set += 2) {
            const int4* own = query_codes + 8 * set * 4 * STEPS + 4 * step;
            const int4 a = own[0], b = SETS > 1 ? own[8 * 4 * STEPS] : int4{};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                multiply(sums[set] + 2 * i, sums[set + 1] + 2 * i, {a.x, a.y}, {b.x, b.y}, {rows[i].x, rows[i].y});
                multiply(sums[set] + 2 * i, sums[set + 1] + 2 * i, {a.z, a.w}, {b.z, b.w}, {rows[i].z, rows[i].w});
            }
        }
    };

    Word word = read_word();
    int4 early[EARLY_STEPS + 1][4];
#pragma unroll
    for (int step = 0; step < EARLY_STEPS; ++step) read_codes(word, step, early[step]);
    while (word.anyone) {
        int sums[SETS + 1][8] = {};
#pragma unroll
        for (int step = 0; step < EARLY_STEPS; ++step) add_products(step, early[step], sums);
#pragma unroll 2
        for (int step = EARLY_STEPS; step < STEPS; ++step) {
            int4 rows[4];
            read_codes(word, step, rows);
            add_products(step, rows, sums);
        }
        const Word next = read_word();
#pragma unroll
        for (int step = 0; step < EARLY_STEPS; ++step) read_codes(next, step, early[step]);

        float code_steps[8], slacks[8], boosts[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const unsigned pair = __shfl_sync(FULL_WARP, word.step, 8 * part + i);
            code_steps[i] = __uint_as_float(pair << 16);
            slacks[i] = upper_bfloat(pair);
            boosts[i] = __shfl_sync(FULL_WARP, word.boost, 8 * part + i);
        }
        // A sum is at most `unread` above what its planes show. A row that is not eligible scores minus infinity.
        const auto bound = [&](int set, const uint4& highs, const uint4& lows, float unread) {
            const float4 factor = factors[set];
            float upper = MINUS_INFINITY;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float dense = (float)sums[set][i] * (code_steps[i] * factor.x), error = slacks[i] * factor.y;
                const float boosted = word.eligible[set] >> i & 1 ? __fmul_rn(boosts[i], factor.w) : MINUS_INFINITY;
                const float hit = sum_of(highs, lows, i);
                upper = fmaxf(upper, __fadd_rn(sparse_score(hit + unread, factor.z, boosted), dense + error));
                best[set][i] = fmaxf(best[set][i], __fadd_rn(sparse_score(hit, factor.z, boosted), dense - error));
            }
            if (word.eligible[set]) (uppers + 4 * word.number)[8ull * set * groups] = upper;
        };
        bool fine[SETS], any_fine = false;
#pragma unroll
        for (int set = 0; set < SETS; ++set) {
            fine[set] = word.eligible[set] && factors[set].z * LOW_SPAN > FINE_RATIO * slacks[0] * factors[set].y;
            any_fine |= fine[set];
        }
        // The usual case stands apart, with no read in it, so that it does not wait for those of the next word.
        if (__any_sync(FULL_WARP, any_fine) || !is_dense(word)) {
            uint4 highs[SETS], lows[SETS];
#pragma unroll
            for (int set = 0; set < SETS; ++set) {
                highs[set] = word.eligible[set] ? read_plane(word, set, 0) : uint4{};
                lows[set] = fine[set] ? read_plane(word, set, 1) : uint4{};
            }
#pragma unroll
            for (int set = 0; set < SETS; ++set) bound(set, highs[set], lows[set], fine[set] ? 0 : LOW_SPAN);
        } else {
#pragma unroll
            for (int set = 0; set < SETS; ++set) bound(set, word.highs[set], uint4{}, LOW_SPAN);
        }
        word = next;
    }

#pragma unroll
    for (int set = 0; set < SETS; ++set) {
        if (!active[set]) continue;
        float4* out = buckets + 2 * (((8 * set + slot) * warps + warp) * 4 + part);
        out[0] = make_float4(best[set][0], best[set][1], best[set][2], best[set][3]);
        out[1] = make_float4(best[set][4], best[set][5], best[set][6], best[set][7]);
    }
}
