// Many small copies as one. Launching a kernel once costs the host less than asking the copy engine for each piece.

struct Piece { const int* words; int* pinned; long long count; };
struct Pieces { Piece all[8]; };

// The grid is (blocks that share a piece, pieces).
extern "C" __global__ void copy_out(const Pieces pieces) {
    const Piece piece = pieces.all[blockIdx.y];
    for (long long at = blockIdx.x * blockDim.x + threadIdx.x; at < piece.count; at += gridDim.x * blockDim.x)
        piece.pinned[at] = piece.words[at];
}

extern "C" __global__ void write_words(int* const* addresses, const int* words, long long count) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at < count) *addresses[at] = words[at];
}
