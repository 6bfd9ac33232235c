#include "kernels/cpu/common.h"
#include "kernels/experts.h"

// A `half` is the gate or the up of one row: 2 t and 2 t + 1.
static size_t scale_index(Operand kept, size_t half, int column, int width) {
    return half * CEIL_DIV(width, kept_block(kept.format)) + column / kept_block(kept.format);
}

static void keep_half(Operand kept, const floatX *values, size_t half, int width) {
    for (int first = 0; first < width; first += kept_block(kept.format)) {
        const int count = MIN(kept_block(kept.format), width - first);
        const size_t index = scale_index(kept, half, first, width);
        const float maximum = float_of_bits(largest_magnitude_bits(values + first, count));
        uint8_t *bytes = (uint8_t *)kept.data + half * width + first;
        if (kept.format == FORMAT_E4M3_BLOCKS) {
            kept.scales[index] = e4m3_scale(maximum);
            store_e4m3(bytes, values + first, count, maximum);
            continue;
        }
        const bf16 rounded_up = ((bf16 *)kept.scales)[index] = bf16_truncated(maximum, 0xffff);
        const float multiplier = 1 / int8_scale(bf16_to_float(rounded_up));
        for (int i = 0; i < count; i++) bytes[i] = (uint8_t)int8_nearest(to_float(values[first + i]), multiplier);
    }
}

static void load_half(float *out, const Tensor *gate_up, size_t half, int width) {
    const Operand kept = gate_up->by_rows;
    if (!kept.data) {
        load_floats(out, gate_up->plain + half * width, width);
        return;
    }
    const uint8_t *bytes = (const uint8_t *)kept.data + half * width;
    for (int first = 0; first < width; first += kept_block(kept.format)) {
        const size_t index = scale_index(kept, half, first, width);
        const bool e4m3 = kept.format == FORMAT_E4M3_BLOCKS;
        const float scale = e4m3 ? kept.scales[index] : int8_scale(bf16_to_float(((const bf16 *)kept.scales)[index]));
        for (int i = first; i < MIN(first + kept_block(kept.format), width); i++) {
            out[i] = (e4m3 ? e4m3_to_float(bytes[i]) : (float)(int8_t)bytes[i]) * scale;
        }
    }
}

// `weights` may be NULL.
static void forward(Tensor *hidden, Tensor *gate_up, const float *weights) {
    const int width = gate_up->columns / 2;
    const Operand kept = gate_up->by_rows;
    READS(gate_up->plain, elements_of(gate_up));
    WRITES((uint8_t *)kept.data, elements_of(gate_up));
    if (hidden) WRITES(hidden->plain, elements_of(hidden));
#pragma omp parallel for
    for (size_t t = 0; t < (size_t)gate_up->rows; t++) {
        const floatX *gate = gate_up->plain + t * 2 * width, *up = gate + width;
        const float weight = weights ? weights[t] : 1;
        for (int i = 0; hidden && i < width; i++) {
            hidden->plain[t * width + i] = to_floatX(silu(to_float(gate[i])) * to_float(up[i]) * weight);
        }
        if (kept.data) keep_half(kept, gate, 2 * t, width);
        if (kept.data) keep_half(kept, up, 2 * t + 1, width);
    }
    if (kept.data) gate_up->ready |= FORM_BY_ROWS;
    finish_plain(hidden);
}

void swiglu_forward(Tensor *hidden, Tensor *gate_up) {
    CPU_OP("swiglu_forward");
    forward(hidden, gate_up, NULL);
}

void weighted_swiglu_forward(Tensor *hidden, Tensor *gate_up, const float *weights) {
    CPU_OP("weighted_swiglu_forward");
    READS(weights, gate_up->rows);
    forward(hidden, gate_up, weights);
}

static void backward(Tensor *d_gate_up, Tensor *hidden_again, RowWeights weights, const floatX *d_hidden,
                     const Tensor *gate_up) {
    const int rows = gate_up->rows, width = gate_up->columns / 2;
    READS(d_hidden, (size_t)rows * width);
    READS((const uint8_t *)gate_up->by_rows.data, elements_of(gate_up));
    if (!gate_up->by_rows.data) READS(gate_up->plain, elements_of(gate_up));
    const bool casts = d_gate_up->by_columns.data && !weights.values;
    const unsigned gradient_forms = casts ? FORM_BY_ROWS | FORM_BY_COLUMNS : FORM_PLAIN;
    const unsigned hidden_forms = casts ? FORM_BY_COLUMNS : FORM_PLAIN;
    floatX *gradient = begin_values(d_gate_up, gradient_forms), *again = begin_values(hidden_again, hidden_forms);
#pragma omp parallel
    {
        float *gate = allocate(2 * (size_t)width, sizeof *gate), *up = gate + width;
#pragma omp for
        for (size_t t = 0; t < (size_t)rows; t++) {
            load_half(gate, gate_up, 2 * t, width);
            load_half(up, gate_up, 2 * t + 1, width);
            floatX *d_gate = gradient + t * 2 * width, *d_up = d_gate + width;
            const float weight = weights.values ? weights.values[t] : 1;
            float *d_weight = weights.gradient ? weights.gradient + t * row_weight_parts(width) : NULL;
            if (d_weight) memset(d_weight, 0, row_weight_parts(width) * sizeof *d_weight);
            for (int i = 0; d_weight && i < width; i++) {
                d_weight[i / ROW_WEIGHT_SPAN] += to_float(d_hidden[t * width + i]) * silu(gate[i]) * up[i];
            }
            for (int i = 0; i < width; i++) {
                float d = to_float(d_hidden[t * width + i]) * weight, activated = silu(gate[i]),
                      slope = silu_derivative(gate[i]);
                d_gate[i] = to_floatX(d * up[i] * slope);
                d_up[i] = to_floatX(d * activated);
                if (again) again[t * width + i] = to_floatX(activated * up[i] * weight);
            }
        }
        free(gate);
    }
    finish_values(d_gate_up, gradient, gradient_forms, false);
    finish_values(hidden_again, again, hidden_forms, false);
}

void swiglu_backward(Tensor *d_gate_up, Tensor *hidden_again, const floatX *d_hidden, const Tensor *gate_up) {
    CPU_OP("swiglu_backward");
    backward(d_gate_up, hidden_again, (RowWeights){NULL, NULL}, d_hidden, gate_up);
}

void weighted_swiglu_backward(Tensor *d_gate_up, Tensor *hidden_again, RowWeights weights, const floatX *d_hidden,
                              const Tensor *gate_up) {
    CPU_OP("weighted_swiglu_backward");
    READS(weights.values, gate_up->rows);
    WRITES(weights.gradient, (size_t)gate_up->rows * row_weight_parts(gate_up->columns / 2));
    backward(d_gate_up, hidden_again, weights, d_hidden, gate_up);
}
