#include "kernels/cpu/common.h"

// A `half` is the gate or the up of one row: 2 t and 2 t + 1.
static float *scales_of(Operand kept, size_t half, int width) {
    return kept.scales + half * CEIL_DIV(width, E4M3_BLOCK);
}

static void keep_half(Operand kept, const floatX *values, size_t half, int width) {
    for (int first = 0; first < width; first += E4M3_BLOCK) {
        int count = MIN(E4M3_BLOCK, width - first);
        float maximum = float_of_bits(largest_magnitude_bits(values + first, count));
        scales_of(kept, half, width)[first / E4M3_BLOCK] = e4m3_scale(maximum);
        store_e4m3((uint8_t *)kept.data + half * width + first, values + first, count, maximum);
    }
}

static void load_half(float *out, const Tensor *gate_up, size_t half, int width) {
    const Operand kept = gate_up->by_rows;
    if (!kept.data) {
        load_floats(out, gate_up->plain + half * width, width);
        return;
    }
    const uint8_t *bytes = (const uint8_t *)kept.data + half * width;
    const float *scales = scales_of(kept, half, width);
    for (int i = 0; i < width; i++) out[i] = e4m3_to_float(bytes[i]) * scales[i / E4M3_BLOCK];
}

void swiglu_forward(Tensor *hidden, Tensor *gate_up) {
    CPU_OP("swiglu_forward");
    const int width = gate_up->columns / 2;
    const Operand kept = gate_up->by_rows;
    READS(gate_up->plain, elements_of(gate_up));
    WRITES((uint8_t *)kept.data, elements_of(gate_up));
    if (hidden) WRITES(hidden->plain, elements_of(hidden));
#pragma omp parallel for
    for (size_t t = 0; t < (size_t)gate_up->rows; t++) {
        const floatX *gate = gate_up->plain + t * 2 * width, *up = gate + width;
        for (int i = 0; hidden && i < width; i++) {
            hidden->plain[t * width + i] = to_floatX(silu(to_float(gate[i])) * to_float(up[i]));
        }
        if (kept.data) keep_half(kept, gate, 2 * t, width);
        if (kept.data) keep_half(kept, up, 2 * t + 1, width);
    }
    if (kept.data) gate_up->ready |= FORM_BY_ROWS;
    finish_plain(hidden);
}

void swiglu_backward(Tensor *d_gate_up, Tensor *hidden_again, const floatX *d_hidden, const Tensor *gate_up) {
    CPU_OP("swiglu_backward");
    const int rows = gate_up->rows, width = gate_up->columns / 2;
    READS(d_hidden, (size_t)rows * width);
    READS((const uint8_t *)gate_up->by_rows.data, elements_of(gate_up));
    if (!gate_up->by_rows.data) READS(gate_up->plain, elements_of(gate_up));
    floatX *gradient = begin_values(d_gate_up), *again = begin_values(hidden_again);
#pragma omp parallel
    {
        float *gate = allocate(2 * (size_t)width, sizeof *gate), *up = gate + width;
#pragma omp for
        for (size_t t = 0; t < (size_t)rows; t++) {
            load_half(gate, gate_up, 2 * t, width);
            load_half(up, gate_up, 2 * t + 1, width);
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
    finish_values(d_gate_up, gradient, FORM_BY_ROWS | FORM_BY_COLUMNS, false);
    finish_values(hidden_again, again, FORM_BY_COLUMNS, false);
}
