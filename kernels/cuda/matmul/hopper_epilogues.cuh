// What becomes of a finished tile of matmul_hopper.cu. It waits in shared memory, rounded to bf16, and warps that do
// nothing else take it from there while the tensor cores work on the next.
#pragma once

#include "kernels/cuda/common/weighted_swiglu.cuh"
#include "kernels/cuda/matmul/hopper_instructions.cuh"
#include "kernels/product.h"

constexpr int FINISHING_WARPS = 3;
constexpr int BATCH = 4;  // rows that a warp works on at once, since few warps hide little latency
constexpr int TILE_M = 128, TILE_N = 256;

// A Result, as the kernel's argument.
struct Ending {
    Epilogue kind;
    int columns;  // of `out`. With SwiGLU, either way, those of `hidden`
    bf16 *out;    // the product, or hidden. It may be NULL under EPILOGUE_SWIGLU
    bf16 *d_gate_up;
    float *out_maximum, *gradient_maximum;
    Operand gate_up;  // its kept form
    RowWeights weights;

    // Under EPILOGUE_SWIGLU a tile is gate's columns, and then the same ones of up.
    __host__ __device__ int tile_columns() const { return kind == EPILOGUE_SWIGLU ? TILE_N / 2 : TILE_N; }
};

#if HOPPER_INSTRUCTIONS

struct FinishedTile {
    Packed vectors[TILE_M][TILE_N / VECTOR];
    DEVICE Packed &at(int row, int vector) { return vectors[row][vector ^ (row % 8)]; }  // against bank conflicts
};

// One of the finishing warps. A tile starts at (top, left) of `out`. FORMAT is the product's, and SwiGLU may be
// WEIGHTED.
template <Format FORMAT, bool WEIGHTED>
struct Finisher {
    // The one format that gate and up can be kept in beside such a product, if they are not plain.
    static constexpr Format ROUNDED = FORMAT == FORMAT_E4M3 ? FORMAT_E4M3_BLOCKS : FORMAT_INT8_BLOCKS;

    const Ending &ending;
    FinishedTile &tile;
    const int warp, lane;
    Maximum of_out, of_gradient;
    int bottom;  // the tile's rows from here on are not stored

    DEVICE void store(bf16 *to, Packed values, Maximum &maximum) {
        if constexpr (FORMAT == FORMAT_E4M3) maximum.see(values);
        *(Packed *)to = values;
    }

    // For epilogues that read memory: a warp takes BATCH rows, and loads its next ones while it works on these. To wait
    // for one load is to wait for all that have started, so it takes a whole batch before it starts the next.
    template <typename Load, typename Work>
    DEVICE void for_each_batch(int top, Load load, Work work) {
        constexpr int STRIDE = FINISHING_WARPS * BATCH;
        const int rows = min(TILE_M, bottom - top);
        decltype(load(0)) loaded[BATCH], next[BATCH];
        auto start_loading = [&](int first) {
            UNROLLED for (int b = 0; b < BATCH; b++) next[b] = load(top + min(first + b, rows - 1));
        };
        start_loading(warp * BATCH);
#pragma unroll 1
        for (int first = warp * BATCH; first < rows; first += STRIDE) {
            UNROLLED for (int b = 0; b < BATCH; b++) loaded[b] = next[b];
            if (first + STRIDE < rows) start_loading(first + STRIDE);
            work(first, loaded);
        }
    }

    template <typename Load, typename Work>
    DEVICE void for_each_row(int top, Load load, Work work) {
        for_each_batch(top, load, [&](int first, const auto &loaded) {
            UNROLLED for (int b = 0; b < BATCH; b++) {
                if (top + first + b < bottom) work(top + first + b, tile.at(first + b, lane), loaded[b]);
            }
        });
    }

    template <bool ADD>
    DEVICE void store_rows(int top, int left) {
        const int column = left + lane * VECTOR;
        if (column >= ending.columns) return;
        auto at = [&](int row) { return (Packed *)(ending.out + (size_t)row * ending.columns + column); };
        for_each_row(
            top, [&](int row) { return ADD ? *at(row) : Packed{}; },
            [&](int row, Packed product, Packed before) {
                *at(row) = ADD ? pack(unpack(before) + unpack(product)) : product;
            });
    }

    // Half a warp takes two rows at a time.
    template <Format KEPT>
    DEVICE void swiglu_rows(int top, int left) {
        constexpr int STRIDE = FINISHING_WARPS * BATCH;
        static_assert(BATCH == 4);
        const unsigned width = ending.columns, vector = lane % 16, column = left + vector * VECTOR;
        const int rows = min(TILE_M, bottom - top), own = lane / 16;
        auto weight_of = [&](int r) { return WEIGHTED && r < rows ? __ldg(ending.weights.values + top + r) : 0; };
        float next_weights[] = {weight_of(warp * BATCH + own), weight_of(warp * BATCH + own + 2)};
#pragma unroll 1
        for (int first = warp * BATCH; first < rows; first += STRIDE) {
            Packed gate[2] = {}, up[2] = {}, hidden[2];
            UNROLLED for (int i = 0; i < 2; i++) {
                const int r = first + own + 2 * i;
                if (column < width) gate[i] = tile.at(r, vector), up[i] = tile.at(r, 16 + vector);
                hidden[i] = WEIGHTED ? weighted_swiglu_of(gate[i], up[i], next_weights[i]) : swiglu_of(gate[i], up[i]);
                next_weights[i] = weight_of(r + STRIDE);
                KeptPlace<KEPT>::round(gate[i], up[i]);
            }
            UNROLLED for (int i = 0; i < 2; i++) {
                const unsigned row = top + first + own + 2 * i;
                if (row >= bottom || column >= width) continue;
                const KeptPlace<KEPT> at = {ending.gate_up, row, column, width};
                at.store(0, gate[i]), at.store(1, up[i]);
                if (ending.out) store(ending.out + (size_t)row * width + column, hidden[i], of_out);
            }
        }
    }

    template <Format KEPT>
    DEVICE void weighted_d_swiglu_rows(int top, int left) {
        if (left >= ending.columns) return;
        const WeightedSpan<KEPT> span = {ending.gate_up, ending.weights, (unsigned)ending.columns,
                                         (unsigned)left + lane * VECTOR};
        for_each_batch(
            top, [&](int row) { return span.load(row); },
            [&](int first, const auto &loaded) {
                float sums[BATCH];  // an expert's rows are whole batches
                UNROLLED for (int b = 0; b < BATCH; b++) {
                    sums[b] = span.store_gradients(ending.d_gate_up, ending.out, top + first + b,
                                                   tile.at(first + b, lane), loaded[b]);
                }
                UNROLLED for (float &sum : sums) sum = lane_sum(sum);
                UNROLLED for (int b = 0; b < BATCH; b++) span.store_weight_gradient(top + first + b, sums[b]);
            });
    }

    template <Format KEPT>
    DEVICE void d_swiglu_rows(int top, int left) {
        if (WEIGHTED) return weighted_d_swiglu_rows<KEPT>(top, left);
        using Kept = KeptPlace<KEPT>;
        struct GateUp {
            Packed gate, up;
        };
        const unsigned width = ending.columns, column = left + lane * VECTOR;
        if (column >= width) return;
        auto at = [&](unsigned row) { return Kept{ending.gate_up, row, column, width}; };
        for_each_row(
            top,
            [&](int row) {
                return GateUp{at(row).load(0), at(row).load(1)};
            },
            [&](int row, Packed d_hidden, GateUp kept) {
                const Gradients result =
                    gradients_of(unpack(d_hidden), Kept::values_of(kept.gate), Kept::values_of(kept.up));
                store(ending.d_gate_up + at(row).value(0), result.d_gate, of_gradient);
                store(ending.d_gate_up + at(row).value(1), result.d_up, of_gradient);
                store(ending.out + (size_t)row * width + column, result.hidden, of_out);
            });
    }

    DEVICE void finish(int top, int left, int tile_bottom) {
        bottom = tile_bottom;
        const bool plain = ending.gate_up.format == FORMAT_FLOATX;
        switch (ending.kind) {
            case EPILOGUE_STORE: return store_rows<false>(top, left);
            case EPILOGUE_ADD: return store_rows<true>(top, left);
            case EPILOGUE_SWIGLU:
                return plain ? swiglu_rows<FORMAT_FLOATX>(top, left) : swiglu_rows<ROUNDED>(top, left);
            case EPILOGUE_D_SWIGLU:
                return plain ? d_swiglu_rows<FORMAT_FLOATX>(top, left) : d_swiglu_rows<ROUNDED>(top, left);
        }
    }
};

#endif
