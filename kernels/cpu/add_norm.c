#include "kernels/cpu/common.h"

void add_norm_forward(Tensor *normed, floatX *sum, const floatX *x, const floatX *branch, const Norm *norm) {
    const int rows = normed->rows, width = normed->columns;
    CPU_OP("add_norm_forward");
    assert(width > 0);
    size_t n = (size_t)rows * width;
    READS(x, n);
    READS(branch, n);
    READS(norm->weight, width);
    WRITES(sum, n);
    WRITES(normed->plain, n);
#pragma omp parallel for
    for (size_t at = 0; at < n; at += width) {
        if (branch) {
            for (size_t i = at; i < at + width; i++) sum[i] = to_floatX(to_float(x[i]) + to_float(branch[i]));
        }
        float row[width];
        load_floats(row, (branch ? sum : x) + at, width);
        norm_row_forward(row, row, norm, width);
        store_floats(normed->plain + at, row, width);
    }
    finish_and_cast(normed, FORM_BY_ROWS);
}

void add_norm_backward(Tensor *d_sum, Tensor *normed_again, const floatX *d_normed, const floatX *sum, const Norm *norm,
                       bool accumulate) {
    const int rows = d_sum->rows, width = d_sum->columns;
    CPU_OP("add_norm_backward");
    assert(width > 0);
    size_t n = (size_t)rows * width;
    READS(d_normed, n);
    READS(sum, n);
    READS(norm->weight, width);
    WRITES(d_sum->plain, n);
    WRITES(norm->gradient, width);
    if (normed_again) WRITES(normed_again->plain, n);
    float *d_weight = allocate((size_t)STRIPES * width, sizeof *d_weight);
#pragma omp parallel for
    for (size_t stripe = 0; stripe < STRIPES; stripe++) {
        for (size_t at = stripe * width; at < n; at += (size_t)STRIPES * width) {
            float x[width], d[width];
            load_floats(x, sum + at, width);
            load_floats(d, d_normed + at, width);
            norm_row_backward(d, d_weight + stripe * width, x, norm, width);
            for (int i = 0; accumulate && i < width; i++) d[i] += to_float(d_sum->plain[at + i]);
            store_floats(d_sum->plain + at, d, width);
            if (normed_again) {
                norm_row_forward(x, x, norm, width);
                store_floats(normed_again->plain + at, x, width);
            }
        }
    }
    add_stripes(norm->gradient, d_weight, width);
    finish_and_cast(d_sum, FORM_BY_ROWS);
    finish_and_cast(normed_again, FORM_BY_COLUMNS);
}
