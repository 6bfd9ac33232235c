// The last step of a sum over blocks: adds up their partial results, in a fixed order.
#include "kernels/cuda/common/vectors.cuh"

static __host__ __device__ int blocks_for(ColumnSums sums) { return sums.total ? CEIL_DIV(sums.width, WARP) : 0; }

// A block takes 32 columns; its warps share out the partials.
static __global__ void column_sums_kernel(ColumnSums sums, ColumnSums second, ColumnSums third) {
    __shared__ float warp_sums[WARP][WARP];
    int block = blockIdx.x;
    if (block >= blocks_for(sums)) {
        block -= blocks_for(sums), sums = second;
        if (block >= blocks_for(sums)) block -= blocks_for(sums), sums = third;
    }
    int column = block * WARP + threadIdx.x, width = sums.width;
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

void add_column_sums(ColumnSums first, ColumnSums second, ColumnSums third) {
    int blocks = blocks_for(first) + blocks_for(second) + blocks_for(third);
    int warps = MIN(CEIL_DIV(first.count, 8), WARP);
    if (blocks > 0) launch(column_sums_kernel, blocks, dim3(WARP, warps), 0, first, second, third);
}

template <typename T>
static __global__ void sum_partials_kernel(double *total, const T *partials, int count, bool accumulate) {
    double sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) sum += partials[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *total = accumulate ? *total + sum : sum;
}

void sum_partials(double *total, const double *partials, int count, bool accumulate, Stream stream) {
    launch_on(stream, sum_partials_kernel<double>, 1, 1024, 0, total, partials, count, accumulate);
}

void add_up(double *total, const float *x, int n) {
    OpScope scope("add_up", 0, (double)n * sizeof(float));
    launch(sum_partials_kernel<float>, 1, 1024, 0, total, x, n, true);
}
