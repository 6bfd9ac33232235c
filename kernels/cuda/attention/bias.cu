// The biases of q, k and v. A block takes up to 256 columns of one bias, a vector for each lane. Its warps, and the
// blocks along y, take the rows in turns, and have several on their way at once.
#include "kernels/bias.h"
#include "kernels/cuda/common/vectors.cuh"

static constexpr int WARPS = 8, THREADS = WARPS * WARP, BLOCK_COLUMNS = WARP * VECTOR;
static constexpr int ROWS_AT_ONCE = 4, BLOCKS_PER_SM = 4;

static __host__ __device__ int blocks_of_bias(AttentionShape shape, int i) {
    return CEIL_DIV(bias_width(shape, i), BLOCK_COLUMNS);
}

// A block's columns: `first` counts within its bias.
struct BiasColumns {
    int bias, first, count;
};

static __device__ BiasColumns columns_of_block(AttentionShape shape) {
    int bias = 0, block = blockIdx.x;
    while (block >= blocks_of_bias(shape, bias)) block -= blocks_of_bias(shape, bias++);
    return {bias, block * BLOCK_COLUMNS, min(BLOCK_COLUMNS, bias_width(shape, bias) - block * BLOCK_COLUMNS)};
}

// Calls visit(place, values) for this thread's vector in each of its rows.
template <typename T, typename Visit>
static __device__ void for_own_rows(T *array, BiasColumns columns, AttentionShape shape, int rows, Visit visit) {
    const size_t stride = attention_projected_width(shape);
    array += bias_column(shape, columns.bias) + columns.first + threadIdx.x * VECTOR;
    for (int row = (blockIdx.y * WARPS + threadIdx.y) * ROWS_AT_ONCE; row < rows;
         row += gridDim.y * WARPS * ROWS_AT_ONCE) {
        Packed packed[ROWS_AT_ONCE];
        UNROLLED for (int r = 0; r < ROWS_AT_ONCE; r++) packed[r] = load_packed(array + (row + r) * stride);
        UNROLLED for (int r = 0; r < ROWS_AT_ONCE; r++) visit(array + (row + r) * stride, unpack(packed[r]));
    }
}

static __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    bias_forward_kernel(bf16 *projected, Biases biases, AttentionShape shape, int rows) {
    const BiasColumns columns = columns_of_block(shape);
    if (threadIdx.x * VECTOR >= columns.count) return;
    const float *weight = columns.bias == 0   ? biases.weight[0]
                          : columns.bias == 1 ? biases.weight[1]
                                              : biases.weight[2];
    const Floats bias = load(weight + columns.first + threadIdx.x * VECTOR);
    for_own_rows(projected, columns, shape, rows, [&](bf16 *place, const Floats &x) { store(place, x + bias); });
}

// `partials` has an array (gridDim.y, width) for each bias in turn.
static __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    bias_backward_kernel(float *partials, const bf16 *d_projected, AttentionShape shape, int rows) {
    const BiasColumns columns = columns_of_block(shape);
    Floats sums = {};
    if (threadIdx.x * VECTOR < columns.count) {
        for_own_rows(d_projected, columns, shape, rows, [&](const bf16 *, const Floats &d) { sums = sums + d; });
    }
    partials += gridDim.y * bias_column(shape, columns.bias) + blockIdx.y * bias_width(shape, columns.bias);
    store_column_totals<THREADS>(partials + columns.first, sums, columns.count);
}

// A pack's rows are a multiple of those that a block takes at once.
static dim3 grid_for(AttentionShape shape, int rows) {
    const int across = blocks_of_bias(shape, 0) + blocks_of_bias(shape, 1) + blocks_of_bias(shape, 2);
    return dim3(across, MIN(MAX(usable_sms() * BLOCKS_PER_SM / across, 1), rows / (WARPS * ROWS_AT_ONCE)));
}

void bias_forward(floatX *projected, Biases biases, AttentionShape shape, int rows) {
    OpScope scope("bias_forward", 0, 2.0 * rows * attention_projected_width(shape) * sizeof(bf16));
    launch(bias_forward_kernel, grid_for(shape, rows), dim3(WARP, WARPS), 0, projected, biases, shape, rows);
}

void bias_backward(Biases biases, const floatX *d_projected, AttentionShape shape, int rows) {
    if (!biases.gradient[0] && !biases.gradient[1] && !biases.gradient[2]) return;
    OpScope scope("bias_backward", 0, (double)rows * attention_projected_width(shape) * sizeof(bf16));
    const dim3 grid = grid_for(shape, rows);
    const int count = (int)grid.y;
    float *partials = (float *)workspace((size_t)count * attention_projected_width(shape) * sizeof(float));
    launch(bias_backward_kernel, grid, dim3(WARP, WARPS), 0, partials, d_projected, shape, rows);
    auto sums_of = [&](int i) {
        return ColumnSums{biases.gradient[i], partials + count * bias_column(shape, i), count, bias_width(shape, i)};
    };
    add_column_sums(sums_of(0), sums_of(1), sums_of(2));
}
