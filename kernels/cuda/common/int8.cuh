// Vectors of 8 INT8 values, and the cast of one row by the block that holds it.
#pragma once

#include "kernels/cuda/common/e4m3.cuh"

DEVICE uint32_t four_int8(const float *x, float multiplier) {
    auto pair = [&](int i) {
        return __byte_perm(int8_in_low_byte(x[i], multiplier), int8_in_low_byte(x[i + 1], multiplier), 0x0040);
    };
    return __byte_perm(pair(0), pair(2), 0x5410);
}

DEVICE Bytes pack_int8(const Floats &x, float multiplier) {
    return {four_int8(x.values, multiplier), four_int8(x.values + 4, multiplier)};
}

// Each byte, plus 128, becomes the low byte of 2^23. The instruction that converts integers is four times as slow.
DEVICE Floats unpack_int8(Bytes bytes) {
    const uint32_t words[] = {bytes.x ^ 0x80808080, bytes.y ^ 0x80808080};
    Floats x;
    FOR_VECTOR(i) x[i] = __uint_as_float(__byte_perm(words[i / 4], 0x4b000000, 0x7440 + i % 4)) - (0x1p23f + 128);
    return x;
}

// 1 / scale, rounded to nearest. Any finite int8_scale() is in the range where __frcp_rn() computes just this, and its
// branch for other numbers would keep the compiler from interleaving the work around it.
DEVICE float inverse_of_scale(float scale) {
    float guess;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(scale));
    return fmaf(guess, fmaf(-scale, guess, 1), guess);
}

// Unlike fmaxf(), it keeps a NaN.
DEVICE float larger_magnitude(float largest, float x) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(x)));
    return largest;
}

// 8 H x, where eight neighbouring lanes hold a block. The whole warp calls it. It has the bits of the CPU's rotation.
DEVICE Floats rotate_across_lanes(Floats x) {
    UNROLLED for (int distance = 1; distance < VECTOR; distance *= 2) {
        const Floats before = x;
        FOR_VECTOR(i) x[i] = i & distance ? before[i ^ distance] - before[i] : before[i] + before[i ^ distance];
    }
    UNROLLED for (int distance = 1; distance < ROTATION / VECTOR; distance *= 2) {
        const float sign = threadIdx.x & distance ? -1 : 1;
        FOR_VECTOR(i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(~0u, x[i], distance));
    }
    return x;
}

// The threads (., y) of a block, in whole warps, hold `count` elements of a row, and zeros after them. Vector i of a
// thread is the row's vector threadIdx.x + i * blockDim.x. The arguments are those of cast_int8_rows(). The whole block
// calls it, with a barrier between one call and the next.
template <int N>
DEVICE void cast_row(int8_t *out, float *scale, const Packed (&vectors)[N], int count, bool scale_is_known) {
    __shared__ unsigned of_warps[WARP];
    float row_scale = scale_is_known ? *scale : 0, largest = 0;
    Floats rotated[N];
    UNROLLED for (int v = 0; v < N; v++) {
        rotated[v] = rotate_across_lanes(unpack(vectors[v]));
        FOR_VECTOR(i) largest = larger_magnitude(largest, rotated[v][i]);
    }
    if (!scale_is_known) {
        const unsigned lane = threadIdx.x % WARP, of_warp = __reduce_max_sync(~0u, __float_as_uint(largest));
        unsigned *of_row = of_warps + threadIdx.y * (blockDim.x / WARP);
        if (lane == 0) of_row[threadIdx.x / WARP] = of_warp;
        __syncthreads();
        largest = __uint_as_float(__reduce_max_sync(~0u, lane < blockDim.x / WARP ? of_row[lane] : 0));
        row_scale = int8_scale(largest * 0.125f);
        if (threadIdx.x == 0 && count > 0) *scale = row_scale;
    }
    const float multiplier = inverse_of_scale(row_scale) * 0.125f;
    UNROLLED for (int v = 0; v < N; v++) {
        const int column = (threadIdx.x + v * blockDim.x) * VECTOR;
        if (out && column < count) *(Bytes *)(out + column) = pack_int8(rotated[v], multiplier);
    }
}
