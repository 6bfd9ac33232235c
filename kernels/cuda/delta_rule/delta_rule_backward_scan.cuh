// The backward scan. A block takes one value head through one example's tiles, last first:
//     dU = P^T dO + [r] K Z        dV = T^T dU        Z before this tile = a_C Z + s Q^T [a] dO - K^T [a] dV
// As in the forward scan, each warpgroup keeps the transposes of its slice in registers.
#pragma once

#include "kernels/cuda/delta_rule/delta_rule_common.cuh"

namespace delta {

// Writes the v columns of d_qkv, and each tile's Z.
static __global__ __launch_bounds__(BLOCK_THREADS, 1) void backward_scan_kernel(bf16 *d_qkv, State *d_states,
                                                                                const bf16 *d_out, const bf16 *qkv,
                                                                                const Terms *terms,
                                                                                const Example *examples,
                                                                                DeltaShape shape, int stages) {
    Scan scan(examples, shape);
    int slice = scan.first_slice + warpgroup_index();
    Ring ring(&shared_memory<ScanStage>(), stages, scan.steps, [&](ScanStage &stage, int step) {
        Place place = scan.place(scan.steps - 1 - step);
        stage.load(scan, place, d_out + place.out(), place.out_stride(), qkv, terms);
    });
    if (!ring.start()) return;

    Accumulator<HEAD> d_state = {};
    for (int step = 0; step < scan.steps; step++) {
        Place place = scan.place(scan.steps - 1 - step);
        RegisterTile<HEAD> outgoing = rounded(d_state);
        ScanStage &stage = ring.acquire();
        const Gates &gates = stage.gates;
        SquareTile &d_o_tile = stage.values[slice];

        Square through_state, through_out, d_v;
        auto d_o = load_registers<TILE_ROWS>(transposed(d_o_tile));
        multiply(through_state, outgoing, transposed(stage.k));
        multiply(through_out, d_o, stage.p);
        if (step > 0) store_blocks(d_states[place.index()].slices[slice], outgoing);

        wait_products(through_state, through_out);
        auto d_u = rounded_square([&](int i) { return through_out[i] + of_column(gates.r, i) * through_state[i]; });
        multiply(d_v, d_u, stage.t);
#pragma unroll
        for (int i = 0; i < d_state.SIZE; i++) d_state[i] *= gates.whole_decay();
        auto d_read = rounded_square([&](int i) { return SCALE * of_column(gates.a, i) * d_o[i]; });
        multiply_add(d_state, d_read, stage.q);

        wait_products<1>(d_v);
        auto d_recalled = rounded_square([&](int i) { return -of_column(gates.a, i) * d_v[i]; });
        multiply_add(d_state, d_recalled, stage.k);
        store_transposed(d_qkv + place.v() + slice * SLICE, place.qkv_stride(), place.valid_rows, rounded(d_v),
                         d_o_tile);
        wait_products(d_state);
        ring.release();
    }
}

}  // namespace delta
