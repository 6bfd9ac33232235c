#include "kernels/layout.h"

#include <stdlib.h>

#include "kernels/backend.h"

static int longest_first(const void *a, const void *b) {
    const Example *x = a, *y = b;
    return x->length != y->length ? y->length - x->length : x->start - y->start;
}

size_t pack_layout_bytes(int max_rows, int max_tiles) {
    return max_rows * sizeof(int) + max_tiles * (sizeof(Example) + sizeof(Tile));  // an example has a tile or more
}

PackLayout pack_layout_upload(void *device, const int *lengths, int n_examples) {
    PackLayout layout = {.n_examples = n_examples};
    for (int e = 0; e < n_examples; e++) {
        layout.rows += lengths[e];
        layout.n_tiles += CEIL_DIV(lengths[e], TILE_ROWS);
        layout.causal_pairs += 0.5 * lengths[e] * (lengths[e] + 1.0);
    }
    size_t bytes = pack_layout_bytes(layout.rows, layout.n_tiles);
    int *positions = allocate(bytes, 1);
    Tile *tiles = (Tile *)(positions + layout.rows);
    Example *examples = (Example *)(tiles + layout.n_tiles);

    for (int e = 0, row = 0; e < n_examples; e++) {
        examples[e] = (Example){.start = row, .length = lengths[e]};
        for (int position = 0; position < lengths[e]; position++) positions[row++] = position;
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
