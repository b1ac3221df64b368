// From a query's ranked candidates to the ads that it shows. A block takes a query. `__init__.py` has the twin.

#include "../sums.cuh"

#define NO_VALUE __longlong_as_double(0xfff0000000000000ull)

struct Candidates {
    const long long* places;
    const float *scores, *ctr;
    const double* bids;
    const u64* advertisers;
};

struct Terms { double count, k, floor, cap; };
struct FewTerms { Terms terms[96]; };  // come among the arguments when the pointer to the terms is null
struct Winner { double place, value, ctr, bid, score; };

// A bitonic sort by falling value. Equal values keep the order of retrieval.
__device__ void sort(double* values, int* positions, int size) {
    for (int run = 2; run <= size; run *= 2)
        for (int gap = run / 2; gap; gap /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                const int low = 2 * pair - (pair & (gap - 1)), high = low + gap;
                const double a = values[low], b = values[high];
                const int first = positions[low], second = positions[high];
                if ((b > a || (b == a && second < first)) == !(low & run))
                    values[low] = b, values[high] = a, positions[low] = second, positions[high] = first;
            }
            __syncthreads();
        }
}

// `size` is the power of two that holds `width`. Past SHARED_SIZE, `scratch` has 12 bytes for each, for each query.
extern "C" __global__ void __launch_bounds__(THREADS)
run_auctions(const Candidates all, int width, int size, const Terms* given, const __grid_constant__ FewTerms few,
             char* scratch, int most, Winner* winners) {
    __shared__ double own_values[SHARED_SIZE];
    __shared__ int own_positions[SHARED_SIZE];
    __shared__ unsigned warp_sums[32], shown;
    const long long q = blockIdx.x, base = q * width;
    const Terms terms = given ? given[q] : few.terms[q];
    double* values = scratch ? (double*)(scratch + 12 * q * size) : own_values;
    int* positions = scratch ? (int*)(values + size) : own_positions;
    winners += q * most;

    int worthy = 0;
    for (int first = 0; first < size; first += THREADS) {
        const int at = first + threadIdx.x;
        const bool found = at < width && at < terms.count && all.places[base + at] >= 0;
        const double value = found ? all.bids[base + at] * all.ctr[base + at] : 0;
        const bool enough = found && value >= terms.floor;  // a value that is not a number never is
        if (at < size) values[at] = enough ? value : NO_VALUE, positions[at] = at;
        worthy += __syncthreads_count(enough);
    }
    sort(values, positions, size);

    // An ad is shown if fewer than `cap` better ones have its advertiser. These take the values' place.
    u64* advertisers = (u64*)values;
    const int k = terms.k, cap = terms.cap;
    int filled = 0;
    for (int first = 0; first < worthy && filled < k; first += THREADS) {
        const int at = first + threadIdx.x;
        const long long cell = at < worthy ? base + positions[at] : 0;
        const u64 advertiser = at < worthy && cap ? all.advertisers[cell] : 0;
        if (at < worthy) advertisers[at] = advertiser;
        __syncthreads();
        int better = 0;
        if (advertiser)
#pragma unroll 8
            for (int other = 0; other < at; ++other) better += advertisers[other] == advertiser;
        const bool allowed = at < worthy && (!advertiser || better < cap);
        const unsigned through = filled + block_prefix_sum(allowed, warp_sums);
        if (allowed && through <= k) {
            const double bid = all.bids[cell], ctr = all.ctr[cell];
            winners[through - 1] = {(double)all.places[cell], bid * ctr, ctr, bid, all.scores[cell]};
        }
        if (threadIdx.x == THREADS - 1) shown = through;
        __syncthreads();
        filled = shown;
    }
    for (int at = min(filled, k) + threadIdx.x; at < most; at += THREADS) winners[at] = {-1, 0, 0, 0, 0};
}
