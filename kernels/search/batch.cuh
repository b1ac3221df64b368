// What the kernels know of a batch of queries, and the arithmetic that they must all do alike.

#include "../sums.cuh"

#define MINUS_INFINITY __uint_as_float(0xff800000u)

// Mirrors RECORD in batch.py, which explains the fields. A slot that the batch does not fill has k = 0.
struct Query {
    const unsigned* mask;
    const float* boost;
    long long* rows;
    float* scores;
    int* scanned;
    const long long* earlier_rows;
    const float* earlier_scores;
    long long first_row;
    double unscale;
    int first, last, k;
    float vector_scale, code_step, slack, hit_unit, boost_weight, list_scale, reach;
};

// What one query's kernels hand to each other.
struct Tally {
    float threshold;    // at least k eligible rows, or earlier hits, score this or more
    unsigned narrowed;  // whether Faiss's lists held k eligible rows, or were all the lists
    int tie_words;      // past this word of the mask, a row that only equals the threshold is not among the best
    unsigned scanned, groups, candidates, kept;
};

// The score less the inner product. Rounding is monotonic, so bounds that add this same value stay bounds.
__device__ inline float sparse_score(float hit, float hit_unit, float weighted_boost) {
    return __fmaf_rn(hit, hit_unit, weighted_boost);
}

__device__ inline float sparse_score(int hit, float hit_unit, float boost, float boost_weight) {
    return sparse_score((float)hit, hit_unit, __fmul_rn(boost, boost_weight));
}

__device__ inline float upper_bfloat(unsigned pair) { return __uint_as_float(pair & 0xffff0000u); }
