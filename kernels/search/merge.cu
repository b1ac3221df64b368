// Two indexes' hits as one list. `merge.py` has the twin.

// How many of these falling scores come before `score`.
__device__ inline int ahead_of(float score, const float* scores, int count, bool ties) {
    int low = 0;
    for (int high = count; low < high;) {
        const int middle = (low + high) / 2;
        if (scores[middle] > score || (ties && scores[middle] == score)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// A thread takes one hit of either list. Its place is its own, plus the hits of the other list that are ahead of it.
extern "C" __global__ void merge_hits(const long long* rows, const float* scores, int count,
                                      const long long* later_rows, const float* later_scores, int later_count,
                                      long long first_row, long long* merged_rows, float* merged_scores, int k) {
    const long long q = blockIdx.y;
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= count + later_count) return;
    const bool later = at >= count;
    at -= later ? count : 0;
    scores += q * count, later_scores += q * later_count;
    const long long row = later ? later_rows[q * later_count + at] : rows[q * count + at];
    const float score = later ? later_scores[at] : scores[at];
    const int place = at + ahead_of(score, later ? scores : later_scores, later ? count : later_count, later);
    if (place >= k) return;
    merged_rows[q * k + place] = later && row >= 0 ? row + first_row : row;
    merged_scores[q * k + place] = score;
}
