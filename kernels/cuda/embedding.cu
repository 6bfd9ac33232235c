// Picking rows of a table, and the table's gradient.
#include "kernels/cuda/common/vectors.cuh"

static constexpr int THREADS = 128;
static constexpr int BATCH = 16;  // rows of one token that are loaded at once

// One block a row.
static __global__ void select_rows_kernel(bf16 *__restrict__ out, const bf16 *__restrict__ table, const int *index,
                                          int width) {
    int source = index[blockIdx.x];
#pragma unroll 4
    for (int column = threadIdx.x * VECTOR; column < width; column += THREADS * VECTOR) {
        *(Packed *)(out + (size_t)blockIdx.x * width + column) =
            source < 0 ? Packed{} : load_packed(table + (size_t)source * width + column);
    }
}

// Block (i, .) looks at the i-th row in token order. If that is its token's first, it adds up all of the token's rows.
static __global__ void __launch_bounds__(THREADS, 4)
    embedding_backward_kernel(TableGradient d_table, const bf16 *d_out, const int *tokens, const int *rows_by_token,
                              int frozen_token, int rows, int width) {
    int first = blockIdx.x, column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
    int token = tokens[rows_by_token[first]];
    if (column >= width || token == frozen_token || (first > 0 && tokens[rows_by_token[first - 1]] == token)) return;

    // With the end of the run known, a frequent token's loads need not wait for one another.
    auto in_run = [&](int i) { return i < rows && tokens[rows_by_token[i]] == token; };
    int last = first, step = 1;
    for (; in_run(last + step); step *= 2) last += step;
    for (step /= 2; step > 0; step /= 2) last += in_run(last + step) ? step : 0;

    auto row_at = [&](int i) { return d_out + (size_t)rows_by_token[i] * width + column; };
    Floats sum = {};
    for (; first + BATCH - 1 <= last; first += BATCH) {
        Packed batch[BATCH];
        UNROLLED for (int i = 0; i < BATCH; i++) batch[i] = load_packed(row_at(first + i));
        UNROLLED for (int i = 0; i < BATCH; i++) sum = sum + unpack(batch[i]);
    }
    for (; first <= last; first++) sum = sum + load(row_at(first));
    const size_t at = (size_t)token * width + column;
    if (!d_table.adds) return store(d_table.table + at, sum);
    sum = load(d_table.table + at) + unpack(pack(sum));
    Elements<bf16> result;
    FOR_VECTOR(i) {
        const uint32_t draw = random_bits(d_table.noise.key, d_table.noise.first_index + at + i);
        result.values[i] = to_floatX_stochastic(sum[i], draw & 0xffff);
    }
    store_elements<true>(d_table.table + at, result, VECTOR);
}

void select_rows(floatX *out, const floatX *table, const int *index, int rows, int width) {
    OpScope scope("select_rows", 0, 2.0 * rows * width * sizeof(bf16));
    if (rows > 0) launch(select_rows_kernel, rows, THREADS, 0, out, table, index, width);
}

void embedding_backward(TableGradient d_table, const floatX *d_out, const int *tokens, const int *rows_by_token,
                        int frozen_token, int rows, int vocabulary, int width) {
    OpScope scope("embedding_backward", 0,
                  (d_table.adds ? 3.0 * rows : (double)vocabulary + rows) * width * sizeof(bf16));
    if (!d_table.adds) device_zero(d_table.table, (size_t)vocabulary * width * sizeof(bf16), STREAM_COMPUTE);
    if (rows == 0) return;
    launch(embedding_backward_kernel, dim3(rows, CEIL_DIV(width, THREADS * VECTOR)), THREADS, 0, d_table, d_out, tokens,
           rows_by_token, frozen_token, rows, width);
}
