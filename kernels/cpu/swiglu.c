#include "kernels/cpu/common.h"

void swiglu_forward(const Operand *hidden, const floatX *gate_up, int rows, int width) {
    CPU_OP("swiglu_forward");
    READS(gate_up, (size_t)rows * 2 * width);
    WRITES(hidden->data, (size_t)rows * width);
#pragma omp parallel for
    for (size_t t = 0; t < (size_t)rows; t++) {
        const floatX *gate = gate_up + t * 2 * width, *up = gate + width;
        for (int i = 0; i < width; i++) {
            hidden->data[t * width + i] = to_floatX(silu(to_float(gate[i])) * to_float(up[i]));
        }
    }
}

void swiglu_backward(const Operand *d_gate_up, const Operand *hidden_again, const floatX *d_hidden,
                     const floatX *gate_up, int rows, int width) {
    CPU_OP("swiglu_backward");
    READS(d_hidden, (size_t)rows * width);
    READS(gate_up, (size_t)rows * 2 * width);
    WRITES(d_gate_up->data, (size_t)rows * 2 * width);
    if (hidden_again) WRITES(hidden_again->data, (size_t)rows * width);
#pragma omp parallel for
    for (size_t t = 0; t < (size_t)rows; t++) {
        for (int i = 0; i < width; i++) {
            size_t at = t * 2 * width + i;
            float gate = to_float(gate_up[at]), up = to_float(gate_up[at + width]);
            float d = to_float(d_hidden[t * width + i]), activated = silu(gate), slope = silu_derivative(gate);
            d_gate_up->data[at] = to_floatX(d * up * slope);
            d_gate_up->data[at + width] = to_floatX(d * activated);
            if (hidden_again) hidden_again->data[t * width + i] = to_floatX(activated * up);
        }
    }
}
