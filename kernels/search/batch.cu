// The one copy in. As a kernel it needs no hand-over from the copy engine, which takes longer than these few bytes.

extern "C" __global__ void copy_batch(const int4* pinned, int pieces, int4* staged) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < pieces) staged[at] = __ldcv(pinned + at);
}
