// HitMatch's terms for chosen ads. `matching.py` has the twin.

#include "search/queries.cuh"

constexpr int SLOTS = 4096;  // over twice the features of a query

__device__ int slot_of(int feature) { return (unsigned)feature * 2654435761u >> 20; }

// The grid is (users, blocks that share a user's rows).
extern "C" __global__ void match_rows(const Queries queries, const long long* click_offsets, const long long* clicks,
                                      int share, const int* ids, int id_width, int first_column, int width,
                                      const int* numbers, int number_width, int* matched) {
    __shared__ int keys[SLOTS], weights[SLOTS];
    const GivenQuery query = queries[blockIdx.x];
    for (int slot = threadIdx.x; slot < SLOTS; slot += blockDim.x) keys[slot] = weights[slot] = 0;
    __syncthreads();
    for (int at = threadIdx.x; at < query.size; at += blockDim.x) {
        const int key = query.features[at] + 1;
        int slot = slot_of(key);
        while (atomicCAS(&keys[slot], 0, key)) slot = (slot + 1) % SLOTS;
        weights[slot] = __float_as_int(query.weights[at]);
    }
    __syncthreads();
    for (int own = blockIdx.y * blockDim.x + threadIdx.x; own < share; own += gridDim.y * blockDim.x) {
        const long long row = (long long)blockIdx.x * share + own;
        const int* features = ids + row * id_width + first_column;
        int* out = matched + row * (number_width + width + 1);
        for (int column = 0; column < number_width; ++column) out[column] = numbers[row * number_width + column];
        for (int column = 0; column < width; ++column) {
            const int key = features[column];
            int slot = slot_of(key);
            while (keys[slot] && keys[slot] != key) slot = (slot + 1) % SLOTS;
            out[number_width + column] = key ? weights[slot] : 0;
        }
        const int ad = features[0] - 1, end = click_offsets[blockIdx.x + 1];
        bool repeat = false;
#pragma unroll 8
        for (int at = click_offsets[blockIdx.x]; at < end; ++at) repeat |= clicks[at] == ad;
        out[number_width + width] = __float_as_int(repeat ? 1.0f : 0.0f);
    }
}
