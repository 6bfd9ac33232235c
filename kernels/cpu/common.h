// What the CPU ops share. They run at once, but each declares what it touches, and stream_order.c checks that the
// same calls would be safe on a GPU's streams.
#pragma once

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "kernels/kernels.h"
#include "kernels/profile.h"

// Opens an op that lasts to the end of the enclosing block.
#define CPU_OP_ON(stream, name, flops) \
    __attribute__((cleanup(cpu_op_end), unused)) const int op_scope = cpu_op_begin(stream, name, flops)
#define CPU_OP(name) CPU_OP_ON(STREAM_COMPUTE, name, 0)
int cpu_op_begin(Stream stream, const char *name, double flops);
void cpu_op_end(const int *scope);

// `count` elements at `pointer`, which may be NULL.
#define READS(pointer, count) declare_access(pointer, (size_t)(count) * sizeof *(pointer), false)
#define WRITES(pointer, count) declare_access(pointer, (size_t)(count) * sizeof *(pointer), true)
void declare_access(const void *memory, size_t bytes, bool is_write);

static inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
static inline float silu(float x) { return x * sigmoid(x); }
static inline float silu_derivative(float x) {
    float s = sigmoid(x);
    return s * (1 + x * (1 - s));
}

static inline void load_floats(float *out, const floatX *in, size_t n) {
    for (size_t i = 0; i < n; i++) out[i] = to_float(in[i]);
}

static inline void store_floats(floatX *out, const float *in, size_t n) {
    for (size_t i = 0; i < n; i++) out[i] = to_floatX(in[i]);
}

static inline uint32_t largest_magnitude_bits(const floatX *x, size_t n) {
    uint32_t largest = 0;
    for (size_t i = 0; i < n; i++) largest = MAX(largest, magnitude_bits(to_float(x[i])));
    return largest;
}

static inline void store_e4m3(uint8_t *out, const floatX *in, size_t n, float maximum) {
    float multiplier = e4m3_multiplier(maximum);
    for (size_t i = 0; i < n; i++) out[i] = e4m3_nearest(to_float(in[i]) * multiplier);
}

static inline float dot(const float *a, const float *b, int n) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < n; i++) sum += a[i] * b[i];
    return sum;
}

// y += a x
static inline void add_scaled(float *y, float a, const float *x, int n) {
    for (int i = 0; i < n; i++) y[i] += a * x[i];
}

// Ends an op's writing of the columns [column, column + width) of a plain tensor, if there is one: stores or raises its
// maximum, and makes its copies stale.
void finish_columns(Tensor *out, int column, int width, bool only_raise);
static inline void finish_plain(Tensor *out) {
    if (out) finish_columns(out, 0, out->columns, false);
}

// cast_int8_rows() and cast_int8(), as parts of another op.
void store_int8_rows(int8_t *out, float *scales, const floatX *x, Stretch stretch, bool scales_are_known);
void store_int8_copies(const Tensor *out, const floatX *values, unsigned forms);

// finish_plain() for an op that can make the INT8 copy `casts`. A plain form that the GPU leaves out is filled with
// NaN.
void finish_and_cast(Tensor *out, unsigned casts);

// An op that can cast writes all of a tensor into begin_values(), which is NULL for no tensor. finish_values() then
// makes `forms` of them: the plain one, or copies. With `known_maximum`, FP8 takes the maximum that is there already.
floatX *begin_values(const Tensor *out, unsigned forms);
void finish_values(Tensor *out, floatX *values, unsigned forms, bool known_maximum);

// Columns [column, column + width) of an example's rows, as a new (length, width) array, and back.
static inline float *load_columns(const floatX *in, int stride, Example example, int column, int width) {
    float *out = allocate((size_t)example.length * width, sizeof *out);
    for (size_t t = 0; t < (size_t)example.length; t++) {
        load_floats(out + t * width, in + (example.start + t) * stride + column, width);
    }
    return out;
}

static inline void store_columns(floatX *out, int stride, Example example, int column, int width, const float *in) {
    for (size_t t = 0; t < (size_t)example.length; t++) {
        store_floats(out + (example.start + t) * stride + column, in + t * width, width);
    }
}

// out = rms(x) * scale, for one row or head.
static inline void norm_row_forward(float *out, const float *x, const Norm *norm, int n) {
    float inverse_rms = 1 / sqrtf(dot(x, x, n) / (float)n + norm->eps);
    for (int i = 0; i < n; i++) out[i] = x[i] * inverse_rms * (norm->offset + norm->weight[i]);
}

// d holds the gradient of out on entry, and that of x on return. d_weight +=.
static inline void norm_row_backward(float *d, float *d_weight, const float *x, const Norm *norm, int n) {
    float inverse_rms = 1 / sqrtf(dot(x, x, n) / (float)n + norm->eps);
    for (int i = 0; i < n; i++) {
        d_weight[i] += d[i] * x[i] * inverse_rms;
        d[i] *= norm->offset + norm->weight[i];
    }
    float along_x = dot(d, x, n) * inverse_rms * inverse_rms / (float)n;
    for (int i = 0; i < n; i++) d[i] = (d[i] - x[i] * along_x) * inverse_rms;
}

// Sums over rows are taken in this many stripes, whatever the thread count, so that their bits do not depend on it.
#define STRIPES 16

// total (n), unless NULL, += the stripes of `partial` (STRIPES, n), which is freed.
static inline void add_stripes(float *total, float *partial, int n) {
    for (int stripe = 0; total && stripe < STRIPES; stripe++) add_scaled(total, 1, partial + (size_t)stripe * n, n);
    free(partial);
}
