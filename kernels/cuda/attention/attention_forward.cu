// Flash attention's forward pass, with the output gate.
#include "kernels/cuda/attention/attention.cuh"

namespace {

template <int HEAD, int HEADS>
struct Shared {
    SharedTile<TILE_ROWS, HEAD> queries[HEADS];
    SharedTile<STEP<HEAD>, HEAD> keys[2], values[2];
};

// The softmax of a thread's two rows over the keys so far.
struct RunningSoftmax {
    float highest[2] = {-INFINITY, -INFINITY};  // times the scale, as an exponent of 2
    float sum[2] = {0, 0};                      // of this thread's columns
    float shrink[2];                            // what the last step did to the weights before it

    // Turns scores into weights. A row's first step has a key that it may see, so `highest` is finite.
    template <int N>
    DEVICE void step(Accumulator<N> &scores, float scale) {
        float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
        for (int i = 0; i < scores.SIZE; i++) top[scores.half(i)] = fmaxf(top[scores.half(i)], scores[i]);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float before = highest[half];
            highest[half] = fmaxf(before, row_max(top[half]) * scale);
            shrink[half] = fast_exp2(before - highest[half]);
            sum[half] *= shrink[half];
        }
#pragma unroll
        for (int i = 0; i < scores.SIZE; i++) {
            scores[i] = fast_exp2(scores[i] * scale - highest[scores.half(i)]);
            sum[scores.half(i)] += scores[i];
        }
    }
};

// Each step multiplies the weights of the step before by their values while it takes its own softmax, which keeps the
// tensor cores busy. So values are loaded a step later than their keys.
template <int HEAD, int HEADS>
__global__ void __launch_bounds__(HEADS *WARPGROUP)
    attention_forward_kernel(Tensor out, float *log_sums, const bf16 *qk, const bf16 *projected, AttentionShape shape,
                             const Tile *tiles, int rows) {
    constexpr int KEYS = STEP<HEAD>, THREADS = HEADS * WARPGROUP;
    static_assert(sizeof(Shared<HEAD, HEADS>) <= MOST_SHARED_BYTES);
    auto &shared = shared_memory<Shared<HEAD, HEADS>>();
    auto &queries = shared.queries[warpgroup_index()];
    QueryTile tile = query_tile<HEADS>(tiles, shape);
    HeadRows keys = tile.keys(qk), values = tile.values(projected);
    int steps = CEIL_DIV(tile.n_keys, KEYS);

    Accumulator<KEYS> scores;
    Accumulator<HEAD> result = {};
    RunningSoftmax softmax;
    auto load_for_next = [&](int step) {
        if (step + 1 < steps) keys.load_async<THREADS>(shared.keys[(step + 1) % 2], (step + 1) * KEYS);
        values.load_async<THREADS>(shared.values[step % 2], step * KEYS);
    };
    auto take_softmax = [&](int step) {
        mask_later_keys<true>(scores, tile.offset - step * KEYS);
        softmax.step(scores, SCORE_SCALE<HEAD> * LOG2_E);
    };

    tile.queries(qk).load_async(queries, tile.offset);
    keys.load_async<THREADS>(shared.keys[0], 0);
    await_tiles();
    multiply(scores, queries, transposed(shared.keys[0]));
    load_for_next(0);
    wait_products(scores);
    take_softmax(0);

    for (int step = 1; step < steps; step++) {
        wait_products(result);  // at the loop's end, ptxas would move it ahead of the softmax
        RegisterTile<KEYS> weights = rounded(scores);
        await_tiles();
        multiply(scores, queries, transposed(shared.keys[step % 2]));
        load_for_next(step);
        scale_rows(result, softmax.shrink[0], softmax.shrink[1]);
        multiply_add(result, weights, shared.values[(step - 1) % 2]);
        wait_products<1>(scores);
        take_softmax(step);
    }

    wait_products(result);
    await_tiles();
    if (shape.gated) tile.gates(projected).load_async(queries, tile.offset);
    scale_rows(result, softmax.shrink[0], softmax.shrink[1]);
    multiply_add(result, rounded(scores), shared.values[(steps - 1) % 2]);
    float sums[2] = {row_sum(softmax.sum[0]), row_sum(softmax.sum[1])};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = tile.offset + result.row_of_half(half);
        if (row < tile.length && lane_index() % 4 == 0) {
            tile.row_values(log_sums, rows)[row] = softmax.highest[half] / LOG2_E + logf(sums[half]);
        }
    }
    wait_products(result);
    scale_rows(result, 1 / sums[0], 1 / sums[1]);
    if (shape.gated) {
        await_tiles();
        RegisterTile<HEAD> gates = load_registers<HEAD>(queries);
#pragma unroll
        for (int i = 0; i < result.SIZE; i++) result[i] *= fast_reciprocal(gate_divisor(gates[i]));
    }
    write_result(tile.outputs(out.plain), tile.offset, result, queries, out.maximum);
}

}  // namespace

void attention_forward(Tensor *out, float *log_sums, const floatX *qk, const floatX *projected, AttentionShape shape,
                       const PackLayout *pack) {
    OpScope scope("attention_forward", 4 * pack->causal_pairs * attention_out_width(shape), 0);
    with_block_shape(shape, [&](auto head_size, auto heads) {
        launch(attention_forward_kernel<head_size, heads>, pack->n_tiles * shape.heads / heads, heads * WARPGROUP,
               sizeof(Shared<head_size, heads>), to_fill(out), log_sums, qk, projected, shape, pack->tiles, pack->rows);
    });
}

const char *attention_requirement(AttentionShape shape) {
    bool known = shape.head_size == 64 || shape.head_size == 128 || shape.head_size == 256;
    return known ? nullptr : "heads of 64, 128 or 256";
}
