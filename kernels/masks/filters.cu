// Every query's filter in one pass over the rows, and its exclusions. `filters.py` has the twins and the layout.

typedef unsigned int u32;
typedef long long i64;

constexpr int TEST = 0, TEST_BID = 1, PUSH = 2, POP = 3, FLIP = 4, STACK = 32;

struct Step { i64 action, column, low, span, table; };
struct Column { const int *codes, *rows, *starts; };

struct Filters {
    const i64* step_offsets;
    const Step* steps;
    const unsigned char* tables;
    const i64* edge_offsets;
    const double* edges;
    const Column* columns;
};

struct Wanted {
    int low;
    u32 span;
    const unsigned char* table;

    __device__ u32 operator()(int code) const {
        const u32 at = code - low;
        return at < span && (!table || table[at >> 3] >> (at & 7) & 1);
    }
};

__device__ inline u32 test_word(const Column& column, i64 word, const Wanted& wanted) {
    u32 bits = 0;
    if (column.starts) {
        for (int at = column.starts[word], end = column.starts[word + 1]; at < end; ++at)
            bits |= wanted(column.codes[at]) << (column.rows[at] & 31);
        return bits;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const int4 four = __ldg((const int4*)column.codes + 8 * word + i);
        bits |= (wanted(four.x) | wanted(four.y) << 1 | wanted(four.z) << 2 | wanted(four.w) << 3) << 4 * i;
    }
    return bits;
}

__device__ inline int edges_reached(const double* edges, int count, double bid) {
    int low = 0;
    for (int high = count; low < high;) {
        const int middle = (low + high) / 2;
        if (edges[middle] <= bid) low = middle + 1;
        else high = middle;
    }
    return low;
}

// A thread takes one word of one query. A word's queries are neighbours, so that they read its codes together.
extern "C" __global__ void apply_filters(const Filters filters, int queries, i64 words, const u32* masks,
                                         i64 mask_stride, const double* bids, u32* passed) {
    const i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x, word = thread / queries, q = thread % queries;
    if (word >= words) return;
    const u32 eligible = masks[q * mask_stride + word];
    u32 value = 0, stack[STACK];
    int depth = 0, bid_codes[32];
    if (const int count = filters.edge_offsets[q + 1] - filters.edge_offsets[q])
        for (u32 left = eligible; left; left &= left - 1) {
            const int bit = __ffs(left) - 1;
            bid_codes[bit] = edges_reached(filters.edges + filters.edge_offsets[q], count, bids[32 * word + bit]);
        }
    for (i64 at = filters.step_offsets[q], end = filters.step_offsets[q + 1]; eligible && at < end; ++at) {
        const Step step = filters.steps[at];
        const Wanted wanted = {(int)step.low, (u32)step.span, step.table < 0 ? nullptr : filters.tables + step.table};
        if (step.action == PUSH) stack[depth++] = value, value = 0;
        else if (step.action == POP) value |= stack[--depth];
        else if (step.action == FLIP) value = ~value;
        else if (step.action == TEST && step.span) value |= test_word(filters.columns[step.column], word, wanted);
        else if (step.action == TEST_BID && step.span)
            for (u32 left = eligible; left; left &= left - 1)
                value |= wanted(bid_codes[__ffs(left) - 1]) << (__ffs(left) - 1);
    }
    passed[q * words + word] = eligible & value;
}

extern "C" __global__ void clear_bits(const i64* bits, i64 count, u32* masks) {
    const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (at < count) atomicAnd(masks + (bits[at] >> 5), ~(1u << (bits[at] & 31)));
}
