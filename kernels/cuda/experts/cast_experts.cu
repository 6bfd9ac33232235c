// The experts' weights in INT8 by columns. An expert's columns are short, so one block takes ROTATION of them whole: it
// measures them, and then casts them from its registers or from L2. Two launches would read device memory twice.
#include "kernels/cuda/common/rotation.cuh"
#include "kernels/experts.h"

static constexpr int WARPS = 16, HEIGHT = WARPS * ROTATION, GROUPS = ROTATION / 16;

// A warp's next square, which arrives while the warp works on the one before.
struct StagedSquare {
    uint4 bytes[ROTATION * ROTATION / 16];
    float scales[ROTATION];

    DEVICE void start_loading(const Tensor &x, size_t top, int left) {
        const int lane = threadIdx.x % WARP;
        const int8_t *from = (const int8_t *)x.by_rows.data + (top + lane / 4) * x.columns + left + lane % 4 * 16;
        __syncwarp();  // all lanes have taken the last one
        UNROLLED for (int i = 0; i < 8; i++) copy_async<16>(&bytes[i * WARP + lane], from + 8 * i * x.columns, true);
        if (lane < ROTATION / 4) copy_async<16>(&scales[4 * lane], x.by_rows.scales + top + 4 * lane, true);
        commit_copies();
    }

    DEVICE void take(ByteSquare &square) {
        Tensor staged = {};
        staged.columns = ROTATION, staged.by_rows = {FORMAT_INT8, bytes, scales};
        wait_copies();
        __syncwarp();
        square.load_from(staged, 0, 0);
    }
};

struct StripMemory {
    StagedSquare of_warps[WARPS];
    uint32_t scale_bits[3][ROTATION];  // in turn: one is read, the next one raised, and the third cleared
};

// One block stays on each SM. An expert has `rows` rows.
static __global__ void __launch_bounds__(WARPS *WARP, 1) by_columns_kernel(Tensor weight, int rows, int strips) {
    StripMemory &s = shared_memory<StripMemory>();
    StagedSquare &staged = s.of_warps[threadIdx.x / WARP];
    const int g = threadIdx.x % WARP / 4, c = threadIdx.x % 4, first_top = threadIdx.x / WARP * ROTATION;
    auto start_loading = [&](unsigned strip, int top) {
        const unsigned per_expert = weight.columns / ROTATION;
        if (strip < strips)
            staged.start_loading(weight, strip / per_expert * rows + top, strip % per_expert * ROTATION);
    };
    auto start_loading_above = [&](int strip, int top) {
        start_loading(top == first_top ? strip + gridDim.x : strip, max(top - HEIGHT, first_top));
    };
    if (first_top < rows) start_loading(blockIdx.x, first_top);
    if (threadIdx.x < ROTATION) s.scale_bits[0][threadIdx.x] = s.scale_bits[1][threadIdx.x] = 0;
    __syncthreads();

    for (int strip = blockIdx.x, turn = 0; strip < strips; strip += gridDim.x, turn = (turn + 1) % 3) {
        uint32_t *bits = s.scale_bits[turn];
        ByteSquare square;
        int top = first_top;
#pragma unroll 1
        for (; top < rows; top += HEIGHT) {
            staged.take(square);
            top + HEIGHT < rows ? start_loading(strip, top + HEIGHT) : start_loading_above(strip, top);
#pragma unroll 1
            for (int i = 0; i < GROUPS; i++) {
                const uint32_t of_square = square.columns(i).scale_bits();
                if (c < 2) atomicMax(&bits[16 * i + g + 8 * c], of_square);
            }
        }
        __syncthreads();
        if (threadIdx.x < ROTATION) {
            weight.by_columns.scales[strip * ROTATION + threadIdx.x] = __uint_as_float(bits[threadIdx.x]);
            s.scale_bits[(turn + 2) % 3][threadIdx.x] = 0;
        }

        // Upwards, since the last square is still in the registers.
#pragma unroll 1
        for (top -= HEIGHT; top >= 0; top -= HEIGHT) {
            if (top + HEIGHT < rows) staged.take(square), start_loading_above(strip, top);
#pragma unroll 1
            for (int i = 0; i < GROUPS; i++) {
                const float scales[] = {__uint_as_float(bits[16 * i + g]), __uint_as_float(bits[16 * i + g + 8])};
                square.columns(i).cast<CAST, FORM_BY_COLUMNS>(weight.by_columns.data, rows, strip * ROTATION + 16 * i,
                                                              top, scales);
            }
        }
    }
}

void cast_experts_by_columns(Tensor *weight, int count) {
    OpScope scope("cast_experts_by_columns", 0, 2.0 * elements_of(weight));
    const int strips = count * (weight->columns / ROTATION);
    launch(by_columns_kernel, MIN(strips, usable_sms()), WARPS * WARP, sizeof(StripMemory), *weight,
           weight->rows / count, strips);
    weight->ready |= FORM_BY_COLUMNS;
}
