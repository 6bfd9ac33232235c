// Vectors of 8 FP8 values. GPUs without the instructions use the definitions, which give the same bits.
#pragma once

#include <cuda_fp16.h>

#include "kernels/cuda/common/vectors.cuh"

using Bytes = uint2;

static __device__ inline void store_bytes(uint8_t *to, Bytes bytes) { *(Bytes *)to = bytes; }

static __device__ inline Bytes pack_e4m3(const Floats &x) {
    uint32_t words[2] = {};
    UNROLLED for (int i = 0; i < VECTOR; i += 2) {
        uint16_t pair;
#if __CUDA_ARCH__ >= 890
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(x[i + 1]), "f"(x[i]));
#else
        pair = e4m3_nearest(x[i + 1]) << 8 | e4m3_nearest(x[i]);
#endif
        words[i / 4] |= (uint32_t)pair << (i % 4 * 8);
    }
    return {words[0], words[1]};
}

// An op that casts its own result rounds it to bf16 first, so that the bits are those of a separate cast.
static __device__ inline Bytes cast_vector(Packed values, float multiplier) {
    return pack_e4m3(unpack(values) * multiplier);
}

static __device__ inline Floats unpack_e4m3(Bytes bytes) {
    Floats x;
    UNROLLED for (int i = 0; i < VECTOR; i += 2) {
        uint16_t pair = (i < 4 ? bytes.x : bytes.y) >> (i % 4 * 8);
#if __CUDA_ARCH__ >= 890
        uint32_t halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
        x[i] = __half2float(__ushort_as_half(halves)), x[i + 1] = __half2float(__ushort_as_half(halves >> 16));
#else
        x[i] = e4m3_to_float(pair), x[i + 1] = e4m3_to_float(pair >> 8);
#endif
    }
    return x;
}
