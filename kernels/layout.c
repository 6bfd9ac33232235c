#include "kernels/layout.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/backend.h"

static int longest_first(const void *a, const void *b) {
    const Example *x = a, *y = b;
    return x->length != y->length ? y->length - x->length : x->start - y->start;
}

size_t pack_layout_bytes(int max_rows, int max_tiles) {
    return max_rows * sizeof(int) + max_tiles * (sizeof(Example) + sizeof(Tile));  // an example has a tile or more
}

PackLayout pack_layout_upload(void *device, const int *position_ids, int rows) {
    PackLayout layout = {.rows = rows};
    for (int row = 0; row < rows; row++) {
        layout.n_examples += position_ids[row] == 0;
        layout.n_tiles += position_ids[row] % TILE_ROWS == 0;
        layout.causal_pairs += position_ids[row] + 1;
    }
    const int n_examples = layout.n_examples;
    size_t bytes = pack_layout_bytes(rows, layout.n_tiles);
    int *positions = memcpy(allocate(bytes, 1), position_ids, rows * sizeof(int));
    Tile *tiles = (Tile *)(positions + rows);
    Example *examples = (Example *)(tiles + layout.n_tiles);

    for (int e = n_examples - 1, end = rows; e >= 0; end = examples[e--].start) {
        int length = position_ids[end - 1] + 1;
        examples[e] = (Example){.start = end - length, .length = length};
    }
    qsort(examples, n_examples, sizeof *examples, longest_first);
    for (int e = 0, tile = 0; e < n_examples; e++) {
        examples[e].first_tile = tile;
        for (int offset = 0; offset < examples[e].length; offset += TILE_ROWS) {
            tiles[tile++] = (Tile){examples[e].start, examples[e].length, offset};
        }
    }
    device_upload(device, positions, bytes);
    free(positions);

    layout.positions = device;
    layout.tiles = (const Tile *)(layout.positions + layout.rows);
    layout.examples = (const Example *)(layout.tiles + layout.n_tiles);
    return layout;
}
