// SwiGLU with a weight on each row, for one vector. Its own kernels and the grouped product's epilogues share this, and
// so their bits.
#pragma once

#include "kernels/cuda/common/swiglu.cuh"
#include "kernels/experts.h"

static_assert(ROW_WEIGHT_SPAN == WARP * VECTOR, "a warp sums one part of a weight's gradient");

DEVICE Packed weighted_swiglu_of(Packed packed_gate, Packed up, float weight) {
    Floats gate = unpack(packed_gate);
    FOR_VECTOR(i) gate[i] *= sigmoid(gate[i]);
    return pack(gate * unpack(up) * weight);
}

// A warp's span of a row in the backward op. Lanes past the row's end work on its last vector, and store nothing.
template <Format KEPT>
struct WeightedSpan {
    struct Loaded {
        Packed gate, up;
        float weight;
    };
    const Operand &kept;
    const RowWeights &weights;
    const unsigned width, lane_column;

    DEVICE KeptPlace<KEPT> at(unsigned row) const { return {kept, row, min(lane_column, width - VECTOR), width}; }
    DEVICE Loaded load(unsigned row) const { return {at(row).load(0), at(row).load(1), weights.values[row]}; }

    // The whole warp calls it. `hidden` may be NULL.
    DEVICE void store_gradients(bf16 *d_gate_up, bf16 *hidden, unsigned row, Packed d_hidden, const Loaded &in) const {
        const Floats gate = KeptPlace<KEPT>::values_of(in.gate), up = KeptPlace<KEPT>::values_of(in.up);
        Floats silu, slope;
        FOR_VECTOR(i) {
            const float s = sigmoid(gate[i]);
            silu[i] = gate[i] * s, slope[i] = silu_slope(gate[i], s);
        }
        const Floats unweighted = silu * up, d = unpack(d_hidden) * in.weight;
        const bool exists = lane_column < width;
        const float d_weight = lane_sum(exists ? dot(unpack(d_hidden), unweighted) : 0.0f);
        if (!exists) return;
        store(d_gate_up + at(row).value(0), d * up * slope);
        store(d_gate_up + at(row).value(1), d * silu);
        if (hidden) store(hidden + (size_t)row * width + lane_column, unweighted * in.weight);
        if (lane_column % ROW_WEIGHT_SPAN == 0) {
            weights.gradient[(size_t)row * row_weight_parts(width) + lane_column / ROW_WEIGHT_SPAN] = d_weight;
        }
    }
};
