#include "kernels/cpu/common.h"

void gradient_reduce(floatX *gradient, double *sum_squares, const floatX *pieces, int n_pieces, size_t stride, size_t n,
                     bool accumulate, Noise noise, Stream stream) {
    CPU_OP_ON(stream, "gradient_reduce", 0);
    for (int p = 0; p < n_pieces; p++) READS(pieces + p * stride, n);
    declare_access(gradient, n * sizeof *gradient, n_pieces > 0);
    WRITES(sum_squares, 1);
    if (n_pieces > 0) {
#pragma omp parallel for
        for (size_t i = 0; i < n; i++) {
            float sum = accumulate ? to_float(gradient[i]) : 0;
            for (int p = 0; p < n_pieces; p++) sum += to_float(pieces[p * stride + i]);
            gradient[i] = to_floatX_stochastic(sum, random_bits(noise.key, noise.first_index + i) & 0xffff);
        }
    }
    if (!sum_squares) return;
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < n; i++) squares += (double)to_float(gradient[i]) * to_float(gradient[i]);
    *sum_squares = squares;
}

void gradient_reduce_fp32(float *gradient, double *sum_squares, const float *pieces, int n_pieces, size_t n,
                          Stream stream) {
    CPU_OP_ON(stream, "gradient_reduce_fp32", 0);
    READS(pieces, n_pieces * n);
    WRITES(gradient, n);
    WRITES(sum_squares, 1);
    double squares = 0;
    for (size_t i = 0; i < n; i++) {
        float sum = 0;
        for (int p = 0; p < n_pieces; p++) sum += pieces[p * n + i];
        gradient[i] = sum;
        squares += (double)sum * sum;
    }
    if (sum_squares) *sum_squares = squares;
}
