// Bytes of the buffers whose contents only the CUDA delta rule knows. Host functions, so that any build can plan.
#pragma once

#include "kernels/kernels.h"

// A tile's two triangular matrices, in bf16 blocks of 8 x 8, and four floats a row.
#define DELTA_TERMS_BYTES (2 * TILE_ROWS * (TILE_ROWS + 8) + 16 * TILE_ROWS)

// What delta_rule_forward() leaves for delta_rule_backward(): each tile's terms, incoming state and updates.
static inline size_t delta_rule_saved_bytes(DeltaShape shape, int n_tiles) {
    size_t per_head = DELTA_TERMS_BYTES + (size_t)(shape.head_size + TILE_ROWS) * shape.head_size * sizeof(bf16);
    return per_head * shape.value_heads * n_tiles;
}

// What either direction may overwrite while it runs: each tile's terms, or the gradient of its outgoing state.
static inline size_t delta_rule_scratch_bytes(DeltaShape shape, int n_tiles) {
    size_t state_bytes = (size_t)shape.head_size * shape.head_size * sizeof(bf16);
    return MAX((size_t)DELTA_TERMS_BYTES, state_bytes) * shape.value_heads * n_tiles;
}
