// SwiGLU. The 16 threads (., y) of a block hold a span: E4M3_BLOCK columns of one row, a vector each.
#include "kernels/cuda/common/rotation.cuh"
#include "kernels/cuda/common/swiglu.cuh"
#include "kernels/cuda/common/transposer.cuh"

static constexpr int LANES = E4M3_BLOCK / VECTOR;
static constexpr int THREADS = 256, BLOCK_SPANS = THREADS / LANES;
static constexpr int TURNS_WITH_MAXIMUM = 4;  // spans a thread, so that fewer blocks queue at the maximum

struct Place {
    bool exists;
    unsigned row, column;
    size_t hidden, gate;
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
        unsigned column = (span - row * per_row) * E4M3_BLOCK + threadIdx.x * VECTOR;
        size_t before = (size_t)row * width;
        return {row < rows && column < width, row, column, before + column, 2 * before + column};
    }
};

template <Format KEPT>
static __global__ void __launch_bounds__(THREADS, 6)
    swiglu_forward_kernel(Tensor hidden, Operand kept, const bf16 *gate_up, Spans spans) {
    Maximum maximum;
#pragma unroll 1
    for (unsigned turn = 0; turn < spans.turns; turn++) {
        Place at = spans.place(turn);
        Packed gate = {}, up = {};
        if (at.exists) gate = load_packed(gate_up + at.gate), up = load_packed(gate_up + at.gate + spans.width);
        if (at.exists && hidden.plain) store(hidden.plain + at.hidden, swiglu_of(gate, up), maximum);
        if constexpr (KEPT != FORMAT_FLOATX)
            KeptPlace<KEPT>{kept, at.row, at.column, spans.width}.round_and_store(gate, up, at.exists);
    }
    maximum.raise_as_block(hidden.maximum);
}

template <Format KEPT>
static __global__ void __launch_bounds__(THREADS, 5)
    swiglu_backward_kernel(Tensor d_gate_up, Tensor hidden, const bf16 *d_hidden, Operand kept, Spans spans) {
    Maximum of_gradient, of_hidden;
#pragma unroll 1
    for (unsigned turn = 0; turn < spans.turns; turn++) {
        Place at = spans.place(turn);
        if (!at.exists) continue;
        Gradients result =
            KeptPlace<KEPT>{kept, at.row, at.column, spans.width}.gradients(load_packed(d_hidden + at.hidden));
        store(d_gate_up.plain + at.gate, result.d_gate, of_gradient);
        store(d_gate_up.plain + at.gate + spans.width, result.d_up, of_gradient);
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

// INT8 takes two runs as well, and so much arithmetic that few blocks fit an SM. So each stays there, and loads its
// next tile of hidden units while it works on one. A lane computes the values that it holds of the warp's Lines by
// rows.
struct RotatingTiles {
    RotationTile d_hidden;
    Packed kept[2][2][ROTATING_THREADS];  // for each of a lane's two rows: 16 bytes of gate, and of up
    RotationTile d_gate, d_up, hidden;
};

template <Sweep SWEEP>
static __global__ void __launch_bounds__(ROTATING_THREADS, 2)
    swiglu_rotating_kernel(const __grid_constant__ Tensor d_gate_up, const __grid_constant__ Tensor hidden,
                           const bf16 *d_hidden, Operand kept) {
    using Kept = KeptPlace<FORMAT_INT8_BLOCKS>;
    RotatingTiles &s = shared_memory<RotatingTiles>();
    const unsigned lane = threadIdx.x % WARP, width = hidden.columns;
    uint32_t next_maxima[2][2] = {};
    auto exists = [&](TilePlace place) { return place.row + RotationTile::first_row() < hidden.rows; };
    auto start_loading = [&](TilePlace place) {
        if (!exists(place)) return;
        UNROLLED for (int i = 0; i < 4; i++) {
            const int row = RotationTile::first_row() + 4 * i + lane / 8;
            copy_async<16>(&s.d_hidden.at(row, lane % 8),
                           d_hidden + (size_t)(place.row + row) * width + (place.column + lane % 8 * VECTOR), true);
            const Kept at = {kept, place.row + RotationTile::first_row() + lane / 4 + 8 * (i / 2),
                             place.column + lane % 4 * 16, width};
            copy_async<16>(&s.kept[i / 2][i % 2][threadIdx.x], (const int8_t *)kept.data + at.value(i % 2), true);
            next_maxima[i / 2][i % 2] = ((const uint16_t *)kept.scales)[at.scale(i % 2)];
        }
        commit_copies();
    };

    TilePlace next(SWEEP, hidden, blockIdx.x);
    start_loading(next);
    for (unsigned number = blockIdx.x; next.row < hidden.rows;) {
        const TilePlace place = next;
        const int row = place.row + RotationTile::first_row(), top = place.row + RotationTile::top_of_half();
        const int column = place.column + RotationTile::first_column();
        const LinesPlace<SWEEP, FORM_BY_ROWS> rows_of_gate(d_gate_up, row, place.column, exists(place));
        const LinesPlace<SWEEP, FORM_BY_COLUMNS> columns[] = {
            {d_gate_up, column, top}, {d_gate_up, (int)width + column, top}, {hidden, column, top}};

        Packed d[4], gate[4], up[4];
        wait_copies();
        __syncthreads();  // also, all have read the results of the tile before
        UNROLLED for (int i = 0; i < 4; i++) {
            const Bytes of_gate = ((const Bytes *)&s.kept[i / 2][0][threadIdx.x])[i % 2];
            const Bytes of_up = ((const Bytes *)&s.kept[i / 2][1][threadIdx.x])[i % 2];
            gate[i] = {of_gate.x, of_gate.y, next_maxima[i / 2][0], 0};
            up[i] = {of_up.x, of_up.y, next_maxima[i / 2][1], 0};
            d[i] = s.d_hidden.in_rows(i);
        }
        __syncwarp();
        start_loading(next = TilePlace(SWEEP, hidden, number += gridDim.x));

        if (exists(place)) {
            Lines d_gate, d_up;
            UNROLLED for (int i = 0; i < 4; i++) {
                const Gradients result = gradients_of(unpack(d[i]), Kept::values_of(gate[i]), Kept::values_of(up[i]));
                s.d_gate.in_rows(i) = result.d_gate, s.d_up.in_rows(i) = result.d_up;
                s.hidden.in_rows(i) = result.hidden;
                d_gate.put(i, result.d_gate), d_up.put(i, result.d_up);
            }
            auto rows_of_up = rows_of_gate;
            rows_of_up.position += width;
            rows_of_gate.take(d_gate), rows_of_up.take(d_up);
        }
        __syncthreads();
        if (top >= hidden.rows) continue;
        columns[0].take(s.d_gate.columns()), columns[1].take(s.d_up.columns()), columns[2].take(s.hidden.columns());
    }
}

template <typename Kernel>
static Kernel kernel_for(Operand kept, Kernel for_plain, Kernel for_e4m3, Kernel for_int8) {
    return kept.format == FORMAT_FLOATX ? for_plain : kept.format == FORMAT_E4M3_BLOCKS ? for_e4m3 : for_int8;
}

void swiglu_forward(Tensor *hidden, Tensor *gate_up) {
    const int rows = gate_up->rows, width = gate_up->columns / 2;
    const Operand kept = kept_form(gate_up);
    const bool rounds = kept.format != FORMAT_FLOATX;
    if (!hidden && !rounds) return;
    OpScope scope("swiglu_forward", 0, (2.0 + rounds + (hidden != nullptr)) * rows * width * sizeof(bf16));
    Tensor out = to_fill(hidden);
    Spans spans(rows, width, out.maximum);
    auto kernel = kernel_for(kept, swiglu_forward_kernel<FORMAT_FLOATX>, swiglu_forward_kernel<FORMAT_E4M3_BLOCKS>,
                             swiglu_forward_kernel<FORMAT_INT8_BLOCKS>);
    launch(kernel, spans.blocks(), dim3(LANES, BLOCK_SPANS), 0, out, kept, gate_up->plain, spans);
    if (rounds) gate_up->ready |= FORM_BY_ROWS;
}

void swiglu_backward(Tensor *d_gate_up, Tensor *hidden_again, const floatX *d_hidden, const Tensor *gate_up) {
    const int rows = gate_up->rows, width = gate_up->columns / 2;
    const Operand kept = kept_form(gate_up);
    const bool rounded = kept.format != FORMAT_FLOATX, casts = d_gate_up->by_columns.data;
    double column_bytes = casts ? 13 : (5.0 - rounded + (hidden_again != nullptr)) * sizeof(bf16);
    OpScope scope("swiglu_backward", 0, column_bytes * rows * width);
    Tensor out = to_fill(d_gate_up, casts ? FORM_BY_ROWS | FORM_BY_COLUMNS : FORM_PLAIN);
    Tensor again = to_fill(hidden_again, casts ? FORM_BY_COLUMNS : FORM_PLAIN);
    if (casts_by_columns_to(d_gate_up, FORMAT_INT8)) {
        clear_scales(out, out.ready), clear_scales(again, again.ready);
        for (auto kernel : {swiglu_rotating_kernel<MEASURE>, swiglu_rotating_kernel<CAST>}) {
            launch(kernel, 2 * usable_sms(), ROTATING_THREADS, sizeof(RotatingTiles), out, again, d_hidden, kept);
        }
    } else if (casts) {
        for (auto kernel : {swiglu_maxima_kernel, swiglu_casting_kernel}) {
            launch(kernel, tiles_of(rows, width), dim3(SIDE, SIDE), 0, out, again, d_hidden, kept, rows, width);
        }
    } else {
        Spans spans(rows, width, out.maximum || again.maximum);
        auto kernel =
            kernel_for(kept, swiglu_backward_kernel<FORMAT_FLOATX>, swiglu_backward_kernel<FORMAT_E4M3_BLOCKS>,
                       swiglu_backward_kernel<FORMAT_INT8_BLOCKS>);
        launch(kernel, spans.blocks(), dim3(LANES, BLOCK_SPANS), 0, out, again, d_hidden, kept, spans);
    }
}
