// Residual add with RMSNorm. The threads (., y) of a block hold a row, one vector each. Both directions add up a row's
// squares in the same order, so `normed_again` has the forward's bits.
#include "kernels/cuda/common/int8.cuh"

static constexpr int MAX_THREADS = 1024;

// Unless a row needs more. This many leave room for the next row in registers.
static constexpr int BACKWARD_THREADS = 640;

// Replaces each of a thread's N values by its sum over the row. The next call needs other `warp_sums`.
template <int N>
static __device__ void sum_over_row(float (&values)[N], float (&warp_sums)[N][WARP]) {
    int lane = threadIdx.x % WARP, warps = blockDim.x / WARP, first_warp = threadIdx.y * warps;
    UNROLLED for (int i = 0; i < N; i++) {
        values[i] = lane_sum(values[i]);
        if (lane == 0) warp_sums[i][first_warp + threadIdx.x / WARP] = values[i];
    }
    __syncthreads();
    UNROLLED for (int i = 0; i < N; i++) values[i] = lane_sum(lane < warps ? warp_sums[i][first_warp + lane] : 0);
}

// One block a row. With 32 registers, three of the 27B's rows fit an SM.
template <bool INT8>
static __global__ void __maxnreg__(32)
    add_norm_forward_kernel(Tensor normed, bf16 *sum, const bf16 *x, const bf16 *branch, Norm norm, int width) {
    __shared__ float warp_sums[1][WARP];
    int column = threadIdx.x * VECTOR;
    size_t at = (size_t)blockIdx.x * width + column;
    Floats total = {};
    if (column < width && branch) {
        Packed rounded = pack(load(x + at) + load(branch + at));
        *(Packed *)(sum + at) = rounded;
        total = unpack(rounded);
    } else if (column < width) {
        total = load(x + at);
    }
    float squares[] = {dot(total, total)};
    sum_over_row(squares, warp_sums);
    Maximum maximum;
    Packed result[1] = {};
    if (column < width) {
        result[0] = pack(total * inverse_rms(squares[0], width, norm.eps) * load_scale(norm, column));
        store(normed.plain + at, result[0], maximum);
    }
    if constexpr (INT8) {
        int8_t *bytes = (int8_t *)normed.by_rows.data + (size_t)blockIdx.x * width;
        cast_row(bytes, normed.by_rows.scales + blockIdx.x, result, width, false);
    } else {
        maximum.raise_as_block(normed.maximum);
    }
}

// One block an SM. It strides over the rows, loading the next while it works on one, and keeps the weight's gradient
// in registers.
template <int THREADS>
static __global__ void __launch_bounds__(THREADS, 1)
    add_norm_backward_kernel(Tensor d_sum, Tensor normed_again, float *partials, const bf16 *d_normed, const bf16 *sum,
                             Norm norm, int rows, int width, bool accumulate) {
    __shared__ float warp_sums[2][2][WARP];
    int column = threadIdx.x * VECTOR, my_rows = column < width ? rows : 0, stride = gridDim.x * blockDim.y;
    Floats scale = load_scale(norm, column < width ? column : 0), d_weight = {};
    Maximum of_d_sum, of_normed;
    Packed next_x = {}, next_d = {}, next_before = {};
    auto load_row = [&](int row) {
        size_t at = (size_t)row * width + column;
        next_x = next_d = {};
        if (row < my_rows) next_x = load_packed(sum + at), next_d = load_packed(d_normed + at);
        if (row < my_rows && accumulate) next_before = load_packed(d_sum.plain + at);
    };
    load_row(blockIdx.x * blockDim.y + threadIdx.y);
    for (int first_row = blockIdx.x * blockDim.y, turn = 0; first_row < rows; first_row += stride, turn ^= 1) {
        int row = first_row + threadIdx.y;
        size_t at = (size_t)row * width + column;
        Floats x = unpack(next_x), d = unpack(next_d);
        Packed before = next_before;
        load_row(row + stride);
        float sums[] = {dot(x, x), dot(d * scale, x)};
        sum_over_row(sums, warp_sums[turn]);
        if (row >= my_rows) continue;

        float inverse = inverse_rms(sums[0], width, norm.eps);
        Floats unit = x * inverse;
        if (normed_again.plain) store(normed_again.plain + at, unit * scale, of_normed);
        add_product(d_weight, d, unit);
        Floats d_x = through_norm(d * scale, unit, sums[1] * inverse * (1.0f / width), inverse);
        store(d_sum.plain + at, d_x + unpack(before), of_d_sum);
    }
    of_d_sum.raise_as_block(d_sum.maximum);
    of_normed.raise_as_block(normed_again.maximum);
    if (norm.gradient) store_column_totals<THREADS>(partials + (size_t)blockIdx.x * width, d_weight, width);
}

static int threads_for_row(int width) {
    if (width > MAX_THREADS * VECTOR) fail_run("a norm is %d wide, and the limit is %d", width, MAX_THREADS * VECTOR);
    return ROUND_UP(width / VECTOR, WARP);
}

void add_norm_forward(Tensor *normed, floatX *sum, const floatX *x, const floatX *branch, const Norm *norm) {
    const int rows = normed->rows, width = normed->columns;
    const bool int8 = normed->by_rows.format == FORMAT_INT8;
    OpScope scope("add_norm_forward", 0, ((branch ? 4.0 : 2.0) * sizeof(bf16) + int8) * rows * width);
    launch(int8 ? add_norm_forward_kernel<true> : add_norm_forward_kernel<false>, rows, threads_for_row(width), 0,
           to_fill(normed, int8 ? FORM_PLAIN | FORM_BY_ROWS : FORM_PLAIN), sum, x, branch, *norm, width);
}

void add_norm_backward(Tensor *d_sum, Tensor *normed_again, const floatX *d_normed, const floatX *sum, const Norm *norm,
                       bool accumulate) {
    const int rows = d_sum->rows, width = d_sum->columns;
    OpScope scope("add_norm_backward", 0, (3.0 + accumulate + (normed_again != nullptr)) * rows * width * sizeof(bf16));
    int row_threads = threads_for_row(width), block_rows = MAX(BACKWARD_THREADS / row_threads, 1);
    int blocks = MIN(CEIL_DIV(rows, block_rows), usable_sms());
    float *partials = (float *)workspace((size_t)blocks * width * sizeof(float));
    auto kernel = row_threads > BACKWARD_THREADS ? add_norm_backward_kernel<MAX_THREADS>
                                                 : add_norm_backward_kernel<BACKWARD_THREADS>;
    launch(kernel, blocks, dim3(row_threads, block_rows), 0, to_fill(d_sum), to_fill(normed_again), partials, d_normed,
           sum, *norm, rows, width, accumulate);
    add_column_sums({norm->gradient, partials, blocks, width});
}
