#include "kernels/cpu/common.h"

static float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

void delta_gates_forward(float *beta, float *g, const floatX *ba, const float *a_log, const float *dt_bias, int rows,
                         int heads) {
    CPU_OP("delta_gates_forward");
    READS(ba, (size_t)rows * 2 * heads);
    READS(a_log, heads);
    READS(dt_bias, heads);
    WRITES(beta, (size_t)rows * heads);
    WRITES(g, (size_t)rows * heads);
    for (size_t t = 0; t < (size_t)rows; t++) {
        const floatX *b = ba + t * 2 * heads, *a = b + heads;
        for (int h = 0; h < heads; h++) {
            beta[t * heads + h] = sigmoid(to_float(b[h]));
            g[t * heads + h] = -expf(a_log[h]) * softplus(to_float(a[h]) + dt_bias[h]);
        }
    }
}

void delta_gates_backward(const Operand *d_ba, float *d_a_log, float *d_dt_bias, const float *d_b, const float *d_g,
                          const floatX *ba, const float *a_log, const float *dt_bias, int rows, int heads) {
    CPU_OP("delta_gates_backward");
    READS(d_b, (size_t)rows * heads);
    READS(d_g, (size_t)rows * heads);
    READS(ba, (size_t)rows * 2 * heads);
    READS(a_log, heads);
    READS(dt_bias, heads);
    WRITES(d_ba->data, (size_t)rows * 2 * heads);
    WRITES(d_a_log, heads);
    WRITES(d_dt_bias, heads);
    for (int h = 0; h < heads; h++) {
        double a_log_sum = 0, dt_bias_sum = 0;
        for (size_t t = 0; t < (size_t)rows; t++) {
            size_t b_at = t * 2 * heads + h, a_at = b_at + heads;
            float x = to_float(ba[a_at]) + dt_bias[h], d_softplus = -expf(a_log[h]) * d_g[t * heads + h];
            d_ba->data[b_at] = to_floatX(d_b[t * heads + h]);
            d_ba->data[a_at] = to_floatX(d_softplus * sigmoid(x));
            a_log_sum += d_softplus * softplus(x);
            dt_bias_sum += d_softplus * sigmoid(x);
        }
        if (!d_a_log) continue;
        d_a_log[h] += (float)a_log_sum;
        d_dt_bias[h] += (float)dt_bias_sum;
    }
}
