// AdamW. Every operation is rounded on its own, as on the CPU, so both back ends give the same bits.
#include "kernels/cuda/common/vectors.cuh"

static constexpr int THREADS = 128;

static __device__ void update(float &weight, float &m, float &v, float gradient, const AdamStep &step) {
    float g = __fmul_rn(gradient, step.gradient_scale);
    m += __fmul_rn(step.one_minus_beta1, g - m);
    v += __fmul_rn(step.one_minus_beta2, __fmul_rn(g, g) - v);
    weight -= __fmul_rn(step.decay, weight) + step.step_size * m / (sqrtf(v * step.second_correction) + step.eps);
}

template <bool WHOLE>
static __device__ Maximum update_vector(bf16 *weight, int8_t *low_bits, bf16 *m, bf16 *v, const bf16 *gradient,
                                        size_t at, size_t count, const AdamStep &step, Noise noise) {
    auto weights = load_elements<WHOLE>(weight + at, count), gradients = load_elements<WHOLE>(gradient + at, count);
    auto firsts = load_elements<WHOLE>(m + at, count), seconds = load_elements<WHOLE>(v + at, count);
    auto lows = load_elements<WHOLE>(low_bits + at, count);
    FOR_VECTOR(i) {
        float master = load_master(weights.values, lows.values, i);
        float first = to_float(firsts.values[i]), second = to_float(seconds.values[i]);
        update(master, first, second, to_float(gradients.values[i]), step);
        uint32_t draw = random_bits(noise.key, noise.first_index + at + i);
        store_master(weights.values, lows.values, i, master, noise_for_master(draw));
        firsts.values[i] = to_floatX_stochastic(first, noise_for_first_moment(draw));
        seconds.values[i] = to_floatX_stochastic(second, noise_for_second_moment(draw));
    }
    store_elements<WHOLE>(weight + at, weights, count);
    store_elements<WHOLE>(low_bits + at, lows, count);
    store_elements<WHOLE>(m + at, firsts, count);
    store_elements<WHOLE>(v + at, seconds, count);
    Maximum maximum;
    UNROLLED for (int i = 0; i < VECTOR; i += 2)
        maximum.see(weights.values[i].bits | (uint32_t)weights.values[i + 1].bits << 16);
    return maximum;
}

template <bool WHOLE>
static __global__ void __launch_bounds__(THREADS, WHOLE ? 8 : 1)
    adamw_kernel(bf16 *weight, float *maximum, int8_t *low_bits, bf16 *m, bf16 *v, const bf16 *gradient, size_t n,
                 AdamStep step, Noise noise) {
    size_t at = ((size_t)blockIdx.x * THREADS + threadIdx.x) * VECTOR;
    Maximum largest;
    if (at < n) largest = update_vector<WHOLE>(weight, low_bits, m, v, gradient, at, n - at, step, noise);
    largest.raise_as_block(maximum);
}

static __global__ void adamw_fp32_kernel(float *weight, float *m, float *v, const float *gradient, size_t n,
                                         AdamStep step) {
    size_t i = (size_t)blockIdx.x * THREADS + threadIdx.x;
    if (i >= n) return;
    float master = weight[i], first = m[i], second = v[i];
    update(master, first, second, gradient[i], step);
    weight[i] = master, m[i] = first, v[i] = second;
}

void adamw(floatX *weight, float *maximum, int8_t *low_bits, floatX *m, floatX *v, const floatX *gradient, size_t n,
           AdamStep step, Noise noise, Stream stream) {
    OpScope scope("adamw", 0, (double)n * (7 * sizeof(bf16) + 2 * sizeof(int8_t)), stream);
    if (n == 0) return;
    launch_on(stream, n % VECTOR == 0 ? adamw_kernel<true> : adamw_kernel<false>, CEIL_DIV(n, THREADS * VECTOR),
              THREADS, 0, weight, maximum, low_bits, m, v, gradient, n, step, noise);
}

void adamw_fp32(float *weight, float *m, float *v, const float *gradient, size_t n, AdamStep step) {
    OpScope scope("adamw_fp32", 0, 7.0 * n * sizeof(float));
    if (n > 0) launch(adamw_fp32_kernel, CEIL_DIV(n, THREADS), THREADS, 0, weight, m, v, gradient, n, step);
}
