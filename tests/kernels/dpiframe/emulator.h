// Stands in for hardware.cuh, so that a generated kernel runs on a CPU. Each thread of a block is a fibre, which runs
// until it must wait: a missing barrier therefore reads memory that is still poisoned.

#include <cmath>
#include <cstring>
#include <ucontext.h>

#define DEVICE static inline
#define KERNEL(threads, blocks) extern "C" void
#define __grid_constant__
#define __builtin_assume(condition)

struct Index { unsigned x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct Barrier { int arrived, passed; };

static Index threadIdx, blockIdx;
alignas(16) static char local_memory[1 << 17];
static char stacks[256][1 << 16];
static ucontext_t scheduler, fibres[256];
static Barrier block_barrier, warp_barriers[8];
static long long exchange[256];
static int current, block_size, running;
static bool ended[256];
static void (*body)();

template <class To, class From> DEVICE To same_bits(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
DEVICE float __int_as_float(int x) { return same_bits<float>(x); }
DEVICE int __float_as_int(float x) { return same_bits<int>(x); }
DEVICE unsigned short half_bits(float x) { return same_bits<unsigned short>((_Float16)x); }
DEVICE float half_value(unsigned short bits) { return same_bits<_Float16>(bits); }
DEVICE float larger(float a, float b) { return a > b || a != a ? a : b; }
DEVICE int wait_for_inputs() { return 0; }
template <class T> DEVICE T __ldg(const T* cell) { return *cell; }

DEVICE void meet(Barrier& barrier, int threads) {
  const int passed = barrier.passed;
  if (++barrier.arrived == threads) barrier = {0, passed + 1};
  while (barrier.passed == passed) swapcontext(&fibres[current], &scheduler);
}
DEVICE void __syncthreads() { meet(block_barrier, block_size); }
DEVICE void __syncwarp() { meet(warp_barriers[current / 32], 32); }

template <class T> DEVICE T __shfl_xor_sync(unsigned, T value, int distance) {
  memcpy(&exchange[current], &value, sizeof value);
  __syncwarp();
  memcpy(&value, &exchange[current ^ distance], sizeof value);
  __syncwarp();
  return value;
}

static void fibre() { body(); ended[current] = true; --running; }

static void run_block(void (*kernel)(), Index threads) {
  body = kernel, block_size = threads.x * threads.y;
  memset(local_memory, 0xff, sizeof local_memory);
  for (int n = 0; n < block_size; ++n) {
    getcontext(&fibres[n]);
    fibres[n].uc_stack = {stacks[n], 0, sizeof stacks[n]}, fibres[n].uc_link = &scheduler, ended[n] = false;
    makecontext(&fibres[n], fibre, 0);
  }
  for (running = block_size; running;)
    for (current = 0; current < block_size; ++current)
      if (threadIdx = {current % threads.x, current / threads.x}; !ended[current]) swapcontext(&scheduler, &fibres[current]);
}

struct TensorMap { const float* results; long long pitch; };
static const void* given_words;
static TensorMap given_map;
template <class Words> static void call(void (*kernel)(Words)) { kernel(*(const Words*)given_words); }
template <class Words> static void call(void (*kernel)(Words, TensorMap)) { kernel(*(const Words*)given_words, given_map); }

#define EMULATE(name) \
  extern "C" void run_##name(const void* words, const float* results, int pitch, int blocks, int tiles, unsigned x, unsigned y) { \
    given_words = words, given_map = {results, pitch}; \
    for (blockIdx.y = 0; blockIdx.y < tiles; ++blockIdx.y) \
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block([] { call(name); }, {x, y}); \
  }
