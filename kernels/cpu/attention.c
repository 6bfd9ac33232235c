// Causal softmax attention, one head of one example at a time, in blocks of queries.
#include <cblas.h>

#include "kernels/cpu/common.h"

#define QUERY_BLOCK 128

// c (m, n) = keep * c + scale * A (m, k) B (k, n), all dense.
static void product(float *c, float keep, float scale, const float *a, bool a_transposed, const float *b,
                    bool b_transposed, int m, int n, int k) {
    cblas_sgemm(CblasRowMajor, a_transposed ? CblasTrans : CblasNoTrans, b_transposed ? CblasTrans : CblasNoTrans, m, n,
                k, scale, a, a_transposed ? m : k, b, b_transposed ? k : n, keep, c, n);
}

// p (end - first, end) = the probabilities of queries [first, end) over keys [0, end). Also writes their log_sums.
static void probabilities(float *p, float *log_sums, const float *q, const float *k, int first, int end, int n) {
    product(p, 0, 1 / sqrtf((float)n), q + (size_t)first * n, false, k, true, end - first, end, n);
    for (int t = first; t < end; t++) {
        float *row = p + (size_t)(t - first) * end, highest = -INFINITY, sum = 0;
#pragma omp simd reduction(max : highest)
        for (int j = 0; j <= t; j++) highest = MAX(highest, row[j]);
        for (int j = 0; j <= t; j++) sum += row[j] = expf(row[j] - highest);
        for (int j = 0; j <= t; j++) row[j] /= sum;
        for (int j = t + 1; j < end; j++) row[j] = 0;
        if (log_sums) log_sums[t] = highest + logf(sum);
    }
}

static float *load_keys(const floatX *qk, AttentionShape s, Example example, int kv_head) {
    return load_columns(qk, attention_qk_width(s), example, (s.heads + kv_head) * s.head_size, s.head_size);
}

static int value_column(AttentionShape s, int kv_head) { return attention_value_column(s) + kv_head * s.head_size; }
static int gate_column(AttentionShape s, int h) { return h * attention_query_stride(s) + s.head_size; }

void attention_forward(Tensor *out, float *log_sums, const floatX *qk, const floatX *projected, AttentionShape shape,
                       const PackLayout *pack) {
    CPU_OP_ON(STREAM_COMPUTE, "attention_forward", 4.0 * pack->causal_pairs * attention_out_width(shape));
    int n = shape.head_size, projected_width = attention_projected_width(shape);
    READS(qk, (size_t)pack->rows * attention_qk_width(shape));
    READS(projected, (size_t)pack->rows * projected_width);
    WRITES(out->plain, (size_t)pack->rows * attention_out_width(shape));
    WRITES(log_sums, (size_t)pack->rows * shape.heads);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int e = 0; e < pack->n_examples; e++) {
        for (int h = 0; h < shape.heads; h++) {
            Example example = pack->examples[e];
            int kv_head = h / (shape.heads / shape.kv_heads);
            size_t size = (size_t)example.length * n;
            float *q = load_columns(qk, attention_qk_width(shape), example, h * n, n);
            float *k = load_keys(qk, shape, example, kv_head);
            float *v = load_columns(projected, projected_width, example, value_column(shape, kv_head), n);
            float *o = allocate(size, sizeof *o), *p = allocate((size_t)QUERY_BLOCK * example.length, sizeof *p);
            for (int first = 0; first < example.length; first += QUERY_BLOCK) {
                int end = MIN(first + QUERY_BLOCK, example.length);
                probabilities(p, log_sums + (size_t)h * pack->rows + example.start, q, k, first, end, n);
                product(o + (size_t)first * n, 0, 1, p, false, v, false, end - first, n, end);
            }
            if (shape.gated) {
                float *gate = load_columns(projected, projected_width, example, gate_column(shape, h), n);
                for (size_t i = 0; i < size; i++) o[i] *= sigmoid(gate[i]);
                free(gate);
            }
            store_columns(out->plain, attention_out_width(shape), example, h * n, n, o);
            free(q), free(k), free(v), free(o), free(p);
        }
    }
    finish_plain(out);
}

// One query head of one example; all arrays are (length, n). d_k +=, d_v +=. row_terms (length) is d_o . o.
static void head_backward(float *d_q, float *d_k, float *d_v, const float *d_o, const float *row_terms, const float *q,
                          const float *k, const float *v, int length, int n) {
    float *p = allocate((size_t)2 * QUERY_BLOCK * length, sizeof *p), *d_scores = p + (size_t)QUERY_BLOCK * length;
    float scale = 1 / sqrtf((float)n);
    for (int first = 0; first < length; first += QUERY_BLOCK) {
        int end = MIN(first + QUERY_BLOCK, length), queries = end - first;
        size_t at = (size_t)first * n;
        probabilities(p, NULL, q, k, first, end, n);
        product(d_v, 1, 1, p, true, d_o + at, false, end, n, queries);
        product(d_scores, 0, 1, d_o + at, false, v, true, queries, end, n);
        for (size_t i = 0; i < (size_t)queries; i++) {
            for (size_t j = i * end; j < (i + 1) * end; j++) d_scores[j] = p[j] * (d_scores[j] - row_terms[first + i]);
        }
        product(d_q + at, 0, scale, d_scores, false, k, false, queries, n, end);
        product(d_k, 1, scale, d_scores, true, q + at, false, end, n, queries);
    }
    free(p);
}

// Writes head h's gate gradient and row terms, and returns the gradient of its output before the gate.
static float *gate_backward(floatX *d_projected, float *row_terms, const floatX *d_out, const floatX *out,
                            const floatX *projected, AttentionShape shape, Example example, int h) {
    int n = shape.head_size, projected_width = attention_projected_width(shape);
    float *d_o = load_columns(d_out, attention_out_width(shape), example, h * n, n);
    float *o = load_columns(out, attention_out_width(shape), example, h * n, n);
    for (size_t t = 0; t < (size_t)example.length; t++) {
        row_terms[t] = dot(d_o + t * n, o + t * n, n);
        for (int i = 0; shape.gated && i < n; i++) {
            size_t at = (example.start + t) * projected_width + gate_column(shape, h) + i;
            float gate = to_float(projected[at]);
            d_projected[at] = to_floatX(d_o[t * n + i] * o[t * n + i] * sigmoid(-gate));
            d_o[t * n + i] *= sigmoid(gate);
        }
    }
    free(o);
    return d_o;
}

void attention_backward(floatX *d_qk, Tensor *d_projected, floatX *d_out, float *scratch, const floatX *out,
                        const float *log_sums, const floatX *qk, const floatX *projected, AttentionShape shape,
                        const PackLayout *pack) {
    (void)log_sums;
    CPU_OP_ON(STREAM_COMPUTE, "attention_backward", 10.0 * pack->causal_pairs * attention_out_width(shape));
    int n = shape.head_size, qk_width = attention_qk_width(shape), projected_width = attention_projected_width(shape);
    int group = shape.heads / shape.kv_heads;
    READS(out, (size_t)pack->rows * attention_out_width(shape));
    READS(qk, (size_t)pack->rows * qk_width);
    READS(projected, (size_t)pack->rows * projected_width);
    WRITES(d_out, (size_t)pack->rows * attention_out_width(shape));
    WRITES(scratch, (size_t)pack->rows * shape.heads);
    WRITES(d_qk, (size_t)pack->rows * qk_width);
    WRITES(d_projected->plain, (size_t)pack->rows * projected_width);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int e = 0; e < pack->n_examples; e++) {
        for (int kv_head = 0; kv_head < shape.kv_heads; kv_head++) {
            Example example = pack->examples[e];
            size_t size = (size_t)example.length * n;
            float *k = load_keys(qk, shape, example, kv_head);
            float *v = load_columns(projected, projected_width, example, value_column(shape, kv_head), n);
            float *d_q = allocate(3 * size, sizeof *d_q), *d_k = d_q + size, *d_v = d_k + size;
            for (int h = kv_head * group; h < (kv_head + 1) * group; h++) {
                float *row_terms = scratch + (size_t)h * pack->rows + example.start;
                float *d_o = gate_backward(d_projected->plain, row_terms, d_out, out, projected, shape, example, h);
                float *q = load_columns(qk, qk_width, example, h * n, n);
                head_backward(d_q, d_k, d_v, d_o, row_terms, q, k, v, example.length, n);
                store_columns(d_qk, qk_width, example, h * n, n, d_q);
                free(d_o), free(q);
            }
            store_columns(d_qk, qk_width, example, (shape.heads + kv_head) * n, n, d_k);
            store_columns(d_projected->plain, projected_width, example, value_column(shape, kv_head), n, d_v);
            free(k), free(v), free(d_q);
        }
    }
    finish_columns(d_projected, value_column(shape, 0), shape.kv_heads * n, false);
    for (int h = 0; shape.gated && h < shape.heads; h++) {
        finish_columns(d_projected, gate_column(shape, h), n, true);
    }
}

const char *attention_requirement(AttentionShape shape) { return shape.head_size % 8 ? "a multiple of 8" : NULL; }
