// The biases of attention's q, k and v, which Qwen2 has. The rules of kernels/kernels.h hold here too.
#pragma once

#include "kernels/kernels.h"

BEGIN_C_LINKAGE

#define N_BIASES 3

// Each is as wide as its columns of `projected`.
typedef struct {
    const float *weight[N_BIASES];
    float *gradient[N_BIASES];  // NULL for none
} Biases;

// Where bias i starts in a row of `projected`. For N_BIASES, where the row ends.
HOST_DEVICE int bias_column(AttentionShape shape, int i) {
    return i == 0 ? 0 : attention_key_column(shape) + (i - 1) * shape.kv_heads * shape.head_size;
}
HOST_DEVICE int bias_width(AttentionShape shape, int i) { return bias_column(shape, i + 1) - bias_column(shape, i); }

// Each row of projected += the biases.
void bias_forward(floatX *projected, Biases biases, AttentionShape shape, int rows);

// Each gradient += the sum of d_projected's rows.
void bias_backward(Biases biases, const floatX *d_projected, AttentionShape shape, int rows);

END_C_LINKAGE
