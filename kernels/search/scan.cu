// The 8-bit pass: a proven lower and upper bound on the score of every row that a query's mask lets through.
// Compiled for a WIDTH (a multiple of 64), and for TEAMS of eight warps with SETS (1 or 2) of eight queries each. The
// teams of a block go through the same rows, so the whole batch shares one read of the vectors.

#include "batch.cuh"

// Keeping the codes out of the first cache saves a lone query 2% on an H100, and costs a full batch 1%.
__device__ inline int4 read_once(const int4* address) {
    if (SETS * TEAMS > 1) return *address;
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

// A warp takes 32 rows, one word of the mask, at a time. A lane ends up with the sums of queries `slot` and `slot + 8`
// for the eight rows from `8 * part`. It writes the greatest of their upper bounds, and keeps for each of its eight
// buckets the greatest lower bound that it has seen. The k-th greatest bucket is then a floor for the k-th score.
extern "C" __global__ void __launch_bounds__(256 * TEAMS, 2 / TEAMS)
scan(const Query* __restrict__ queries, const int4* __restrict__ query_codes, const int4* __restrict__ codes,
     const uint4* __restrict__ steps, const int4* __restrict__ hits, const unsigned char* __restrict__ masks,
     const unsigned* __restrict__ wanted, int words, float* __restrict__ uppers, float4* __restrict__ buckets) {
    const int lane = threadIdx.x % 32, slot = 8 * SETS * threadIdx.y + lane / 4, part = lane % 4;
    const int warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, warps = gridDim.x * blockDim.x / 32;
    const float* boost = queries[0].boost;
    const long long groups = 4ll * words;

    __shared__ float4 factors[8 * SETS * TEAMS];
    if (threadIdx.y == 0 && threadIdx.x < 8 * SETS * TEAMS) {
        const Query& query = queries[threadIdx.x];
        factors[threadIdx.x] = make_float4(query.code_step, query.slack, query.hit_unit, query.boost_weight);
    }
    __syncthreads();
    bool active[SETS];
    float best[SETS][8];
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
        active[set] = queries[8 * set + slot].k > 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) best[set][i] = MINUS_INFINITY;
    }

    for (int base = warp; base < words; base += 32 * warps) {
        const unsigned ahead = base + lane * warps < words ? wanted[base + lane * warps] : 0;
        for (unsigned pending = __ballot_sync(FULL_WARP, ahead); pending; pending &= pending - 1) {
            const int turn = __ffs(pending) - 1;
            const long long word = base + turn * warps, group = 4 * word + part;
            const unsigned anyone = __shfl_sync(FULL_WARP, ahead, turn), own = (anyone >> 8 * part) & 0xff;

            // A lone query's mask is `wanted` itself, which saves waiting for one load before the next.
            unsigned eligible[SETS];
#pragma unroll
            for (int set = 0; set < SETS; ++set)
                eligible[set] = !active[set] || !own ? 0 : ALONE ? own : masks[(8 * set + slot) * groups + group];
            uint4 step[2] = {};
            if (own) step[0] = steps[2 * group], step[1] = steps[2 * group + 1];
            int4 hit[SETS][2] = {};
            const auto read_hits = [&](int set) {
                const int4* from = hits + 2 * ((8 * set + slot) * groups + group);
                hit[set][0] = from[0], hit[set][1] = from[1];
            };
            // Where every row is wanted, most sums are too, and they are read without waiting for the masks.
            const bool early = ALONE || anyone == FULL_WARP;
#pragma unroll
            for (int set = 0; set < SETS; ++set)
                if (early && active[set] && own) read_hits(set);

            int sums[2][8] = {};
#pragma unroll 2
            for (int column = part; column < WIDTH / 16; column += 4) {
                int4 rows[4] = {};
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int row = lane / 8 * 8 + 2 * i + lane / 4 % 2;
                    if (anyone >> row & 1) rows[i] = read_once(codes + (32 * word + row) * (WIDTH / 16) + column);
                }
                const int4 a = query_codes[slot * (WIDTH / 16) + column];
                const int4 b = SETS > 1 ? query_codes[(8 + slot) * (WIDTH / 16) + column] : int4{};
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    multiply(sums[0] + 2 * i, sums[1] + 2 * i, {a.x, a.y}, {b.x, b.y}, {rows[i].x, rows[i].y});
                    multiply(sums[0] + 2 * i, sums[1] + 2 * i, {a.z, a.w}, {b.z, b.w}, {rows[i].z, rows[i].w});
                }
            }

#pragma unroll
            for (int set = 0; set < SETS; ++set)
                if (!early && eligible[set]) read_hits(set);
            float boosts[8] = {};
            if (boost) {
#pragma unroll
                for (int i = 0; i < 8; ++i)
                    if (own >> i & 1) boosts[i] = boost[8 * group + i];
            }
            const unsigned pairs[8] = {step[0].x, step[0].y, step[0].z, step[0].w,
                                       step[1].x, step[1].y, step[1].z, step[1].w};
#pragma unroll
            for (int set = 0; set < SETS; ++set) {
                if (!eligible[set]) continue;
                const float4 factor = factors[8 * set + slot];
                const int fixed[8] = {hit[set][0].x, hit[set][0].y, hit[set][0].z, hit[set][0].w,
                                      hit[set][1].x, hit[set][1].y, hit[set][1].z, hit[set][1].w};
                float upper = MINUS_INFINITY;
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const float dense = (float)sums[set][i] * (__uint_as_float(pairs[i] << 16) * factor.x);
                    const float error = upper_bfloat(pairs[i]) * factor.y;
                    const float sparse = sparse_score(fixed[i], factor.z, boosts[i], factor.w);
                    if (eligible[set] >> i & 1) {
                        upper = fmaxf(upper, __fadd_rn(sparse, dense + error));
                        best[set][i] = fmaxf(best[set][i], __fadd_rn(sparse, dense - error));
                    }
                }
                uppers[(8 * set + slot) * groups + group] = upper;
            }
        }
    }

#pragma unroll
    for (int set = 0; set < SETS; ++set) {
        if (!active[set]) continue;
        float4* out = buckets + 2 * (((8 * set + slot) * warps + warp) * 4 + part);
        out[0] = make_float4(best[set][0], best[set][1], best[set][2], best[set][3]);
        out[1] = make_float4(best[set][4], best[set][5], best[set][6], best[set][7]);
    }
}
