// The last step of a sum over blocks: adds up their partial results, in a fixed order.
#include "kernels/cuda/vectors.cuh"

// A block takes 32 columns; its warps share out the partials.
static __global__ void column_sums_kernel(ColumnSums first, ColumnSums second, int width) {
    __shared__ float warp_sums[WARP][WARP];
    ColumnSums sums = blockIdx.y == 0 ? first : second;
    if (!sums.total) return;
    int column = blockIdx.x * WARP + threadIdx.x;
    float sum = 0;
    if (column < width) {
        if (threadIdx.y == 0) sum = sums.total[column];
#pragma unroll 8
        for (int i = threadIdx.y; i < sums.count; i += blockDim.y) sum += sums.partials[(size_t)i * width + column];
    }
    warp_sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0 || column >= width) return;
    for (int y = 1; y < blockDim.y; y++) sum += warp_sums[y][threadIdx.x];
    sums.total[column] = sum;
}

void add_column_sums(int width, ColumnSums first, ColumnSums second) {
    if (!first.total && !second.total) return;
    int warps = MIN(CEIL_DIV(first.count, 8), WARP);
    launch(column_sums_kernel, dim3(CEIL_DIV(width, WARP), second.total ? 2 : 1), dim3(WARP, warps), 0, first, second,
           width);
}

static __global__ void sum_partials_kernel(double *total, const double *partials, int count, bool accumulate) {
    double sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) sum += partials[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *total = accumulate ? *total + sum : sum;
}

void sum_partials(double *total, const double *partials, int count, bool accumulate, Stream stream) {
    launch_on(stream, sum_partials_kernel, 1, 1024, 0, total, partials, count, accumulate);
}
