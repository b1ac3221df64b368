// Every row of a small index, scored for a query and merged into its earlier hits. A block takes a query.
// `small.py` has the twin.

#include "queries.cuh"

constexpr int LANES = 8;  // threads that share a row

struct Rows {
    const float* vectors;
    const int *offsets, *columns;
    int size, column_count;
};

struct Hits {
    long long* rows;
    float* scores;
};

// CuPy compiles with denormals flushed, which a score must not be.
__device__ inline double widened(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}

__device__ inline float narrowed(double value) {
    const double largest = 3.4028234663852886e38;
    float narrow;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(fmin(fmax(value, -largest), largest)));
    return narrow;
}

// Integers in the order of the floats, with one zero.
__device__ inline int ordered(float value) {
    const int bits = __float_as_int(value);
    return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

// Calls `take(row, score)` for each row of the mask, on one thread.
template <class Take>
__device__ void score_rows(const Queries& queries, const Rows& rows, const unsigned* mask, const float* boost,
                           float boost_weight, Take take) {
    extern __shared__ float weights[];  // of each column
    const GivenQuery query = queries[blockIdx.x];
    for (int column = threadIdx.x; column < rows.column_count; column += THREADS) weights[column] = 0;
    __syncthreads();
    for (int at = threadIdx.x; at < query.size; at += THREADS)
        if (const int column = queries.column_of(query.features[at]); column >= 0) weights[column] = query.weights[at];
    __syncthreads();
    for (int first = 0; first < rows.size; first += THREADS / LANES) {
        const int row = first + threadIdx.x / LANES, lane = threadIdx.x % LANES;
        const bool eligible = row < rows.size && (!mask || mask[row / 32] >> row % 32 & 1);
        double sum = 0;
        if (eligible) {
            const float* vector = rows.vectors + (long long)row * queries.dim;
#pragma unroll 4
            for (int at = lane; at < queries.dim; at += LANES) sum += widened(vector[at]) * widened(query.vector[at]);
            for (int at = rows.offsets[row] + lane; at < rows.offsets[row + 1]; at += LANES)
                sum += widened(weights[rows.columns[at]]);
        }
        for (int distance = 1; distance < LANES; distance *= 2) sum += __shfl_xor_sync(0xffffffffu, sum, distance);
        if (eligible && lane == 0) take(row, narrowed(boost ? sum + (double)boost_weight * boost[row] : sum));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) score_all(const Queries queries, const Rows rows, float* scores) {
    float* own = scores + (long long)blockIdx.x * rows.size;
    score_rows(queries, rows, nullptr, nullptr, 0, [&](int row, float score) { own[row] = score; });
}

// A hit's place is the number of better ones. Few rows beat the last earlier hit, so those are simply counted.
extern "C" __global__ void __launch_bounds__(THREADS)
merge_rows(const Queries queries, const Rows rows, const unsigned* masks, int mask_stride, const float* boost,
           const float* boost_weights, const __grid_constant__ FewFloats few, long long first_row, int k, Hits earlier,
           Hits merged) {
    __shared__ float scores[MOST_ROWS];
    __shared__ int found[MOST_ROWS], count;
    const long long q = blockIdx.x;
    earlier = {earlier.rows + q * k, earlier.scores + q * k};
    merged = {merged.rows + q * k, merged.scores + q * k};
    if (threadIdx.x == 0) count = 0;
    const int to_beat = ordered(earlier.scores[k - 1]);
    const float boost_weight = boost_weights ? boost_weights[q] : few.values[q];
    score_rows(queries, rows, masks ? masks + q * mask_stride : nullptr, boost, boost_weight, [&](int row, float score) {
        if (ordered(score) <= to_beat) return;
        const int at = atomicAdd(&count, 1);
        scores[at] = score, found[at] = row;
    });
    __syncthreads();

    for (int at = threadIdx.x; at < k; at += THREADS) {
        const float score = earlier.scores[at];
        int place = at;
        for (int other = 0; other < count; ++other) place += ordered(scores[other]) > ordered(score);
        if (place < k) merged.rows[place] = earlier.rows[at], merged.scores[place] = score;
    }
    for (int at = threadIdx.x; at < count; at += THREADS) {
        const int own = ordered(scores[at]);
        int place = 0;
        for (int high = k; place < high;) {
            const int middle = (place + high) / 2;
            if (ordered(earlier.scores[middle]) >= own) place = middle + 1;
            else high = middle;
        }
        for (int other = 0; other < count; ++other) {
            const int theirs = ordered(scores[other]);
            place += theirs > own || (theirs == own && found[other] < found[at]);
        }
        if (place < k) merged.rows[place] = first_row + found[at], merged.scores[place] = scores[at];
    }
}
