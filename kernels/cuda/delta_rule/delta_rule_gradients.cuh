// The gradients that no other tile waits for. A block takes a (key head, tile), and sums over the key head's value
// heads:
//     Qs = s [a] dO S^T           Ke = -[a] dV S^T             Kw = [r] U Z^T
//     E  = s (dO U^T) * D         F  = -strict(dV U^T) * D
//     dQ = Qs + E K               dK = Ke + Kw + E^T Q + (F + F^T) K
// For each value head, with M = strict(E * H) + F * G and c_i = sum_j (M_ij - M_ji) + Q_i . Qs_i + K_i . Ke_i:
//     dg_t = sum_{i >= t} c_i + sum_{i < t} K_i . Kw_i + a_C <S, Z>         db_i = (1 - beta_i) dV_i . U_i / beta_i
// The first five products sum over the value columns, which arrive a slice at a time. Each warpgroup owns a slice of
// dQ and dK; the first also has E and H, the second F and G. E and F are summed over the heads before they meet Q and
// K.
#pragma once

#include <float.h>

#include "kernels/cuda/delta_rule/delta_rule_common.cuh"

namespace delta {

struct GradientStage {
    SharedTile<SLICE, HEAD> state, d_state;  // S^T, Z^T
    SquareTile d_o, d_v, updates;            // dO, dV, U^T
    Gates gates;
};

// One head's db, and the parts of its dg from each warpgroup or warp. The warp that adds those up reads nothing
// else: compute-sanitizer's racecheck wants a barrier between any read of a stage and that stage's release().
struct GateSums {
    float from_row[SLICES][TILE_ROWS];       // c, but for M's columns
    float after_row[SLICES][TILE_ROWS];      // K . Kw
    float columns[WORKERS / 32][TILE_ROWS];  // of M
    float states[WORKERS / 32];              // <S, Z>
    float d_b[TILE_ROWS];
    float whole_decay;
};

struct GradientShared {
    HeadTile q, k;
    GateSums sums[2];  // for even and odd heads
    // The stages follow.
};

// A thread's own parts of GateSums.
struct ThreadSums {
    float from_row[2], after_row[2], diagonal[2], states;
};

// sum += [factors] x, and dots += the dot products of that term's rows with those of `with`.
template <typename With>
DEVICE void add_term(Square &sum, float *dots, const Square &x, const float *factors, float scale, With &with) {
    auto other = load_registers<SLICE>(with);
    float factor[2] = {scale * factors[Square::row_of_half(0)], scale * factors[Square::row_of_half(1)]}, dot[2] = {};
#pragma unroll
    for (int i = 0; i < x.SIZE; i++) {
        sum[i] += factor[x.half(i)] * x[i];
        dot[x.half(i)] += other[i] * x[i];
    }
    dots[0] += factor[0] * dot[0];
    dots[1] += factor[1] * dot[1];
}

DEVICE float dot_of_states(GradientStage &stage) {
    float sum = 0;
    auto add = [&](uint32_t s, uint32_t z) {
        sum += pair_first(s) * pair_first(z), sum += pair_second(s) * pair_second(z);
    };
#pragma unroll
    for (int first = 0; first < SLICE * HEAD / 8; first += WORKERS) {  // the two tiles are laid out alike
        uint4 s = ((uint4 *)&stage.state)[first + threadIdx.x], z = ((uint4 *)&stage.d_state)[first + threadIdx.x];
        add(s.x, z.x), add(s.y, z.y), add(s.z, z.z), add(s.w, z.w);
    }
    return sum;
}

// x holds a thread's 16 columns of an accumulator. Writes their sums over the warp. Each round halves what a lane
// keeps.
DEVICE void store_column_sums(float *out, float *x) {
#pragma unroll
    for (int kept = 8; kept >= 2; kept /= 2) {
        bool upper = lane_index() & 2 * kept;
#pragma unroll
        for (int j = 0; j < 8; j++) {
            if (j >= kept) continue;
            x[j] = (upper ? x[kept + j] : x[j]) + __shfl_xor_sync(~0u, upper ? x[j] : x[kept + j], 2 * kept);
        }
    }
    out[2 * lane_index()] = x[0];
    out[2 * lane_index() + 1] = x[1];
}

// Turns dO U^T or dV U^T into strict(E) or F, and adds E or F to `mixing`.
DEVICE void weigh_pairs(Square &pairs, Square &mixing, ThreadSums &own, const Gates &gates, int slice) {
    float y[2] = {gates.y[Square::row_of_half(0)], gates.y[Square::row_of_half(1)]};
    int first_distance = Square::row(0) - Square::column(0);
#pragma unroll
    for (int i = 0; i < pairs.SIZE; i++) {
        int half = pairs.half(i), offset = i / 4 * 8 + i % 2 - 8 * half;  // row - column = first_distance - offset
        bool on_diagonal = first_distance == offset;
        if (on_diagonal) own.diagonal[half] = pairs[i];
        float decay = decay_between(first_distance, y[half], offset, of_column(gates.y, i));
        float term = (slice == 0 ? SCALE : -1) * pairs[i] * decay;
        pairs[i] = on_diagonal ? 0 : term;
        mixing[i] += slice == 0 ? term : pairs[i];
    }
}

// From strict(E) and H, or F and G: leaves this warp's GateSums.
DEVICE void store_sums(GateSums &sums, ThreadSums own, const Square &pairs, const Square &gram, const Gates &gates,
                       int slice) {
    float columns[16] = {};
#pragma unroll
    for (int i = 0; i < pairs.SIZE; i++) {
        float m = pairs[i] * gram[i];  // rows and columns must sum the same values, which largely cancel
        own.from_row[pairs.half(i)] += m;
        columns[i / 4 * 2 + i % 2] += m;
    }
    store_column_sums(sums.columns[threadIdx.x / 32], columns);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float from_row = row_sum(own.from_row[half]), after_row = row_sum(own.after_row[half]);
        float diagonal = row_sum(own.diagonal[half]);
        if (lane_index() % 4 != 0) continue;
        if (slice == 1) {  // `diagonal` is dV . U
            const float beta = gates.beta[Square::row_of_half(half)];
            sums.d_b[Square::row_of_half(half)] = beta >= FLT_MIN ? (1 - beta) * diagonal * fast_reciprocal(beta) : 0;
        }
        sums.from_row[slice][Square::row_of_half(half)] = from_row;
        sums.after_row[slice][Square::row_of_half(half)] = after_row;
    }
    float states = sum_up_to_lane(own.states);
    if (lane_index() == 31) sums.states[threadIdx.x / 32] = states;
    if (threadIdx.x == 0) sums.whole_decay = gates.whole_decay();
}

// One warp, two rows a lane.
DEVICE void store_gate_gradients(float *d_b, float *d_g, const GateSums &sums, const Place &place) {
    float later[2], earlier[2], states = 0;
#pragma unroll
    for (float part : sums.states) states += part;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = 32 * half + lane_index(), mirrored = TILE_ROWS - 1 - row;
        float c = sums.from_row[0][mirrored] + sums.from_row[1][mirrored];
#pragma unroll
        for (const float *part : sums.columns) c -= part[mirrored];
        later[half] = sum_up_to_lane(c);
        earlier[half] = sum_up_to_lane(row > 0 ? sums.after_row[0][row - 1] + sums.after_row[1][row - 1] : 0);
    }
    later[1] += __shfl_sync(~0u, later[0], 31);
    earlier[1] += __shfl_sync(~0u, earlier[0], 31);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = 32 * half + lane_index();
        float from_here = __shfl_sync(~0u, later[1 - half], 31 - lane_index());
        float g_gradient = from_here + earlier[half] + sums.whole_decay * states;
        if (row < place.valid_rows) d_g[place.gate(row)] = g_gradient, d_b[place.gate(row)] = sums.d_b[row];
    }
}

// Reads the v columns of d_qkv and writes the others.
static __global__ __launch_bounds__(BLOCK_THREADS,
                                    1) void gradients_kernel(bf16 *d_qkv, float *d_b, float *d_g, const bf16 *d_out,
                                                             const bf16 *qkv, const Terms *terms, const State *states,
                                                             const State *d_states, const Updates *updates,
                                                             const Tile *tiles, DeltaShape shape, int stages) {
    GradientShared &shared = shared_memory<GradientShared>();
    GradientStage *stage_memory = reinterpret_cast<GradientStage *>(&shared + 1);
    int key_head = blockIdx.x % shape.key_heads, tile = blockIdx.x / shape.key_heads;
    int group = shape.value_heads / shape.key_heads, slice = warpgroup_index();
    Tile extent = tiles[tile];
    auto place_of_member = [&](int member) { return place_of(extent, tile, shape, key_head * group + member); };
    Place keys = place_of_member(0);

    if (is_loader()) {
        load_tile_async<LOADERS>(shared.q, qkv + keys.q(key_head), keys.qkv_stride(), keys.valid_rows);
        load_tile_async<LOADERS>(shared.k, qkv + keys.k(key_head), keys.qkv_stride(), keys.valid_rows);
    }
    Ring ring(stage_memory, stages, group * SLICES, [&](GradientStage &stage, unsigned step) {
        Place place = place_of_member(step / SLICES);
        int part = step % SLICES;
        load_async(stage.state, states[place.index()].slices[part], extent.offset > 0);
        load_async(stage.d_state, d_states[place.index()].slices[part], place.valid_rows > TILE_ROWS);
        load_tile_async<LOADERS>(stage.d_o, d_out + place.out() + part * SLICE, place.out_stride(), place.valid_rows);
        load_tile_async<LOADERS>(stage.d_v, d_qkv + place.v() + part * SLICE, place.qkv_stride(), place.valid_rows);
        load_async(stage.updates, updates[place.index()].slices[part]);
        load_async(stage.gates, terms[place.index()].gates);
    });
    if (!ring.start()) return;

    auto &q = shared.q.columns<SLICE>(slice * SLICE), &k = shared.k.columns<SLICE>(slice * SLICE);
    Square d_q = {}, d_k = {}, mixing = {};  // mixing is E or F
    for (int member = 0; member < group; member++) {
        ThreadSums own = {};
        Square pairs, term;
#pragma unroll
        for (int part = 0; part < SLICES; part++) {
            GradientStage &stage = ring.acquire();
            auto &state = stage.state.columns<SLICE>(slice * SLICE);
            multiply(term, stage.d_o, state);
            multiply(pairs, slice == 0 ? stage.d_o : stage.d_v, stage.updates, part > 0);
            wait_products<1>(term);
            add_term(d_q, own.from_row, term, stage.gates.a, SCALE, q);

            multiply(term, stage.d_v, state);
            own.states += dot_of_states(stage);
            wait_products(term, pairs);
            add_term(d_k, own.from_row, term, stage.gates.a, -1, k);

            multiply(term, transposed(stage.updates), stage.d_state.columns<SLICE>(slice * SLICE));
            wait_products(term);
            add_term(d_k, own.after_row, term, stage.gates.r, 1, k);
            if (part == SLICES - 1) {
                GateSums &sums = shared.sums[member % 2];
                multiply(term, slice == 0 ? shared.q : shared.k, transposed(shared.k));
                weigh_pairs(pairs, mixing, own, stage.gates, slice);
                wait_products(term);
                store_sums(sums, own, pairs, term, stage.gates, slice);
                barrier_wait(ALL_WORKERS, WORKERS);
                if (warp_in_block() == 0) store_gate_gradients(d_b, d_g, sums, place_of_member(member));
            } else {
                barrier_wait(ALL_WORKERS, WORKERS);  // for racecheck, after dot_of_states(): see GateSums
            }
            ring.release();
        }
    }

    GradientStage &spare = stage_memory[0];
    SquareTile &e = spare.d_o, &f = spare.d_v;
    store_registers(slice == 0 ? e : f, rounded(mixing));
    publish_tiles();
    barrier_wait(ALL_WORKERS, WORKERS);
    multiply_add(d_q, e, k);
    multiply_add(d_k, transposed(e), q);
    multiply_add(d_k, f, k);
    multiply_add(d_k, transposed(f), k);
    wait_products(d_q, d_k);
    store_registers(spare.state, rounded(d_q), slice * SLICE);
    store_registers(spare.d_state, rounded(d_k), slice * SLICE);
    barrier_wait(ALL_WORKERS, WORKERS);
    store_tile<WORKERS>(d_qkv + keys.q(key_head), keys.qkv_stride(), spare.state, keys.valid_rows);
    store_tile<WORKERS>(d_qkv + keys.k(key_head), keys.qkv_stride(), spare.d_state, keys.valid_rows);
}

}  // namespace delta
