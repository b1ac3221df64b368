// Queries that are on the device already, packed as `batch.py` packs those of the host. A block takes a slot.

#include "batch.cuh"
#include "queries.cuh"

constexpr int THREADS = 1024, TOP_EXPONENT = 99;
constexpr double ROUNDING_ROOM = 1.01, SLACK_RATIO = 128;

// What is the same for all of a search's queries. The addresses are those of the first one's.
struct Search {
    long long mask_stride;  // in bytes
    const char* mask;
    const float* boost;
    long long* rows;
    float* scores;
    int* scanned;
    const long long* earlier_rows;
    const float* earlier_scores;
    long long first_row, k;
    double unit, margin;
};

// Each thread gets the block's sums of `a` and `b`, and its greatest `c`.
__device__ void reduce(double& a, double& b, double& c) {
    __shared__ double parts[3][THREADS / 32];
    for (int round = 0; round < 2; ++round) {
        for (int distance = 16; distance; distance /= 2) {
            a += __shfl_xor_sync(FULL_WARP, a, distance);
            b += __shfl_xor_sync(FULL_WARP, b, distance);
            c = fmax(c, __shfl_xor_sync(FULL_WARP, c, distance));
        }
        if (round == 0 && threadIdx.x % 32 == 0)
            parts[0][threadIdx.x / 32] = a, parts[1][threadIdx.x / 32] = b, parts[2][threadIdx.x / 32] = c;
        __syncthreads();
        if (round == 0) a = parts[0][threadIdx.x % 32], b = parts[1][threadIdx.x % 32], c = parts[2][threadIdx.x % 32];
    }
}

__device__ inline int exponent_above(double value) {
    int exponent;
    frexp(value, &exponent);
    return exponent;
}

extern "C" __global__ void __launch_bounds__(THREADS)
pack_queries(const Queries queries, const float* boost_weights, const __grid_constant__ FewFloats few,
             const Search search, const float* spread, int spread_size, int width, Query* records, float* vectors,
             signed char* codes, int2* terms) {
    __shared__ int kept;
    const int q = blockIdx.x, first = q * queries.room;
    vectors += q * width, codes += q * width, terms += first;
    for (int at = (q < queries.count ? queries.dim : 0) + threadIdx.x; at < width; at += THREADS)
        vectors[at] = codes[at] = 0;
    if (q >= queries.count) {
        if (threadIdx.x == 0) records[q] = {};
        return;
    }
    const GivenQuery query = queries[q];
    if (threadIdx.x == 0) kept = 0;

    double weight_sum = 0, squares = 0, largest = 0;
    for (int at = threadIdx.x; at < query.size; at += THREADS) weight_sum += fabs(query.weights[at]);
    for (int at = threadIdx.x; at < queries.dim; at += THREADS) {
        const double value = query.vector[at];
        squares += value * value, largest = fmax(largest, fabs(value));
    }
    reduce(weight_sum, squares, largest);
    const double length = sqrt(squares), boost_weight = !search.boost ? 0 : boost_weights ? boost_weights[q] : few.values[q];
    const double bound = length * fmax(search.unit * sqrt((double)queries.dim), 1.0) + weight_sum +
                         ldexp(fabs(boost_weight), TOP_EXPONENT + 1);
    const double scale = ldexp(1.0, TOP_EXPONENT - exponent_above(bound));
    const double hit_unit = ldexp(1.0, exponent_above(weight_sum * 1.001) - 31);
    const double power = ldexp(1.0, exponent_above(largest)), step = largest / 127;

    // Sums of fixed-point weights do not depend on the terms' order.
    for (int at = threadIdx.x; at < query.size; at += THREADS)
        if (const int column = queries.column_of(query.features[at]); column >= 0) {
            const int place = queries.column_count < 0 ? at : atomicAdd(&kept, 1);
            terms[place] = make_int2(column, __double2int_rn(query.weights[at] * (1 / hit_unit)));
        }
    double lost = 0, variance = 0, unused = 0;
    for (int at = threadIdx.x; at < queries.dim; at += THREADS) {
        const double value = query.vector[at], code = step ? rint(value * (1 / step)) : 0;
        vectors[at] = value / power, codes[at] = (int)code;
        lost += (value - code * step) * (value - code * step);
    }
    const float per_power = 1 / power;
    float products = 0;
#pragma unroll 4
    for (int at = threadIdx.x; at < (search.margin ? spread_size * spread_size : 0); at += THREADS)
        products += spread[at] * (query.vector[at / spread_size] * per_power) * (query.vector[at % spread_size] * per_power);
    variance = products;
    reduce(lost, variance, unused);
    if (threadIdx.x) return;

    const long long own = q * search.k;
    Query record = {};
    record.mask = search.mask ? (const unsigned*)(search.mask + q * search.mask_stride) : nullptr;
    record.boost = search.boost;
    record.rows = search.rows + own, record.scores = search.scores + own;
    if (search.scanned) record.scanned = search.scanned + q;
    if (search.earlier_rows)
        record.earlier_rows = search.earlier_rows + own, record.earlier_scores = search.earlier_scores + own;
    record.first_row = search.first_row, record.k = search.k;
    record.first = first, record.last = first + (queries.column_count < 0 ? query.size : kept);
    record.unscale = 1 / scale;
    record.vector_scale = largest ? power * scale : 0;
    record.code_step = step * scale;
    record.slack = (length + SLACK_RATIO * sqrt(lost)) * ROUNDING_ROOM * scale;
    record.hit_unit = weight_sum ? hit_unit * scale : 0;
    record.boost_weight = boost_weight * scale;
    record.list_scale = record.vector_scale * search.unit;
    record.reach = search.margin * sqrt(fmax(variance, 0.0)) * record.list_scale;
    records[q] = record;
}
