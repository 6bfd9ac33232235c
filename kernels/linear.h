// A linear layer's three products, on any back end. Number formats and adapters stay here, out of the model's sight.
#pragma once

#include "kernels/product.h"

BEGIN_C_LINKAGE

// LoRA: the layer computes x W^T + (x A^T) B^T, for all of the modules that it joins at once.
typedef struct {
    AdapterBlocks blocks;  // n_blocks is 0 where there is no adapter
    floatX *a, *b;         // (n_blocks * rank, in), and the blocks
    floatX *d_a, *d_b;
    Tensor *hidden, *d_hidden;  // (rows, n_blocks * rank) x A^T, kept from the forward pass, and its gradient
    bool hidden_is_kept;        // the forward product is being computed again
    floatX *block_diagonal;     // (out, n_blocks * rank) scratch for B, or for its gradient
} Adapter;

typedef struct {
    Tensor weight;    // (out, in); with experts, (experts * out, in), and x and y are sorted
    Tensor gradient;  // likewise; without memory if the weight is frozen
    Format format[PRODUCT_D_WEIGHT + 1];
    Adapter adapter;
    Experts experts;
} Linear;

// For y = x W^T. The backward products may come in either order: each casts what it needs and does not find ready.
void linear_forward(Result y, Tensor *x, const Linear *linear);
void linear_backward_input(Result d_x, Tensor *d_y, const Linear *linear);                         // d_x = d_y W
void linear_backward_weight(const Linear *linear, Epilogue store_or_add, Tensor *d_y, Tensor *x);  // dW = d_y^T x

// d_x of two layers that read the same x. The second has few outputs, and is in floatX.
void linear_backward_shared_input(Tensor *d_x, Tensor *d_y, const Linear *linear, Tensor *d_narrow,
                                  const Linear *narrow);

// Tells x's next writer that only these layers will read it, in their forward products or for dW. `second` may be NULL.
Tensor *read_by(Tensor *x, Direction direction, const Linear *first, const Linear *second);

// copy_to_experts(), in the forms that the experts' layer reads: x for its forward product or for dW, and d_y for both
// backward products, which is PRODUCT_D_INPUT here.
void sort_for(const Linear *linear, Direction direction, Tensor *sorted, Tensor *x, const Routing *routing);

END_C_LINKAGE
