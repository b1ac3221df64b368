// A matrix product on Hopper's tensor cores, whose results go straight from registers into generated code.
//
// A block takes ROWS x COLUMNS of the result. One thread feeds a ring of shared-memory slots through the copy engine,
// and each warpgroup multiplies 64 rows. A slot holds 128 bytes of each row of both operands: 64 halves, or with SPLIT,
// 32 floats on the left and their weights' 32 high and 32 low halves on the right. `hopper.py` lays the weights out.
// A LOOPED block takes one tile of rows after another, and the ring fills for the next while it finishes the last.

#define PRODUCT(threads) extern "C" __global__ __launch_bounds__(threads, 1) void

struct alignas(64) TensorMap { char opaque[128]; };

DEVICE void expect_bytes(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
}

DEVICE void await(unsigned barrier, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               : : "r"(barrier), "r"(parity) : "memory");
}

DEVICE void release(unsigned barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory"); }

DEVICE void fetch_bytes(unsigned to, const char* from, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               : : "r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

DEVICE void fetch_rows(unsigned to, const TensorMap* map, int column, int row, unsigned barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               : : "r"(to), "l"(map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

// How the tensor cores are told of a tile whose rows are 128 swizzled bytes. Adding 2 moves on by 16 halves.
DEVICE unsigned long long tile_at(unsigned address) { return address >> 4 & 0x3fff | 1ULL << 16 | 64ULL << 32 | 1ULL << 62; }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
template <int LEFT> DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(LEFT) : "memory"); }
// The compiler may move no use of the sums across this, which it would, knowing nothing of the products in flight.
template <int N> DEVICE void settle(float (&sums)[N]) { LANES asm volatile("" : "+f"(sums[n]) : : "memory"); }

DEVICE void split_pair(float x, float y, unsigned& high, unsigned& low) {
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(high) : "f"(y), "f"(x));
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(low) : "f"(y - half_value(high >> 16)), "f"(x - half_value(high)));
}

// Starts to fetch the block's part of a vector that `finish` will read, such as a bias.
template <int COLUMNS> DEVICE void prefetch(const float* vector, int length) {
  const int column = blockIdx.y * COLUMNS + threadIdx.x * 8;
  if (threadIdx.x < COLUMNS / 8 && column < length) asm volatile("prefetch.global.L1 [%0];" : : "l"(vector + column));
}

// Starts to fetch into L2 the block's part of a row that `finish` will read. Four neighbouring threads share the row.
template <int COLUMNS, class Cell> DEVICE void prefetch_row(const Cell* row, int length) {
  constexpr int LINE = 128 / sizeof(Cell);
  _Pragma("unroll") for (int first = 0; first < COLUMNS; first += 4 * LINE) {
    const int own = first + threadIdx.x % 4 * LINE, column = blockIdx.y * COLUMNS + own;
    if (own < COLUMNS && column < length) asm volatile("prefetch.global.L2 [%0];" : : "l"(row + column));
  }
}

// A place in the ring. Its parity changes with each lap, as that of the slot's barriers does.
template <int SLOTS> struct Cursor {
  int slot, parity;
  DEVICE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};

// `sizes` has SIZES numbers a row, the largest of which is the largest size in that row of the left operand.
// `prepare(zero, row)` is told of a row well before it is finished.
// `finish(zero, row, r, item, last, y)` gets a row's `item`th vector of results. A thread has two rows, `r` 0 and 1, and
// shares each with three neighbours. `last` marks its last vector of that row.
template <bool SPLIT, int ROWS, int COLUMNS, int SLOTS, int TURNS, int SIZES, bool LOOPED, class Prepare, class Finish>
DEVICE void product(const TensorMap* left, const char* weights, const float* sizes, const i64* record, Prepare prepare,
                    Finish finish) {
  constexpr int WARPS = ROWS / 16, SLOT = (ROWS + COLUMNS) * 128;
  const unsigned local = __cvta_generic_to_shared(local_memory), ring = local + 1023 & ~1023u;
  const unsigned full = ring + SLOTS * SLOT, empty = full + 8 * SLOTS;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const bool fetches = threadIdx.x == WARPS * 32;
  if (fetches) {
    asm volatile("prefetch.tensormap [%0];" : : "l"(left) : "memory");
    for (int slot = 0; slot < SLOTS; ++slot) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(full + 8 * slot) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(empty + 8 * slot), "n"(WARPS) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
  }
  __syncthreads();
  // A block has at least one, whose weights it asks for before it knows the number of rows.
  const auto count_tiles = [&](int zero) {
    if (!LOOPED) return 1;
    const int stride = gridDim.x * ROWS, first = blockIdx.x * ROWS;
    return max(((int)record[zero] - first + stride - 1) / stride, 1);
  };

  if (warp >= WARPS) {
    if (ROWS > 64) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (fetches) {
      weights += (i64)blockIdx.y * TURNS * COLUMNS * 128;
      const auto right = [&](int turn, int slot) {
        expect_bytes(full + 8 * slot, SLOT);
        fetch_bytes(ring + slot * SLOT + ROWS * 128, weights + turn * COLUMNS * 128, COLUMNS * 128, full + 8 * slot);
      };
      for (int turn = 0; turn < SLOTS; ++turn) right(turn, turn);  // while the kernel before this one ends
      const int tiles = count_tiles(wait_for_inputs());
      Cursor<SLOTS> next = {0, 1};
      for (int tile = 0; tile < tiles; ++tile) {
        const int top = (tile * gridDim.x + blockIdx.x) * ROWS;
        _Pragma("unroll 1") for (int turn = 0; turn < TURNS; ++turn, next.advance()) {
          if (tile || turn >= SLOTS) await(empty + 8 * next.slot, next.parity), right(turn, next.slot);
          fetch_rows(ring + next.slot * SLOT, left, turn * (SPLIT ? 32 : 64), top, full + 8 * next.slot);
        }
      }
    }
    return;
  }

  if (ROWS > 64) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  const int zero = wait_for_inputs(), tiles = count_tiles(zero);
  const int own = warp * 16 + lane / 4;  // and the row 8 below
  Cursor<SLOTS> next = {0, 0};
  _Pragma("unroll 1") for (int tile = 0; tile < tiles; ++tile) {
    const int row = (tile * gridDim.x + blockIdx.x) * ROWS + own + zero;
    float sums[COLUMNS / 2] = {}, small_sums[SPLIT ? COLUMNS / 2 : 1] = {}, unit[2], scale[2];
    if constexpr (SPLIT) _Pragma("unroll") for (int r = 0; r < 2; ++r) {
      Vec<float, 1> size = {};
      _Pragma("unroll") for (int n = 0; n < SIZES; n += 4)
        size = op_max(size, load_one<float, 1>(sizes + (row + 8 * r) * SIZES + min(n + lane % 4, SIZES - 1)));
      size = op_unit(across_warp<false, 1, 4>(size));
      unit[r] = size.at[0], scale[r] = op_invert(size).at[0];
    }
    if (LOOPED) prepare(zero, row), prepare(zero, row + 8);
    // A turn's slot is free once the next turn has begun, and its own products are done.
    int last_slot = 0;
    const auto free_slot = [&](int turn) {
      const bool needed = turn >= 0 && turn + SLOTS < (tiles - tile) * TURNS;
      if (needed && lane == 0) release(empty + last_slot * 8);
    };
    settle(sums), settle(small_sums);
    if constexpr (SPLIT) {
      // A turn has two steps of 16 inputs. Each is read and split while the one before it is multiplied, which on an
      // H200 takes about 2 us off a call with three layers of 512.
      static_assert(SLOTS > 2 || SLOTS == TURNS, "the next turn is awaited before the last one's slot is freed");
      const char* cells = local_memory + (ring - local) + own * 128;
      float4 x[2][2];                        // by step and row
      unsigned high[2][2][4], low[2][2][4];  // by turn and step: products in flight still read the last turn's
      const auto read = [&](int slot) {
        _Pragma("unroll") for (int k = 0; k < 2; ++k) _Pragma("unroll") for (int r = 0; r < 2; ++r)
          x[k][r] = *(const float4*)(cells + slot * SLOT + r * 8 * 128 + ((lane % 4 * 2 + k) ^ lane / 4) * 16);
      };
      const auto split = [&](int now, int k) {
        _Pragma("unroll") for (int r = 0; r < 2; ++r) {
          split_pair(x[k][r].x * scale[r], x[k][r].y * scale[r], high[now][k][r], low[now][k][r]);
          split_pair(x[k][r].z * scale[r], x[k][r].w * scale[r], high[now][k][r + 2], low[now][k][r + 2]);
        }
        _Pragma("unroll") for (int n = 0; n < 4; ++n) asm volatile("" : "+r"(high[now][k][n]), "+r"(low[now][k][n]) : : "memory");
      };
      // Tensor cores round their sums down, so the small terms have their own, and do not wear the large one away.
      const auto take_step = [&](int now, int k, int slot) {
        const auto right = tile_at(ring + ROWS * 128) + slot * (SLOT / 16) + 2 * k;
        begin_products();
        multiply(small_sums, low[now][k], right);
        multiply(sums, high[now][k], right);
        multiply(small_sums, high[now][k], right + 4);
        commit_products();
      };
      const auto take_turn = [&](int turn, int now) {
        const int slot = next.slot;
        take_step(now, 0, slot);
        split(now, 1);
        next.advance();
        if (turn + 1 < TURNS) await(full + next.slot * 8, next.parity);
        read(turn + 1 < TURNS ? next.slot : slot);  // after the last turn, nothing uses it
        take_step(now, 1, slot);
        await_products<2>();
        free_slot(turn - 1), last_slot = slot;
        split(1 - now, 0);
      };
      await(full + next.slot * 8, next.parity), read(next.slot), split(0, 0);
      _Pragma("unroll 1") for (int turn = 0; turn + 1 < TURNS; turn += 2) take_turn(turn, 0), take_turn(turn + 1, 1);
      if (TURNS % 2) take_turn(TURNS - 1, 0);
    } else {
      _Pragma("unroll 2") for (int turn = 0; turn < TURNS; ++turn, next.advance()) {
        const unsigned slot = ring + next.slot * SLOT;
        await(full + next.slot * 8, next.parity);
        begin_products();
        _Pragma("unroll") for (int k = 0; k < 4; ++k)
          multiply(sums, tile_at(slot + warp / 4 * 64 * 128) + 2 * k, tile_at(slot + ROWS * 128) + 2 * k);
        commit_products();
        await_products<1>();
        free_slot(turn - 1), last_slot = next.slot;
      }
    }
    await_products<0>();
    settle(sums), settle(small_sums);
    if (LOOPED) free_slot(TURNS - 1);
    if constexpr (SPLIT) {
      _Pragma("unroll") for (int n = 0; n < COLUMNS / 2; ++n) sums[n] = (sums[n] + small_sums[n]) * unit[n / 2 % 2];
      settle(sums);
    }
    constexpr int N = SPLIT ? 4 : 8, GROUPS = COLUMNS / (4 * N);
    _Pragma("unroll") for (int group = 0; group < GROUPS; ++group) _Pragma("unroll") for (int r = 0; r < 2; ++r) {
      Vec<float, N> y;
      LANES y.at[n] = sums[group * 2 * N + n / 2 * 4 + r * 2 + n % 2];
      finish(zero, row + 8 * r, r, (blockIdx.y * GROUPS + group) * 4 + lane % 4, group == GROUPS - 1, y);
    }
  }
}
