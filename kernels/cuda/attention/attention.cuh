// What the attention kernels share. A warpgroup owns one tile of 64 queries or keys of one head, and meets the other
// side of its example STEP rows at a time.
#pragma once

#include "kernels/cuda/common/maximum.cuh"
#include "kernels/cuda/common/runtime.cuh"
#include "kernels/cuda/common/tiles.cuh"

// Hopper has 227 KB of shared memory a block. Other builds make do with the 99 KB that every GPU from sm_80 on has.
#ifdef PORTABLE_KERNELS
constexpr bool ROOMY = false;
#else
constexpr bool ROOMY = __CUDA_ARCH_LIST__ == 900;  // a build has one target, and the host's pass sees it too
#endif

constexpr size_t MOST_SHARED_BYTES = ROOMY ? 227 << 10 : LEAST_SHARED_BYTES;

template <int HEAD>
constexpr int STEP = ROOMY ? 64 : 4096 / HEAD;

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls run(head size, heads a block) with both as Constants. Two query heads that read the same KV head share a block,
// and with it each tile of keys and values, which halves the reads from L2.
template <typename Run>
void with_block_shape(AttentionShape shape, Run run) {
    auto with_heads = [&](auto head_size) {
        if constexpr (ROOMY) {
            if (shape.heads / shape.kv_heads % 2 == 0) return run(head_size, Constant<2>());
        }
        run(head_size, Constant<1>());
    };
    switch (shape.head_size) {
        case 64: return with_heads(Constant<64>());
        case 128: return with_heads(Constant<128>());
        case 256: return with_heads(Constant<256>());
        default: fail_run("attention has no kernel for heads of %d", shape.head_size);
    }
}

// One head's columns of one example, in global memory.
template <typename T>
struct HeadRows {
    T *first;
    int stride, length;

    DEVICE T *row(int offset) const { return first + (ptrdiff_t)offset * stride; }
    template <int THREADS = WARPGROUP, typename Stored>
    DEVICE void load_async(Stored &tile, int offset) const {
        load_tile_async<THREADS>(tile, row(offset), stride, length - offset);
    }
};

// Finds a query head's part, or its KV head's, in an example's rows of each array and of its gradient.
struct Place {
    AttentionShape shape;
    int start, length, head;

    DEVICE int kv_head() const { return head / (shape.heads / shape.kv_heads); }
    template <typename T>
    DEVICE HeadRows<T> columns(T *array, int width, int first_column) const {
        return {array + (ptrdiff_t)start * width + first_column, width, length};
    }
    template <typename T>
    DEVICE HeadRows<T> queries(T *qk) const {
        return columns(qk, attention_qk_width(shape), head * shape.head_size);
    }
    template <typename T>
    DEVICE HeadRows<T> keys(T *qk) const {
        return columns(qk, attention_qk_width(shape), (shape.heads + kv_head()) * shape.head_size);
    }
    template <typename T>
    DEVICE HeadRows<T> values(T *projected) const {
        int column = attention_value_column(shape) + kv_head() * shape.head_size;
        return columns(projected, attention_projected_width(shape), column);
    }
    template <typename T>
    DEVICE HeadRows<T> gates(T *projected) const {
        return columns(projected, attention_projected_width(shape), (2 * head + 1) * shape.head_size);
    }
    template <typename T>
    DEVICE HeadRows<T> outputs(T *out) const {
        return columns(out, attention_out_width(shape), head * shape.head_size);
    }
    template <typename T>
    DEVICE T *row_values(T *heads_by_rows, int rows) const {
        return heads_by_rows + (ptrdiff_t)head * rows + start;
    }
};

// A warpgroup's tile of queries, in a grid of n_tiles * heads / HEADS blocks. Each example's last tile, which sees the
// most keys, goes first.
struct QueryTile : Place {
    int offset, n_keys;
};

template <int HEADS>
DEVICE QueryTile query_tile(const Tile *tiles, AttentionShape shape) {
    int blocks_per_tile = shape.heads / HEADS;
    Tile tile = tiles[blockIdx.x / blocks_per_tile];
    int head = blockIdx.x % blocks_per_tile * HEADS + warpgroup_index();
    int offset = (tile.example_length - 1) / TILE_ROWS * TILE_ROWS - tile.offset;
    int n_keys = min(offset + TILE_ROWS, tile.example_length);
    return {{shape, tile.example_start, tile.example_length, head}, offset, n_keys};
}

// 1 / sqrt(HEAD)
template <int HEAD>
constexpr float SCORE_SCALE = HEAD == 64    ? 0.125f
                              : HEAD == 128 ? 0.08838834764831845f
                                            : 0.0625f;

// 1 / sigmoid(gate), kept finite.
DEVICE float gate_divisor(float gate) { return fminf(1 + fast_exp2(-LOG2_E * gate), 0x1p100f); }

// Gives keys after their query a score of -inf. `lead` is the first query's position less the first key's.
template <bool ROWS_ARE_QUERIES, int N>
DEVICE void mask_later_keys(Accumulator<N> &scores, int lead) {
    if (lead >= (ROWS_ARE_QUERIES ? N : TILE_ROWS)) return;
#pragma unroll
    for (int i = 0; i < scores.SIZE; i++) {
        int key_less_query = ROWS_ARE_QUERIES ? scores.column(i) - scores.row(i) : scores.row(i) - scores.column(i);
        if (key_less_query > lead) scores[i] = -INFINITY;
    }
}

template <int N>
DEVICE void scale_rows(Accumulator<N> &x, float half0, float half1) {
#pragma unroll
    for (int i = 0; i < x.SIZE; i++) x[i] *= x.half(i) ? half1 : half0;
}

// Every copy that the block has started has landed, and every warp is done with the step before.
DEVICE void await_tiles() {
    commit_copies();
    wait_copies();
    publish_tiles();
    __syncthreads();
}

// Writes a warpgroup's result through a tile that only this warpgroup's finished products have read, and raises
// `maximum` unless it is NULL.
template <int HEAD>
DEVICE void write_result(HeadRows<bf16> destination, int offset, const Accumulator<HEAD> &result,
                         SharedTile<TILE_ROWS, HEAD> &staging, float *maximum = nullptr) {
    int barrier = 1 + warpgroup_index();
    barrier_wait(barrier, WARPGROUP);
    store_registers(staging, rounded(result));
    barrier_wait(barrier, WARPGROUP);
    Maximum largest;
    for_each_piece<WARPGROUP>(staging, destination.stride, [&](uint4 piece, int row, ptrdiff_t at) {
        if (offset + row >= destination.length) return;
        *reinterpret_cast<uint4 *>(destination.row(offset) + at) = piece;
        largest.see(piece);
    });
    __syncwarp();
    largest.raise(maximum);
}
