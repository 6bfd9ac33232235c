// The gates' part of the convolution's ops.
#pragma once

#include "kernels/cpu/common.h"

static inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

static inline void gates_forward(const DeltaGates *gates, int rows, int heads) {
    READS(gates->ba, (size_t)rows * 2 * heads);
    READS(gates->a_log, heads);
    READS(gates->dt_bias, heads);
    WRITES(gates->beta, (size_t)rows * heads);
    WRITES(gates->g, (size_t)rows * heads);
    for (size_t t = 0; t < (size_t)rows; t++) {
        const floatX *b = gates->ba + t * 2 * heads, *a = b + heads;
        for (int h = 0; h < heads; h++) {
            gates->beta[t * heads + h] = sigmoid(to_float(b[h]));
            gates->g[t * heads + h] = -expf(gates->a_log[h]) * softplus(to_float(a[h]) + gates->dt_bias[h]);
        }
    }
}

static inline void gates_backward(const DeltaGates *gates, int rows, int heads) {
    READS(gates->d_b, (size_t)rows * heads);
    READS(gates->d_g, (size_t)rows * heads);
    READS(gates->ba, (size_t)rows * 2 * heads);
    READS(gates->a_log, heads);
    READS(gates->dt_bias, heads);
    WRITES(gates->d_ba, (size_t)rows * 2 * heads);
    WRITES(gates->d_a_log, heads);
    WRITES(gates->d_dt_bias, heads);
    for (int h = 0; h < heads; h++) {
        double a_log_sum = 0, dt_bias_sum = 0;
        for (size_t t = 0; t < (size_t)rows; t++) {
            size_t b_at = t * 2 * heads + h, a_at = b_at + heads;
            float x = to_float(gates->ba[a_at]) + gates->dt_bias[h];
            float d_softplus = -expf(gates->a_log[h]) * gates->d_g[t * heads + h];
            gates->d_ba[b_at] = to_floatX(gates->d_b[t * heads + h]);
            gates->d_ba[a_at] = to_floatX(d_softplus * sigmoid(x));
            a_log_sum += d_softplus * softplus(x);
            dt_bias_sum += d_softplus * sigmoid(x);
        }
        if (gates->d_a_log) gates->d_a_log[h] += (float)a_log_sum;
        if (gates->d_dt_bias) gates->d_dt_bias[h] += (float)dt_bias_sum;
    }
}
