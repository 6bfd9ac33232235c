// The gates' part of the convolution's kernels. There are few gates, so they get the accurate library functions.
#pragma once

#include "kernels/cuda/common/vectors.cuh"

static __device__ inline float accurate_sigmoid(float x) { return 1 / (1 + expf(-x)); }
static __device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// LANES neighbouring lanes share one head's gates of the rows [begin, end).
template <int LANES>
__device__ inline void gates_forward(const DeltaGates &gates, int head, int heads, int begin, int end) {
    float rate = -expf(gates.a_log[head]), bias = gates.dt_bias[head];
    for (int row = begin + threadIdx.x % LANES; row < end; row += LANES) {
        int at = row * heads + head, b_at = at + row * heads;
        float b = to_float(gates.ba[b_at]), a = to_float(gates.ba[b_at + heads]) + bias;
        gates.beta[at] = accurate_sigmoid(b);
        gates.g[at] = rate * softplus(a);
    }
}

// Returns this lane's terms of the gradients of a_log and dt_bias.
template <int LANES>
__device__ inline float2 gates_backward(const DeltaGates &gates, int head, int heads, int begin, int end) {
    float rate = -expf(gates.a_log[head]), bias = gates.dt_bias[head], d_a_log = 0, d_dt_bias = 0;
    for (int row = begin + threadIdx.x % LANES; row < end; row += LANES) {
        int at = row * heads + head, b_at = at + row * heads;
        float a = to_float(gates.ba[b_at + heads]) + bias, d_b = gates.d_b[at], d_softplus = rate * gates.d_g[at];
        float d_a = d_softplus * accurate_sigmoid(a);
        gates.d_ba[b_at] = to_floatX(d_b);
        gates.d_ba[b_at + heads] = to_floatX(d_a);
        d_a_log += d_softplus * softplus(a);
        d_dt_bias += d_a;
    }
    return {d_a_log, d_dt_bias};
}
