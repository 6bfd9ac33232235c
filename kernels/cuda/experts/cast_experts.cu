// The experts' weights in INT8 by columns. An expert's columns are short, so one block takes ROTATION of them whole: it
// measures them, and then casts them from L2. cast_int8() would read device memory twice.
#include "kernels/cuda/common/rotation.cuh"
#include "kernels/experts.h"

static constexpr int GROUPS = ROTATION / 16, WARPS_HEIGHT = ROTATING_THREADS / WARP * ROTATION;

// Block (x, y) takes the columns from ROTATION * x on of expert y, which has `rows` rows.
static __global__ void __launch_bounds__(ROTATING_THREADS, 2) by_columns_kernel(Tensor weight, int rows) {
    __shared__ uint32_t scale_bits[ROTATION];
    const int g = threadIdx.x % WARP / 4, c = threadIdx.x % 4, left = blockIdx.x * ROTATION;
    const int first_row = blockIdx.y * rows, first_line = blockIdx.y * weight.columns + left;
    if (threadIdx.x < ROTATION) scale_bits[threadIdx.x] = 0;
    __syncthreads();

    ByteSquare square;
    uint32_t largest[GROUPS] = {};
    int top = threadIdx.x / WARP * ROTATION;
#pragma unroll 1
    for (; top < rows; top += WARPS_HEIGHT) {
        square.load_from(weight, first_row + top, left);
        UNROLLED for (int i = 0; i < GROUPS; i++) largest[i] = max(largest[i], square.columns(i).scale_bits());
    }
    UNROLLED for (int i = 0; i < GROUPS; i++) {
        if (c < 2) atomicMax(&scale_bits[16 * i + g + 8 * c], largest[i]);
    }
    __syncthreads();
    if (threadIdx.x < ROTATION)
        weight.by_columns.scales[first_line + threadIdx.x] = __uint_as_float(scale_bits[threadIdx.x]);

        // Upwards, since the last square is still in the registers.
#pragma unroll 1
    for (top -= WARPS_HEIGHT; top >= 0; top -= WARPS_HEIGHT) {
        if (top + WARPS_HEIGHT < rows) square.load_from(weight, first_row + top, left);
        UNROLLED for (int i = 0; i < GROUPS; i++) {
            const float scales[] = {__uint_as_float(scale_bits[16 * i + g]),
                                    __uint_as_float(scale_bits[16 * i + g + 8])};
            square.columns(i).cast<CAST, FORM_BY_COLUMNS>(weight.by_columns.data, rows, first_line + 16 * i, top,
                                                          scales);
        }
    }
}

void cast_experts_by_columns(Tensor *weight, int count) {
    OpScope scope("cast_experts_by_columns", 0, 2.0 * elements_of(weight));
    launch(by_columns_kernel, dim3(weight->columns / ROTATION, count), ROTATING_THREADS, 0, *weight,
           weight->rows / count);
    weight->ready |= FORM_BY_COLUMNS;
}
