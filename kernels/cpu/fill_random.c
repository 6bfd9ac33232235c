#include "kernels/cpu/common.h"

void fill_random(floatX *out, size_t n, float scale, Noise noise) {
    CPU_OP("fill_random");
    WRITES(out, n);
#pragma omp parallel for
    for (size_t i = 0; i < n; i++) out[i] = to_floatX(scale * random_signed_unit(noise.key, noise.first_index + i));
}
