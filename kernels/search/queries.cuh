// Queries that were made on the device. `GpuQueries` in contents.py has the layout.

struct GivenQuery {
    int size;
    const float* vector;
    const int* features;
    const float* weights;
};

struct Queries {
    const int* rows;
    const int* columns;
    int column_count;  // -1 if the features need no other numbers
    int count, dim, room;

    __device__ GivenQuery operator[](long long q) const {
        const int* row = rows + q * (1 + dim + 2 * room);
        return {row[0], (const float*)row + 1, row + 1 + dim, (const float*)row + 1 + dim + room};
    }

    // A feature's number in the index that is searched, or -1.
    __device__ int column_of(int feature) const {
        if (column_count < 0) return feature;
        int low = 0;
        for (int high = column_count; low < high;) {
            const int middle = (low + high) / 2;
            if (columns[middle] < feature) low = middle + 1;
            else high = middle;
        }
        return low < column_count && columns[low] == feature ? low : -1;
    }
};

struct FewFloats { float values[768]; };  // come among the arguments when the pointer to them is null
