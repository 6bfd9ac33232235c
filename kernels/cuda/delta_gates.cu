// The delta rule's gates. There are few of them, so they get the accurate library functions.
#include "kernels/cuda/vectors.cuh"

static constexpr int BLOCK_HEADS = 16, BLOCK_ROWS = 16;
static constexpr int MAX_ROW_BLOCKS = 256;  // of the backward op

static __device__ float accurate_sigmoid(float x) { return 1 / (1 + expf(-x)); }
static __device__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

static __global__ void delta_gates_forward_kernel(float *beta, float *g, const bf16 *ba, const float *a_log,
                                                  const float *dt_bias, int rows, int heads) {
    int row = blockIdx.x * BLOCK_ROWS + threadIdx.y, head = blockIdx.y * BLOCK_HEADS + threadIdx.x;
    if (row >= rows || head >= heads) return;
    int at = row * heads + head, b_at = at + row * heads;
    float b = to_float(ba[b_at]), a = to_float(ba[b_at + heads]) + dt_bias[head], rate = -expf(a_log[head]);
    beta[at] = accurate_sigmoid(b);
    g[at] = rate * softplus(a);
}

// `partials` is (2, gridDim.x, heads): for a_log, then for dt_bias.
static __global__ void delta_gates_backward_kernel(bf16 *d_ba, float *partials, const float *d_b, const float *d_g,
                                                   const bf16 *ba, const float *a_log, const float *dt_bias, int rows,
                                                   int heads) {
    __shared__ float sums[2][BLOCK_ROWS][BLOCK_HEADS];
    int head = blockIdx.y * BLOCK_HEADS + threadIdx.x;
    float d_a_log = 0, d_dt_bias = 0;
    for (int row = blockIdx.x * BLOCK_ROWS + threadIdx.y; row < rows && head < heads; row += gridDim.x * BLOCK_ROWS) {
        int at = row * heads + head, b_at = at + row * heads;
        float a = to_float(ba[b_at + heads]) + dt_bias[head], d_softplus = -expf(a_log[head]) * d_g[at];
        float d_a = d_softplus * accurate_sigmoid(a);
        d_ba[b_at] = to_floatX(d_b[at]);
        d_ba[b_at + heads] = to_floatX(d_a);
        d_a_log += d_softplus * softplus(a);
        d_dt_bias += d_a;
    }
    sums[0][threadIdx.y][threadIdx.x] = d_a_log;
    sums[1][threadIdx.y][threadIdx.x] = d_dt_bias;
    __syncthreads();
    if (threadIdx.y >= 2 || head >= heads) return;
    float total = 0;
    for (int y = 0; y < BLOCK_ROWS; y++) total += sums[threadIdx.y][y][threadIdx.x];
    partials[(threadIdx.y * gridDim.x + blockIdx.x) * heads + head] = total;
}

void delta_gates_forward(float *beta, float *g, const floatX *ba, const float *a_log, const float *dt_bias, int rows,
                         int heads) {
    OpScope scope("delta_gates_forward", 0, 2.0 * rows * heads * (sizeof(bf16) + sizeof(float)));
    launch(delta_gates_forward_kernel, dim3(CEIL_DIV(rows, BLOCK_ROWS), CEIL_DIV(heads, BLOCK_HEADS)),
           dim3(BLOCK_HEADS, BLOCK_ROWS), 0, beta, g, ba, a_log, dt_bias, rows, heads);
}

void delta_gates_backward(const Operand *d_ba, float *d_a_log, float *d_dt_bias, const float *d_b, const float *d_g,
                          const floatX *ba, const float *a_log, const float *dt_bias, int rows, int heads) {
    OpScope scope("delta_gates_backward", 0, (double)rows * heads * (3 * sizeof(bf16) + 2 * sizeof(float)));
    int row_blocks = MIN(CEIL_DIV(rows, BLOCK_ROWS), MAX_ROW_BLOCKS);
    float *partials = (float *)workspace(2 * row_blocks * heads * sizeof(float));
    launch(delta_gates_backward_kernel, dim3(row_blocks, CEIL_DIV(heads, BLOCK_HEADS)), dim3(BLOCK_HEADS, BLOCK_ROWS),
           0, d_ba->data, partials, d_b, d_g, ba, a_log, dt_bias, rows, heads);
    add_column_sums(heads, {d_a_log, partials, row_blocks}, {d_dt_bias, partials + row_blocks * heads, row_blocks});
}
