// From a query's ranked candidates to the ads that it shows. A block takes a query. `heap.py` has the twin.

#define NO_VALUE __longlong_as_double(0xfff0000000000000ull)

typedef long long i64;

constexpr i64 NO_OWNER = 0;
constexpr int ANY_NUMBER = 1 << 30;

struct Owners { i64 advertiser, campaign; };

struct Candidates {
    const i64* places;
    const float *scores, *ctr;
    const double* bids;
    const Owners* owners;
};

// The keys ascend: all of the table's, and each query's own.
struct Caps { const i64 *table, table_size, *own_offsets, *own_keys, *own_limits; };

struct Terms { double count, k, floor, cap, capped, reserve, first_price; };
struct FewTerms { double numbers[384]; };  // come among the arguments when the pointer to the terms is null
struct Winner { double place, value, ctr, bid, score, price; };

// A bitonic sort by falling value. Equal values keep the order of retrieval.
__device__ void sort(double* values, int* positions, int size) {
    for (int run = 2; run <= size; run *= 2)
        for (int gap = run / 2; gap; gap /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                const int low = 2 * pair - (pair & (gap - 1)), high = low + gap;
                const double a = values[low], b = values[high];
                const int first = positions[low], second = positions[high];
                if ((b > a || (b == a && second < first)) == !(low & run))
                    values[low] = b, values[high] = a, positions[low] = second, positions[high] = first;
            }
            __syncthreads();
        }
}

__device__ i64 position_of(const i64* keys, i64 low, i64 end, i64 key) {
    for (i64 high = end; low < high;) {
        const i64 middle = (low + high) / 2;
        if (keys[middle] < key) low = middle + 1;
        else high = middle;
    }
    return low < end && keys[low] == key ? low : -1;
}

// The most ads of a campaign that the query may show.
__device__ int limit_of(const Caps& caps, i64 q, i64 campaign) {
    if (campaign == NO_OWNER) return ANY_NUMBER;
    if (caps.own_offsets)
        if (const i64 at = position_of(caps.own_keys, caps.own_offsets[q], caps.own_offsets[q + 1], campaign); at >= 0)
            return min(caps.own_limits[at], (i64)ANY_NUMBER);
    const i64 at = position_of(caps.table, 0, caps.table_size, campaign);
    return at < 0 ? ANY_NUMBER : caps.table[caps.table_size + at];
}

// `size` is the power of two that holds `width`. Past SHARED_SIZE, `room` has 12 bytes for each, for each query.
extern "C" __global__ void __launch_bounds__(THREADS)
run_auctions(const Candidates all, int width, int size, const Terms* given, const __grid_constant__ FewTerms few,
             const Caps caps, char* room, int most, Winner* winners) {
    __shared__ double own_values[SHARED_SIZE];
    __shared__ int own_positions[SHARED_SIZE], best[2];
    __shared__ Owners latest;
    const i64 q = blockIdx.x, base = q * width;
    const Terms terms = (given ? given : (const Terms*)few.numbers)[q];
    double* values = room ? (double*)(room + 12 * q * size) : own_values;
    int* positions = room ? (int*)(values + size) : own_positions;
    winners += q * most;

    int ranked = 0, worthy = 0;
    if (threadIdx.x < 2) best[threadIdx.x] = THREADS;
    for (int first = 0; first < size; first += THREADS) {
        const int at = first + threadIdx.x;
        const bool found = at < width && at < terms.count && all.places[base + at] >= 0;
        const double value = found ? all.bids[base + at] * all.ctr[base + at] : NO_VALUE;
        const bool valued = value > NO_VALUE;  // one that is not a number is not
        if (at < size) values[at] = valued ? value : NO_VALUE, positions[at] = at;
        ranked += __syncthreads_count(valued);
        worthy += __syncthreads_count(valued && value >= terms.floor);
    }
    sort(values, positions, size);
    i64* advertisers = (i64*)values;  // they take the values' place
    for (int at = threadIdx.x; at < ranked; at += THREADS) advertisers[at] = all.owners[base + positions[at]].advertiser;
    __syncthreads();

    // Each thread takes the next candidate. As ads are shown, their positions move to the front of `positions`.
    const int k = terms.k;
    const bool capped = terms.capped && (caps.table_size || caps.own_offsets);
    int shown = 0;
    for (int first = 0; first < worthy && shown < k; first += THREADS) {
        const int at = first + threadIdx.x, position = at < worthy ? positions[at] : 0;
        const Owners own = all.owners[base + position];
        const double bid = all.bids[base + position], ctr = all.ctr[base + position];
        int next = at + 1;
        while (at < worthy && next < ranked && own.advertiser != NO_OWNER && advertisers[next] == own.advertiser) ++next;
        double price = terms.reserve;
        if (at < worthy && next < ranked && ctr > 0)
            price = fmax(price, all.bids[base + positions[next]] * all.ctr[base + positions[next]] / ctr);
        price = terms.first_price ? bid : fmin(bid, price);
        const Winner winner = {(double)all.places[base + position], bid * ctr, ctr, bid, all.scores[base + position], price};
        if (!terms.cap && !capped) {
            if (at < min(worthy, k)) winners[at] = winner;
            shown = min(first + THREADS, min(worthy, k));
            continue;
        }

        int advertiser_left = terms.cap && own.advertiser != NO_OWNER ? (int)terms.cap : ANY_NUMBER;
        int campaign_left = capped && at < worthy ? limit_of(caps, q, own.campaign) : ANY_NUMBER;
        const auto count = [&](const Owners& other) {
            advertiser_left -= other.advertiser == own.advertiser, campaign_left -= other.campaign == own.campaign;
        };
        for (int earlier = 0; earlier < shown; ++earlier) count(all.owners[base + positions[earlier]]);
        __syncthreads();
        for (bool waiting = at < worthy; shown < k; ++shown) {
            const unsigned allowed = __ballot_sync(0xffffffffu, waiting && advertiser_left > 0 && campaign_left > 0);
            if (allowed && threadIdx.x % 32 == 0) atomicMin(&best[shown % 2], threadIdx.x + __ffs(allowed) - 1);
            __syncthreads();
            const int chosen = best[shown % 2];
            if (chosen == THREADS) break;
            if (threadIdx.x == chosen) {
                winners[shown] = winner, positions[shown] = position, latest = own;
                best[(shown + 1) % 2] = THREADS, waiting = false;
            }
            __syncthreads();
            count(latest);
        }
    }
    for (int at = shown + threadIdx.x; at < most; at += THREADS) winners[at] = {-1, 0, 0, 0, 0, 0};
}
