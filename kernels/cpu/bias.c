#include "kernels/bias.h"

#include "kernels/cpu/common.h"

void bias_forward(floatX *projected, Biases biases, AttentionShape shape, int rows) {
    CPU_OP("bias_forward");
    const int stride = attention_projected_width(shape);
    WRITES(projected, (size_t)rows * stride);
    for (int i = 0; i < N_BIASES; i++) {
        const int n = bias_width(shape, i);
        READS(biases.weight[i], n);
#pragma omp parallel for
        for (size_t t = 0; t < (size_t)rows; t++) {
            floatX *row = projected + t * stride + bias_column(shape, i);
            for (int c = 0; c < n; c++) row[c] = to_floatX(to_float(row[c]) + biases.weight[i][c]);
        }
    }
}

void bias_backward(Biases biases, const floatX *d_projected, AttentionShape shape, int rows) {
    CPU_OP("bias_backward");
    const int stride = attention_projected_width(shape);
    READS(d_projected, (size_t)rows * stride);
    for (int i = 0; i < N_BIASES; i++) {
        if (!biases.gradient[i]) continue;
        const int n = bias_width(shape, i);
        WRITES(biases.gradient[i], n);
        float *sums = allocate((size_t)STRIPES * n, sizeof *sums);
#pragma omp parallel for
        for (size_t stripe = 0; stripe < STRIPES; stripe++) {
            for (size_t t = stripe; t < (size_t)rows; t += STRIPES) {
                const floatX *row = d_projected + t * stride + bias_column(shape, i);
                for (int c = 0; c < n; c++) sums[stripe * n + c] += to_float(row[c]);
            }
        }
        add_stripes(biases.gradient[i], sums, n);
    }
}
