// What the delta rule's four kernels share. delta_rule.cu explains the symbols.
#pragma once

#include "kernels/cuda/tiles.cuh"
#include "kernels/kernels.h"

namespace delta {

constexpr int HEAD = 128;
constexpr int SLICE = 64;  // of a head's columns, a warpgroup's share
constexpr int SLICES = HEAD / SLICE;
constexpr int THREADS = SLICES * WARPGROUP;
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

// A RegisterTile<N>.
template <int N>
struct Blocks {
    Block blocks[4][N / 4];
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
    for (int j = 0; j < N / 4; j++) out.blocks[warp_first_row() / 16][j].pairs[lane_index()] = x.pairs[j];
}

// These three start a copy that the whole block shares, as load_tile_async() does.
template <int N>
DEVICE void load_async(SharedTile<64, N> &tile, const Blocks<N> &source, bool valid = true) {
#pragma unroll
    for (int first = 0; first < N; first += THREADS / 8) {
        unsigned block = first + threadIdx.x / 8, row = threadIdx.x % 8, warp = block / (N / 4), j = block % (N / 4);
        copy_async<16>(tile.at(16 * warp + j % 2 * 8 + row, j / 2 * 8), &source.blocks[warp][j].pairs[4 * row], valid);
    }
}

DEVICE void load_async(SquareTile &tile, const Triangle &source) {
#pragma unroll
    for (int first = 0; first < TILE_ROWS; first += THREADS / 8) {
        unsigned i = first / 8 + threadIdx.x / 64, j = threadIdx.x / 8 % 8, row = threadIdx.x % 8;
        copy_async<16>(tile.at(8 * i + row, 8 * j), &source.blocks[Triangle::index(i, j)].pairs[4 * row], j <= i);
    }
}

DEVICE void load_async(Gates &gates, const Gates &source) {
    if (threadIdx.x >= sizeof(Gates) / 16) return;
    copy_async<16>((float4 *)&gates + threadIdx.x, (const float4 *)&source + threadIdx.x, true);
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

DEVICE Place place_in(Example example, int step, DeltaShape shape, int head) {
    int offset = step * TILE_ROWS;
    return {shape, head, example.first_tile + step, example.start + offset, example.length - offset};
}

DEVICE Place place_of(Tile tile, int index, DeltaShape shape, int head) {
    return {shape, head, index, tile.example_start + tile.offset, tile.example_length - tile.offset};
}

// ---------------------------------------------------------------------------------------------------------------
// Arithmetic

// The entry of `values`, one for each of a tile's rows, that belongs to the column of an accumulator's element i.
DEVICE float of_column(const float *values, int i) {
    float2 pair = *reinterpret_cast<const float2 *>(values + Square::column(i & ~1));
    return i % 2 ? pair.y : pair.x;
}

// D at an accumulator's element i. The selection comes first: above the diagonal the power may overflow.
DEVICE float decay_between(const Gates &gates, int i) {
    float exponent = gates.y[Square::row(i)] - of_column(gates.y, i);
    return fast_exp2(Square::row(i) >= Square::column(i) ? exponent : -INFINITY);
}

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
// Loading ahead

constexpr int MAX_STAGES = 3;

// Shared memory for `count` steps, of which all but one are being filled by load(stage, step).
template <typename Stage, typename Load>
struct Ring {
    Stage *stages;
    int count, steps;
    Load load;
    int loaded = 0, load_slot = 0, slot = 0;

    DEVICE Ring(Stage *stages, int count, int steps, Load load)
        : stages(stages), count(count), steps(steps), load(load) {
#pragma unroll 1
        for (int i = 1; i < count; i++) load_one();
    }

    // The whole block is done with the last stage, and waits for the next.
    DEVICE Stage &next() {
        if (count == 1) {
            __syncthreads();
            load_one();
        }
        count == MAX_STAGES ? wait_copies<MAX_STAGES - 2>() : wait_copies();
        publish_tiles();
        __syncthreads();
        Stage &stage = stages[slot];
        slot = after(slot);
        return stage;
    }

    // Once after each next(), best while products run.
    DEVICE void refill() {
        if (count > 1) load_one();
    }

   private:
    DEVICE int after(int i) const { return i + 1 == count ? 0 : i + 1; }
    DEVICE void load_one() {
        if (loaded < steps) load(stages[load_slot], loaded++);
        load_slot = after(load_slot);
        commit_copies();
    }
};

// ---------------------------------------------------------------------------------------------------------------
// The two scans

struct ScanStage {
    HeadTile q, k, values;  // V or dO
    SquareTile t, p;
    Gates gates;

    DEVICE void load(const Place &place, int key_head, const bf16 *qkv, const Terms *terms) {
        load_tile_async<THREADS>(q, qkv + place.q(key_head), place.qkv_stride(), place.valid_rows);
        load_tile_async<THREADS>(k, qkv + place.k(key_head), place.qkv_stride(), place.valid_rows);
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
template <typename Staging>
DEVICE void store_transposed(bf16 *destination, int stride, int valid_rows, const RegisterTile<TILE_ROWS> &x,
                             Staging &staging) {
#pragma unroll
    for (int j = 0; j < TILE_ROWS / 4; j++) {
        int row = j / 2 * 8 + lane_index() / 4, column = warp_first_row() + j % 2 * 8 + lane_index() % 4 * 2;
        *staging.template at<uint32_t>(row, column) = transposed_pair(x.pairs[j]);
    }
    barrier_wait(1 + warpgroup_index(), WARPGROUP);
    store_tile<WARPGROUP>(destination, stride, staging, valid_rows);
}

}  // namespace delta
