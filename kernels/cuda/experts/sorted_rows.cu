// The moves between tokens and sorted rows. A block takes a token, so that either way its own row moves only once.
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/experts.h"

static int threads_for(int vectors) { return MIN(ROUND_UP(vectors, WARP), 256); }

// A row has `vectors` of 16 bytes, and perhaps a scale. The first E blocks write the zeros after each expert's rows.
static __global__ void copy_kernel(Operand sorted, Operand x, int vectors, Routing routing) {
    const int k = routing.shape.chosen, token = (int)blockIdx.x - routing.shape.experts;
    Packed *out = (Packed *)sorted.data;
    if (token < 0) {
        const size_t first = routing.first_row[blockIdx.x] + routing.counts[blockIdx.x];
        const size_t end = routing.first_row[blockIdx.x + 1];
        for (size_t i = first * vectors + threadIdx.x; i < end * vectors; i += blockDim.x) out[i] = {};
        for (size_t i = first + threadIdx.x; x.scales && i < end; i += blockDim.x) sorted.scales[i] = 0;
        return;
    }
    const int *rows = routing.rows + (size_t)token * k;
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
        const Packed vector = ((const Packed *)x.data)[(size_t)token * vectors + i];
#pragma unroll 8
        for (int j = 0; j < k; j++) {
            const int row = __ldg(rows + j);
            if (row >= 0) out[(size_t)row * vectors + i] = vector;
        }
    }
    if (x.scales && threadIdx.x < k && rows[threadIdx.x] >= 0) sorted.scales[rows[threadIdx.x]] = x.scales[token];
}

void copy_to_experts(Tensor *sorted, const Tensor *x, unsigned forms, const Routing *routing) {
    if (forms & ~x->ready) fail_run("the experts read a form that no op has written. This is a bug in train_qwen.");
    auto copy = [&](Operand to, Operand from, size_t row_bytes) {
        OpScope scope("copy_to_experts", 0, (1.0 + routing->shape.chosen) * routing->tokens * row_bytes);
        const int vectors = (int)(row_bytes / sizeof(Packed));
        launch(copy_kernel, routing->shape.experts + routing->tokens, threads_for(vectors), 0, to, from, vectors,
               *routing);
    };
    if (forms & FORM_PLAIN) copy(plain_operand(sorted->plain), plain_operand(x->plain), x->columns * sizeof(bf16));
    if (forms & FORM_BY_ROWS) copy(sorted->by_rows, x->by_rows, x->columns);
    sorted->ready = forms;
}

static __global__ void sum_kernel(bf16 *out, const bf16 *sorted, int width, Routing routing, bool accumulate) {
    constexpr int AT_ONCE = 8;  // loads in flight
    const int k = routing.shape.chosen, *rows = routing.rows + (size_t)blockIdx.x * k;
    for (int column = threadIdx.x * VECTOR; column < width; column += blockDim.x * VECTOR) {
        bf16 *to = out + (size_t)blockIdx.x * width + column;
        const Packed before = accumulate ? load_packed(to) : Packed{};
        Floats sum = unpack(before);
        for (int first = 0; first < k; first += AT_ONCE) {
            Packed terms[AT_ONCE] = {};
            UNROLLED for (int j = 0; j < AT_ONCE; j++) {
                const int row = first + j < k ? rows[first + j] : -1;
                if (row >= 0) terms[j] = load_packed(sorted + (size_t)row * width + column);
            }
            UNROLLED for (const Packed &term : terms) sum = sum + unpack(term);
        }
        store(to, sum);
    }
}

void sum_from_experts(Tensor *out, const floatX *sorted, const Routing *routing, bool accumulate) {
    const double rows_moved = (1.0 + accumulate + routing->shape.chosen) * routing->tokens;
    OpScope scope("sum_from_experts", 0, rows_moved * out->columns * sizeof(bf16));
    launch(sum_kernel, routing->tokens, threads_for(out->columns / VECTOR), 0, out->plain, sorted, out->columns,
           *routing, accumulate);
    out->ready = FORM_PLAIN;
}
