// Bytes of the buffers whose contents only the CUDA delta rule knows. Host functions, so that any build can plan.
#pragma once

#include "kernels/kernels.h"

// What delta_rule_forward() leaves for delta_rule_backward(): each tile's inverse and incoming state, in bf16.
static inline size_t delta_rule_saved_bytes(DeltaShape shape, int n_tiles) {
    return (size_t)n_tiles * shape.value_heads * (TILE_ROWS * TILE_ROWS + shape.head_size * shape.head_size) * 2;
}

// What either direction may overwrite while it runs.
static inline size_t delta_rule_scratch_bytes(DeltaShape shape, int n_tiles) {
    return (size_t)n_tiles * shape.value_heads * (TILE_ROWS + shape.head_size) * shape.head_size * 2;
}
