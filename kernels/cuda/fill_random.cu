#include "kernels/cuda/common/vectors.cuh"

static constexpr int THREADS = 256;

template <bool WHOLE>
static __global__ void fill_random_kernel(bf16 *out, size_t n, float scale, Noise noise) {
    size_t at = ((size_t)blockIdx.x * THREADS + threadIdx.x) * VECTOR;
    if (at >= n) return;
    Elements<bf16> x;
    FOR_VECTOR(i) x.values[i] = to_floatX(scale * random_signed_unit(noise.key, noise.first_index + at + i));
    store_elements<WHOLE>(out + at, x, n - at);
}

void fill_random(floatX *out, size_t n, float scale, Noise noise) {
    OpScope scope("fill_random", 0, (double)n * sizeof(bf16));
    if (n == 0) return;
    launch(n % VECTOR == 0 ? fill_random_kernel<true> : fill_random_kernel<false>, CEIL_DIV(n, THREADS * VECTOR),
           THREADS, 0, out, n, scale, noise);
}
