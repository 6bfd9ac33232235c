// SwiGLU with a weight on each row, where no product's epilogue does it. A warp takes ROW_WEIGHT_SPAN columns of a row.
#include "kernels/cuda/common/weighted_swiglu.cuh"

static constexpr int WARPS = 8;

struct SpanPlace {
    unsigned row, column;

    static int blocks(const Tensor *gate_up) {
        return (int)CEIL_DIV((size_t)gate_up->rows * row_weight_parts(gate_up->columns / 2), WARPS);
    }
    __device__ explicit SpanPlace(int width) {
        const unsigned span = blockIdx.x * WARPS + threadIdx.y, per_row = row_weight_parts(width);
        row = span / per_row, column = span % per_row * ROW_WEIGHT_SPAN + threadIdx.x * VECTOR;
    }
};

template <Format KEPT>
static __global__ void forward_kernel(bf16 *hidden, Operand kept, const bf16 *gate_up, const float *weights,
                                      unsigned rows, unsigned width) {
    const SpanPlace at(width);
    if (at.row >= rows) return;
    const KeptPlace<KEPT> place = {kept, at.row, at.column, width};
    const bool exists = at.column < width;
    Packed gate = {}, up = {};
    if (exists) gate = load_packed(gate_up + place.value(0)), up = load_packed(gate_up + place.value(1));
    if (exists && hidden) {
        *(Packed *)(hidden + (size_t)at.row * width + at.column) = weighted_swiglu_of(gate, up, weights[at.row]);
    }
    if constexpr (KEPT != FORMAT_FLOATX) place.round_and_store(gate, up, exists);
}

template <Format KEPT>
static __global__ void backward_kernel(bf16 *d_gate_up, bf16 *hidden, RowWeights weights, const bf16 *d_hidden,
                                       Operand kept, unsigned rows, unsigned width) {
    const SpanPlace at(width);
    if (at.row >= rows) return;
    const WeightedSpan<KEPT> span = {kept, weights, width, at.column};
    const Packed d = load_packed(d_hidden + (size_t)at.row * width + span.at(at.row).column);
    span.store_weight_gradient(at.row, lane_sum(span.store_gradients(d_gate_up, hidden, at.row, d, span.load(at.row))));
}

static bool is_rounded(Operand kept) {
    if (kept.format == FORMAT_E4M3_BLOCKS) fail_run("experts keep nothing in FP8. This is a bug in train_qwen.");
    return kept.format == FORMAT_INT8_BLOCKS;
}

void weighted_swiglu_forward(Tensor *hidden, Tensor *gate_up, const float *weights) {
    const Operand kept = kept_form(gate_up);
    const bool rounded = is_rounded(kept);
    OpScope scope("weighted_swiglu", 0, (double)elements_of(gate_up) * (2 + (hidden != nullptr) + rounded));
    launch(rounded ? forward_kernel<FORMAT_INT8_BLOCKS> : forward_kernel<FORMAT_FLOATX>, SpanPlace::blocks(gate_up),
           dim3(WARP, WARPS), 0, to_fill(hidden).plain, kept, gate_up->plain, weights, gate_up->rows,
           gate_up->columns / 2);
    if (rounded) gate_up->ready |= FORM_BY_ROWS;
}

void weighted_swiglu_backward(Tensor *d_gate_up, Tensor *hidden_again, RowWeights weights, const floatX *d_hidden,
                              const Tensor *gate_up) {
    const Operand kept = kept_form(gate_up);
    const bool rounded = is_rounded(kept);
    OpScope scope("weighted_swiglu", 0, (double)elements_of(gate_up) * (5 + (hidden_again != nullptr) - rounded));
    launch(rounded ? backward_kernel<FORMAT_INT8_BLOCKS> : backward_kernel<FORMAT_FLOATX>, SpanPlace::blocks(gate_up),
           dim3(WARP, WARPS), 0, to_fill(d_gate_up).plain, to_fill(hidden_again).plain, weights, d_hidden, kept,
           gate_up->rows, gate_up->columns / 2);
}
