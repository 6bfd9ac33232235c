// A cast to INT8 by columns that reads its matrix once.
//
// A column's scale depends only on the blocks above one another, which we call a strip. They are few enough to be on
// the GPU all at once. So each keeps its tiles in shared memory, measures them, waits until the rest of its strip has,
// and casts. blockIdx.x runs down a strip and blockIdx.y across, so strips start one after another.
#pragma once

#include "kernels/cuda/common/rotation.cuh"

constexpr int MAX_STRIPS = 4096;

// Counts a strip's blocks as they arrive, and again as they leave. The last to leave turns it back to zero.
static __device__ unsigned strip_counters[MAX_STRIPS];

// Every thread calls it. Afterwards it sees all that the strip's blocks wrote before.
static __device__ inline void wait_for_strip() {
    __syncthreads();
    if (threadIdx.x == 0) {
        unsigned *counter = strip_counters + blockIdx.y, seen;
        const unsigned last = 2 * gridDim.x - 1;
        asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(last) : "memory");
        for (;; __nanosleep(100)) {
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
            if (seen >= gridDim.x) break;
        }
        asm volatile("red.relaxed.gpu.global.inc.u32 [%0], %1;" ::"l"(counter), "r"(last) : "memory");
    }
    __syncthreads();
}

// If a whole strip did not fit the GPU, its blocks would wait for ever. We ask for room for two, so that one can load
// while the other waits.
template <typename Kernel>
bool strips_fit(Kernel kernel, dim3 grid, size_t shared_bytes) {
    int per_sm = 0;
    if (shared_bytes > 0) allow_shared_memory((const void *)kernel, shared_bytes);
    CUDA_CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, ROTATING_THREADS, shared_bytes));
    return grid.y <= MAX_STRIPS && 2 * grid.x <= (unsigned)(per_sm * usable_sms());
}

// A block's tiles, in shared memory.
template <int DOWN, int ACROSS>
struct StripTiles {
    RotationTile tiles[DOWN][ACROSS];

    static dim3 grid(const Tensor &x) {
        return dim3(CEIL_DIV(x.rows, DOWN * TALL), CEIL_DIV(x.columns, ACROSS * ROTATION));
    }
    static __device__ int top(int down = 0) { return (blockIdx.x * DOWN + down) * TALL; }
    static __device__ int left(int across = 0) { return (blockIdx.y * ACROSS + across) * ROTATION; }

    // Calls visit(vector, row, column) for the thread's share of the tiles' vectors, where x has them.
    template <typename Visit>
    __device__ void for_each_vector(const Tensor &x, Visit visit) {
        UNROLLED for (int i = 0; i < DOWN * FILL_TURNS * ACROSS; i++) {
            const int down = i / (FILL_TURNS * ACROSS), row = fill_row(i / ACROSS % FILL_TURNS), across = i % ACROSS;
            if (top(down) + row >= x.rows || left(across) >= x.columns) continue;
            visit(tiles[down][across].at(row, fill_vector()), top(down) + row, left(across) + fill_vector() * VECTOR);
        }
    }

    // From a matrix of x's shape. A thread may then read its own vectors.
    __device__ void load(const Tensor &x, const bf16 *from) {
        for_each_vector(x, [&](Packed &vector, int row, int column) {
            copy_async<16>(&vector, from + (size_t)row * x.columns + column, true);
        });
        commit_copies();
        wait_copies();
    }

    template <Sweep SWEEP>
    __device__ void sweep(const Tensor &x) {
        UNROLLED for (int i = 0; i < DOWN * ACROSS; i++) {
            if (left(i / DOWN) < x.columns)
                tiles[i % DOWN][i / DOWN].template by_columns<SWEEP, true>(x, top(i % DOWN), left(i / DOWN));
        }
    }

    // The scales must have been cleared.
    template <Sweep SWEEP = CAST>
    __device__ void cast(const Tensor &x) {
        __syncthreads();
        sweep<MEASURE>(x);
        wait_for_strip();
        sweep<SWEEP>(x);
    }
};
