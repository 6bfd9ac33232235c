// Residual add with RMSNorm. The threads (., y) of a block hold a row, one vector each. Both directions add up a row's
// squares in the same order, so `normed_again` has the forward's bits.
#include "kernels/cuda/vectors.cuh"

static constexpr int MAX_THREADS = 1024;
static constexpr int FORWARD_ROWS = 2;  // a thread loads this many at once, to keep enough bytes in flight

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

template <bool BRANCH>
static __global__ void __launch_bounds__(MAX_THREADS)
    add_norm_forward_kernel(bf16 *normed, bf16 *sum, const bf16 *x, const bf16 *branch, Norm norm, int rows,
                            int width) {
    __shared__ float warp_sums[FORWARD_ROWS][WARP];
    int first_row = blockIdx.x * FORWARD_ROWS, column = threadIdx.x * VECTOR;
    int my_rows = column < width ? rows - first_row : 0;
    size_t at = (size_t)first_row * width + column;

    Packed sums[FORWARD_ROWS] = {}, branches[FORWARD_ROWS] = {};
    UNROLLED for (int r = 0; r < FORWARD_ROWS; r++) {
        if (r < my_rows) sums[r] = load_packed(x + at + r * width);
        if (r < my_rows && BRANCH) branches[r] = load_packed(branch + at + r * width);
    }
    float squares[FORWARD_ROWS];
    UNROLLED for (int r = 0; r < FORWARD_ROWS; r++) {
        if constexpr (BRANCH) {
            Floats total = unpack(sums[r]), addend = unpack(branches[r]);
            FOR_VECTOR(i) total[i] += addend[i];
            sums[r] = pack(total);
            if (r < my_rows) *(Packed *)(sum + at + r * width) = sums[r];
        }
        squares[r] = dot(unpack(sums[r]), unpack(sums[r]));
    }
    sum_over_row(squares, warp_sums);
    if (my_rows == 0) return;
    Floats scale = load_scale(norm, column);
    UNROLLED for (int r = 0; r < FORWARD_ROWS; r++) {
        if (r < my_rows)
            store(normed + at + r * width, unpack(sums[r]) * inverse_rms(squares[r], width, norm.eps) * scale);
    }
}

// One block an SM. It strides over the rows, loading the next while it works on one, and keeps the weight's gradient
// in registers.
static __global__ void __launch_bounds__(MAX_THREADS)
    add_norm_backward_kernel(bf16 *d_sum, bf16 *normed_again, float *partials, const bf16 *d_normed, const bf16 *sum,
                             Norm norm, int rows, int width, bool accumulate) {
    struct Inputs {
        Packed sum, d_normed, d_sum;
    };
    __shared__ float warp_sums[2][2][WARP];
    int column = threadIdx.x * VECTOR, my_rows = column < width ? rows : 0, stride = gridDim.x * blockDim.y;
    auto load_row = [&](int row) {
        size_t at = (size_t)row * width + column;
        Inputs in = {};
        if (row < my_rows) in.sum = load_packed(sum + at), in.d_normed = load_packed(d_normed + at);
        if (row < my_rows && accumulate) in.d_sum = load_packed(d_sum + at);
        return in;
    };
    Floats scale = load_scale(norm, column < width ? column : 0), d_weight = {};
    Inputs next = load_row(blockIdx.x * blockDim.y + threadIdx.y);
    for (int first_row = blockIdx.x * blockDim.y, turn = 0; first_row < rows; first_row += stride, turn ^= 1) {
        int row = first_row + threadIdx.y;
        Inputs in = next;
        next = load_row(row + stride);
        Floats x = unpack(in.sum), d = unpack(in.d_normed);
        float sums[] = {dot(x, x), dot(d * scale, x)};
        sum_over_row(sums, warp_sums[turn]);
        if (row >= my_rows) continue;

        size_t at = (size_t)row * width + column;
        float inverse = inverse_rms(sums[0], width, norm.eps);
        Floats unit = x * inverse, before = unpack(in.d_sum);
        if (normed_again) store(normed_again + at, unit * scale);
        add_product(d_weight, d, unit);
        Floats d_x = through_norm(d * scale, unit, sums[1] * inverse * (1.0f / width), inverse);
        FOR_VECTOR(i) d_x[i] += before[i];
        store(d_sum + at, d_x);
    }
    store_column_totals<MAX_THREADS>(partials + (size_t)blockIdx.x * width, d_weight, width);
}

static int threads_for_row(int width) {
    if (width > MAX_THREADS * VECTOR) fail_run("a norm is %d wide, and the limit is %d", width, MAX_THREADS * VECTOR);
    return ROUND_UP(width / VECTOR, WARP);
}

void add_norm_forward(const Operand *normed, floatX *sum, const floatX *x, const floatX *branch, const Norm *norm,
                      int rows, int width) {
    OpScope scope("add_norm_forward", 0, (branch ? 4.0 : 2.0) * rows * width * sizeof(bf16));
    launch(branch ? add_norm_forward_kernel<true> : add_norm_forward_kernel<false>, CEIL_DIV(rows, FORWARD_ROWS),
           threads_for_row(width), 0, normed->data, sum, x, branch, *norm, rows, width);
}

void add_norm_backward(const Operand *d_sum, const Operand *normed_again, const floatX *d_normed, const floatX *sum,
                       const Norm *norm, int rows, int width, bool accumulate) {
    OpScope scope("add_norm_backward", 0, (3.0 + accumulate + (normed_again != nullptr)) * rows * width * sizeof(bf16));
    int row_threads = threads_for_row(width), block_rows = MAX_THREADS / row_threads;
    int blocks = MIN(CEIL_DIV(rows, block_rows), usable_sms());
    float *partials = (float *)workspace((size_t)blocks * width * sizeof(float));
    launch(add_norm_backward_kernel, blocks, dim3(row_threads, block_rows), 0, d_sum->data,
           normed_again ? normed_again->data : nullptr, partials, d_normed, sum, *norm, rows, width, accumulate);
    add_column_sums(width, {norm->gradient, partials, blocks});
}
