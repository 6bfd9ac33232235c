// The ops of a mixture of experts, under the conventions of kernels.h.
//
// Each of a pack's T tokens chooses k of E experts. The choices are sorted by expert, and a sorted tensor has one row
// for each, so that an expert's rows lie together and one product serves them:
//
//     | expert 0's choices, by token | zeros | expert 1's | zeros | ... | unused |
//     ^ first_row[0]                         ^ first_row[1]             ^ first_row[E]
//
// Only the device knows these offsets. Unused rows hold anything, and no result depends on them.
#pragma once

#include "kernels/kernels.h"

BEGIN_C_LINKAGE

#define MAX_EXPERTS 1024
#define MAX_CHOSEN 32
#define EXPERT_ROW_MULTIPLE 64  // zeros pad each expert's rows to it: a weight's gradient sums that many at a time

// A grouped product's experts. A dense product has a count of 0.
typedef struct {
    int count;
    const int *first_row;  // (count + 1)
} Experts;

// ---------------------------------------------------------------------------------------------------------------
// Routing

typedef struct {
    int experts, chosen;  // E and k. Neither needs to be a multiple of anything
    bool normalizes;      // a token's k probabilities are divided by their sum
} RouterShape;

// Of a sorted tensor, whatever the tokens choose.
HOST_DEVICE int sorted_rows(RouterShape shape, int tokens) {
    return ROUND_UP(tokens * shape.chosen + shape.experts * (EXPERT_ROW_MULTIPLE - 1), ROW_MULTIPLE);
}

// What route() decides.
typedef struct {
    RouterShape shape;
    int tokens;
    int *choices;        // (T, k) experts, the likeliest first; -1 for a token of padding
    int *rows;           // (T, k) the sorted row of each choice; -1 likewise
    int *counts;         // (E) the choices of each expert
    int *first_row;      // (E + 1)
    float *row_weights;  // (sorted rows) what each choice counts for; 0 where a row is none
} Routing;

size_t routing_bytes(RouterShape shape, int max_tokens);
Routing routing_in(void *memory, RouterShape shape, int tokens);  // only points into it

static inline Experts experts_of(const Routing *routing) {
    Experts made = {routing->shape.experts, routing->first_row};
    return made;
}

// probabilities (T, E) = softmax(x router^T + bias), with nothing rounded below fp32. x is (T, width), router is
// (E, width), and bias is (E) or NULL. A token chooses its k largest logits, and among equals the lowest index. A token
// whose mark (T) is negative is padding: it chooses nothing, and its probabilities are 0.
void route(const Routing *routing, float *probabilities, const floatX *x, const floatX *router, const float *bias,
           const int *marks, int width);

// Its two ops. out (m, n) = a (m, k) b^T, for any m and n. `probabilities` holds those logits on entry.
void multiply_into_fp32(float *out, const floatX *a, const floatX *b, int m, int n, int k);
void route_by_logits(const Routing *routing, float *probabilities, const float *bias, const int *marks);

// counts (E) += the routing's, and probability_sums (E) += the sums over the tokens. Either may be NULL.
void add_expert_load(float *counts, float *probability_sums, const Routing *routing, const float *probabilities);

// From one pack's such sums, which it sets back to zero: *loss += scale counts . probability_sums, and d_probability
// (E) = weight scale counts, which is the gradient of weight times that.
void balance_experts(float *d_probability, double *loss, float *counts, float *probability_sums, int experts,
                     double scale, double weight);

// A factor on each row of SwiGLU's output, and its gradient.
#define ROW_WEIGHT_SPAN 256
HOST_DEVICE int row_weight_parts(int width) { return CEIL_DIV(width, ROW_WEIGHT_SPAN); }
typedef struct {
    const float *values;  // (rows), or NULL for no factor
    float *gradient;      // (rows, row_weight_parts(width)): a row's gradient is the sum of its parts
} RowWeights;

// d_logits (T, E), from the gradient of the row weights, in `parts` parts. Unless NULL, d_probability (E) is added to
// the gradient of every token's probabilities. `probabilities` is read only then, or if the shape does not normalize.
void route_backward(floatX *d_logits, const float *d_row_weights, int parts, const float *d_probability,
                    const float *probabilities, const Routing *routing);

// The shared expert's row weights: weights (rows) = sigmoid(x gate), where x is (rows, width) and gate is (width).
void shared_gate_forward(float *weights, const floatX *x, const floatX *gate, int rows, int width);
void shared_gate_backward(floatX *d_logits, RowWeights weights, int parts, int rows);  // d_logits (rows)

// ---------------------------------------------------------------------------------------------------------------
// Between tokens and sorted rows. Each of the two is the other's backward op.

// Copies each row of x (T, width) to its k rows of `sorted`. `forms` are FORM_PLAIN, FORM_BY_ROWS in INT8, or both, and
// must be ready in x: a token is cast once, not k times.
void copy_to_experts(Tensor *sorted, const Tensor *x, unsigned forms, const Routing *routing);

// out (T, width) = or += the sum of each token's k rows, in the order of its choices.
void sum_from_experts(Tensor *out, const floatX *sorted, const Routing *routing, bool accumulate);

// ---------------------------------------------------------------------------------------------------------------
// The experts' MLPs

// multiply() for each expert, in floatX with any sizes. A weight is the experts' matrices, one after another.
//
// PRODUCT_FORWARD and PRODUCT_D_INPUT may also be in INT8. a and out have m sorted rows, b is a weight, and n and k are
// one expert's.
//
// In PRODUCT_D_WEIGHT a and b have k sorted rows, and out is (count, m, n). An expert without rows gets zeros. This one
// stays in floatX: an expert's sum is so short that casting its rows by columns would take the time that 8 bits save.
void multiply_grouped(floatX *out, Operand a, Operand b, int m, int n, int k, Direction direction, bool accumulate,
                      Experts experts);

// The copy by columns of each of the `count` matrices of a weight, from its copy by rows. The copy is (count,
// columns, rows / count), and has (count, columns) scales.
void cast_experts_by_columns(Tensor *weight, int count);

// swiglu_forward() and swiglu_backward(), for hidden = weight * silu(gate) * up. With a choice's weight applied here,
// the last product is a plain linear layer, and its output need not be kept. gate_up is read plain or in
// FORMAT_INT8_BLOCKS, and the results are always plain.
void weighted_swiglu_forward(Tensor *hidden, Tensor *gate_up, const float *weights);
void weighted_swiglu_backward(Tensor *d_gate_up, Tensor *hidden_again, RowWeights weights, const floatX *d_hidden,
                              const Tensor *gate_up);

END_C_LINKAGE
