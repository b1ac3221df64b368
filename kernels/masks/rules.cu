// The three passes that programs.py describes. Each is a loop over warps, so a grid of any size does all the work.

typedef unsigned int u32;
typedef unsigned char u8;
typedef long long i64;

constexpr u32 NEGATE = 1, FLIP = 2, PUSH = 4, POP = 8, IDLE = NEGATE, ALL = 0xffffffffu;
constexpr int ATOM_SHIFT = 4, STACK = 16, LANES = 128;
constexpr int AHEAD = 4;  // loads that a thread has in flight
constexpr int WORDS_AHEAD = 8;  // likewise; 8 words of a mask also fill a sector

struct Job { i64 user, begin, end, rank; };
struct FewJobs { Job jobs[96]; };  // come among the arguments when the pointer to the jobs is null, which spares a copy

__device__ inline int lane() { return threadIdx.x & 31; }
__device__ inline int grid_warp() { return blockIdx.x * (blockDim.x >> 5) + (threadIdx.x >> 5); }
__device__ inline int grid_warps() { return gridDim.x * (blockDim.x >> 5); }

__device__ inline void mark(Job job, const uint2* postings, const int2* ranges, u32* marks, int warp, int warps) {
    if (job.rank < 0) {
        for (i64 first = job.begin + 32 * AHEAD * warp + lane(); first < job.end; first += 32 * AHEAD * warps) {
            uint2 ahead[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; i++) ahead[i] = postings[min(first + 32 * i, job.end - 1)];
#pragma unroll
            for (int i = 0; i < AHEAD; i++)
                if (first + 32 * i < job.end) atomicOr(marks + ahead[i].x, ahead[i].y);
        }
        return;
    }
    int begin = job.begin, end = job.end, rank = job.rank;
    for (int first = (begin >> 5) + AHEAD * warp; begin < end && 32 * first < end; first += AHEAD * warps) {
        int2 ahead[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++) ahead[i] = ranges[min(32 * (first + i) + lane(), end - 1)];
        u32 word = 0;
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            int atom = 32 * (first + i) + lane();
            u32 bits = __ballot_sync(ALL, begin <= atom && atom < end && ahead[i].x <= rank && rank <= ahead[i].y);
            if (lane() == i) word = bits;
        }
        if (word) atomicOr(marks + first + lane(), word);
    }
}

// For one user, the value is bit 0 of `state` and the stack lies above it.
__device__ inline u32 advance(u32 state, u32 step, const u32* marks) {
    u32 met = (marks[step >> (ATOM_SHIFT + 5)] >> ((step >> ATOM_SHIFT) & 31)) ^ (step & NEGATE);
    if (step & POP) state = (state >> 1) & (state | ~1u);
    if (step & PUSH) state = state << 1 | 1;
    return (state & (met | ~1u)) ^ ((step & FLIP) >> 1);
}

// A warp runs a group, and a thread four of its rules. `answers` gets a byte for each rule.
__device__ inline void run(
    const u32* marks, const uint4* steps, const i64* groups, int group_count, u32* answers, int warp, int warps
) {
    for (int group = warp; group < group_count; group += warps) {
        uint4 state = make_uint4(1, 1, 1, 1);
        const uint4* line = steps + 32 * groups[group] + lane();
        for (int left = groups[group + 1] - groups[group]; left > 0; left -= AHEAD, line += 32 * AHEAD) {
            uint4 ahead[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; i++)
                if (i < left) ahead[i] = __ldcs(line + 32 * i);  // read once: leave the caches to the marks
#pragma unroll
            for (int i = 0; i < AHEAD; i++)
                if (i < left) {
                    state.x = advance(state.x, ahead[i].x, marks);
                    state.y = advance(state.y, ahead[i].y, marks);
                    state.z = advance(state.z, ahead[i].z, marks);
                    state.w = advance(state.w, ahead[i].w, marks);
                }
        }
        answers[32 * group + lane()] = (state.x & 1) | (state.y & 1) << 8 | (state.z & 1) << 16 | (state.w & 1) << 24;
    }
}

// The answers of this thread's row in each of the words from `first`.
template <typename Answer>
__device__ inline void gather(const Answer* answers, const u32* rule_of_row, int first, int words, u32* found) {
#pragma unroll
    for (int i = 0; i < WORDS_AHEAD; i++)
        found[i] = first + i < words ? __ldcs(rule_of_row + 32 * (i64)(first + i) + lane()) : 0;
#pragma unroll
    for (int i = 0; i < WORDS_AHEAD; i++) found[i] = answers[found[i]];
}

__device__ inline void write_mask(
    const u8* answers, const u32* rule_of_row, const u32* live, int words, u32* mask, int warp, int warps
) {
    for (int first = WORDS_AHEAD * warp; first < words; first += WORDS_AHEAD * warps) {
        bool writes = lane() < WORDS_AHEAD && first + lane() < words;
        u32 found[WORDS_AHEAD], word = writes ? live[first + lane()] : 0;
        gather(answers, rule_of_row, first, words, found);
#pragma unroll
        for (int i = 0; i < WORDS_AHEAD; i++) {
            u32 bits = __ballot_sync(ALL, found[i]);
            if (lane() == i) word &= bits;
        }
        if (writes) mask[first + lane()] = word;
    }
}

// Of the 32 x 32 bits that a warp holds: swap the off-diagonal halves, then quarters, and so on.
__device__ inline u32 transpose(u32 word) {
    u32 keep = 0x0000ffffu;
#pragma unroll
    for (int width = 16; width; width >>= 1, keep ^= keep << width) {
        u32 other = __shfl_xor_sync(ALL, word, width);
        word = lane() & width ? (word & ~keep) | (other >> width & keep) : (word & keep) | (other << width & ~keep);
    }
    return word;
}

extern "C" __global__ void clear_marks(u32* marks, i64 count) {
    for (i64 at = 32ll * grid_warp() + lane(); at < count; at += 32ll * grid_warps()) marks[at] = 0;
}

// The grid is (jobs, blocks that share a job). `marks` starts at zero.
extern "C" __global__ void mark_atoms(
    const Job* jobs, const FewJobs few, const uint2* postings, const int2* ranges, u32* marks, int mark_words
) {
    Job job = jobs ? jobs[blockIdx.x] : few.jobs[blockIdx.x];
    int warps = blockDim.x >> 5, warp = blockIdx.y * warps + (threadIdx.x >> 5);
    mark(job, postings, ranges, marks + job.user * mark_words, warp, gridDim.y * warps);
}

extern "C" __global__ void run_one(
    const u32* __restrict__ marks, const uint4* steps, const i64* __restrict__ groups, int group_count,
    u32* __restrict__ answers
) {
    run(marks, steps, groups, group_count, answers, grid_warp(), grid_warps());
}

extern "C" __global__ void mask_one(
    const u8* __restrict__ answers, const u32* rule_of_row, const u32* __restrict__ live, int words,
    u32* __restrict__ mask
) {
    write_mask(answers, rule_of_row, live, words, mask, grid_warp(), grid_warps());
}

// Gives each atom a word with a bit for each of up to 32 users.
extern "C" __global__ void by_atom(const u32* __restrict__ marks, int users, int mark_words, u32* __restrict__ out) {
    for (int first = WORDS_AHEAD * grid_warp(); first < mark_words; first += WORDS_AHEAD * grid_warps()) {
        u32 held[WORDS_AHEAD];
#pragma unroll
        for (int i = 0; i < WORDS_AHEAD; i++)
            held[i] = lane() < users && first + i < mark_words ? marks[(i64)lane() * mark_words + first + i] : 0;
#pragma unroll
        for (int i = 0; i < WORDS_AHEAD; i++)
            if (first + i < mark_words) out[32 * (first + i) + lane()] = transpose(held[i]);
    }
}

// A thread runs one rule for 32 users at once.
extern "C" __global__ void run_many(
    const u32* __restrict__ marks, const u32* steps, const i64* __restrict__ groups, int group_count,
    u32* __restrict__ answers
) {
    for (i64 rule = 32 * grid_warp() + lane(); rule < (i64)LANES * group_count; rule += 32 * grid_warps()) {
        u32 value = ALL, stack[STACK];
        int depth = 0, group = rule / LANES;
        const u32* line = steps + LANES * groups[group] + rule % LANES;
        for (int left = groups[group + 1] - groups[group]; left > 0; left -= AHEAD, line += LANES * AHEAD) {
            u32 ahead[AHEAD], met[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; i++) ahead[i] = i < left ? __ldcs(line + LANES * i) : IDLE;
#pragma unroll
            for (int i = 0; i < AHEAD; i++) met[i] = marks[ahead[i] >> ATOM_SHIFT];
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                if (ahead[i] & POP) value &= stack[--depth];
                if (ahead[i] & PUSH) stack[depth++] = value, value = ALL;
                value &= ahead[i] & NEGATE ? ~met[i] : met[i];
                if (ahead[i] & FLIP) value = ~value;
            }
        }
        answers[rule] = value;
    }
}

extern "C" __global__ void mask_many(
    const u32* __restrict__ answers, const u32* rule_of_row, const u32* __restrict__ live, int words, int users,
    u32* __restrict__ masks
) {
    // A warp's 32 users x 8 words pass through shared memory, so that a store fills whole sectors. Blocks are 8 warps.
    __shared__ u32 staged[8][32][WORDS_AHEAD + 1];
    auto tile = staged[threadIdx.x >> 5];
    for (int first = WORDS_AHEAD * grid_warp(); first < words; first += WORDS_AHEAD * grid_warps()) {
        int column = lane() % WORDS_AHEAD, word = first + column;
        u32 found[WORDS_AHEAD], alive = word < words ? live[word] : 0;
        gather(answers, rule_of_row, first, words, found);
#pragma unroll
        for (int i = 0; i < WORDS_AHEAD; i++) tile[lane()][i] = transpose(found[i]);
        __syncwarp();
        for (int user = lane() / WORDS_AHEAD; user < users && word < words; user += 32 / WORDS_AHEAD)
            masks[(i64)user * words + word] = tile[user][column] & alive;
        __syncwarp();
    }
}

// Few rules cost less to run than to launch, so one block does all three passes for a user in shared memory.
extern "C" __global__ void __launch_bounds__(1024) mask_few(
    const Job* jobs, const FewJobs few, int job_count, const uint2* postings, const int2* ranges, int mark_words,
    const uint4* steps, const i64* groups, int group_count, const u32* rule_of_row, const u32* live, int words,
    u32* masks
) {
    constexpr int WARPS_A_JOB = 4;
    extern __shared__ u32 marks[];
    u32* answers = marks + mark_words;
    int warp = threadIdx.x >> 5, warps = blockDim.x >> 5;
    for (int word = threadIdx.x; word < mark_words; word += blockDim.x) marks[word] = 0;
    __syncthreads();
    for (int at = warp / WARPS_A_JOB; at < job_count; at += warps / WARPS_A_JOB) {
        Job job = jobs ? jobs[at] : few.jobs[at];
        if (job.user == blockIdx.x) mark(job, postings, ranges, marks, warp % WARPS_A_JOB, WARPS_A_JOB);
    }
    __syncthreads();
    run(marks, steps, groups, group_count, answers, warp, warps);
    __syncthreads();
    write_mask((const u8*)answers, rule_of_row, live, words, masks + (i64)blockIdx.x * words, warp, warps);
}
