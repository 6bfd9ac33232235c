// Number formats and rounding, bit for bit the same on every back end.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "kernels/linkage.h"

typedef struct {
    uint16_t bits;
} bf16;

HOST_DEVICE uint32_t bits_of_float(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

HOST_DEVICE float float_of_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

HOST_DEVICE float bf16_to_float(bf16 x) { return float_of_bits((uint32_t)x.bits << 16); }

// Adds `below_last_place` (under 2^16) to the bits that bf16 drops, then drops them. A NaN stays a NaN.
HOST_DEVICE bf16 bf16_truncated(float x, uint32_t below_last_place) {
    bf16 result = {(uint16_t)(x != x ? 0x7fff : (bits_of_float(x) + below_last_place) >> 16)};
    return result;
}

HOST_DEVICE bf16 bf16_nearest(float x) { return bf16_truncated(x, 0x7fff + ((bits_of_float(x) >> 16) & 1)); }

// A master weight has 24 bits: the nearest bf16, which the products read, and a signed 8-bit remainder.
HOST_DEVICE float master_join(bf16 weight, int8_t low_bits) {
    return float_of_bits(((uint32_t)weight.bits << 16) + (uint32_t)(low_bits * 256));
}

// `below_last_place` is under 2^8: 128 rounds to nearest, a random value stochastically.
HOST_DEVICE void master_split(bf16 *weight, int8_t *low_bits, float x, uint32_t below_last_place) {
    uint32_t bits24 = (bits_of_float(x) + below_last_place) >> 8;
    weight->bits = (uint16_t)((bits24 + 128) >> 8);
    *low_bits = (int8_t)(uint8_t)bits24;
}

// Magnitudes compare as their bits do, with NaN above infinity, so an integer maximum hides neither.
HOST_DEVICE uint32_t magnitude_bits(float x) { return bits_of_float(x) & 0x7fffffff; }

// FP8 with 4 bits of exponent and 3 of mantissa. The floor keeps an all-zero tensor finite; a maximum that is not
// finite gives a scale that is not, and so reaches the loss.
#define E4M3_LARGEST 448.0f
HOST_DEVICE float e4m3_floored(float maximum) { return maximum < 1e-18f ? 1e-18f : maximum; }
HOST_DEVICE float e4m3_multiplier(float maximum) { return E4M3_LARGEST / e4m3_floored(maximum); }
HOST_DEVICE float e4m3_scale(float maximum) { return e4m3_floored(maximum) * (1 / E4M3_LARGEST); }

// Without a branch, so that the CPU's loops vectorize.
HOST_DEVICE uint32_t select_bits(int condition, uint32_t if_true, uint32_t if_false) {
    return if_false ^ ((if_true ^ if_false) & (0u - (uint32_t)condition));
}

// To nearest, ties to even, saturating: what PTX's cvt.rn.satfinite.e4m3x2.f32 does.
HOST_DEVICE uint8_t e4m3_nearest(float x) {
    uint32_t magnitude = magnitude_bits(x), sign = (bits_of_float(x) >> 24) & 0x80;
    uint32_t normal = ((magnitude + 0x7ffff + ((magnitude >> 20) & 1)) >> 20) - ((127 - 7) << 3);
    uint32_t subnormal = bits_of_float(float_of_bits(magnitude) + 16384.0f) & 0xf;      // its last place is 2^-9
    uint32_t code = select_bits(magnitude < 0x3c800000, subnormal, MIN(normal, 0x7e));  // under 2^-6
    return (uint8_t)select_bits(magnitude > 0x7f800000, 0x7f, sign | code);
}

HOST_DEVICE float e4m3_to_float(uint8_t byte) {
    uint32_t code = byte & 0x7f, sign = (uint32_t)(byte & 0x80) << 24;
    uint32_t subnormal = bits_of_float((float)(int)code * (1.0f / 512)), normal = (code + ((127 - 7) << 3)) << 20;
    return float_of_bits(select_bits(code == 0x7f, 0x7fc00000, sign | select_bits(code < 8, subnormal, normal)));
}

// INT8 from -127 to 127. As in FP8, a maximum that is not finite gives such a scale.
HOST_DEVICE float int8_scale(float maximum) { return e4m3_floored(maximum) * (1.0f / 127); }

// x * multiplier to nearest, ties to even. Near 1.5 * 2^23 the floats are the integers, so the low byte is the answer.
HOST_DEVICE uint32_t int8_in_low_byte(float x, float multiplier) {
    return bits_of_float(fmaf(x, multiplier, 0x1.8p23f));
}
HOST_DEVICE int8_t int8_nearest(float x, float multiplier) { return (int8_t)(uint8_t)int8_in_low_byte(x, multiplier); }

// Counter-based noise: it depends on the key and on an element's index in the whole model, never on the rank count.
HOST_DEVICE uint32_t random_bits(uint32_t key, uint64_t index) {
    uint32_t x = key + (uint32_t)index * 0x9e3779b1u + (uint32_t)(index >> 32) * 0x85ebca77u;
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

// Uniform in (-1, 1), never zero.
HOST_DEVICE float random_signed_unit(uint32_t key, uint64_t index) {
    return ((float)(random_bits(key, index) >> 9) + 0.5f) * (1.0f / 4194304.0f) - 1.0f;
}

// Noise in (-0.5, 0.5) for rounding to INT8. Each 16 values along a line start from one draw, and take it in turn.
HOST_DEVICE float next_dither(uint32_t *draw) {
    *draw = *draw * 747796405u + 2891336453u;
    return (float)(int32_t)*draw * (0.499f * 0x1p-31f);
}

// How AdamW shares one draw between the three values that it rounds.
HOST_DEVICE uint32_t noise_for_master(uint32_t draw) { return draw & 0xff; }
HOST_DEVICE uint32_t noise_for_first_moment(uint32_t draw) { return ((draw >> 4) & 0xfff0) | 8; }
HOST_DEVICE uint32_t noise_for_second_moment(uint32_t draw) { return ((draw >> 16) & 0xfff0) | 8; }

// floatX holds activations, matrices, their gradients and their moments.
#ifdef PRECISION_BF16
typedef bf16 floatX;
#define PRECISION_NAME "bf16"
HOST_DEVICE float to_float(floatX x) { return bf16_to_float(x); }
HOST_DEVICE floatX to_floatX(float x) { return bf16_nearest(x); }
HOST_DEVICE floatX to_floatX_stochastic(float x, uint32_t noise16) { return bf16_truncated(x, noise16); }
HOST_DEVICE float load_master(const floatX *weight, const int8_t *low_bits, size_t i) {
    return master_join(weight[i], low_bits[i]);
}
HOST_DEVICE void store_master(floatX *weight, int8_t *low_bits, size_t i, float x, uint32_t noise8) {
    master_split(&weight[i], &low_bits[i], x, noise8);
}
#else
typedef float floatX;
#define PRECISION_NAME "fp32"
#define UNUSED __attribute__((unused))
HOST_DEVICE float to_float(floatX x) { return x; }
HOST_DEVICE floatX to_floatX(float x) { return x; }
HOST_DEVICE floatX to_floatX_stochastic(float x, UNUSED uint32_t noise16) { return x; }
HOST_DEVICE float load_master(const floatX *weight, UNUSED const int8_t *low_bits, size_t i) { return weight[i]; }
HOST_DEVICE void store_master(floatX *weight, UNUSED int8_t *low_bits, size_t i, float x, UNUSED uint32_t noise8) {
    weight[i] = x;
}
#endif
