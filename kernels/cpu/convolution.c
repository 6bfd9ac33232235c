#include "kernels/cpu/delta_gates.h"

#define LAST_TAP (CONVOLUTION_WIDTH - 1)

// The convolution of one head's channels at position t of an example, before SiLU. x is (length, n).
static void convolve(float *out, const float *x, const float *weight, int t, int n) {
    for (int i = 0; i < n; i++) {
        out[i] = 0;
        for (int j = MAX(0, LAST_TAP - t); j <= LAST_TAP; j++) {
            out[i] += weight[i * CONVOLUTION_WIDTH + j] * x[(size_t)(t - LAST_TAP + j) * n + i];
        }
    }
}

void convolution_and_gates_forward(floatX *qkv, const DeltaGates *gates, const floatX *qkvz, const float *weight,
                                   DeltaShape shape, const PackLayout *pack) {
    CPU_OP("convolution_forward");
    gates_forward(gates, pack->rows, shape.value_heads);
    int n = shape.head_size, width = delta_qkv_width(shape), in_width = delta_qkvz_width(shape);
    READS(qkvz, (size_t)pack->rows * in_width);
    READS(weight, width * CONVOLUTION_WIDTH);
    WRITES(qkv, (size_t)pack->rows * width);
#pragma omp parallel for
    for (int column = 0; column < width; column += n) {
        for (int e = 0; e < pack->n_examples; e++) {
            Example example = pack->examples[e];
            float *x = load_columns(qkvz, in_width, example, column, n);
            for (int t = 0; t < example.length; t++) {
                float c[n];
                convolve(c, x, weight + (size_t)column * CONVOLUTION_WIDTH, t, n);
                for (int i = 0; i < n; i++) c[i] = silu(c[i]);
                float scale = column < 2 * delta_key_width(shape) ? 1 / sqrtf(dot(c, c, n) + L2_NORM_EPS) : 1;
                for (int i = 0; i < n; i++) c[i] *= scale;
                store_floats(qkv + (size_t)(example.start + t) * width + column, c, n);
            }
            free(x);
        }
    }
}

// d holds the gradient of c / |c| on entry, and that of c on return.
static void l2_norm_backward(float *d, const float *c, int n) {
    float inverse_norm = 1 / sqrtf(dot(c, c, n) + L2_NORM_EPS);
    float along_c = dot(d, c, n) * inverse_norm * inverse_norm;
    for (int i = 0; i < n; i++) d[i] = (d[i] - c[i] * along_c) * inverse_norm;
}

// One head of one example. d_x, d_out and x are (length, n); d_out is left undefined.
static void head_backward(float *d_x, float *d_weight, float *d_out, const float *x, const float *weight, int length,
                          int n, bool normed) {
    assert(n > 0);
    for (int t = 0; t < length; t++) {
        float before_silu[n], c[n], *d = d_out + (size_t)t * n;
        convolve(before_silu, x, weight, t, n);
        for (int i = 0; i < n; i++) c[i] = silu(before_silu[i]);
        if (normed) l2_norm_backward(d, c, n);
        for (int i = 0; i < n; i++) {
            d[i] *= silu_derivative(before_silu[i]);
            for (int j = MAX(0, LAST_TAP - t); j <= LAST_TAP; j++) {
                size_t source = (size_t)(t - LAST_TAP + j) * n + i;
                d_x[source] += d[i] * weight[i * CONVOLUTION_WIDTH + j];
                if (d_weight) d_weight[i * CONVOLUTION_WIDTH + j] += d[i] * x[source];
            }
        }
    }
}

void convolution_and_gates_backward(Tensor *d_qkvz, float *d_weight, const DeltaGates *gates, const floatX *d_qkv,
                                    const floatX *qkvz, const float *weight, DeltaShape shape, const PackLayout *pack) {
    CPU_OP("convolution_backward");
    gates_backward(gates, pack->rows, shape.value_heads);
    int n = shape.head_size, width = delta_qkv_width(shape), in_width = delta_qkvz_width(shape);
    READS(d_qkv, (size_t)pack->rows * width);
    READS(qkvz, (size_t)pack->rows * in_width);
    READS(weight, width * CONVOLUTION_WIDTH);
    WRITES(d_qkvz->plain, (size_t)pack->rows * in_width);
    WRITES(d_weight, width * CONVOLUTION_WIDTH);
#pragma omp parallel for
    for (int column = 0; column < width; column += n) {
        size_t taps = (size_t)column * CONVOLUTION_WIDTH;
        for (int e = 0; e < pack->n_examples; e++) {
            Example example = pack->examples[e];
            float *x = load_columns(qkvz, in_width, example, column, n);
            float *d_out = load_columns(d_qkv, width, example, column, n);
            float *d_x = allocate((size_t)example.length * n, sizeof *d_x);
            bool normed = column < 2 * delta_key_width(shape);
            head_backward(d_x, d_weight ? d_weight + taps : NULL, d_out, x, weight + taps, example.length, n, normed);
            store_columns(d_qkvz->plain, in_width, example, column, n, d_x);
            free(x), free(d_out), free(d_x);
        }
    }
    finish_columns(d_qkvz, 0, width, true);
}
