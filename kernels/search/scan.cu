// The 8-bit pass: a proven lower and upper bound on the score of every row that a query's mask lets through.
// Compiled for a WIDTH (a multiple of 64) and for SETS of eight queries, which share one read of the vectors.

#include "batch.cuh"

// Keeping the codes out of the first cache saves a lone query 2% on an H100, and costs a full batch 1%.
__device__ inline int4 read_once(const int4* address) {
    if (SETS > 1) return *address;
    int4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.s32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
}

// sums += (8 queries x 16 columns) * (16 columns x 8 rows), on the tensor cores.
__device__ inline void multiply(int& first_sum, int& second_sum, int query, int row) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(first_sum), "+r"(second_sum)
        : "r"(query), "r"(row));
}

// A warp takes 32 rows, one word of the mask, at a time. Lane 4 * slot + part ends up with the sums of query `slot` of
// each set for the eight rows from 8 * part. It writes the greatest of their upper bounds, and keeps for each of its
// eight buckets the greatest lower bound that it has seen. The k-th greatest bucket is then a floor for the k-th score.
extern "C" __global__ void __launch_bounds__(256, SETS > 2 ? 1 : 2)
scan(const Query* __restrict__ queries, const int4* __restrict__ query_codes, const int4* __restrict__ codes,
     const uint4* __restrict__ steps, const int4* __restrict__ hits, const unsigned char* __restrict__ masks,
     const unsigned* __restrict__ wanted, int words, float* __restrict__ uppers, float4* __restrict__ buckets) {
    const int lane = threadIdx.x % 32, slot = lane / 4, part = lane % 4;
    const int warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, warps = gridDim.x * blockDim.x / 32;
    const float* boost = queries[0].boost;
    const long long groups = 4ll * words;

    __shared__ float4 factors[8 * SETS];
    if (threadIdx.x < 8 * SETS) {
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

            int sums[SETS][8] = {};
#pragma unroll 2
            for (int column = part; column < WIDTH / 16; column += 4) {
                int4 rows[4] = {};
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const int row = slot / 2 * 8 + 2 * i + slot % 2;
                    if (anyone >> row & 1) rows[i] = read_once(codes + (32 * word + row) * (WIDTH / 16) + column);
                }
#pragma unroll
                for (int set = 0; set < SETS; ++set) {
                    const int4 query = query_codes[(8 * set + slot) * (WIDTH / 16) + column];
#pragma unroll
                    for (int i = 0; i < 4; ++i) {
                        multiply(sums[set][2 * i], sums[set][2 * i + 1], query.x, rows[i].x);
                        multiply(sums[set][2 * i], sums[set][2 * i + 1], query.y, rows[i].y);
                        multiply(sums[set][2 * i], sums[set][2 * i + 1], query.z, rows[i].z);
                        multiply(sums[set][2 * i], sums[set][2 * i + 1], query.w, rows[i].w);
                    }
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
