// Adds up the ranks' pieces of a gradient, and its squared norm. Each block leaves one partial norm.
#include "kernels/cuda/common/vectors.cuh"

static constexpr int THREADS = 256;
static constexpr int MAX_BLOCKS = 8192;

static __device__ void store_squares(double *partials, double squares) {
    squares = block_sum(squares);
    if (threadIdx.x == 0) partials[blockIdx.x] = squares;
}

template <bool WHOLE>
static __global__ void gradient_reduce_kernel(bf16 *gradient, double *partials, const bf16 *pieces, int n_pieces,
                                              size_t stride, size_t n, bool accumulate, Noise noise) {
    double squares = 0;
    for (size_t at = (blockIdx.x * THREADS + threadIdx.x) * VECTOR; at < n; at += gridDim.x * THREADS * VECTOR) {
        size_t count = n - at;
        Elements<bf16> result = {};
        if (accumulate || n_pieces == 0) result = load_elements<WHOLE>(gradient + at, count);
        Floats sum;
        FOR_VECTOR(i) sum[i] = to_float(result.values[i]);
#pragma unroll 4
        for (int p = 0; p < n_pieces; p++) {
            Elements<bf16> piece = load_elements<WHOLE>(pieces + p * stride + at, count);
            FOR_VECTOR(i) sum[i] += to_float(piece.values[i]);
        }
        if (n_pieces > 0) {
            FOR_VECTOR(i) {
                uint32_t draw = random_bits(noise.key, noise.first_index + at + i);
                result.values[i] = to_floatX_stochastic(sum[i], draw & 0xffff);
                sum[i] = to_float(result.values[i]);
            }
            store_elements<WHOLE>(gradient + at, result, count);
        }
        squares += dot(sum, sum);
    }
    store_squares(partials, squares);
}

static __global__ void gradient_reduce_fp32_kernel(float *gradient, double *partials, const float *pieces, int n_pieces,
                                                   size_t n) {
    double squares = 0;
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < n; i += gridDim.x * THREADS) {
        float sum = 0;
        for (int p = 0; p < n_pieces; p++) sum += pieces[p * n + i];
        gradient[i] = sum;
        squares += (double)sum * sum;
    }
    store_squares(partials, squares);
}

static int blocks_for(size_t threads) { return (int)MIN(threads / THREADS + 1, (size_t)MAX_BLOCKS); }

void gradient_reduce(floatX *gradient, double *sum_squares, const floatX *pieces, int n_pieces, size_t stride, size_t n,
                     bool accumulate, Noise noise, Stream stream) {
    int passes = n_pieces > 0 ? n_pieces + accumulate + 1 : 1;
    OpScope scope("gradient_reduce", 0, (double)passes * n * sizeof(bf16), stream);
    int blocks = blocks_for(n / VECTOR);
    double *partials = (double *)workspace(blocks * sizeof(double), stream);
    bool whole = n % VECTOR == 0 && (n_pieces <= 1 || stride % VECTOR == 0);
    launch_on(stream, whole ? gradient_reduce_kernel<true> : gradient_reduce_kernel<false>, blocks, THREADS, 0,
              gradient, partials, pieces, n_pieces, stride, n, accumulate, noise);
    if (sum_squares) sum_partials(sum_squares, partials, blocks, false, stream);
}

void gradient_reduce_fp32(float *gradient, double *sum_squares, const float *pieces, int n_pieces, size_t n,
                          Stream stream) {
    OpScope scope("gradient_reduce_fp32", 0, (n_pieces + 1.0) * n * sizeof(float), stream);
    int blocks = blocks_for(n);
    double *partials = (double *)workspace(blocks * sizeof(double), stream);
    launch_on(stream, gradient_reduce_fp32_kernel, blocks, THREADS, 0, gradient, partials, pieces, n_pieces, n);
    if (sum_squares) sum_partials(sum_squares, partials, blocks, false, stream);
}
