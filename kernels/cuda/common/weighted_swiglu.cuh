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

// Without a branch, which would keep the compiler from interleaving the work on several rows.
DEVICE void store_if(bool condition, bf16 *to, Packed x) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"((int)condition),
        "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
        : "memory");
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

    // Returns the lane's part of the weight's gradient. `hidden` may be NULL.
    DEVICE float store_gradients(bf16 *d_gate_up, bf16 *hidden, unsigned row, Packed d_hidden, const Loaded &in) const {
        const Floats gate = KeptPlace<KEPT>::values_of(in.gate), up = KeptPlace<KEPT>::values_of(in.up);
        Floats silu, slope;
        FOR_VECTOR(i) {
            const float s = sigmoid(gate[i]);
            silu[i] = gate[i] * s, slope[i] = silu_slope(gate[i], s);
        }
        const Floats unweighted = silu * up, d = unpack(d_hidden) * in.weight;
        const bool exists = lane_column < width;
        const Packed d_gate = pack(d * up * slope), d_up = pack(d * silu), again = pack(unweighted * in.weight);
        const size_t first = (size_t)row * width;
        store_if(exists, d_gate_up + 2 * first + lane_column, d_gate);
        store_if(exists, d_gate_up + 2 * first + width + lane_column, d_up);
        store_if(exists && hidden, hidden + first + lane_column, again);
        return exists ? dot(unpack(d_hidden), unweighted) : 0;
    }

    // With the sum of those parts over the warp.
    DEVICE void store_weight_gradient(unsigned row, float d_weight) const {
        if (lane_column % ROW_WEIGHT_SPAN == 0) {
            weights.gradient[(size_t)row * row_weight_parts(width) + lane_column / ROW_WEIGHT_SPAN] = d_weight;
        }
    }
};
