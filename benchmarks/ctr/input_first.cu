// The lookup with its threads laid over the input: one for each id, which copies that id's whole vector.
extern "C" __global__ void input_first(const float4* const* tables, const int* ids, float4* output, int count,
                                       int fields, int quads) {
  const int id = blockIdx.x * blockDim.x + threadIdx.x;
  if (id >= count) return;
  const float4* vector = tables[id % fields] + (long long)ids[id] * quads;
#pragma unroll 4
  for (int quad = 0; quad < quads; ++quad) output[(long long)id * quads + quad] = __ldg(vector + quad);
}
