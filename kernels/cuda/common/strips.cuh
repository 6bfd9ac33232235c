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

    // A thread fills one vector of each tile in each of ROWS rows.
    static constexpr int ROWS = DOWN * FILL_TURNS;
    static __device__ int own_row(int i) { return top() + fill_row(i); }
    static __device__ int own_column(int across) { return left(across) + fill_vector() * VECTOR; }
    __device__ Packed &own(int i, int across) {
        return tiles[i / FILL_TURNS][across].at(fill_row(i % FILL_TURNS), fill_vector());
    }

    // From a matrix of x's shape, and zeros past its edges. A thread may then read its own vectors.
    __device__ void load(const Tensor &x, const bf16 *from) {
        UNROLLED for (int i = 0; i < ROWS; i++) {
            const bf16 *row = from + (size_t)min(own_row(i), x.rows - 1) * x.columns;
            UNROLLED for (int across = 0; across < ACROSS; across++) {
                const int column = own_column(across);
                copy_async<16>(&own(i, across), row + min(column, x.columns - VECTOR),
                               own_row(i) < x.rows && column < x.columns);
            }
        }
        commit_copies();
        wait_copies();
    }

    // The scales must have been cleared.
    template <Sweep SWEEP = CAST>
    __device__ void cast(const Tensor &x) {
        static_assert(ACROSS == 2);
        auto place = [&](int across) { return min(left(across), x.columns - ROTATION) + RotationTile::first_column(); };
        const int first = top() + RotationTile::top_of_half();
        __syncthreads();
        UNROLLED for (int across = 0; across < ACROSS; across++) {
            uint32_t bits = 0;
            UNROLLED for (int down = 0; down < DOWN; down++) bits =
                max(bits, tiles[down][across].columns().scale_bits());
            Lines::raise_scales(x.by_columns.scales + place(across), bits);  // the zeros past the edge raise nothing
        }
        wait_for_strip();
        LinesPlace<SWEEP, FORM_BY_COLUMNS> places[] = {{x, place(0), first}, {x, place(1), first}};
        UNROLLED for (int down = 0; down < DOWN; down++) {
            UNROLLED for (int across = 0; across < ACROSS; across++) {
                if (left(across) < x.columns && places[across].position < x.rows)
                    places[across].take(tiles[down][across].columns());
                places[across].position += TALL;
            }
        }
    }
};
