// SwiGLU, one vector of hidden units a thread.
#include "kernels/cuda/vectors.cuh"

static constexpr int THREADS = 256;

template <bool BACKWARD>
static __global__ void swiglu_kernel(bf16 *d_gate_up, bf16 *hidden, const bf16 *d_hidden, const bf16 *gate_up,
                                     unsigned rows, unsigned width) {
    unsigned vector = blockIdx.x * THREADS + threadIdx.x, row = vector / (width / VECTOR);
    if (row >= rows) return;
    size_t at = (size_t)vector * VECTOR, gate_at = at + (size_t)row * width, up_at = gate_at + width;
    Floats gate = load(gate_up + gate_at), up = load(gate_up + up_at), silu, slope;
    FOR_VECTOR(i) {
        float s = sigmoid(gate[i]);
        silu[i] = gate[i] * s;
        slope[i] = silu_slope(gate[i], s);
    }
    if constexpr (BACKWARD) {
        Floats d = load(d_hidden + at);
        store(d_gate_up + gate_at, d * up * slope);
        store(d_gate_up + up_at, d * silu);
    }
    if (hidden) store(hidden + at, silu * up);
}

static int blocks_for(int rows, int width) { return (int)CEIL_DIV((size_t)rows * width, THREADS * VECTOR); }

void swiglu_forward(const Operand *hidden, const floatX *gate_up, int rows, int width) {
    OpScope scope("swiglu_forward", 0, 3.0 * rows * width * sizeof(bf16));
    launch(swiglu_kernel<false>, blocks_for(rows, width), THREADS, 0, nullptr, hidden->data, nullptr, gate_up, rows,
           width);
}

void swiglu_backward(const Operand *d_gate_up, const Operand *hidden_again, const floatX *d_hidden,
                     const floatX *gate_up, int rows, int width) {
    OpScope scope("swiglu_backward", 0, (hidden_again ? 6.0 : 5.0) * rows * width * sizeof(bf16));
    launch(swiglu_kernel<true>, blocks_for(rows, width), THREADS, 0, d_gate_up->data,
           hidden_again ? hidden_again->data : nullptr, d_hidden, gate_up, rows, width);
}
