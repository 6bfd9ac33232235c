// Where a pack's examples begin and end, in the forms that the ops read.
#pragma once

#include <stddef.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

#define ROW_MULTIPLE 128  // a pack's rows; the padding at its end is one more example, without targets
#define TILE_ROWS 64      // every example is cut into tiles from its own first row; its last tile may be short

typedef struct {
    int start, length;  // in rows
    int first_tile;     // its tiles follow one another in `tiles`
} Example;

typedef struct {
    int example_start, example_length;
    int offset;  // of the tile's first row within its example
} Tile;

typedef struct {
    int rows, n_examples, n_tiles;
    double causal_pairs;  // (query, key) pairs that one attention head visits
    // In device memory:
    const int *positions;     // (rows) position_ids: 0 at each example's first row
    const Example *examples;  // longest first, so that the longest scan starts first
    const Tile *tiles;        // in the order of `examples`
} PackLayout;

size_t pack_layout_bytes(int max_rows, int max_tiles);

// An example starts at each row whose position is 0. `device` has pack_layout_bytes().
PackLayout pack_layout_upload(void *device, const int *position_ids, int rows);

END_C_LINKAGE
