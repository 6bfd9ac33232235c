// Merges a LoRA adapter into rows of its matrix: W += scale * B A. Any thread may call this, and all arrays are the
// host's.
#pragma once

#include <stdbool.h>

#include "kernels/numbers.h"

BEGIN_C_LINKAGE

typedef struct {
    void *weights;  // (rows, columns) bf16, or else fp32
    bool is_bf16;
    const float *b, *a;  // (rows, rank) and (rank, columns)
    int rows, columns, rank;
    float scale;
} MergeRows;

// Both give the same bits: products are rounded, and summed in order. The first does nothing and returns false where no
// GPU is in use.
bool merge_on_device(MergeRows merge);
void merge_on_host(MergeRows merge);

// A weight of -0 stays -0 under a zero adapter. bf16's ties go away from zero, as a master weight's do.
HOST_DEVICE void add_to_weight(const MergeRows *merge, size_t i, float change) {
    if (change == 0) return;
    if (merge->is_bf16) {
        bf16 *weight = (bf16 *)merge->weights + i;
        *weight = bf16_truncated(bf16_to_float(*weight) + change, 0x8000);
    } else {
        ((float *)merge->weights)[i] += change;
    }
}

END_C_LINKAGE
