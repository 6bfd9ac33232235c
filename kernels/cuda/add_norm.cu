// Residual add with RMSNorm. The threads (., y) of a block hold a row, one vector each. Both directions add up a row's
// squares in the same order, so `normed_again` has the forward's bits.
#include "kernels/cuda/common/strips.cuh"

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
        if (normed.ready & FORM_PLAIN) store(normed.plain + at, result[0], maximum);
    }
    if constexpr (INT8) {
        int8_t *bytes = (int8_t *)normed.by_rows.data + (size_t)blockIdx.x * width;
        cast_row(bytes, normed.by_rows.scales + blockIdx.x, result, width, false);
    } else {
        maximum.raise_as_block(normed.maximum);
    }
}

// One block an SM. It strides over the rows, loading the next while it works on one, and keeps the weight's gradient
// in registers. Unless NULL, `inverses` (rows) gets what normed_by_columns_kernel() needs.
template <int THREADS, bool INT8>
static __global__ void __launch_bounds__(THREADS, 1)
    add_norm_backward_kernel(Tensor d_sum, Tensor normed_again, float *partials, float *inverses, const bf16 *d_normed,
                             const bf16 *sum, Norm norm, int rows, int width, bool accumulate) {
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
        Packed result[1] = {};
        if (row < my_rows) {
            float inverse = inverse_rms(sums[0], width, norm.eps);
            Floats unit = x * inverse;
            if (inverses && column == 0) inverses[row] = inverse;
            if (normed_again.ready & FORM_PLAIN) store(normed_again.plain + at, unit * scale, of_normed);
            add_product(d_weight, d, unit);
            Floats d_x = through_norm(d * scale, unit, sums[1] * inverse * (1.0f / width), inverse);
            result[0] = pack(d_x + unpack(before));
            store(d_sum.plain + at, result[0], of_d_sum);
        }
        if constexpr (INT8) {
            cast_row((int8_t *)d_sum.by_rows.data + (size_t)row * width, d_sum.by_rows.scales + row, result,
                     row < rows ? width : 0, false);
        }
    }
    of_d_sum.raise_as_block(d_sum.maximum);
    of_normed.raise_as_block(normed_again.maximum);
    if (norm.gradient) store_column_totals<THREADS>(partials + (size_t)blockIdx.x * width, d_weight, width);
}

// The norm's output, computed again straight into a cast. That takes a kernel whose blocks form strips.
using NormedTiles = StripTiles<2, 2>;
static __global__ void __launch_bounds__(ROTATING_THREADS, 3)
    normed_by_columns_kernel(Tensor normed, const bf16 *sum, const float *inverses, Norm norm) {
    NormedTiles &tiles = shared_memory<NormedTiles>();
    // Eight lanes share their eight rows, and each loads the inverse of one.
    static_assert(NormedTiles::ROWS == 8);
    const float inverse = inverses[min(tiles.own_row(threadIdx.x % 8), normed.rows - 1)];
    Floats scale[2];
    UNROLLED for (int i = 0; i < 2; i++) scale[i] = load_scale(norm, min(tiles.own_column(i), normed.columns - VECTOR));
    tiles.load(normed, sum);
    UNROLLED for (int i = 0; i < 2 * NormedTiles::ROWS; i++) {
        Packed &vector = tiles.own(i / 2, i % 2);
        vector = pack(unpack(vector) * __shfl_sync(~0u, inverse, i / 2, 8) * scale[i % 2]);
    }
    tiles.cast(normed);
}

static int threads_for_row(int width) {
    if (width > MAX_THREADS * VECTOR) fail_run("a norm is %d wide, and the limit is %d", width, MAX_THREADS * VECTOR);
    return ROUND_UP(width / VECTOR, WARP);
}

void add_norm_forward(Tensor *normed, floatX *sum, const floatX *x, const floatX *branch, const Norm *norm) {
    const int rows = normed->rows, width = normed->columns;
    const unsigned forms = forms_to_write(normed, FORM_BY_ROWS);
    OpScope scope("add_norm_forward", 0, ((branch ? 3.0 : 1.0) * sizeof(bf16) + bytes_of(forms)) * rows * width);
    launch(forms & FORM_BY_ROWS ? add_norm_forward_kernel<true> : add_norm_forward_kernel<false>, rows,
           threads_for_row(width), 0, to_fill(normed, forms), sum, x, branch, *norm, width);
}

template <int THREADS>
static auto backward_kernel_for(unsigned d_sum_forms) {
    return d_sum_forms & FORM_BY_ROWS ? add_norm_backward_kernel<THREADS, true>
                                      : add_norm_backward_kernel<THREADS, false>;
}

void add_norm_backward(Tensor *d_sum, Tensor *normed_again, const floatX *d_normed, const floatX *sum, const Norm *norm,
                       bool accumulate) {
    const int rows = d_sum->rows, width = d_sum->columns;
    const dim3 strips = NormedTiles::grid(*d_sum);
    const unsigned forms = forms_to_write(d_sum, FORM_BY_ROWS) | FORM_PLAIN;
    unsigned forms_again = forms_to_write(normed_again, FORM_BY_COLUMNS);
    if ((forms_again & FORM_BY_COLUMNS) && !strips_fit(normed_by_columns_kernel, strips, sizeof(NormedTiles)))
        forms_again = FORM_PLAIN;
    const bool casts_again = forms_again & FORM_BY_COLUMNS;
    OpScope scope(
        "add_norm_backward", 0,
        ((2.0 + accumulate + casts_again) * sizeof(bf16) + bytes_of(forms) + bytes_of(forms_again)) * rows * width);

    int row_threads = threads_for_row(width), block_rows = MAX(BACKWARD_THREADS / row_threads, 1);
    int blocks = MIN(CEIL_DIV(rows, block_rows), usable_sms());
    float *partials = (float *)workspace(((size_t)blocks * width + rows) * sizeof(float));
    float *inverses = casts_again ? partials + (size_t)blocks * width : nullptr;
    auto kernel = row_threads > BACKWARD_THREADS ? backward_kernel_for<MAX_THREADS>(forms)
                                                 : backward_kernel_for<BACKWARD_THREADS>(forms);
    const Tensor again = to_fill(normed_again, forms_again);
    launch(kernel, blocks, dim3(row_threads, block_rows), 0, to_fill(d_sum, forms), again, partials, inverses, d_normed,
           sum, *norm, rows, width, accumulate);
    add_column_sums({norm->gradient, partials, blocks, width});
    if (!casts_again) return;
    clear_scales(again, FORM_BY_COLUMNS);
    launch(normed_by_columns_kernel, strips, ROTATING_THREADS, sizeof(NormedTiles), again, sum, inverses, *norm);
}
