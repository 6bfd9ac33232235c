// The forward scan. A block takes one value head through one example's tiles:
//     U = T (V - [a] K S)        O = s [a] Q S + P U        S' = a_C S + K^T [r] U
// Each warpgroup computes the transposes, for its slice of the value columns. Every result is then the next product's
// left operand, so the state and all that depends on it stay in registers.
#pragma once

#include "kernels/cuda/delta_rule/delta_rule_common.cuh"

namespace delta {

// `states` and `updates` are both NULL if no backward pass needs them.
static __global__ __launch_bounds__(BLOCK_THREADS,
                                    1) void forward_scan_kernel(bf16 *out, State *states, Updates *updates,
                                                                const bf16 *qkv, const Terms *terms,
                                                                const Example *examples, DeltaShape shape, int stages) {
    Scan scan(examples, shape);
    int slice = scan.first_slice + warpgroup_index();
    Ring ring(&shared_memory<ScanStage>(), stages, scan.steps, [&](ScanStage &stage, int step) {
        Place place = scan.place(step);
        stage.load(scan, place, qkv + place.v(), place.qkv_stride(), qkv, terms);
    });
    if (!ring.start()) return;

    Accumulator<HEAD> state = {};
    for (int step = 0; step < scan.steps; step++) {
        Place place = scan.place(step);
        RegisterTile<HEAD> incoming = rounded(state);
        ScanStage &stage = ring.acquire();
        const Gates &gates = stage.gates;
        SquareTile &v_tile = stage.values[slice];

        Square recalled, o, u;
        multiply(recalled, incoming, transposed(stage.k));
        multiply(o, incoming, transposed(stage.q));
        auto v = load_registers<TILE_ROWS>(transposed(v_tile));
        if (states && step > 0) store_blocks(states[place.index()].slices[slice], incoming);

        wait_products<1>(recalled);
        auto error = rounded_square([&](int i) { return v[i] - of_column(gates.a, i) * recalled[i]; });
        multiply(u, error, transposed(stage.t));
        wait_products<1>(o);
#pragma unroll
        for (int i = 0; i < o.SIZE; i++) o[i] *= SCALE * of_column(gates.a, i);
#pragma unroll
        for (int i = 0; i < state.SIZE; i++) state[i] *= gates.whole_decay();

        wait_products(u);
        auto update = rounded(u);
        auto lasting_update = rounded_square([&](int i) { return u[i] * of_column(gates.r, i); });
        multiply_add(o, update, transposed(stage.p));
        multiply_add(state, lasting_update, stage.k);
        if (updates) store_blocks(updates[place.index()].slices[slice], update);

        wait_products<1>(o);
        store_transposed(out + place.out() + slice * SLICE, place.out_stride(), place.valid_rows, rounded(o), v_tile);
        wait_products(state);
        ring.release();
    }
}

}  // namespace delta
