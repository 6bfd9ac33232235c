// What matmul_hopper.cu is asked for, and the order in which each block takes its tiles.
#pragma once

#include "kernels/cuda/common/expert_offsets.cuh"
#include "kernels/cuda/matmul/hopper_epilogues.cuh"

// An operand arrives in panels of 64 lines of 128 bytes. A line runs along the sum, or across it if the operand is
// STRIDED, which only bf16 can be. Either way a panel covers 64 rows or columns of the result.
constexpr int PANEL = 64, LINE_BYTES = 128, PANEL_BYTES = PANEL * LINE_BYTES;
constexpr int CLUSTER = 2, STEP_BYTES = 32;
static_assert(EXPERT_ROW_MULTIPLE % PANEL == 0, "no panel of sorted rows spans two experts");

struct Operands {
    CUtensorMap a, b;
    int steps;    // of STEP_BYTES along the sum
    int b_lines;  // of each expert
    __device__ int stages() const { return CEIL_DIV(steps, LINE_BYTES / STEP_BYTES); }
};

struct Job {
    Operands main, addend;
    const float *a_scales, *b_scales;
    int m, n;
    int tiles_down, tiles_across;  // of a cluster
    Ending ending;
    Experts experts;
};

// What the experts' offsets cut up: nothing, the rows of the result, or the sum.
enum Grouping { DENSE, GROUPED_ROWS, GROUPED_SUM };

#if HOPPER_INSTRUCTIONS

// Each block works this out when it starts, since only the device knows the offsets.
struct ExpertTable {
    int first_row[MAX_EXPERTS + 1];
    union {
        int tiles_above[MAX_EXPERTS + 1];  // GROUPED_ROWS: in the experts before this one
        int longest_first[MAX_EXPERTS];    // GROUPED_SUM: the experts
    };

    DEVICE int rows_of(int expert) const { return first_row[expert + 1] - first_row[expert]; }

    // The whole block calls it, and passes a barrier afterwards.
    template <Grouping GROUPING>
    DEVICE void fill(Experts experts) {
        for (int e = threadIdx.x; e <= experts.count; e += blockDim.x) first_row[e] = experts.first_row[e];
        __syncthreads();
        if (GROUPING == GROUPED_ROWS && threadIdx.x < WARP) {
            store_running_totals(tiles_above, experts.count, [&](int e) { return CEIL_DIV(rows_of(e), TILE_M); });
        }
        for (int e = threadIdx.x; GROUPING == GROUPED_SUM && e < experts.count; e += blockDim.x) {
            const int rows = rows_of(e);
            int place = 0;
#pragma unroll 8
            for (int other = 0; other < experts.count; other++) place += rows_of(other) + (other < e) > rows;
            longest_first[place] = e;
        }
    }
};

// A block's tiles, in order. Whole warps call exist().
template <Grouping GROUPING>
struct Tiles {
    static constexpr int BAND = 8;  // tiles down that are finished before the next start, so they share a and b in L2
    const Job &job;
    const ExpertTable &table;
    int index = blockIdx.x / CLUSTER, parity = 0, expert = 0, top, left;
    int bottom;                 // the row at which the result ends, or its expert's part
    int first_line = 0, turns;  // of the sum

    DEVICE bool exist() {
        bottom = job.m, turns = job.main.stages();
        if constexpr (GROUPING == GROUPED_ROWS) return among_sorted_rows();
        if constexpr (GROUPING == DENSE) return in_matrix(index);
        // Tiles are dealt out in turn. With the longest sums first, all clusters get about the same work.
        const unsigned per_expert = job.tiles_down * job.tiles_across, place = index / per_expert;
        if (place >= job.experts.count) return false;
        expert = table.longest_first[place];
        first_line = table.first_row[expert], turns = table.rows_of(expert) / PANEL;
        return in_matrix(index - place * per_expert);
    }
    DEVICE void next() { index += gridDim.x / CLUSTER, parity ^= 1; }

    DEVICE bool in_matrix(int number) {
        const int per_band = BAND * job.tiles_across, first = number / per_band * BAND;
        if (number >= job.tiles_down * job.tiles_across) return false;
        const int height = min(BAND, job.tiles_down - first), within = number % per_band;
        top = ((first + within % height) * CLUSTER + blockIdx.x % CLUSTER) * TILE_M;
        left = within / height * job.ending.tile_columns();
        return true;
    }

    DEVICE bool among_sorted_rows() {
        const int count = job.experts.count, down = (unsigned)index / job.tiles_across;
        if (down >= table.tiles_above[count]) return false;
        for (int passed = WARP; passed == WARP; expert += passed) {  // each lane looks at one of the next experts
            const int next = min(expert + 1 + (int)threadIdx.x % WARP, count);
            passed = __popc(__ballot_sync(~0u, table.tiles_above[next] <= down));
        }
        top = table.first_row[expert] + (down - table.tiles_above[expert]) * TILE_M;
        left = ((index - down * job.tiles_across) * CLUSTER + blockIdx.x % CLUSTER) * job.ending.tile_columns();
        bottom = table.first_row[expert + 1];
        return true;
    }

    // The product's column at which either half of the tile starts.
    DEVICE int column_of(int half) const {
        return left + half * (job.ending.kind == EPILOGUE_SWIGLU ? job.ending.columns : TILE_N / 2);
    }

    // Rows of `out` before this tile's matrix.
    DEVICE int rows_before() const { return GROUPING == GROUPED_SUM ? expert * job.m : 0; }
};

#endif
