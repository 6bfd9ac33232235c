// A trainer for comparing ways to scale FP8 by the loss that they reach; dev/fp8_evidence.py runs it, without --fp8.
// The linker puts it before matmul(), and it rounds both operands of the layers' large products as FP8_SCALING says:
//     row     one scale for all of a sum's terms
//     block   one for every 128 of them; a weight has one for every 128 x 128
// The products themselves stay in floatX, so it shows nothing about speed. Like train_qwen.cu it is also C.
#include <stdlib.h>

#include "kernels/kernels.h"
#include "lib/hf/config.h"

typedef struct {
    int rows, columns, block_rows, block_columns;
} Blocks;

HOST_DEVICE unsigned block_of(Blocks b, unsigned row, unsigned column) {
    return row / b.block_rows * CEIL_DIV(b.columns, b.block_columns) + column / b.block_columns;
}

HOST_DEVICE floatX rounded(floatX x, uint32_t maximum_bits) {
    float maximum = float_of_bits(maximum_bits);
    return to_floatX(e4m3_to_float(e4m3_nearest(to_float(x) * e4m3_multiplier(maximum))) * e4m3_scale(maximum));
}

#ifdef __CUDACC__
#include "kernels/cuda/common/runtime.cuh"

// Without `out` it finds the maxima.
static __global__ void round_kernel(floatX *out, uint32_t *maxima, const floatX *x, Blocks b) {
    unsigned column = blockIdx.y * blockDim.x + threadIdx.x, block = block_of(b, blockIdx.x, column);
    size_t i = (size_t)blockIdx.x * b.columns + column;
    unsigned lanes = __ballot_sync(~0u, column < b.columns);
    if (column >= b.columns) return;
    uint32_t bits = magnitude_bits(to_float(x[i]));
    if (out) out[i] = rounded(x[i], maxima[block]);
    if (b.block_columns > 1) bits = __reduce_max_sync(lanes, bits);  // the warp is within one block
    if ((b.block_columns == 1 || column % 32 == 0) && bits > maxima[block]) atomicMax(&maxima[block], bits);
}

static void round_blocks(floatX *out, uint32_t *maxima, const floatX *x, Blocks b) {
    dim3 grid(b.rows, CEIL_DIV(b.columns, 256));
    launch(round_kernel, grid, 256, 0, nullptr, maxima, x, b);
    launch(round_kernel, grid, 256, 0, out, maxima, x, b);
}
#else
static void round_blocks(floatX *out, uint32_t *maxima, const floatX *x, Blocks b) {
    for (int rounding = 0; rounding < 2; rounding++) {
        for (size_t row = 0; row < (size_t)b.rows * b.columns; row += b.columns) {
            uint32_t *maximum = &maxima[block_of(b, row / b.columns, 0)];
            for (size_t first = row; first < row + b.columns; first += b.block_columns, maximum++) {
                size_t end = MIN(first + b.block_columns, row + b.columns);
                uint32_t largest = *maximum;
                for (size_t i = first; !rounding && i < end; i++)
                    largest = MAX(largest, magnitude_bits(to_float(x[i])));
                for (size_t i = first; rounding && i < end; i++) out[i] = rounded(x[i], largest);
                *maximum = largest;
            }
        }
    }
}
#endif

typedef struct {
    floatX *values;
    uint32_t *maxima;
    size_t capacity;
} Buffer;

// x has `sums` sums of `terms` terms each, and is stored as (terms, sums) if `terms_go_down`.
static Operand rounded_copy(Buffer *buffer, const Operand *x, int sums, int terms, bool terms_go_down, bool is_weight) {
    const char *scaling = getenv("FP8_SCALING");
    if (!scaling || (strcmp(scaling, "row") != 0 && strcmp(scaling, "block") != 0)) {
        fail_input("set FP8_SCALING to row or block.");
    }
    int along = strcmp(scaling, "row") == 0 ? terms : 128,
        across = strcmp(scaling, "block") == 0 && is_weight ? 128 : 1;
    Blocks down = {terms, sums, along, across}, sideways = {sums, terms, across, along};
    Blocks blocks = terms_go_down ? down : sideways;
    size_t n = (size_t)sums * terms;
    if (n > buffer->capacity) {
        device_free(buffer->values), device_free(buffer->maxima);
        buffer->values = (floatX *)device_allocate(n * sizeof(floatX));
        buffer->maxima = (uint32_t *)device_allocate(n * sizeof(uint32_t));
        buffer->capacity = n;
    }
    size_t n_blocks = block_of(blocks, blocks.rows - 1, blocks.columns - 1) + 1;
    device_zero(buffer->maxima, n_blocks * sizeof(uint32_t), STREAM_COMPUTE);
    round_blocks(buffer->values, buffer->maxima, x->data, blocks);
    return operand(buffer->values);
}

static Config config;

// The head's products and the gates' are known by a side of theirs. No other may have that size.
static bool stays_unrounded(int side) { return side == config.vocabulary || side == 2 * config.delta.value_heads; }

BEGIN_C_LINKAGE
Config real_config_read(const char *folder) __asm__("__real_config_read");
Config noting_config_read(const char *folder) __asm__("__wrap_config_read");
__typeof__(matmul) real_matmul __asm__("__real_matmul"), rounding_matmul __asm__("__wrap_matmul");
END_C_LINKAGE

Config noting_config_read(const char *folder) { return config = real_config_read(folder); }

void rounding_matmul(floatX *out, const Operand *a, bool a_transposed, const Operand *b, bool b_transposed, int m,
                     int n, int k, bool accumulate) {
    static Buffer buffers[2];
    Operand left = *a, right = *b;
    if (!stays_unrounded(a_transposed ? m : b_transposed ? n : k)) {  // the layer's outputs
        left = rounded_copy(&buffers[0], a, m, k, a_transposed, false);
        right = rounded_copy(&buffers[1], b, n, k, !b_transposed, !a_transposed);
    }
    real_matmul(out, &left, a_transposed, &right, b_transposed, m, n, k, accumulate);
}
