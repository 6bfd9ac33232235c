// The sigmoid that weighs the shared expert.
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/experts.h"

static constexpr int THREADS = 256;

// One warp a row.
static __global__ void shared_gate_forward_kernel(float *weights, const bf16 *x, const bf16 *gate, int rows,
                                                  int width) {
    const int row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (row >= rows) return;
    float logit = 0;
#pragma unroll 4
    for (int column = lane * VECTOR; column < width; column += WARP * VECTOR) {
        logit += dot(load(x + (size_t)row * width + column), load(gate + column));
    }
    logit = lane_sum(logit);
    if (lane == 0) weights[row] = sigmoid(logit);
}

static __global__ void shared_gate_backward_kernel(bf16 *d_logits, RowWeights weights, int parts, int rows) {
    const int row = blockIdx.x * THREADS + threadIdx.x;
    if (row >= rows) return;
    float d_weight = 0;
    for (int part = 0; part < parts; part++) d_weight += weights.gradient[(size_t)row * parts + part];
    d_logits[row] = to_floatX(d_weight * weights.values[row] * (1 - weights.values[row]));
}

void shared_gate_forward(float *weights, const floatX *x, const floatX *gate, int rows, int width) {
    OpScope scope("shared_gate_forward", 0, (double)rows * width * sizeof(bf16));
    launch(shared_gate_forward_kernel, CEIL_DIV(rows, THREADS / WARP), THREADS, 0, weights, x, gate, rows, width);
}

void shared_gate_backward(floatX *d_logits, RowWeights weights, int parts, int rows) {
    OpScope scope("shared_gate_backward", 0, (parts + 1.5) * rows * sizeof(float));
    launch(shared_gate_backward_kernel, CEIL_DIV(rows, THREADS), THREADS, 0, d_logits, weights, parts, rows);
}
