// SwiGLU. The 16 threads (., y) of a block hold a span: E4M3_BLOCK hidden units of one row, a vector each.
#include "kernels/cuda/common/transposer.cuh"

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
        store_bytes((uint8_t *)saved.data + first, cast_vector(values, e4m3_multiplier(maximum)));
        if (threadIdx.x == 0) saved.scales[scale] = e4m3_scale(maximum);
    };
    save(gate, at.gate, at.gate_scale, __uint_as_float(both & 0xffff0000));
    save(up, at.up, at.up_scale, __uint_as_float(both << 16));
}

template <bool E4M3>
static __global__ void __launch_bounds__(THREADS, 6)
    swiglu_forward_kernel(Tensor hidden, Operand saved, const bf16 *gate_up, Spans spans) {
    Maximum maximum;
#pragma unroll 1
    for (unsigned turn = 0; turn < spans.turns; turn++) {
        Place at = spans.place(turn);
        Packed gate = {}, up = {};
        if (at.exists) gate = load_packed(gate_up + at.gate), up = load_packed(gate_up + at.up);
        if (at.exists && hidden.plain) store(hidden.plain + at.hidden, silu_of(unpack(gate)) * unpack(up), maximum);
        if constexpr (E4M3) save_e4m3(saved, gate, up, at);
    }
    maximum.raise_as_block(hidden.maximum);
}

struct Gradients {
    Packed d_gate, d_up, hidden;
};

static __device__ Gradients gradients_of(const Floats &d, const Floats &gate, const Floats &up) {
    Floats silu, slope;
    FOR_VECTOR(i) {
        float s = sigmoid(gate[i]);
        silu[i] = gate[i] * s;
        slope[i] = silu_slope(gate[i], s);
    }
    return {pack(d * up * slope), pack(d * silu), pack(silu * up)};
}

template <bool E4M3>
static __global__ void __launch_bounds__(THREADS, 5)
    swiglu_backward_kernel(Tensor d_gate_up, Tensor hidden, const bf16 *d_hidden, Operand saved, Spans spans) {
    auto load_saved = [&](size_t first, unsigned scale) {
        return E4M3 ? unpack_e4m3(*(const Bytes *)((uint8_t *)saved.data + first)) * saved.scales[scale]
                    : load((const bf16 *)saved.data + first);
    };
    Maximum of_gradient, of_hidden;
#pragma unroll 1
    for (unsigned turn = 0; turn < spans.turns; turn++) {
        Place at = spans.place(turn);
        if (!at.exists) continue;
        Gradients result = gradients_of(load(d_hidden + at.hidden), load_saved(at.gate, at.gate_scale),
                                        load_saved(at.up, at.up_scale));
        store(d_gate_up.plain + at.gate, result.d_gate, of_gradient);
        store(d_gate_up.plain + at.up, result.d_up, of_gradient);
        if (hidden.plain) store(hidden.plain + at.hidden, result.hidden, of_hidden);
    }
    of_gradient.raise_as_block(d_gate_up.maximum);
    of_hidden.raise_as_block(hidden.maximum);
}

// To write FP8 the op runs twice, first for the maxima alone. That moves 13 bytes a hidden unit, and writing bf16 for
// a separate cast would move 21. Both kernels take a tile of hidden units, which is one block of `saved` wide.
static_assert(TILE == E4M3_BLOCK);

template <typename Visit>
static __device__ void for_each_line(const Square &square, const bf16 *d_hidden, const Operand &saved, Visit visit) {
    constexpr int LINES = 4;  // loaded at once
    const int width = square.columns, per_row = CEIL_DIV(width, E4M3_BLOCK);
    auto gate_at = [&](int line) { return square.at(line) + (size_t)(square.row() + line) * width; };
#pragma unroll 1
    for (int first = 0; first < VECTOR && square.exists(); first += LINES) {
        Packed d[LINES];
        Bytes gate[LINES], up[LINES];
        float gate_scale[LINES], up_scale[LINES];
        UNROLLED for (int i = 0; i < LINES; i++) {
            const uint8_t *bytes = (const uint8_t *)saved.data + gate_at(first + i);
            const float *scales = saved.scales + 2 * (square.row() + first + i) * per_row + blockIdx.y;
            d[i] = load_packed(d_hidden + square.at(first + i));
            gate[i] = *(const Bytes *)bytes, up[i] = *(const Bytes *)(bytes + width);
            gate_scale[i] = scales[0], up_scale[i] = scales[per_row];
        }
        UNROLLED for (int i = 0; i < LINES; i++) {
            visit(first + i, gate_at(first + i),
                  gradients_of(unpack(d[i]), unpack_e4m3(gate[i]) * gate_scale[i], unpack_e4m3(up[i]) * up_scale[i]));
        }
    }
}

static __global__ void __launch_bounds__(THREADS, 4)
    swiglu_maxima_kernel(Tensor d_gate_up, Tensor hidden, const bf16 *d_hidden, Operand saved, int rows, int width) {
    Maximum of_gradient, of_hidden;
    for_each_line(square_of_thread(rows, width), d_hidden, saved, [&](int, size_t, Gradients result) {
        of_gradient.see(result.d_gate), of_gradient.see(result.d_up), of_hidden.see(result.hidden);
    });
    of_gradient.raise_as_block(d_gate_up.maximum);
    of_hidden.raise_as_block(hidden.maximum);
}

static __global__ void __launch_bounds__(THREADS, 3)
    swiglu_casting_kernel(Tensor d_gate_up, Tensor hidden, const bf16 *d_hidden, Operand saved, int rows, int width) {
    __shared__ Transposer of_d_gate, of_d_up, of_hidden;
    Square square = square_of_thread(rows, width, false);
    float for_gradient = e4m3_multiplier(*d_gate_up.maximum), for_hidden = e4m3_multiplier(*hidden.maximum);
    if (square.is_first())
        *d_gate_up.by_columns.scales = e4m3_scale(*d_gate_up.maximum),
        *hidden.by_columns.scales = e4m3_scale(*hidden.maximum);
    for_each_line(square, d_hidden, saved, [&](int line, size_t gate_at, Gradients result) {
        Bytes d_gate = cast_vector(result.d_gate, for_gradient), d_up = cast_vector(result.d_up, for_gradient);
        store_bytes((uint8_t *)d_gate_up.by_rows.data + gate_at, d_gate);
        store_bytes((uint8_t *)d_gate_up.by_rows.data + gate_at + width, d_up);
        of_d_gate.put(line, d_gate), of_d_up.put(line, d_up);
        of_hidden.put(line, cast_vector(result.hidden, for_hidden));
    });
    __syncthreads();
    of_d_gate.store((uint8_t *)d_gate_up.by_columns.data, square);
    of_d_up.store((uint8_t *)d_gate_up.by_columns.data + (size_t)width * rows, square);
    of_hidden.store((uint8_t *)hidden.by_columns.data, square);
}

void swiglu_forward(Tensor *hidden, Tensor *gate_up) {
    const int rows = gate_up->rows, width = gate_up->columns / 2;
    const bool e4m3 = gate_up->by_rows.data;
    if (!hidden && !e4m3) return;
    OpScope scope("swiglu_forward", 0, (2.0 + e4m3 + (hidden != nullptr)) * rows * width * sizeof(bf16));
    Tensor out = to_fill(hidden);
    Spans spans(rows, width, out.maximum);
    launch(e4m3 ? swiglu_forward_kernel<true> : swiglu_forward_kernel<false>, spans.blocks(), dim3(LANES, BLOCK_SPANS),
           0, out, gate_up->by_rows, gate_up->plain, spans);
    if (e4m3) gate_up->ready |= FORM_BY_ROWS;
}

void swiglu_backward(Tensor *d_gate_up, Tensor *hidden_again, const floatX *d_hidden, const Tensor *gate_up) {
    const int rows = gate_up->rows, width = gate_up->columns / 2;
    const bool e4m3 = gate_up->by_rows.data, casts = d_gate_up->by_columns.data;
    const Operand saved = e4m3 ? gate_up->by_rows : plain_operand(gate_up->plain);
    double unit_bytes = casts ? 13 : (5.0 - e4m3 + (hidden_again != nullptr)) * sizeof(bf16);
    OpScope scope("swiglu_backward", 0, unit_bytes * rows * width);
    Tensor out = to_fill(d_gate_up, casts ? FORM_BY_ROWS | FORM_BY_COLUMNS : FORM_PLAIN);
    Tensor again = to_fill(hidden_again, casts ? FORM_BY_COLUMNS : FORM_PLAIN);
    if (casts) {
        for (auto kernel : {swiglu_maxima_kernel, swiglu_casting_kernel}) {
            launch(kernel, tiles_of(rows, width), dim3(SIDE, SIDE), 0, out, again, d_hidden, saved, rows, width);
        }
        return;
    }
    Spans spans(rows, width, out.maximum || again.maximum);
    launch(e4m3 ? swiglu_backward_kernel<true> : swiglu_backward_kernel<false>, spans.blocks(),
           dim3(LANES, BLOCK_SPANS), 0, out, again, d_hidden, saved, spans);
}
