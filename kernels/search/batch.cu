// The one copy in. As a kernel it needs no hand-over from the copy engine, which takes longer than these few bytes.

constexpr int AHEAD = 4;

// The grid's own pieces are asked for while `count` is still on its way from the host. A larger batch takes more rounds.
extern "C" __global__ void copy_batch(const int4* pinned, const int* count, int4* staged) {
    const int first = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
    __shared__ int pieces;
    const int4 own = __ldg(pinned + first);
    if (threadIdx.x == 0) pieces = __ldcv(count);  // reads of one address in the host's memory wait for each other
    staged[first] = own;
    __syncthreads();
    for (int at = first + threads; at < pieces; at += AHEAD * threads) {
        int4 ahead[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            if (at + i * threads < pieces) ahead[i] = __ldg(pinned + at + i * threads);
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            if (at + i * threads < pieces) staged[at + i * threads] = ahead[i];
    }
}
