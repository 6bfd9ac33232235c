// One thread a weight. The copies take longer than the sums, and both far less than the disk, so callers take turns.
#include "kernels/merge.h"

#include <pthread.h>

#include "kernels/cuda/common/runtime.cuh"

static constexpr int THREADS = 256;

static __global__ void merge_kernel(MergeRows m) {
    size_t i = (size_t)blockIdx.x * THREADS + threadIdx.x, row = i / m.columns, column = i % m.columns;
    if (row >= (size_t)m.rows) return;
    float sum = 0;  // __fmul_rn() is never fused with an addition
    for (size_t r = 0; r < (size_t)m.rank; r++) sum += __fmul_rn(m.b[row * m.rank + r], m.a[r * m.columns + column]);
    add_to_weight(&m, i, __fmul_rn(m.scale, sum));
}

// Its few MiB come from what the plan leaves to the context. It returns errors, since it runs under a lock.
static cudaError_t merge_in_turn(MergeRows host, cudaStream_t stream) {
    static float *memory;
    static size_t capacity;
    size_t n = (size_t)host.rows * host.columns, weight_bytes = n * (host.is_bf16 ? sizeof(bf16) : sizeof(float));
    size_t n_a = (size_t)host.rank * host.columns, n_b = (size_t)host.rows * host.rank;
    cudaError_t error = cudaSuccess;
    if (n + n_a + n_b > capacity) {
        cudaFree(memory);
        memory = nullptr, capacity = 0;
        error = cudaMalloc(&memory, (n + n_a + n_b) * sizeof(float));
        if (error != cudaSuccess) return error;
        capacity = n + n_a + n_b;
    }
    float *a = memory + n, *b = a + n_a;
    auto copy = [&](void *out, const void *in, size_t bytes) {
        if (error == cudaSuccess) error = cudaMemcpyAsync(out, in, bytes, cudaMemcpyDefault, stream);
    };
    copy(a, host.a, n_a * sizeof(float));
    copy(b, host.b, n_b * sizeof(float));
    copy(memory, host.weights, weight_bytes);
    if (error != cudaSuccess) return error;

    MergeRows device = host;
    device.weights = memory, device.a = a, device.b = b;
    merge_kernel<<<CEIL_DIV(n, THREADS), THREADS, 0, stream>>>(device);
    error = cudaGetLastError();
    copy(host.weights, memory, weight_bytes);
    return error != cudaSuccess ? error : cudaStreamSynchronize(stream);
}

bool merge_on_device(MergeRows merge) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    cudaStream_t stream = stream_of_this_thread();
    if (!stream) return false;
    pthread_mutex_lock(&turn);
    cudaError_t error = merge_in_turn(merge, stream);
    pthread_mutex_unlock(&turn);
    CUDA_CHECK(error);
    return true;
}
