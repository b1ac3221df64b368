// A user's vector and weighted features, from their fields and clicks. A block takes a user.
// The twin is `towers/retrieval/host.py`, and `crosses.py` beside it explains the constants and a tally's columns.
// No sum depends on the order in which threads run, so a user always gets the same bits.

#include "../sums.cuh"

constexpr int MAX_NEIGHBOURS = 400, NEIGHBOUR_SOURCES = 64, LAST_FADE = 1023, PACES = 3, POOLS = 2 * PACES;
constexpr int RECENT = 0, FRESH = 3, NEAR = 6, COUNT = 9, VISITS = 10, CLICKS_SINCE = 11, HOURS_SINCE = 12;
constexpr int LENGTH = 13, PAUSE = 14, TIMED = 15, REACH = 16, COLUMNS = 17;
constexpr int GATE_QUADS = 4, HABIT_ROW = COLUMNS, BIAS_ROW = COLUMNS + 1, OUT_ROW = COLUMNS + 2;
constexpr float FAINT = 0.15f;
constexpr double FAINTEST = 30;
__constant__ double HALF_LIVES[2 * PACES] = {1.5, 8, 40, 24, 240, 1440};  // in clicks, and in hours
__constant__ float FLOORS[COLUMNS] = {.05f, .05f, .05f, .05f, .05f, .05f, .01f, .01f, .01f, .5f, .5f, 1, 1, 1, 1, 1, 5};

constexpr int WARPS = THREADS / 32, ROUND = 64;  // a round of clicks has a bit for each in an entry's marks
constexpr int SLOT_BITS = 12, SLOTS = 1 << SLOT_BITS;
constexpr float NEAR_UNIT = 1.f / (1ll << 32);
static_assert(MAX_FEATURES + THREADS < SLOTS && NEIGHBOUR_SOURCES <= ROUND);

// Mirrors _ARRAYS in __init__.py, and then the sizes.
struct Model {
    const long long *feature_offsets, *neighbour_offsets, *starts, *fields;
    const int *features, *neighbours, *rows, *kinds;
    const float *neighbour_weights, *reach, *habit, *gates, *bias, *profile, *table, *pooled, *second;
    int dim, hidden, deep, width, id_width, kind_count, hitmatch;  // hidden units feed the outputs 1 to `deep`
};

struct Batch {
    const long long *offsets, *ads;
    const double *hours, *pauses;
    const int* ids;
    int* queries;  // written, as `GpuQueries` lays them out
};

// One user's. The pools, the tower's outputs, the ids and their shares follow it.
struct Entries {
    u64 marks[MAX_FEATURES], near[PACES][MAX_FEATURES];
    double visited[MAX_FEATURES];
    float counts[LENGTH][MAX_FEATURES];
    int features[MAX_FEATURES], rows[MAX_FEATURES];  // the row of a field's value is negated
};
static_assert(sizeof(Entries) == ENTRY_BYTES * MAX_FEATURES);

struct Shared {
    union {
        struct { int keys[SLOTS], entries[SLOTS]; } table;
        float pools[WARPS][POOLS][32];
    };
    long long span[2], ads[ROUND], first_links[ROUND];
    double pause, hours[ROUND];
    float fades[ROUND][2 * PACES], totals[PACES];
    unsigned links_before[ROUND + 1], warp_sums[32];
};

// Read the round of clicks from `first` on, and find their compressed rows. Returns how many links those hold.
__device__ unsigned begin_round(Shared& shared, const Batch& batch, int first, int end, const long long* offsets) {
    const int click = threadIdx.x % ROUND, job = threadIdx.x / ROUND;
    const bool real = first + click < end;
    if (job == 0 && real) shared.ads[click] = batch.ads[shared.span[0] + first + click];
    if (job == 1 && real) shared.hours[click] = batch.hours[shared.span[0] + first + click];
    __syncthreads();
    unsigned links = 0;
    if (job == 0 && real) {
        shared.first_links[click] = offsets[shared.ads[click]];
        links = offsets[shared.ads[click] + 1] - shared.first_links[click];
    } else if (const int pace = job - 1; real && pace < 2 * PACES) {
        const double age = pace < PACES ? min(first + click, LAST_FADE) : shared.hours[click];
        const bool known = pace < PACES || shared.pause >= 0;
        shared.fades[click][pace] = known ? exp2(-min(age / HALF_LIVES[pace], FAINTEST)) : 0;
    }
    links = block_prefix_sum(links, shared.warp_sums);
    if (job == 0) shared.links_before[click + 1] = links;
    __syncthreads();
    return shared.links_before[ROUND];
}

// Which of the round's clicks has this link, and the link's place in the compressed rows.
__device__ int find_link(const Shared& shared, unsigned link, long long& place) {
    int click = 0;
    for (int step = ROUND / 2; step; step /= 2)
        if (shared.links_before[click + step] <= link) click += step;
    place = shared.first_links[click] + (link - shared.links_before[click]);
    return click;
}

// Each thread's feature, or -1, becomes its entry, or -1. While there is room, earlier threads add new ones first.
__device__ int enter(Shared& shared, Entries& own, int feature, int& size, int room) {
    int slot = feature < 0 ? -1 : int(feature * 2654435761u >> (32 - SLOT_BITS));
    while (slot >= 0) {
        const int held = size < room ? atomicCAS(shared.table.keys + slot, -1, feature) : shared.table.keys[slot];
        if (held == feature || (held < 0 && size < room)) break;
        slot = held < 0 ? -1 : (slot + 1) % SLOTS;
    }
    const int claim = MAX_FEATURES + threadIdx.x;  // it loses to any entry's number
    if (slot >= 0) atomicMin(shared.table.entries + slot, claim);
    __syncthreads();
    const bool first = slot >= 0 && shared.table.entries[slot] == claim;
    const int added = size + block_prefix_sum(first, shared.warp_sums) - 1;
    if (first && added < room) {
        shared.table.entries[slot] = added;
        own.features[added] = feature, own.marks[added] = 0, own.visited[added] = -1;
        for (int pace = 0; pace < PACES; ++pace) own.near[pace][added] = 0;
        for (int column = 0; column < LENGTH; ++column) own.counts[column][added] = 0;
    }
    size = min(size + __syncthreads_count(first), room);
    const int entry = slot < 0 ? MAX_FEATURES : shared.table.entries[slot];
    __syncthreads();
    return entry < MAX_FEATURES ? entry : -1;
}

// Add the round's marked clicks to one entry, newest first.
__device__ void count_clicks(const Shared& shared, Entries& own, int entry, int first) {
    u64 marks = own.marks[entry];
    if (!marks) return;
    float faded[2 * PACES], count = own.counts[COUNT][entry], visits = own.counts[VISITS][entry];
    double visited = own.visited[entry];
    for (int pace = 0; pace < 2 * PACES; ++pace) faded[pace] = own.counts[RECENT + pace][entry];
    for (; marks; marks &= marks - 1) {
        const int click = __ffsll(marks) - 1;
        if (!count) {
            own.counts[CLICKS_SINCE][entry] = first + click;
            own.counts[HOURS_SINCE][entry] = shared.hours[click];
        }
        const double moment = shared.pause >= 0 ? shared.hours[click] : first + click;
        count += 1, visits += visited != moment, visited = moment;
        for (int pace = 0; pace < 2 * PACES; ++pace) faded[pace] += shared.fades[click][pace];
    }
    static_assert(FRESH == RECENT + PACES);
    for (int pace = 0; pace < 2 * PACES; ++pace) own.counts[RECENT + pace][entry] = faded[pace];
    own.counts[COUNT][entry] = count, own.counts[VISITS][entry] = visits;
    own.visited[entry] = visited, own.marks[entry] = 0;
}

// Returns how many entries the clicked ads' features make.
__device__ int tally_clicks(Shared& shared, Entries& own, const Model& model, const Batch& batch, int length) {
    int size = 0;
    for (int first = 0; first < length; first += ROUND) {
        const unsigned links = begin_round(shared, batch, first, length, model.feature_offsets);
        for (unsigned link = threadIdx.x; link - threadIdx.x < links; link += THREADS) {
            long long place;
            const int click = find_link(shared, link, place);
            const int entry = enter(shared, own, link < links ? model.features[place] : -1, size, MAX_FEATURES);
            if (entry >= 0) atomicOr(own.marks + entry, 1ull << click);
        }
        __syncthreads();
        for (int entry = threadIdx.x; entry < size; entry += THREADS) count_clicks(shared, own, entry, first);
        if (const int pace = THREADS - 1 - threadIdx.x; pace < PACES)
            for (int click = 0; click < min(ROUND, length - first); ++click)
                shared.totals[pace] += shared.fades[click][pace];
        __syncthreads();
    }
    return size;
}

// Returns how many entries there are with the latest clicks' neighbours. Their weights are summed in fixed point.
__device__ int tally_neighbours(Shared& shared, Entries& own, const Model& model, const Batch& batch, int length,
                                int size) {
    const int room = min(size + MAX_NEIGHBOURS, MAX_FEATURES);
    const unsigned links = begin_round(shared, batch, 0, min(length, NEIGHBOUR_SOURCES), model.neighbour_offsets);
    for (unsigned link = threadIdx.x; link - threadIdx.x < links; link += THREADS) {
        long long place;
        const int click = find_link(shared, link, place);
        const float weight = link < links ? model.neighbour_weights[place] : 0;
        const int entry = enter(shared, own, link < links ? model.neighbours[place] : -1, size, room);
        for (int pace = 0; pace < PACES && entry >= 0; ++pace)
            atomicAdd(own.near[pace] + entry, (u64)llrintf(shared.fades[click][pace] * weight / NEAR_UNIT));
    }
    __syncthreads();
    return size;
}

__device__ float gate(const Shared& shared, const Entries& own, const Model& model, int entry, int length) {
    const int feature = own.features[entry];
    float inputs[HABIT_ROW + 1], total = 0;
    for (int column = 0; column < LENGTH; ++column) inputs[column] = own.counts[column][entry];
    for (int pace = 0; pace < PACES; ++pace) inputs[NEAR + pace] = (long long)own.near[pace][entry] * NEAR_UNIT;
    inputs[LENGTH] = length, inputs[PAUSE] = max(shared.pause, 0.0), inputs[TIMED] = shared.pause >= 0;
    inputs[REACH] = model.reach[feature], inputs[HABIT_ROW] = model.habit[model.rows[feature]];
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) inputs[column] = logf(inputs[column] + FLOORS[column]);
    const float4* weights = (const float4*)model.gates + model.kinds[feature] * (OUT_ROW + 1) * GATE_QUADS;
#pragma unroll 1
    for (int quad = 0; quad < GATE_QUADS; ++quad, ++weights) {
        float4 units = weights[BIAS_ROW * GATE_QUADS];
#pragma unroll
        for (int row = 0; row <= HABIT_ROW; ++row) {
            const float4 four = weights[row * GATE_QUADS];
            units.x += inputs[row] * four.x, units.y += inputs[row] * four.y;
            units.z += inputs[row] * four.z, units.w += inputs[row] * four.w;
        }
        const float4 out = weights[OUT_ROW * GATE_QUADS];
        total += max(units.x, 0.f) * out.x + max(units.y, 0.f) * out.y;
        total += max(units.z, 0.f) * out.z + max(units.w, 0.f) * out.w;
    }
    return total;
}

// The embeddings of the clicked ads' ids, and of their fields, at each pace. A warp takes a share of the entries.
__device__ void pool(Shared& shared, Entries& own, const Model& model, int clicked, float* pools) {
    for (int entry = threadIdx.x; entry < clicked; entry += THREADS)
        own.rows[entry] = model.rows[own.features[entry]] * (model.kinds[own.features[entry]] ? -1 : 1);
    __syncthreads();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (int place = lane; place - lane < model.width; place += 32) {
        float sums[POOLS] = {};
#pragma unroll 4
        for (int entry = warp; entry < clicked; entry += WARPS) {
            const int row = own.rows[entry];
            const float value = model.table[(long long)abs(row) * model.width + min(place, model.width - 1)];
            for (int pace = 0; pace < PACES; ++pace) {
                const float count = own.counts[RECENT + pace][entry], term = count >= FAINT ? count * value : 0;
                sums[pace] += row > 0 ? term : 0, sums[PACES + pace] += row < 0 ? term : 0;
            }
        }
        for (int number = 0; number < POOLS; ++number) shared.pools[warp][number][lane] = sums[number];
        __syncthreads();
        if (warp < POOLS && place < model.width) {
            float sum = 0;
            for (int other = 0; other < WARPS; ++other) sum += shared.pools[other][warp][lane];
            const float shares = warp < PACES ? 1 : max(model.kind_count - 1, 1);
            pools[warp * model.width + place] = clicked ? sum / sqrtf(shared.totals[warp % PACES] * shares) : 0;
        }
        __syncthreads();
    }
}

__device__ float product(const float* vector, const float* column, int rows, int stride) {
    float sum = 0;
#pragma unroll 16
    for (int row = 0; row < rows; ++row) sum += vector[row] * column[(long long)row * stride];
    return sum;
}

__device__ void run_tower(const Model& model, const int* ids, const float* pools, float* shares, float* outputs,
                          float* vector) {
    for (int column = threadIdx.x; column < model.id_width; column += THREADS) {
        int values = 0;
        for (int other = 0; other < model.id_width; ++other)
            values += model.fields[other] == model.fields[column] && ids[other] > 0;
        shares[column] = ids[column] > 0 ? 1.f / values : 0;
    }
    __syncthreads();
    const int count = model.dim + model.hidden;
    for (int output = threadIdx.x; output < count; output += THREADS) {
        float sum = model.bias[output] + product(pools, model.pooled + output, POOLS * model.width, count);
#pragma unroll 8
        for (int column = 0; column < model.id_width; ++column)
            sum += shares[column] * model.profile[(model.starts[column] + ids[column]) * count + output];
        outputs[output] = output < model.dim ? sum : max(sum, 0.f);
    }
    __syncthreads();
    for (int output = threadIdx.x; output < model.dim; output += THREADS) {
        const bool deep = 0 < output && output <= model.deep;
        const float* column = model.second + output - 1;
        vector[output] = outputs[output] + (deep ? product(outputs + model.dim, column, model.hidden, model.deep) : 0);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
embed_users(const __grid_constant__ Model model, const __grid_constant__ Batch batch, char* scratch, long long stride) {
    __shared__ Shared shared;
    const long long user = blockIdx.x;
    Entries& own = *(Entries*)(scratch + user * stride);
    float *pools = (float*)(&own + 1), *outputs = pools + POOLS * model.width;
    float* shares = outputs + model.dim + model.hidden;
    int* ids = (int*)(shares + model.id_width);

    if (threadIdx.x < 2) shared.span[threadIdx.x] = batch.offsets[user + threadIdx.x];
    if (threadIdx.x == 32) shared.pause = batch.pauses[user];
    for (int column = THREADS - 1 - threadIdx.x; column < model.id_width; column += THREADS)
        ids[column] = batch.ids[user * model.id_width + column];
    for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS)
        shared.table.keys[slot] = -1, shared.table.entries[slot] = MAX_FEATURES + THREADS;
    if (threadIdx.x < PACES) shared.totals[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared.links_before[0] = 0;
    __syncthreads();

    const int length = shared.span[1] - shared.span[0], clicked = tally_clicks(shared, own, model, batch, length);
    const int size = model.hitmatch ? tally_neighbours(shared, own, model, batch, length, clicked) : 0;
    int *query = batch.queries + user * (1 + model.dim + 2 * MAX_FEATURES), *features = query + 1 + model.dim;
    for (int entry = threadIdx.x; entry < size; entry += THREADS) {
        features[entry] = own.features[entry];
        features[MAX_FEATURES + entry] = __float_as_int(gate(shared, own, model, entry, length));
    }
    if (threadIdx.x == 0) query[0] = size;
    pool(shared, own, model, clicked, pools);
    run_tower(model, ids, pools, shares, outputs, (float*)query + 1);
}
