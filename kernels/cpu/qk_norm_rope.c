#include "kernels/cpu/common.h"

// Where head h of `qk` comes from in a row of `projected`.
static int projected_column(AttentionShape shape, int h) {
    if (h < shape.heads) return h * attention_query_stride(shape);
    return attention_key_column(shape) + (h - shape.heads) * shape.head_size;
}

// Turns a head by its position's angles; direction -1 turns it back, which is the backward pass.
static void rotate(float *head, const float *rope, int position, int rotary_size, float direction) {
    int half = rotary_size / 2;
    const float *cosines = rope + (size_t)position * rotary_size, *sines = cosines + half;
    for (int i = 0; i < half; i++) {
        // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): rotary_size is at most the size of a head
        float first = head[i], second = head[i + half], sine = direction * sines[i];
        head[i] = first * cosines[i] - second * sine;
        head[i + half] = second * cosines[i] + first * sine;
    }
}

void qk_norm_rope_forward(floatX *qk, const floatX *projected, const Norm *q_norm, const Norm *k_norm,
                          const float *rope, AttentionShape shape, const PackLayout *pack) {
    CPU_OP("qk_norm_rope_forward");
    int n = shape.head_size, width = attention_qk_width(shape), in_width = attention_projected_width(shape);
    READS(projected, (size_t)pack->rows * in_width);
    READS(q_norm->weight, n);
    READS(k_norm->weight, n);
    WRITES(qk, (size_t)pack->rows * width);
#pragma omp parallel for
    for (size_t t = 0; t < (size_t)pack->rows; t++) {
        for (int h = 0; h < shape.heads + shape.kv_heads; h++) {
            const Norm *norm = h < shape.heads ? q_norm : k_norm;
            float head[n];
            load_floats(head, projected + t * in_width + projected_column(shape, h), n);
            if (norm->weight) norm_row_forward(head, head, norm, n);
            rotate(head, rope, pack->positions[t], shape.rotary_size, 1);
            store_floats(qk + t * width + (size_t)h * n, head, n);
        }
    }
}

void qk_norm_rope_backward(Tensor *d_projected, const floatX *d_qk, const floatX *projected, const Norm *q_norm,
                           const Norm *k_norm, const float *rope, AttentionShape shape, const PackLayout *pack) {
    CPU_OP("qk_norm_rope_backward");
    int n = shape.head_size, width = attention_qk_width(shape), in_width = attention_projected_width(shape);
    READS(d_qk, (size_t)pack->rows * width);
    READS(projected, (size_t)pack->rows * in_width);
    WRITES(d_projected->plain, (size_t)pack->rows * in_width);
    for (int is_key = 0; is_key < 2; is_key++) {
        const Norm *norm = is_key ? k_norm : q_norm;
        int first_head = is_key ? shape.heads : 0, end_head = shape.heads + (is_key ? shape.kv_heads : 0);
        READS(norm->weight, n);
        WRITES(norm->gradient, n);
        float *d_weight = norm->weight ? allocate((size_t)STRIPES * n, sizeof *d_weight) : NULL;
#pragma omp parallel for
        for (size_t stripe = 0; stripe < STRIPES; stripe++) {
            for (size_t t = stripe; t < (size_t)pack->rows; t += STRIPES) {
                for (int h = first_head; h < end_head; h++) {
                    size_t at = t * in_width + projected_column(shape, h);
                    float head[n], d[n];
                    load_floats(head, projected + at, n);
                    load_floats(d, d_qk + t * width + (size_t)h * n, n);
                    rotate(d, rope, pack->positions[t], shape.rotary_size, -1);
                    if (d_weight) norm_row_backward(d, d_weight + stripe * n, head, norm, n);
                    store_floats(d_projected->plain + at, d, n);
                }
            }
        }
        if (d_weight) add_stripes(norm->gradient, d_weight, n);
    }
    for (int h = 0; h < shape.heads + shape.kv_heads; h++) {
        finish_columns(d_projected, projected_column(shape, h), n, true);
    }
}

const char *rope_requirement(AttentionShape shape) { return shape.rotary_size % 2 ? "an even number" : NULL; }
