// Flash attention's backward pass, in three kernels so that every gradient has one owner and needs no atomics. With
// P the softmax, and dO the gradient of the output before its gate:
//     dS = P * (dO V^T - row term)      dQ = dS K / sqrt(head size)      dK = dS^T Q / sqrt(head size)      dV = P^T dO
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/common/overlap.cuh"

namespace {

struct Arguments {
    Tensor d_projected;
    bf16 *d_qk, *d_out;
    float *row_terms;
    const bf16 *out, *qk, *projected;
    const float *log_sums;
    const Tile *tiles;
    AttentionShape shape;
    int rows;
};

// ---------------------------------------------------------------------------------------------------------------
// The gate. This kernel leaves dO in d_out, and the row terms dO . O, for the other two.

constexpr int GATE_THREADS = 256, HEADS_OF_GATE_BLOCK = GATE_THREADS / 8;
static_assert(ROW_MULTIPLE % HEADS_OF_GATE_BLOCK == 0);

struct alignas(16) Piece {
    uint32_t pairs[4];
};

// Turns d_out into dO, and returns these elements' part of the row term. Where one key takes nearly all the weight, dS
// is a difference that cancels, but only if the row term is made from the same rounded dO as dO V^T.
DEVICE float piece_backward(Piece &d_out, Piece &d_gate, Piece out, Piece gate) {
    float term = 0;
#pragma unroll
    for (int j = 0; j < 4; j++) {
        float d0 = pair_first(d_out.pairs[j]), d1 = pair_second(d_out.pairs[j]);
        float out0 = pair_first(out.pairs[j]), out1 = pair_second(out.pairs[j]);
        float divisor0 = gate_divisor(pair_first(gate.pairs[j])), divisor1 = gate_divisor(pair_second(gate.pairs[j]));
        float sigmoid0 = fast_reciprocal(divisor0), sigmoid1 = fast_reciprocal(divisor1);
        d_gate.pairs[j] = pack_pair(d0 * out0 * (1 - sigmoid0), d1 * out1 * (1 - sigmoid1));
        d_out.pairs[j] = pack_pair(d0 * sigmoid0, d1 * sigmoid1);
        term += pair_first(d_out.pairs[j]) * (out0 * divisor0) + pair_second(d_out.pairs[j]) * (out1 * divisor1);
    }
    return term;
}

// Eight threads share a head of a row. They start all their loads before the first store, which the compiler could not
// move. Without a gate, a gate of 0 scales by a half and back, which gives the row term exactly.
template <int HEAD>
__global__ void __launch_bounds__(GATE_THREADS) attention_gate_gradient_kernel(Arguments a) {
    constexpr int PANELS = HEAD / 64;
    const unsigned row_and_head = blockIdx.x * HEADS_OF_GATE_BLOCK + threadIdx.x / 8,
                   first_column = threadIdx.x % 8 * 8;
    const Place place = {a.shape, (int)(row_and_head / a.shape.heads), 1, (int)(row_and_head % a.shape.heads)};
    auto piece = [&](auto row, int panel) { return (Piece *)(row.first + first_column + 64 * panel); };

    Piece d_outs[PANELS], outs[PANELS], gates[PANELS] = {};
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
        d_outs[panel] = *piece(place.outputs(a.d_out), panel), outs[panel] = *piece(place.outputs(a.out), panel);
        if (a.shape.gated) gates[panel] = *piece(place.gates(a.projected), panel);
    }
    Maximum largest;
    float term = 0;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++) {
        Piece d_gate;
        term += piece_backward(d_outs[panel], d_gate, outs[panel], gates[panel]);
        if (!a.shape.gated) continue;
        *piece(place.outputs(a.d_out), panel) = d_outs[panel];
        *piece(place.gates(a.d_projected.plain), panel) = d_gate;
        for (uint32_t pair : d_gate.pairs) largest.see(pair);
    }
    term = row_sum(term);
    term += __shfl_xor_sync(~0u, term, 4);
    if (first_column == 0) *place.row_values(a.row_terms, a.rows) = term;
    if (a.shape.gated) largest.raise_as_block(a.d_projected.maximum);
}

// ---------------------------------------------------------------------------------------------------------------
// The queries

// Warpgroups hide each other's waits. One of Hopper's SMs has room for four, if heads of 128 take 32 keys a step.
template <int HEAD>
constexpr int KEYS_A_STEP = HEAD == 128 ? 32 : STEP<HEAD>;
template <int HEAD, int HEADS>
constexpr int BLOCKS_PER_SM = (HEAD <= 128 && ROOMY) ? 4 / HEADS : 1;

template <int HEAD, int HEADS>
struct QueryShared {
    SharedTile<TILE_ROWS, HEAD> queries[HEADS], d_out[HEADS];
    SharedTile<KEYS_A_STEP<HEAD>, HEAD> keys[2], values;  // there is no room for a second tile of values
};

template <int HEAD, int HEADS>
__global__ void __launch_bounds__(HEADS *WARPGROUP, (BLOCKS_PER_SM<HEAD, HEADS>))
    attention_query_gradient_kernel(Arguments a) {
    constexpr int KEYS = KEYS_A_STEP<HEAD>, THREADS = HEADS * WARPGROUP;
    static_assert(sizeof(QueryShared<HEAD, HEADS>) <= MOST_SHARED_BYTES);
    auto &shared = shared_memory<QueryShared<HEAD, HEADS>>();
    int warpgroup = warpgroup_index();
    auto &queries = shared.queries[warpgroup], &d_out = shared.d_out[warpgroup];
    QueryTile tile = query_tile<HEADS>(a.tiles, a.shape);
    HeadRows keys = tile.keys(a.qk), values = tile.values(a.projected);
    int steps = CEIL_DIV(tile.n_keys, KEYS);

    float log_sums[2], row_terms[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = tile.offset + Accumulator<KEYS>::row_of_half(half);
        log_sums[half] = row < tile.length ? tile.row_values(a.log_sums, a.rows)[row] * LOG2_E : 0;
        row_terms[half] = row < tile.length ? tile.row_values(a.row_terms, a.rows)[row] : 0;
    }
    tile.queries(a.qk).load_async(queries, tile.offset);
    tile.outputs(a.d_out).load_async(d_out, tile.offset);
    keys.load_async<THREADS>(shared.keys[0], 0);
    values.load_async<THREADS>(shared.values, 0);

    Accumulator<HEAD> d_queries = {};
    for (int step = 0; step < steps; step++) {
        Accumulator<KEYS> weights, d_weights;
        bool more = step + 1 < steps;
        await_tiles();
        multiply(d_weights, d_out, transposed(shared.values));
        if (more) keys.load_async<THREADS>(shared.keys[(step + 1) % 2], (step + 1) * KEYS);
        multiply(weights, queries, transposed(shared.keys[step % 2]));
        wait_products<1>(d_weights);
        __syncthreads();
        if (more) values.load_async<THREADS>(shared.values, (step + 1) * KEYS);
        wait_products(weights);
        mask_later_keys<true>(weights, tile.offset - step * KEYS);
#pragma unroll
        for (int i = 0; i < weights.SIZE; i++) {
            float weight = fast_exp2(weights[i] * (SCORE_SCALE<HEAD> * LOG2_E) - log_sums[weights.half(i)]);
            d_weights[i] = weight * (d_weights[i] - row_terms[weights.half(i)]);
        }
        multiply_add(d_queries, rounded(d_weights), shared.keys[step % 2]);
        wait_products(d_queries);
    }
    scale_rows(d_queries, SCORE_SCALE<HEAD>, SCORE_SCALE<HEAD>);
    write_result(tile.queries(a.d_qk), tile.offset, d_queries, queries);
    end_after_last_kernel();
}

// ---------------------------------------------------------------------------------------------------------------
// The keys and values. A block owns 64 of them, and visits their later queries in every head of the group. Its two
// warpgroups do the same products on opposite operands:
//     side 0:  K Q^T, and from it P^T;    dV += P^T dO
//     side 1:  V dO^T, and with P^T, dS^T;    dK += dS^T Q

template <int HEAD>
struct KeyShared {
    SharedTile<TILE_ROWS, HEAD> own[2];          // [side]: K, V
    SharedTile<STEP<HEAD>, HEAD> visited[2][2];  // [stage][side]: Q, dO
    float query_values[2][2][STEP<HEAD>];        // [stage][side]: log_sums, row terms
    uint4 weights[STEP<HEAD> / 16][WARPGROUP];   // P^T, from each thread of side 0 to the same one of side 1
};

template <int HEAD>
__global__ void __launch_bounds__(2 * WARPGROUP) attention_key_gradient_kernel(Arguments a) {
    constexpr int QUERIES = STEP<HEAD>, WEIGHTS_READY = 3;  // a barrier
    static_assert(sizeof(KeyShared<HEAD>) <= MOST_SHARED_BYTES);
    let_next_kernel_start();
    auto &shared = shared_memory<KeyShared<HEAD>>();
    int side = warpgroup_index(), thread = threadIdx.x % WARPGROUP, group = a.shape.heads / a.shape.kv_heads;
    Tile tile = a.tiles[blockIdx.x / a.shape.kv_heads];
    Place place = {a.shape, tile.example_start, tile.example_length, (int)blockIdx.x % a.shape.kv_heads * group};
    HeadRows visited = side ? place.outputs<const bf16>(a.d_out) : place.queries(a.qk);
    const float *query_values = place.row_values(side ? a.row_terms : a.log_sums, a.rows);

    // The last queries come first, so that an example's blocks read the same tiles at about the same time.
    struct Visit {
        int offset, head, stage;
    };
    auto load = [&](Visit visit) {
        if (visit.offset < tile.offset) return;
        int valid_rows = place.length - visit.offset;
        load_tile_async<WARPGROUP>(shared.visited[visit.stage][side], visited.row(visit.offset) + visit.head * HEAD,
                                   visited.stride, valid_rows);
        if (thread < QUERIES) {
            copy_async<4>(&shared.query_values[visit.stage][side][thread],
                          query_values + visit.head * a.rows + visit.offset + thread, thread < valid_rows);
        }
    };
    Visit next = {(place.length - 1) / QUERIES * QUERIES, 0, 0};
    (side ? place.values(a.projected) : place.keys(a.qk)).load_async(shared.own[side], tile.offset);
    load(next);

    Accumulator<HEAD> gradient = {};
    while (next.offset >= tile.offset) {
        Visit now = next;
        next = now.head + 1 < group ? Visit{now.offset, now.head + 1, 1 - now.stage}
                                    : Visit{now.offset - QUERIES, 0, 1 - now.stage};
        Accumulator<QUERIES> x;
        RegisterTile<QUERIES> weights;
        await_tiles();
        if (side == 1) load(next);  // so side 0, whose weights it will wait for, has the tensor cores first
        multiply(x, shared.own[side], transposed(shared.visited[now.stage][side]));
        if (side == 0) load(next);
        const float *of_query = shared.query_values[now.stage][side];
        wait_products(x);
        if (side == 0) {
            mask_later_keys<false>(x, now.offset - tile.offset);
#pragma unroll
            for (int i = 0; i < x.SIZE; i++) {
                x[i] = fast_exp2(x[i] * (SCORE_SCALE<HEAD> * LOG2_E) - of_query[x.column(i)] * LOG2_E);
            }
            weights = rounded(x);
#pragma unroll
            for (int j = 0; j < QUERIES / 16; j++) {
                const uint32_t *w = weights.pairs + 4 * j;
                shared.weights[j][thread] = {w[0], w[1], w[2], w[3]};
            }
            barrier_wait(WEIGHTS_READY, 2 * WARPGROUP);  // side 1 has less to do, and is there already
        } else {
#pragma unroll
            for (int i = 0; i < x.SIZE; i++) x[i] -= of_query[x.column(i)];
            barrier_wait(WEIGHTS_READY, 2 * WARPGROUP);
#pragma unroll
            for (int j = 0; j < QUERIES / 16; j++) {
                uint4 w = shared.weights[j][thread];
                memcpy(weights.pairs + 4 * j, &w, sizeof w);
            }
#pragma unroll
            for (int i = 0; i < x.SIZE; i++) x[i] *= weights[i];
            weights = rounded(x);
        }
        multiply_add(gradient, weights, shared.visited[now.stage][1 - side]);
        wait_products(gradient);
    }
    if (side) scale_rows(gradient, SCORE_SCALE<HEAD>, SCORE_SCALE<HEAD>);
    write_result(side ? place.keys(a.d_qk) : place.values(a.d_projected.plain), tile.offset, gradient, shared.own[side],
                 side ? nullptr : a.d_projected.maximum);
}

}  // namespace

void attention_backward(floatX *d_qk, Tensor *d_projected, floatX *d_out, float *scratch, const floatX *out,
                        const float *log_sums, const floatX *qk, const floatX *projected, AttentionShape shape,
                        const PackLayout *pack) {
    OpScope scope("attention_backward", 10 * pack->causal_pairs * attention_out_width(shape), 0);
    Arguments arguments = {to_fill(d_projected), d_qk,  d_out,     scratch, out, qk, projected, log_sums,
                           pack->tiles,          shape, pack->rows};
    with_block_shape(shape, [&](auto head_size, auto heads) {
        launch(attention_gate_gradient_kernel<head_size>, pack->rows / HEADS_OF_GATE_BLOCK * shape.heads, GATE_THREADS,
               0, arguments);
        launch(attention_key_gradient_kernel<head_size>, pack->n_tiles * shape.kv_heads, 2 * WARPGROUP,
               sizeof(KeyShared<head_size>), arguments);
        // The keys' blocks are few and of uneven length. The queries' short ones fill the SMs that finish early.
        launch_beside_last(attention_query_gradient_kernel<head_size, heads>, pack->n_tiles * shape.heads / heads,
                           heads * WARPGROUP, sizeof(QueryShared<head_size, heads>), arguments);
    });
}
