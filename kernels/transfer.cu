// The one copy out. Launching a kernel once costs the host less than asking the copy engine for each piece.

struct Piece { const int* words; long long first, count; };

// The grid is (blocks that share a piece, pieces). `pieces` and `pinned` are in the host's memory.
extern "C" __global__ void copy_out(const volatile Piece* pieces, int* pinned) {
    __shared__ Piece piece;
    if (threadIdx.x < 3) ((long long*)&piece)[threadIdx.x] = ((const volatile long long*)(pieces + blockIdx.y))[threadIdx.x];
    __syncthreads();
    for (long long at = blockIdx.x * blockDim.x + threadIdx.x; at < piece.count; at += gridDim.x * blockDim.x)
        pinned[piece.first + at] = piece.words[at];
}
