// The terms of a tile that need no state: y, a, r, T and P. One warpgroup takes a (key head, tile), so that the key
// head's value heads share G and H.
//
// W = (I + L)^-1 with L = strict([beta] G) is found by substitution on blocks of 16 x 16, each warp its own row i of
// them:
//     W_ii in fp32;   W_ij = -(sum over j < k <= i of W_ik L_kj) W_jj, from right to left, with fp16 operands.
// fp16 has three more bits than bf16, and range enough: keys of norm 1 keep every entry of L and W within [-1, 1].
#pragma once

#include "kernels/cuda/delta_rule/delta_rule_common.cuh"

namespace delta {

using Fp16Square = uint32_t[TILE_ROWS][TILE_ROWS / 2 + 4];  // in pairs, padded against bank conflicts

struct TermsShared {
    HeadTile q, k;
    alignas(16) Fp16Square blocks;          // -L under the diagonal, W on it
    alignas(16) float diagonal[4][16][16];  // -L
    // A Gates for each value head follows.
};

DEVICE uint32_t pack_fp16_pair(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE void pack_fp16_block(uint32_t *pairs, const float *x) {
#pragma unroll
    for (int j = 0; j < 4; j++) pairs[j] = pack_fp16_pair(x[2 * j], x[2 * j + 1]);
}

// One warp: d (16, 16) += a times the block (i, j) of `tile`, both in fp16.
DEVICE void add_block_product(float *d, const uint32_t *a, const Fp16Square &tile, int i, int j) {
    uint32_t b[4];
    load_matrices<true>(b, &tile[16 * i + lane_index() % 16][8 * j + lane_index() / 16 * 4]);
#pragma unroll
    for (int n = 0; n < 2; n++, d += 4) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * n]), "r"(b[2 * n + 1]));
    }
}

// One warp, two rows a lane. Rows past the example's end get g = 0 and beta = 0, so they leave the state alone.
DEVICE void compute_gates(Gates &gates, Gates &global_gates, const float *beta, const float *g, const Place &place) {
    float logs[2], betas[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = 32 * half + lane_index();
        logs[half] = row < place.valid_rows ? g[place.gate(row)] * LOG2_E : 0;
        betas[half] = row < place.valid_rows ? beta[place.gate(row)] : 0;
    }
    float y[2] = {sum_up_to_lane(logs[0]), sum_up_to_lane(logs[1])};
    y[1] += __shfl_sync(~0u, y[0], 31);
    float last = __shfl_sync(~0u, y[1], 31);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = 32 * half + lane_index();
        gates.y[row] = global_gates.y[row] = y[half];
        gates.beta[row] = global_gates.beta[row] = betas[half];
        global_gates.a[row] = fast_exp2(y[half]);
        global_gates.r[row] = fast_exp2(last - y[half]);
    }
}

// Calls body(warp) with a constant, so that each warp runs code for just its own blocks.
template <typename Body>
DEVICE void for_this_warp(Body body) {
    switch (warp_in_block()) {
        case 0: body(0); break;
        case 1: body(1); break;
        case 2: body(2); break;
        default: body(3);
    }
}

DEVICE int row_in_block(int i) { return lane_index() / 4 + 8 * Square::half(i); }

// This warp's row of blocks of -L.
DEVICE void store_lower(TermsShared &shared, const Square &gram, const Gates &gates, int warp) {
    float beta[2] = {gates.beta[16 * warp + row_in_block(0)], gates.beta[16 * warp + row_in_block(2)]};
#pragma unroll
    for (int i = 0; i < gram.SIZE; i += 2) {
        int row = row_in_block(i), column = Square::column(i);
        float2 pair = {-beta[gram.half(i)] * gram[i], -beta[gram.half(i)] * gram[i + 1]};
        if (i / 8 < warp) shared.blocks[16 * warp + row][column / 2] = pack_fp16_pair(pair.x, pair.y);
        if (i / 8 == warp) *reinterpret_cast<float2 *>(&shared.diagonal[warp][row][column % 16]) = pair;
    }
}

DEVICE void invert_diagonal(TermsShared &shared, int warp) {
    __syncwarp();
    if (lane_index() >= 16) return;
    float w[16] = {};  // one row of W_ii
#pragma unroll
    for (int k = 15; k >= 0; k--) {
        if (k == lane_index()) w[k] = 1;
#pragma unroll
        for (int j = 0; j < k; j++) w[j] += w[k] * shared.diagonal[warp][k][j];
    }
    uint32_t *row = &shared.blocks[16 * warp + lane_index()][8 * warp];
    pack_fp16_block(row, w);
    pack_fp16_block(row + 4, w + 8);
}

// Block (warp, j) of T and P, from that of W.
DEVICE void store_terms(Terms &terms, const float *w, const Square &scores, const Gates &gates, int warp, int j) {
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
        int i = 8 * j + e, block_row = 2 * warp + Square::half(i), block_column = i / 4;
        if (block_column > block_row) continue;
        int row = 16 * warp + row_in_block(i);
        float first = decay_between(row, gates.y[row], Square::column(i), of_column(gates.y, i));
        float second = decay_between(row, gates.y[row], Square::column(i + 1), of_column(gates.y, i + 1));
        int block = Triangle::index(block_row, block_column);
        terms.t.blocks[block].pairs[lane_index()] =
            pack_pair(w[e] * first * of_column(gates.beta, i), w[e + 1] * second * of_column(gates.beta, i + 1));
        terms.p.blocks[block].pairs[lane_index()] =
            pack_pair(SCALE * scores[i] * first, SCALE * scores[i + 1] * second);
    }
}

DEVICE void finish_row(Terms &terms, const Fp16Square &blocks, const Square &scores, const Gates &gates, int warp) {
    uint32_t row[4][4];  // W's blocks
#pragma unroll
    for (int j = 3; j >= 0; j--) {
        if (j > warp) continue;
        float sum[8], w[8] = {};
#pragma unroll
        for (int e = 0; e < 8; e++) sum[e] = j == warp && row_in_block(e) == Square::column(e);
#pragma unroll
        for (int k = 3; k > j; k--) {
            if (k <= warp) add_block_product(sum, row[k], blocks, k, j);
        }
        pack_fp16_block(row[j], sum);
        add_block_product(w, row[j], blocks, j, j);
        pack_fp16_block(row[j], w);
        store_terms(terms, w, scores, gates, warp, j);
    }
}

static __global__ __launch_bounds__(WARPGROUP, 4) void terms_kernel(Terms *terms, const bf16 *qkv, const float *beta,
                                                                    const float *g, const Tile *tiles,
                                                                    DeltaShape shape) {
    TermsShared &shared = shared_memory<TermsShared>();
    Gates *gates = reinterpret_cast<Gates *>(&shared + 1);
    int key_head = blockIdx.x % shape.key_heads, tile = blockIdx.x / shape.key_heads;
    int group = shape.value_heads / shape.key_heads, warp = warp_in_block();
    Place place = place_of(tiles[tile], tile, shape, key_head * group);

    load_tile_async<WARPGROUP>(shared.q, qkv + place.q(key_head), place.qkv_stride(), place.valid_rows);
    load_tile_async<WARPGROUP>(shared.k, qkv + place.k(key_head), place.qkv_stride(), place.valid_rows);
    commit_copies();
    for (int member = warp; member < group; member += 4) {
        place.head = key_head * group + member;
        compute_gates(gates[member], terms[place.index()].gates, beta, g, place);
    }
    wait_copies();
    publish_tiles();
    __syncthreads();

    Square gram, scores;  // G and H
    multiply(gram, shared.k, transposed(shared.k));
    multiply(scores, shared.q, transposed(shared.k));
    wait_products(gram, scores);
    for (int member = 0; member < group; member++) {
        place.head = key_head * group + member;
        if (member > 0) __syncthreads();
        for_this_warp([&](int w) { store_lower(shared, gram, gates[member], w); });
        invert_diagonal(shared, warp);
        __syncthreads();
        for_this_warp([&](int w) { finish_row(terms[place.index()], shared.blocks, scores, gates[member], w); });
    }
}

}  // namespace delta
