// Every op, once. kernels/cpu/ holds each one's plain definition and kernels/cuda/ its fast twin; the linker picks.
//
// Outputs come first and are overwritten, except where a comment says +=. Pointers are to device memory, aligned to
// 16 bytes; arrays are row-major, T is the pack's rows, and widths are multiples of 8 unless stated. Arithmetic is
// fp32 and every sum has a fixed order, so a result's bits depend on the inputs alone.
//
// Where a product's weight gradient needs a forward result that was not kept, the backward op writes it `again`,
// with the same bits: it has the inputs in hand anyway. NULL skips that.
//
// An op whose comment says so casts its own result if the tensor has memory for that, with the bits of prepare(). It
// may then leave out the forms that the tensor marks as `unread`.
#pragma once

#include <stdbool.h>

#include "kernels/backend.h"
#include "kernels/layout.h"
#include "kernels/tensor.h"

BEGIN_C_LINKAGE

// ---------------------------------------------------------------------------------------------------------------
// Matrix products

// The three products of a linear layer y = x W^T.
typedef enum { PRODUCT_FORWARD, PRODUCT_D_INPUT, PRODUCT_D_WEIGHT } Direction;

// out (m, n) = or += a b, summed over k. Both operands have one format.
//
// In floatX they lie as the linear layer has them: a is (m, k), but (k, m) in PRODUCT_D_WEIGHT; b is (k, n), but (n, k)
// in PRODUCT_FORWARD. Any m, n and k above 0.
//
// In 8 bits a is (m, k) and b is (n, k), and all three are multiples of 16. FP8 may accumulate in less than fp32,
// except in a weight's gradient: that sums over tokens, a few of which are so large that they would swamp the others.
//
// In INT8, k is a multiple of ROTATION and at most INT8_LONGEST_SUM. The sum is exact, and every back end gives the
// same bits: (float)sum * a's scale * b's scale, rounded to floatX before it is added to anything.
#define INT8_LONGEST_SUM 131072  // times 127^2, it fits 32 bits
void multiply(floatX *out, Operand a, Operand b, int m, int n, int k, Direction direction, bool accumulate);

// *maximum as an op stores it for a Tensor. n is a multiple of 16.
void measure_maximum(float *maximum, const floatX *x, size_t n);

// out (rows, columns) and out_transposed (columns, rows) = e4m3_nearest(x * e4m3_multiplier(*maximum)), and
// *scale = e4m3_scale(*maximum). Any of the three may be NULL. columns is a multiple of 16, and so is rows if it is
// transposed; a flat array is one row.
void cast_e4m3(uint8_t *out, uint8_t *out_transposed, float *scale, const floatX *x, const float *maximum, int rows,
               int columns);

// out (columns, rows) = x (rows, columns) transposed. Both are multiples of 16.
void transpose_bytes(uint8_t *out, const uint8_t *x, int rows, int columns);

// A few values of a row are far larger than the rest, and would take all of INT8's range. So each ROTATION values
// along the sum are first multiplied by H, where H[i][j] = (-1)^popcount(i & j) / 8. That spreads a large value over
// its block. H H^T = I, so a product of two such operands is what it was. Then each row gets the int8_scale() of its
// largest magnitude, and its bytes are int8_nearest(value, 1 / scale).
#define ROTATION 64
#define INT8_WIDEST_ROW 32768

// A rank's share of a weight may start and end in mid-row. All three are multiples of ROTATION.
typedef struct {
    size_t first, count;  // elements of a matrix
    int columns;          // at most INT8_WIDEST_ROW
} Stretch;

// `out` and x point at the stretch's first element, and `scales` at the matrix's first row. Unless they are known, the
// scales are set from what the stretch holds of each row. Without `out`, that is all.
void cast_int8_rows(int8_t *out, float *scales, const floatX *x, Stretch stretch, bool scales_are_known);

// Writes these copies of x from its plain form, for the backward pass. Rows and columns are multiples of ROTATION.
//
// A scale here comes from a bound that needs no rotation: the line's largest sum of a block's magnitudes, over 8. That
// is exact for a lone outlier, and under a bit too large otherwise. Back ends add in different orders, so that a byte
// in some thousands differs by 1.
//
// A tensor that dithers gets next_dither() added before rounding, from random_bits(form, index in the copy / 16). Its
// many tiny values then count on average, where they would all have become zero.
void cast_int8(const Tensor *x, unsigned forms);

// The same by columns for a weight, which has only its copy by rows: that is turned back, scaled, and rounded to
// floatX. The first op only raises the scales, so that ranks can share out the rows. The second casts by them.
// Each rank's part of a matrix is small, so the first takes those of a layer at once.
#define MAX_MEASURED_WEIGHTS 4
void measure_weight_columns(const Tensor *weights, int count);
void cast_weight_columns(const Tensor *x);

// out (n) = the largest of n_pieces pieces of n scales. NaN is larger than all. `out` may be the first piece.
void largest_of_pieces(float *out, const float *pieces, int n_pieces, size_t n, Stream stream);

// The adapters of modules that share an input have their B matrices, (rows, rank) each, back to back. To serve them all
// with one product, they are spread over a block-diagonal matrix (out, n_blocks * rank) that is zero elsewhere.
//
// Experts have one block, whose B is (out, rank, experts). It is spread to (experts, out, rank).
#define MAX_ADAPTER_BLOCKS 3
typedef struct {
    int out, rank, n_blocks;  // any rank; nothing here needs to be aligned
    int first_row[MAX_ADAPTER_BLOCKS], rows[MAX_ADAPTER_BLOCKS];
    float scale;  // both directions multiply by it
    int experts;  // 1 for a dense module
} AdapterBlocks;
void adapter_spread(floatX *block_diagonal, const floatX *b, AdapterBlocks blocks);
void adapter_collect(floatX *d_b, const floatX *d_block_diagonal, AdapterBlocks blocks);

// ---------------------------------------------------------------------------------------------------------------
// Embedding and loss

// out[i] = table[index[i]], or zeros where the index is negative. Looks up embeddings and picks supervised rows.
void select_rows(floatX *out, const floatX *table, const int *index, int rows, int width);

// For stochastic rounding: element i draws random_bits(key, first_index + i).
typedef struct {
    uint32_t key;
    uint64_t first_index;
} Noise;

// Where an embedding's gradient goes. If it `adds`, it does so as gradient_reduce() would, and touches no other rows.
typedef struct {
    floatX *table;
    bool adds;
    Noise noise;
} TableGradient;

// The table is (vocabulary, width). Row v gets the sum of d_out's rows whose token is v, rounded to floatX. That is
// zero if there is none, or if v is `frozen_token`. `rows_by_token` (rows) lists the rows sorted by token, then by row.
void embedding_backward(TableGradient d_table, const floatX *d_out, const int *tokens, const int *rows_by_token,
                        int frozen_token, int rows, int vocabulary, int width);

// log_p[i] = log softmax(logits[i])[targets[i]], or 0 where the target is negative. Unless `weights` is NULL, the
// logits (rows, vocabulary) become the gradient of -sum(weights * log_p): (softmax - onehot) * weights[i], and zeros
// without a target. Any vocabulary size.
void cross_entropy(float *log_p, floatX *logits, const int *targets, const float *weights, int rows, int vocabulary);

// hits[i] = 1 if targets[i] is the first of the largest of logits[i], else 0. A row with a NaN or no target gets 0.
void mark_hits(float *hits, const floatX *logits, const int *targets, int rows, int vocabulary);

// *total += x[0] + ... + x[n - 1], in double.
void add_up(double *total, const float *x, int n);

// ---------------------------------------------------------------------------------------------------------------
// Norms and SwiGLU. rms(x) = x / sqrt(mean(x^2) + eps).

typedef struct {
    const float *weight;
    float *gradient;  // += by the backward ops; NULL for none
    float offset;     // the scale is offset + weight
    float eps;
} Norm;

// sum = x + branch, rounded to floatX; normed = rms(sum) * scale. All have one shape, at most 8,192 wide.
// `sum` may be `x`. Without a branch both `sum` and `branch` are NULL, and x is normed. It can cast `normed` by rows to
// INT8.
void add_norm_forward(Tensor *normed, floatX *sum, const floatX *x, const floatX *branch, const Norm *norm);

// d_sum = or += the gradient that reaches `sum` through the norm. `normed_again` may be `d_normed`. It can cast to
// INT8: d_sum by rows, and normed_again by columns.
void add_norm_backward(Tensor *d_sum, Tensor *normed_again, const floatX *d_normed, const floatX *sum, const Norm *norm,
                       bool accumulate);

// hidden (rows, width) = silu(gate) * up, where a row of gate_up (rows, 2 width) is gate, then up. `hidden` may be
// NULL.
//
// If gate_up has a copy by rows, that is written too, for the backward op to read in place of the plain form. Each
// block of gate or of up is cast by its own maximum, so there are (rows, 2, CEIL_DIV(width, block)) of these:
// - in FORMAT_E4M3_BLOCKS, scales in fp32;
// - in FORMAT_INT8_BLOCKS, the maxima themselves, rounded up to bf16. The scale is their int8_scale().
#define E4M3_BLOCK 128
#define INT8_BLOCK 32
HOST_DEVICE int kept_block(Format format) { return format == FORMAT_E4M3_BLOCKS ? E4M3_BLOCK : INT8_BLOCK; }
HOST_DEVICE int kept_scale_bytes(Format format) { return format == FORMAT_E4M3_BLOCKS ? sizeof(float) : sizeof(bf16); }
void swiglu_forward(Tensor *hidden, Tensor *gate_up);

// Plain results may lie over the inputs: d_gate_up over gate_up, and hidden_again over d_hidden. From an 8-bit gate_up
// it can cast instead, to the same kind of 8 bits: d_gate_up both ways, and hidden_again by columns.
void swiglu_backward(Tensor *d_gate_up, Tensor *hidden_again, const floatX *d_hidden, const Tensor *gate_up);

// ---------------------------------------------------------------------------------------------------------------
// Gated DeltaNet. A row of `qkvz` is q and k (key_heads each), then v and z (value_heads each); a row of `qkv` is the
// same without z. Value head j reads key head j / (value_heads / key_heads).

#define CONVOLUTION_WIDTH 4
#define L2_NORM_EPS 1e-6f

typedef struct {
    int key_heads, value_heads, head_size;
} DeltaShape;

HOST_DEVICE int delta_key_width(DeltaShape s) { return s.key_heads * s.head_size; }
HOST_DEVICE int delta_value_width(DeltaShape s) { return s.value_heads * s.head_size; }
HOST_DEVICE int delta_qkv_width(DeltaShape s) { return 2 * delta_key_width(s) + delta_value_width(s); }
HOST_DEVICE int delta_qkvz_width(DeltaShape s) { return delta_qkv_width(s) + delta_value_width(s); }

// beta = sigmoid(b) and g = -exp(a_log) softplus(a + dt_bias). They are too few for a launch of their own.
typedef struct {
    const floatX *ba;              // (T, 2 value_heads): b, then a
    const float *a_log, *dt_bias;  // (value_heads)
    float *beta, *g;               // (T, value_heads), written by the forward op
    const float *d_b, *d_g;        // likewise; d_b is the gradient of beta's logit already
    floatX *d_ba;                  // written by the backward op
    float *d_a_log, *d_dt_bias;    // +=, each unless it is NULL
} DeltaGates;

// c[t, i] = silu(sum_j weight[i, j] qkvz[t - 3 + j, i]), with zeros before the example's first row. qkv is c, with
// each head of q and k divided by sqrt(sum(c^2) + L2_NORM_EPS). weight is (qkv width, 4).
void convolution_and_gates_forward(floatX *qkv, const DeltaGates *gates, const floatX *qkvz, const float *weight,
                                   DeltaShape shape, const PackLayout *pack);

// Writes the q, k and v columns of d_qkvz, and only raises its maximum. d_weight +=, unless NULL.
void convolution_and_gates_backward(Tensor *d_qkvz, float *d_weight, const DeltaGates *gates, const floatX *d_qkv,
                                    const floatX *qkvz, const float *weight, DeltaShape shape, const PackLayout *pack);

// For each value head, with S (head_size, head_size) zero at an example's start:
//     S = exp(g) S;   S += k (beta (v - S^T k))^T;   out = S^T q / sqrt(head_size)
// out is (T, value width). `saved` is for the backward op, or NULL; `out` has the same bits either way.
// kernels/scratch.h sizes `saved` and `scratch`.
void delta_rule_forward(floatX *out, void *saved, void *scratch, const floatX *qkv, const float *beta, const float *g,
                        DeltaShape shape, const PackLayout *pack);

// d_qkv is laid out as qkv. d_b, the gradient of beta's logit, and d_g are (T, value_heads).
void delta_rule_backward(floatX *d_qkv, float *d_b, float *d_g, void *scratch, const floatX *d_out, const void *saved,
                         const floatX *qkv, const float *beta, const float *g, DeltaShape shape,
                         const PackLayout *pack);

// out = rms(x) * scale * silu(z) over each head, with one scale (head_size) for all. out and x are (rows, value width).
// It can cast `out` by rows to INT8.
void gated_norm_forward(Tensor *out, const floatX *x, const floatX *qkvz, const Norm *norm, DeltaShape shape);

// Writes d_x and the z columns of d_qkvz. `d_x` may be `d_out`. It can cast `out_again` by columns. For FP8 it
// reads the maximum that the forward op left.
void gated_norm_backward(floatX *d_x, Tensor *d_qkvz, Tensor *out_again, const floatX *d_out, const floatX *x,
                         const floatX *qkvz, const Norm *norm, DeltaShape shape);

// ---------------------------------------------------------------------------------------------------------------
// Attention. A row of `projected` is every query head (each followed by its gate, if gated), then k, then v. A row of
// `qk` is the query heads, then the key heads. Query head n reads KV head n / (heads / kv_heads).

typedef struct {
    int heads, kv_heads, head_size;
    int rotary_size;  // RoPE turns a head's first rotary_size dimensions, pairing i with i + rotary_size / 2
    bool gated;
} AttentionShape;

HOST_DEVICE int attention_query_stride(AttentionShape s) { return s.gated ? 2 * s.head_size : s.head_size; }
HOST_DEVICE int attention_key_column(AttentionShape s) { return s.heads * attention_query_stride(s); }
HOST_DEVICE int attention_value_column(AttentionShape s) { return attention_key_column(s) + s.kv_heads * s.head_size; }
HOST_DEVICE int attention_projected_width(AttentionShape s) {
    return attention_value_column(s) + s.kv_heads * s.head_size;
}
HOST_DEVICE int attention_qk_width(AttentionShape s) { return (s.heads + s.kv_heads) * s.head_size; }
HOST_DEVICE int attention_out_width(AttentionShape s) { return s.heads * s.head_size; }

// qk = RoPE(rms(head) * scale) for each head of q and k; norms whose weight is NULL are left out.
// `rope` (positions, rotary_size) holds, for each position, the cosines and then the sines.
void qk_norm_rope_forward(floatX *qk, const floatX *projected, const Norm *q_norm, const Norm *k_norm,
                          const float *rope, AttentionShape shape, const PackLayout *pack);

// Writes the q and k columns of d_projected, and only raises its maximum.
void qk_norm_rope_backward(Tensor *d_projected, const floatX *d_qk, const floatX *projected, const Norm *q_norm,
                           const Norm *k_norm, const float *rope, AttentionShape shape, const PackLayout *pack);

// out (T, out width) = softmax(q k^T / sqrt(head_size)) v, causal within each example, times sigmoid(gate) if gated.
// log_sums (heads, T) is the natural logarithm of each softmax's denominator.
void attention_forward(Tensor *out, float *log_sums, const floatX *qk, const floatX *projected, AttentionShape shape,
                       const PackLayout *pack);

// Writes d_qk and the gate and v columns of d_projected; d_out and scratch (heads, T) are left undefined. The gated
// `out` is all that it needs: d_gate = d_out * out * (1 - sigmoid(gate)), and the softmax's row term is d_out . out.
void attention_backward(floatX *d_qk, Tensor *d_projected, floatX *d_out, float *scratch, const floatX *out,
                        const float *log_sums, const floatX *qk, const floatX *projected, AttentionShape shape,
                        const PackLayout *pack);

// NULL if this back end has kernels for the shape, else what it would need, such as "heads of 64, 128 or 256".
const char *attention_requirement(AttentionShape shape);
const char *rope_requirement(AttentionShape shape);
const char *delta_rule_requirement(DeltaShape shape);

// ---------------------------------------------------------------------------------------------------------------
// Gradients and the optimizer

// gradient (n) = or += pieces[0] + pieces[1] + ..., piece p starting at p * stride, summed in that order and rounded
// stochastically with the draw's low 16 bits. With no pieces the gradient is only read. Unless NULL, *sum_squares
// becomes the squared norm of the rounded result. n may be 0.
void gradient_reduce(floatX *gradient, double *sum_squares, const floatX *pieces, int n_pieces, size_t stride, size_t n,
                     bool accumulate, Noise noise, Stream stream);

// The same for fp32 vectors, which need no rounding: gradient (n) = the sum of n_pieces >= 1 pieces of n.
// `gradient` may be the first piece.
void gradient_reduce_fp32(float *gradient, double *sum_squares, const float *pieces, int n_pieces, size_t n,
                          Stream stream);

// With g = gradient * gradient_scale:
//     m += (1 - beta1) (g - m);   v += (1 - beta2) (g^2 - v)
//     w -= decay * w + step_size * m / (sqrt(v * second_correction) + eps)
typedef struct {
    float gradient_scale;
    float one_minus_beta1, one_minus_beta2, eps;
    float step_size;          // lr / (1 - beta1^t)
    float second_correction;  // 1 / (1 - beta2^t)
    float decay;              // lr * weight decay
} AdamStep;

// w is the master weight of kernels/numbers.h; fp32 builds have no low_bits. The update uses m and v before rounding.
// Unless NULL, *maximum is raised to that of the new weights.
void adamw(floatX *weight, float *maximum, int8_t *low_bits, floatX *m, floatX *v, const floatX *gradient, size_t n,
           AdamStep step, Noise noise, Stream stream);
void adamw_fp32(float *weight, float *m, float *v, const float *gradient, size_t n, AdamStep step);

// out[i] = scale * random_signed_unit(noise.key, noise.first_index + i): a benchmark's weights.
void fill_random(floatX *out, size_t n, float scale, Noise noise);

END_C_LINKAGE
