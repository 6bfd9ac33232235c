// What the delta rule's four kernels share. delta_rule.cu explains the symbols.
#pragma once

#include "kernels/cuda/delta_rule/delta_rule_ring.cuh"
#include "kernels/kernels.h"

namespace delta {

constexpr int HEAD = 128;
constexpr int SLICE = 64;  // of a head's columns, a warpgroup's share
constexpr int SLICES = HEAD / SLICE;
constexpr float SCALE = 0.08838834764831845f;  // s = HEAD^-0.5

using HeadTile = SharedTile<TILE_ROWS, HEAD>;
using SquareTile = SharedTile<TILE_ROWS, TILE_ROWS>;
using Square = Accumulator<TILE_ROWS>;

// ---------------------------------------------------------------------------------------------------------------
// What one kernel leaves for the next, for each (tile, value head)

// 8 x 8 in bf16: one register of each lane of a warp, which therefore stores it in one piece, with no staging.
struct alignas(128) Block {
    uint32_t pairs[32];
};

// 64 x N, in the order of a RegisterTile's pairs: for each 64 columns, for each warp, 16 blocks.
template <int N>
struct Blocks {
    Block blocks[N / 64][4][16];
};

// The blocks of a 64 x 64 matrix that are on or under its diagonal.
struct Triangle {
    Block blocks[36];
    static DEVICE int index(int block_row, int block_column) { return block_row * (block_row + 1) / 2 + block_column; }
};

struct alignas(16) Gates {
    float y[TILE_ROWS];  // as a logarithm to base 2
    float a[TILE_ROWS], r[TILE_ROWS], beta[TILE_ROWS];
    DEVICE float whole_decay() const { return a[TILE_ROWS - 1]; }
};

struct Terms {
    Triangle t, p;
    Gates gates;
};

struct State {
    Blocks<HEAD> slices[SLICES];  // S^T or Z^T. The zeros that a scan starts from are not stored.
};

struct Updates {
    Blocks<TILE_ROWS> slices[SLICES];  // U^T
};

template <int N>
DEVICE void store_blocks(Blocks<N> &out, const RegisterTile<N> &x) {
#pragma unroll
    for (int j = 0; j < N / 4; j++) out.blocks[j / 16][warp_first_row() / 16][j % 16].pairs[lane_index()] = x.pairs[j];
}

// These three start a copy that the loaders share, as load_tile_async() does.
template <int N>
DEVICE void load_async(SharedTile<64, N> &tile, const Blocks<N> &source, bool valid = true) {
    unsigned piece = threadIdx.x % LOADERS, warp = piece / 128, j = piece / 8 % 16, row = piece % 8;
    uint4 *first = tile.template at<uint4>(16 * warp + j % 2 * 8 + row, j / 2 * 8);
#pragma unroll
    for (int i = 0; i < 8 * N; i += LOADERS) {  // a warp's 128 pieces lie together on both sides
        copy_async<16>(first + i, (const uint4 *)&source + piece + i, valid);
    }
}

DEVICE void load_async(SquareTile &tile, const Triangle &source) {
    unsigned piece = threadIdx.x % LOADERS, first_i = piece / 64, j = piece / 8 % 8, row = piece % 8;
    uint4 *first = tile.at<uint4>(8 * first_i + row, 8 * j);
#pragma unroll
    for (int i = 0; i < 8; i += LOADERS / 64) {
        const Block &block = source.blocks[Triangle::index(first_i + i, j)];
        copy_async<16>(first + 64 * i, &block.pairs[4 * row], j <= first_i + i);
    }
}

DEVICE void load_async(Gates &gates, const Gates &source) {
    unsigned piece = threadIdx.x % LOADERS;
    if (piece < sizeof(Gates) / 16) copy_async<16>((float4 *)&gates + piece, (const float4 *)&source + piece, true);
}

// ---------------------------------------------------------------------------------------------------------------
// Addresses

// One tile of one value head.
struct Place {
    DeltaShape shape;
    int head;
    int tile, first_row, valid_rows;

    DEVICE size_t index() const { return (size_t)tile * shape.value_heads + head; }
    DEVICE size_t gate(int row) const { return (size_t)(first_row + row) * shape.value_heads + head; }

    // Offsets into qkv or d_qkv, and into out or d_out.
    DEVICE int qkv_stride() const { return (2 * shape.key_heads + shape.value_heads) * HEAD; }
    DEVICE size_t qkv(int column_head) const { return (size_t)first_row * qkv_stride() + column_head * HEAD; }
    DEVICE size_t q(int key_head) const { return qkv(key_head); }
    DEVICE size_t k(int key_head) const { return qkv(shape.key_heads + key_head); }
    DEVICE size_t v() const { return qkv(2 * shape.key_heads + head); }
    DEVICE int out_stride() const { return shape.value_heads * HEAD; }
    DEVICE size_t out() const { return gate(0) * HEAD; }
};

DEVICE Place place_of(Tile tile, int index, DeltaShape shape, int head) {
    return {shape, head, index, tile.example_start + tile.offset, tile.example_length - tile.offset};
}

// ---------------------------------------------------------------------------------------------------------------
// Arithmetic

// As warpgroup_index(), it is known to be the same in all lanes.
DEVICE int warp_in_block() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// The entry of `values`, one for each of a tile's rows, that belongs to the column of an accumulator's element i.
DEVICE float of_column(const float *values, int i) {
    float2 pair = *reinterpret_cast<const float2 *>(values + Square::column(i & ~1));
    return i % 2 ? pair.y : pair.x;
}

// D_ij, from y_i and y_j. The selection comes first: above the diagonal the power may overflow.
DEVICE float decay_between(int i, float y_i, int j, float y_j) { return fast_exp2(i >= j ? y_i - y_j : -INFINITY); }

template <typename Element>
DEVICE RegisterTile<TILE_ROWS> rounded_square(Element element) {
    Square x;
#pragma unroll
    for (int i = 0; i < x.SIZE; i++) x[i] = element(i);
    return rounded(x);
}

// The sum of x over this lane and those before it.
DEVICE float sum_up_to_lane(float x) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        float before = __shfl_up_sync(~0u, x, distance);
        if (lane_index() >= distance) x += before;
    }
    return x;
}

// ---------------------------------------------------------------------------------------------------------------
// The two scans

// A block takes one value head through one example: all of its slices, or one if it has one warpgroup of workers.
struct Scan {
    DeltaShape shape;
    Example example;
    int head, key_head, first_slice, steps;

    DEVICE Scan(const Example *examples, DeltaShape shape) : shape(shape) {
        unsigned index = blockIdx.x * worker_groups();
        example = examples[index / SLICES / shape.value_heads];
        head = index / SLICES % shape.value_heads, key_head = head / (shape.value_heads / shape.key_heads);
        first_slice = index % SLICES, steps = CEIL_DIV(example.length, TILE_ROWS);
    }

    DEVICE Place place(int tile) const {
        int offset = tile * TILE_ROWS;
        return {shape, head, example.first_tile + tile, example.start + offset, example.length - offset};
    }
};

struct ScanStage {
    HeadTile q, k;
    SquareTile values[SLICES];  // of V or dO
    SquareTile t, p;
    Gates gates;

    DEVICE void load(const Scan &scan, const Place &place, const bf16 *head_values, int stride, const bf16 *qkv,
                     const Terms *terms) {
        load_tile_async<LOADERS>(q, qkv + place.q(scan.key_head), place.qkv_stride(), place.valid_rows);
        load_tile_async<LOADERS>(k, qkv + place.k(scan.key_head), place.qkv_stride(), place.valid_rows);
#pragma unroll 1
        for (int slice = scan.first_slice; slice < scan.first_slice + worker_groups(); slice++) {
            load_tile_async<LOADERS>(values[slice], head_values + slice * SLICE, stride, place.valid_rows);
        }
        load_async(t, terms[place.index()].t);
        load_async(p, terms[place.index()].p);
        load_async(gates, terms[place.index()].gates);
    }
};

// An 8 x 8 block's pair of this lane, after transposing the block.
DEVICE uint32_t transposed_pair(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Writes the transpose of x. It passes through `staging`, of which no other warp may still need this one's columns.
DEVICE void store_transposed(bf16 *destination, int stride, int valid_rows, const RegisterTile<TILE_ROWS> &x,
                             SquareTile &staging) {
    __syncwarp();
#pragma unroll
    for (int j = 0; j < TILE_ROWS / 4; j++) {
        int row = j / 2 * 8 + lane_index() / 4, column = warp_first_row() + j % 2 * 8 + lane_index() % 4 * 2;
        *staging.at<uint32_t>(row, column) = transposed_pair(x.pairs[j]);
    }
    barrier_wait(ONE_WARPGROUP + threadIdx.x / WARPGROUP, WARPGROUP);
    store_tile<WARPGROUP>(destination, stride, staging, valid_rows);
}

}  // namespace delta
