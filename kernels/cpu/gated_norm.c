#include "kernels/cpu/common.h"

static void head_forward(floatX *out, const float *x, const floatX *z, const Norm *norm, int n) {
    float normed[n];
    norm_row_forward(normed, x, norm, n);
    for (int i = 0; i < n; i++) out[i] = to_floatX(normed[i] * silu(to_float(z[i])));
}

void gated_norm_forward(Tensor *out, const floatX *x, const floatX *qkvz, const Norm *norm, DeltaShape shape) {
    const int rows = out->rows;
    CPU_OP("gated_norm_forward");
    int n = shape.head_size, width = delta_value_width(shape), qkvz_width = delta_qkvz_width(shape);
    READS(x, (size_t)rows * width);
    READS(qkvz, (size_t)rows * qkvz_width);
    READS(norm->weight, n);
    WRITES(out->plain, (size_t)rows * width);
#pragma omp parallel for
    for (size_t t = 0; t < (size_t)rows; t++) {
        for (int column = 0; column < width; column += n) {
            size_t at = t * width + column, z_at = t * qkvz_width + delta_qkv_width(shape) + column;
            float head[n];
            load_floats(head, x + at, n);
            head_forward(out->plain + at, head, qkvz + z_at, norm, n);
        }
    }
    finish_and_cast(out, FORM_BY_ROWS);
}

void gated_norm_backward(floatX *d_x, Tensor *d_qkvz, Tensor *out_again, const floatX *d_out, const floatX *x,
                         const floatX *qkvz, const Norm *norm, DeltaShape shape) {
    const int rows = d_qkvz->rows;
    CPU_OP("gated_norm_backward");
    int n = shape.head_size, width = delta_value_width(shape), qkvz_width = delta_qkvz_width(shape);
    READS(d_out, (size_t)rows * width);
    READS(x, (size_t)rows * width);
    READS(qkvz, (size_t)rows * qkvz_width);
    READS(norm->weight, n);
    WRITES(d_x, (size_t)rows * width);
    WRITES(d_qkvz->plain, (size_t)rows * qkvz_width);
    WRITES(norm->gradient, n);
    const unsigned forms = casts_by_columns_to(out_again, FORMAT_E4M3) ? FORM_BY_COLUMNS : FORM_PLAIN;
    floatX *again = begin_values(out_again, forms);
    float *d_weight = allocate((size_t)STRIPES * n, sizeof *d_weight);
#pragma omp parallel for
    for (size_t stripe = 0; stripe < STRIPES; stripe++) {
        for (size_t t = stripe; t < (size_t)rows; t += STRIPES) {
            for (int column = 0; column < width; column += n) {
                size_t at = t * width + column, z_at = t * qkvz_width + delta_qkv_width(shape) + column;
                float head[n], normed[n], d[n];
                load_floats(head, x + at, n);
                load_floats(d, d_out + at, n);
                norm_row_forward(normed, head, norm, n);
                for (int i = 0; i < n; i++) {
                    float z = to_float(qkvz[z_at + i]);
                    d_qkvz->plain[z_at + i] = to_floatX(d[i] * normed[i] * silu_derivative(z));
                    d[i] *= silu(z);
                }
                norm_row_backward(d, d_weight + stripe * n, head, norm, n);
                store_floats(d_x + at, d, n);
                if (again) head_forward(again + at, head, qkvz + z_at, norm, n);
            }
        }
    }
    add_stripes(norm->gradient, d_weight, n);
    finish_columns(d_qkvz, delta_qkv_width(shape), width, false);
    if (forms == FORM_PLAIN) {
        finish_and_cast(out_again, FORM_BY_COLUMNS);
    } else {
        finish_values(out_again, again, forms, true);
    }
}
