#include "kernels/cpu/common.h"

// A `half` is the gate or the up of one row: 2 t and 2 t + 1.
static float *scales_of(const Operand *saved, size_t half, int width) {
    return saved->scale + half * CEIL_DIV(width, E4M3_BLOCK);
}

static void save_half(const Operand *saved, const floatX *values, size_t half, int width) {
    for (int first = 0; first < width; first += E4M3_BLOCK) {
        int count = MIN(E4M3_BLOCK, width - first);
        float maximum = float_of_bits(largest_magnitude_bits(values + first, count));
        scales_of(saved, half, width)[first / E4M3_BLOCK] = e4m3_scale(maximum);
        store_e4m3((uint8_t *)saved->data + half * width + first, values + first, count, maximum);
    }
}

static void load_half(float *out, const Operand *saved, size_t half, int width) {
    if (saved->format == FORMAT_FLOATX) {
        load_floats(out, saved->data + half * width, width);
        return;
    }
    const uint8_t *bytes = (const uint8_t *)saved->data + half * width;
    const float *scales = scales_of(saved, half, width);
    for (int i = 0; i < width; i++) out[i] = e4m3_to_float(bytes[i]) * scales[i / E4M3_BLOCK];
}

void swiglu_forward(const Operand *hidden, const Operand *saved, const floatX *gate_up, int rows, int width) {
    CPU_OP("swiglu_forward");
    bool saves = saved->format == FORMAT_E4M3_BLOCKS;
    READS(gate_up, (size_t)rows * 2 * width);
    if (hidden) WRITES(hidden->data, (size_t)rows * width);
    if (saves) WRITES((uint8_t *)saved->data, (size_t)rows * 2 * width);
#pragma omp parallel for
    for (size_t t = 0; t < (size_t)rows; t++) {
        const floatX *gate = gate_up + t * 2 * width, *up = gate + width;
        for (int i = 0; hidden && i < width; i++) {
            hidden->data[t * width + i] = to_floatX(silu(to_float(gate[i])) * to_float(up[i]));
        }
        if (saves) save_half(saved, gate, 2 * t, width);
        if (saves) save_half(saved, up, 2 * t + 1, width);
    }
    record_whole_maximum(hidden, rows, width);
}

void swiglu_backward(const Operand *d_gate_up, const Operand *hidden_again, const floatX *d_hidden,
                     const Operand *saved, int rows, int width) {
    CPU_OP("swiglu_backward");
    READS(d_hidden, (size_t)rows * width);
    declare_access(saved->data, (size_t)rows * 2 * width * (saved->format == FORMAT_FLOATX ? sizeof(floatX) : 1),
                   false);
    floatX *gradient = begin_values(d_gate_up, (size_t)rows * 2 * width);
    floatX *again = begin_values(hidden_again, (size_t)rows * width);
#pragma omp parallel
    {
        float *gate = allocate(2 * (size_t)width, sizeof *gate), *up = gate + width;
#pragma omp for
        for (size_t t = 0; t < (size_t)rows; t++) {
            load_half(gate, saved, 2 * t, width);
            load_half(up, saved, 2 * t + 1, width);
            floatX *d_gate = gradient + t * 2 * width, *d_up = d_gate + width;
            for (int i = 0; i < width; i++) {
                float d = to_float(d_hidden[t * width + i]), activated = silu(gate[i]),
                      slope = silu_derivative(gate[i]);
                d_gate[i] = to_floatX(d * up[i] * slope);
                d_up[i] = to_floatX(d * activated);
                if (again) again[t * width + i] = to_floatX(activated * up[i]);
            }
        }
        free(gate);
    }
    finish_values(d_gate_up, gradient, rows, 2 * width, false);
    finish_values(hidden_again, again, rows, width, false);
}
