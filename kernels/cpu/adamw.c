#include "kernels/cpu/common.h"

static inline void update(float *weight, float *m, float *v, float gradient, const AdamStep *step) {
    float g = gradient * step->gradient_scale;
    *m += step->one_minus_beta1 * (g - *m);
    *v += step->one_minus_beta2 * (g * g - *v);
    *weight -= step->decay * *weight + step->step_size * *m / (sqrtf(*v * step->second_correction) + step->eps);
}

void adamw(floatX *weight, float *maximum, int8_t *low_bits, floatX *m, floatX *v, const floatX *gradient, size_t n,
           AdamStep step, Noise noise, Stream stream) {
    CPU_OP_ON(stream, "adamw", 0);
    READS(gradient, n);
    WRITES(weight, n);
    WRITES(low_bits, n);
    WRITES(m, n);
    WRITES(v, n);
#pragma omp parallel for simd
    for (size_t i = 0; i < n; i++) {
        float master = load_master(weight, low_bits, i), first = to_float(m[i]), second = to_float(v[i]);
        update(&master, &first, &second, to_float(gradient[i]), &step);
        uint32_t draw = random_bits(noise.key, noise.first_index + i);
        store_master(weight, low_bits, i, master, noise_for_master(draw));
        m[i] = to_floatX_stochastic(first, noise_for_first_moment(draw));
        v[i] = to_floatX_stochastic(second, noise_for_second_moment(draw));
    }
    if (!maximum) return;
    WRITES(maximum, 1);
    uint32_t largest = largest_magnitude_bits(weight, n);
    *maximum = float_of_bits(MAX(bits_of_float(*maximum), largest));
}

void adamw_fp32(float *weight, float *m, float *v, const float *gradient, size_t n, AdamStep step) {
    CPU_OP("adamw_fp32");
    READS(gradient, n);
    WRITES(weight, n);
    WRITES(m, n);
    WRITES(v, n);
    for (size_t i = 0; i < n; i++) update(&weight[i], &m[i], &v[i], gradient[i], &step);
}
