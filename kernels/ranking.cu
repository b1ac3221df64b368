// A ranker's inputs, a row for each candidate. `ranking.py` has the twins.

struct FewWords { int words[768]; };  // come among the arguments when the pointer to the words is null

// A thread moves one word of a place's ids or numbers.
extern "C" __global__ void gather_rows(const long long* places, long long count, long long first_row, long long size,
                                       const int* ids, int id_width, const int* numbers, int number_width,
                                       int* gathered_ids, int* gathered_numbers) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x, width = id_width + number_width;
    const long long place = at / width, column = at % width;
    if (place >= count) return;
    const long long row = places[place] - first_row;
    const bool own = 0 <= row && row < size;
    if (!own && first_row) return;
    if (column < id_width) gathered_ids[place * id_width + column] = own ? ids[row * id_width + column] : 0;
    else
        gathered_numbers[place * number_width + column - id_width] =
            own ? numbers[row * number_width + column - id_width] : 0;
}

// Each user's ids, numbers and more numbers, `share` times over. The grid is (users, blocks that share a user's rows).
extern "C" __global__ void repeat_rows(const int* words, const FewWords few, const int* more, int share, int id_width,
                                       int number_width, int more_width, int* ids, int* numbers) {
    const long long user = blockIdx.x, width = id_width + number_width;
    for (int column = threadIdx.x; column < width + more_width; column += blockDim.x) {
        const int word = column >= width ? more[user * more_width + column - width]
                         : words         ? words[user * width + column]
                                         : few.words[user * width + column];
        for (long long row = user * share + blockIdx.y; row < (user + 1) * share; row += gridDim.y) {
            if (column < id_width) ids[row * id_width + column] = word;
            else numbers[row * (number_width + more_width) + column - id_width] = word;
        }
    }
}
