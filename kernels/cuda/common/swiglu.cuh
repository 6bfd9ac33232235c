// SwiGLU on one vector of a row. Its own kernels and the product's epilogues share this, and so their bits.
#pragma once

#include <type_traits>

#include "kernels/cuda/common/int8.cuh"

DEVICE Packed swiglu_of(Packed packed_gate, Packed up) {
    Floats gate = unpack(packed_gate);
    FOR_VECTOR(i) gate[i] *= sigmoid(gate[i]);
    return pack(gate * unpack(up));
}

struct Gradients {
    Packed d_gate, d_up, hidden;
};

DEVICE Gradients gradients_of(const Floats &d, const Floats &gate, const Floats &up) {
    Floats silu, slope;
    FOR_VECTOR(i) {
        float s = sigmoid(gate[i]);
        silu[i] = gate[i] * s;
        slope[i] = silu_slope(gate[i], s);
    }
    return {pack(d * up * slope), pack(d * silu), pack(silu * up)};
}

// The form of gate_up that the backward op reads.
inline Operand kept_form(const Tensor *gate_up) {
    return gate_up->by_rows.data ? gate_up->by_rows : plain_operand(gate_up->plain);
}

// A vector of gate and one of up, at (row, column) of `kept`, which is in FORMAT.
template <Format FORMAT>
struct KeptPlace {
    static constexpr int BLOCK = FORMAT == FORMAT_E4M3_BLOCKS ? E4M3_BLOCK : INT8_BLOCK, LANES = BLOCK / VECTOR;
    const Operand &kept;
    unsigned row, column, width;

    __device__ size_t value(int half) const { return (size_t)(2 * row + half) * width + column; }
    __device__ size_t scale(int half) const {
        return (size_t)(2 * row + half) * CEIL_DIV(width, BLOCK) + column / BLOCK;
    }

    // Rounding is apart from storing, so that the work on several vectors can overlap. In 8 bits a vector becomes its
    // bytes and then its scale, as they are kept. The whole warp calls it, with a block in each LANES lanes. A vector
    // that does not exist is zeros.
    static __device__ void round(Packed &gate, Packed &up) {
        if constexpr (FORMAT != FORMAT_FLOATX) {
            Maximum of_gate, of_up;
            of_gate.see(gate), of_up.see(up);
            uint32_t both = of_gate.bits() | of_up.bits() >> 16;
            UNROLLED for (int distance = LANES / 2; distance > 0; distance /= 2) {
                both = __vmaxu2(both, __shfl_xor_sync(~0u, both, distance));
            }
            gate = cast(gate, __uint_as_float(both & 0xffff0000)), up = cast(up, __uint_as_float(both << 16));
        }
    }

    static __device__ Packed cast(Packed values, float maximum) {
        if constexpr (FORMAT == FORMAT_E4M3_BLOCKS) {
            const Bytes bytes = cast_vector(values, e4m3_multiplier(maximum));
            return {bytes.x, bytes.y, __float_as_uint(e4m3_scale(maximum)), 0};
        }
        const Bytes bytes = pack_int8(unpack(values), inverse_of_scale(int8_scale(maximum)));
        return {bytes.x, bytes.y, __float_as_uint(maximum) >> 16, 0};
    }

    __device__ void store(int half, Packed rounded) const {
        if constexpr (FORMAT == FORMAT_FLOATX) {
            *(Packed *)((bf16 *)kept.data + value(half)) = rounded;
        } else {
            using Scale = std::conditional_t<FORMAT == FORMAT_E4M3_BLOCKS, uint32_t, uint16_t>;
            store_bytes((uint8_t *)kept.data + value(half), {rounded.x, rounded.y});
            if (column % BLOCK == 0) ((Scale *)kept.scales)[scale(half)] = (Scale)rounded.z;
        }
    }

    __device__ void round_and_store(Packed gate, Packed up, bool exists) const {
        round(gate, up);
        if (exists) store(0, gate), store(1, up);
    }

    // Loading is apart from unpacking, so that several loads can be in flight.
    __device__ Packed load(int half) const {
        if constexpr (FORMAT == FORMAT_FLOATX) return load_packed((const bf16 *)kept.data + value(half));
        const Bytes bytes = *(const Bytes *)((const uint8_t *)kept.data + value(half));
        if constexpr (FORMAT == FORMAT_E4M3_BLOCKS)
            return {bytes.x, bytes.y, __float_as_uint(kept.scales[scale(half)]), 0};
        return {bytes.x, bytes.y, ((const uint16_t *)kept.scales)[scale(half)], 0};
    }

    static __device__ Floats values_of(Packed loaded) {
        if constexpr (FORMAT == FORMAT_FLOATX) return unpack(loaded);
        if constexpr (FORMAT == FORMAT_E4M3_BLOCKS)
            return unpack_e4m3({loaded.x, loaded.y}) * __uint_as_float(loaded.z);
        return unpack_int8({loaded.x, loaded.y}) * int8_scale(__uint_as_float(loaded.z << 16));
    }

    __device__ Gradients gradients(Packed d_hidden) const {
        const Packed gate = load(0), up = load(1);
        return gradients_of(unpack(d_hidden), values_of(gate), values_of(up));
    }
};
