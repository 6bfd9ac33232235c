// SwiGLU. The 16 threads (., y) of a block hold a span: E4M3_BLOCK hidden units of one row, a vector each.
#include "kernels/cuda/e4m3.cuh"

static constexpr int LANES = E4M3_BLOCK / VECTOR;
static constexpr int THREADS = 256, BLOCK_SPANS = THREADS / LANES;
static constexpr int TURNS_WITH_MAXIMUM = 4;  // spans a thread, so that fewer blocks queue at the maximum

struct Place {
    bool exists;
    size_t hidden, gate, up;
    unsigned gate_scale, up_scale;
};

struct Spans {
    unsigned rows, width, per_row, turns;

    Spans(int rows, int width, bool with_maximum)
        : rows(rows),
          width(width),
          per_row(CEIL_DIV(width, E4M3_BLOCK)),
          turns(with_maximum ? TURNS_WITH_MAXIMUM : 1) {}
    int blocks() const { return CEIL_DIV(rows * per_row, BLOCK_SPANS * turns); }

    __device__ Place place(unsigned turn) const {
        unsigned span = (blockIdx.x * turns + turn) * BLOCK_SPANS + threadIdx.y, row = span / per_row;
        unsigned column = (span - row * per_row) * E4M3_BLOCK + threadIdx.x * VECTOR, scale = span + row * per_row;
        size_t before = (size_t)row * width, gate = 2 * before + column;
        return {row < rows && column < width, before + column, gate, gate + width, scale, scale + per_row};
    }
};

static __device__ Floats silu_of(Floats x) {
    FOR_VECTOR(i) x[i] *= sigmoid(x[i]);
    return x;
}

static __device__ void save_e4m3(const Operand &saved, Packed gate, Packed up, const Place &at) {
    Maximum of_gate, of_up;
    of_gate.see(gate), of_up.see(up);
    uint32_t both = of_gate.bits() | of_up.bits() >> 16;
    UNROLLED for (int distance = LANES / 2; distance > 0; distance /= 2) both =
        __vmaxu2(both, __shfl_xor_sync(~0u, both, distance));
    if (!at.exists) return;
    auto save = [&](Packed values, size_t first, unsigned scale, float maximum) {
        *(Bytes *)((uint8_t *)saved.data + first) = pack_e4m3(unpack(values) * e4m3_multiplier(maximum));
        if (threadIdx.x == 0) saved.scale[scale] = e4m3_scale(maximum);
    };
    save(gate, at.gate, at.gate_scale, __uint_as_float(both & 0xffff0000));
    save(up, at.up, at.up_scale, __uint_as_float(both << 16));
}

template <bool E4M3>
static __global__ void __launch_bounds__(THREADS, 6)
    swiglu_forward_kernel(Operand hidden, Operand saved, const bf16 *gate_up, Spans spans) {
    Maximum maximum;
#pragma unroll 1
    for (unsigned turn = 0; turn < spans.turns; turn++) {
        Place at = spans.place(turn);
        Packed gate = {}, up = {};
        if (at.exists) gate = load_packed(gate_up + at.gate), up = load_packed(gate_up + at.up);
        if (at.exists && hidden.data) store(hidden.data + at.hidden, silu_of(unpack(gate)) * unpack(up), maximum);
        if constexpr (E4M3) save_e4m3(saved, gate, up, at);
    }
    maximum.raise_as_block(hidden.maximum);
}

template <bool E4M3>
static __global__ void __launch_bounds__(THREADS, 5)
    swiglu_backward_kernel(Operand d_gate_up, Operand hidden, const bf16 *d_hidden, Operand saved, Spans spans) {
    auto load_saved = [&](size_t first, unsigned scale) {
        return E4M3 ? unpack_e4m3(*(const Bytes *)((uint8_t *)saved.data + first)) * saved.scale[scale]
                    : load(saved.data + first);
    };
    Maximum of_gradient, of_hidden;
#pragma unroll 1
    for (unsigned turn = 0; turn < spans.turns; turn++) {
        Place at = spans.place(turn);
        if (!at.exists) continue;
        Floats d = load(d_hidden + at.hidden), gate = load_saved(at.gate, at.gate_scale),
               up = load_saved(at.up, at.up_scale);
        Floats silu, slope;
        FOR_VECTOR(i) {
            float s = sigmoid(gate[i]);
            silu[i] = gate[i] * s;
            slope[i] = silu_slope(gate[i], s);
        }
        store(d_gate_up.data + at.gate, d * up * slope, of_gradient);
        store(d_gate_up.data + at.up, d * silu, of_gradient);
        if (hidden.data) store(hidden.data + at.hidden, silu * up, of_hidden);
    }
    of_gradient.raise_as_block(d_gate_up.maximum);
    of_hidden.raise_as_block(hidden.maximum);
}

void swiglu_forward(const Operand *hidden, const Operand *saved, const floatX *gate_up, int rows, int width) {
    bool e4m3 = saved->format == FORMAT_E4M3_BLOCKS;
    if (!hidden && !e4m3) return;
    OpScope scope("swiglu_forward", 0, (2.0 + e4m3 + (hidden != nullptr)) * rows * width * sizeof(bf16));
    Operand out = to_fill(hidden);
    Spans spans(rows, width, out.maximum);
    launch(e4m3 ? swiglu_forward_kernel<true> : swiglu_forward_kernel<false>, spans.blocks(), dim3(LANES, BLOCK_SPANS),
           0, out, *saved, gate_up, spans);
}

void swiglu_backward(const Operand *d_gate_up, const Operand *hidden_again, const floatX *d_hidden,
                     const Operand *saved, int rows, int width) {
    bool e4m3 = saved->format == FORMAT_E4M3_BLOCKS;
    OpScope scope("swiglu_backward", 0, (5.0 - e4m3 + (hidden_again != nullptr)) * rows * width * sizeof(bf16));
    Operand out = to_fill(d_gate_up), again = to_fill(hidden_again);
    Spans spans(rows, width, out.maximum || again.maximum);
    launch(e4m3 ? swiglu_backward_kernel<true> : swiglu_backward_kernel<false>, spans.blocks(),
           dim3(LANES, BLOCK_SPANS), 0, out, again, d_hidden, *saved, spans);
}
