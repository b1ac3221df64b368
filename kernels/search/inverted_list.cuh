// The layout that inverted_list.py describes.

#define TILE_BITS 14
#define TILE (1 << TILE_BITS)

__device__ inline bool is_frequent(unsigned record_words, unsigned tiles) { return record_words > 2 * tiles; }
