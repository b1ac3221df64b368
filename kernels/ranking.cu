// A ranker's inputs, a row for each candidate. `ranking.py` has the twins.

struct FewWords { int words[768]; };  // come among the arguments when the pointer to the words is null

struct Table { long long first_row, size; const int *left, *right; };
struct Tables { Table all[MOST_TABLES]; };

// A thread moves one word of a place's row. A place that no table has gets zeros, unless an earlier launch has been.
extern "C" __global__ void gather_rows(const long long* places, long long count, const __grid_constant__ Tables tables,
                                       int table_count, int left_width, int right_width, int* left, int* right) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x, width = left_width + right_width;
    const long long place = at / width, column = at % width;
    if (place >= count) return;
    const long long wanted = places[place];
    int number = 0;
    while (number + 1 < table_count && wanted >= tables.all[number + 1].first_row) ++number;
    const Table& table = tables.all[number];
    const long long row = wanted - table.first_row;
    const bool own = 0 <= row && row < table.size;
    if (!own && tables.all[0].first_row) return;
    if (column < left_width) left[place * left_width + column] = own ? table.left[row * left_width + column] : 0;
    else right[place * right_width + column - left_width] = own ? table.right[row * right_width + column - left_width] : 0;
}

// Some columns of the users' rows. Without `words`, they start at the column `first` of what the host has sent.
struct Piece { const int* words; int stride, first, width; };
struct Pieces { Piece all[MOST_PIECES]; };

// Each user's row, `share` times over, as `id_width` ids and then numbers.
// The grid is (users, blocks that share a user's rows).
extern "C" __global__ void repeat_rows(const int* sent, const __grid_constant__ FewWords few,
                                       const __grid_constant__ Pieces pieces, int share, int id_width, int number_width,
                                       int* ids, int* numbers) {
    const long long user = blockIdx.x;
    for (int column = threadIdx.x; column < id_width + number_width; column += blockDim.x) {
        int number = 0, within = column;
        while (within >= pieces.all[number].width) within -= pieces.all[number++].width;
        const Piece& piece = pieces.all[number];
        const long long at = user * piece.stride + piece.first + within;
        const int word = piece.words ? piece.words[at] : sent ? sent[at] : few.words[at];
        for (long long row = user * share + blockIdx.y; row < (user + 1) * share; row += gridDim.y) {
            if (column < id_width) ids[row * id_width + column] = word;
            else numbers[row * number_width + column - id_width] = word;
        }
    }
}
