// A linear layer's three products, on any back end. FP8 and adapters are dealt with here, out of the model's sight.
#pragma once

#include "kernels/kernels.h"

BEGIN_C_LINKAGE

// LoRA: the layer computes x W^T + (x A^T) B^T, for all of the modules that it joins at once.
typedef struct {
    AdapterBlocks blocks;  // n_blocks is 0 where there is no adapter
    floatX *a, *b;         // (n_blocks * rank, in), and the blocks
    floatX *d_a, *d_b;
    floatX *hidden, *d_hidden;  // (rows, n_blocks * rank) x A^T, kept from the forward pass, and its gradient
} Adapter;

// cuBLASLt refuses a scale that is not aligned to 16 bytes.
typedef struct __attribute__((aligned(16))) {
    float value;
} Scale;

// Shared by all layers.
typedef struct {
    // FP8 products need both operands contiguous along the sum, so each direction reads other copies.
    uint8_t *by_rows, *by_columns;  // an activation or a gradient, as it is and transposed
    uint8_t *other_by_columns;      // the weight or the input, transposed
    Scale *scales;                  // (3) of those, and of linear_gradient_to_write()
    floatX *block_diagonal;         // (out, n_blocks * rank) B, or its gradient
} LinearScratch;

typedef struct {
    Operand weight;    // (out, in); its format decides that of the products
    floatX *gradient;  // (out, in), or NULL for none
    Adapter adapter;
    int out, in;
    const LinearScratch *scratch;
} Linear;

void linear_forward(floatX *out, const Operand *in, const Linear *linear, int rows);

// The second follows the first, and reads what that has left: no other FP8 layer's product may come between them.
void linear_backward_input(floatX *d_in, const Operand *d_out, const Linear *linear, int rows, bool accumulate);
void linear_backward_weight(const Linear *linear, const Operand *d_out, const Operand *in, int rows, bool accumulate);

// For an op that can cast to FP8 itself: `in` or `d_out` in the form that the backward products read. Either is
// returned as it is unless they all run in FP8. The input lasts until the next linear_backward_input(); the gradient's
// copies take the place of its floatX.
Operand linear_input_to_write(const Linear *linear, const Operand *in);
Operand linear_gradient_to_write(const Linear *linear, const Operand *d_out, int rows);

END_C_LINKAGE
