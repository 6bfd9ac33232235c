#include "lib/state/fsdp.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/profile.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"
#include "lib/state/cast_weights.h"
#include "lib/state/links.h"

#define LARGEST_STAGE ((size_t)1 << 24)  // elements: 84 MB, which cross the bus in 2 ms
#define STAGE_ALIGNMENT 256

static bool is_sharded(const Fsdp *fsdp) { return fsdp->state.topology.shard_ranks > 1; }
static const UnitShape *shape_of(const Fsdp *fsdp, int unit) { return &fsdp->state.table->units[unit]; }
static Slot *slot_of(Fsdp *fsdp, int unit) { return &fsdp->slots[shape_of(fsdp, unit)->slot]; }

// An embedding on the host is read where it lies, since a pack needs few of its rows.
static bool comes_to_slot(const Fsdp *fsdp, int unit) {
    return is_sharded(fsdp) || (fsdp->state.shares[unit].weights_on_host && !shape_of(fsdp, unit)->is_looked_up);
}

bool fsdp_keeps_gathered(const Fsdp *fsdp, int unit) {
    return fsdp->keeps == WEIGHTS_KEPT_GATHERED && is_sharded(fsdp) && !fsdp->state.shares[unit].weights_on_host;
}

static bool keeps_cast(const Fsdp *fsdp, int unit) {
    return fsdp->keeps != WEIGHTS_NOT_KEPT && !fsdp_keeps_gathered(fsdp, unit);
}

static void lay_out_slot(Fsdp *fsdp, Arena *arena, int s) {
    const ParameterTable *table = fsdp->state.table;
    const size_t ranks = fsdp->state.topology.shard_ranks, element_bytes = arena->floatx_bytes;
    const bool travels = topology_ranks(&fsdp->state.topology) > 1;
    size_t weight_bytes = 0, gradient = 0, own_bytes = 0;
    for (int u = 0; u < table->n_units; u++) {
        const UnitShape *unit = &table->units[u];
        Share *share = &fsdp->state.shares[u];
        if (unit->slot != s) continue;
        const size_t bytes = unit->n_cast_groups > 0 ? share->size : 0;
        const size_t whole_bytes = (share->plain_size * element_bytes + bytes) * ranks;
        if (fsdp_keeps_gathered(fsdp, u)) {
            share->kept = arena_take(arena, PART_SLOTS, whole_bytes);
        } else if (comes_to_slot(fsdp, u)) {
            weight_bytes = MAX(weight_bytes, whole_bytes);
        }
        if (!unit->n_trained) continue;
        if (keeps_cast(fsdp, u) && bytes) share->kept = arena_take(arena, PART_SLOTS, bytes);
        if (fsdp->keeps == WEIGHTS_NOT_KEPT) own_bytes = MAX(own_bytes, bytes);
        if (travels) weight_bytes = MAX(weight_bytes, share->size * element_bytes * ranks);  // it receives gradients
        if (is_sharded(fsdp) || fsdp->accumulates) gradient = MAX(gradient, share->size * ranks);
    }
    const size_t start = arena->used[PART_SLOTS];
    fsdp->slots[s].weights = arena_take(arena, PART_SLOTS, weight_bytes);
    fsdp->slots[s].gradient = arena_take_floatx(arena, PART_SLOTS, gradient);
    fsdp->slots[s].bytes = arena->used[PART_SLOTS] - start;
    fsdp->slots[s].own_bytes = arena_take(arena, PART_SLOTS, own_bytes);
}

// Together they hold half of a share at most, so that offloading one saves memory.
static void lay_out_stages(Fsdp *fsdp, Arena *arena) {
    size_t largest = 0;
    for (int u = 0; u < fsdp->state.table->n_units; u++) {
        if (fsdp->state.shares[u].optimizer_on_host) largest = MAX(largest, fsdp->state.shares[u].size);
    }
    fsdp->stage_size = MIN(LARGEST_STAGE, ROUND_UP(largest / 2 / N_STAGES, STAGE_ALIGNMENT));
    for (int s = 0; s < N_STAGES; s++) fsdp->stages[s].moments = moments_take(arena, fsdp->stage_size, false);
}

void fsdp_lay_out(Fsdp *fsdp, Arena *arena, const ParameterTable *table, Topology topology, bool accumulates) {
    state_lay_out(&fsdp->state, arena, table, topology);
    fsdp->accumulates = accumulates;
    for (int s = 0; s < COUNT_OF(fsdp->slots); s++) lay_out_slot(fsdp, arena, s);
    lay_out_stages(fsdp, arena);
    bool vectors_travel = topology_ranks(&topology) > 1 && table->n_trained_vectors > 0;
    fsdp->vector_pieces = arena_take_floats(arena, PART_SLOTS, vectors_travel ? fsdp->state.vectors.size : 0);
    const size_t scales = MAX(fsdp->state.n_int8_scales, fsdp->state.n_column_scales);
    fsdp->scale_pieces = arena_take_floats(arena, PART_SLOTS, is_sharded(fsdp) ? scales : 0);
    fsdp->sum_squares = arena_take(arena, PART_SMALL, (table->n_units + 1) * sizeof(double));
}

floatX **fsdp_idle_gradient(const Fsdp *fsdp, int unit, size_t elements) {
    Share *share = &fsdp->state.shares[unit];
    bool is_idle = is_sharded(fsdp) && !fsdp->accumulates && shape_of(fsdp, unit)->n_trained;
    return is_idle && share->size >= elements ? &share->gradient : NULL;
}

floatX **fsdp_slot_to_borrow(Fsdp *fsdp, int unit, size_t bytes) {
    Slot *slot = slot_of(fsdp, unit);
    return is_sharded(fsdp) && slot->bytes >= bytes ? &slot->weights : NULL;
}

void fsdp_start(Fsdp *fsdp) {
    for (int s = 0; s < COUNT_OF(fsdp->slots); s++) {
        Slot *slot = &fsdp->slots[s];
        slot->unit = -1;
        Event **events[] = {&slot->gathered, &slot->released, &slot->written, &slot->reduced};
        for (int e = 0; e < COUNT_OF(events); e++) *events[e] = event_create(false);
    }
    for (MomentStage *stage = fsdp->stages; stage < fsdp->stages + N_STAGES; stage++) {
        stage->arrived = event_create(false), stage->updated = event_create(false), stage->left = event_create(false);
    }
    fsdp->update_begun = event_create(false);
    fsdp->progress = allocate(fsdp->state.table->n_units, sizeof(UnitProgress));
    for (int u = 0; u < fsdp->state.table->n_units; u++) fsdp->progress[u].updated = event_create(false);
    fsdp->vectors_written = event_create(false);
    fsdp->step_finished = event_create(false);
    fsdp->scales_measured = event_create(false);
    fsdp->scales_agreed = event_create(false);
}

// ---------------------------------------------------------------------------------------------------------------
// Collectives, real or emulated, under the watchdog's eye

static int rank_in(const Topology *t, Group group) { return group == GROUP_SHARD ? t->shard_rank : t->replica; }

static void exchange(const Fsdp *fsdp, Exchange kind, void *out, const void *in, size_t bytes, Group group,
                     const char *subject) {
    const Topology *topology = &fsdp->state.topology;
    const Traffic traffic = links_count(topology, kind, bytes, group);
    if (topology->emulated) {
        const EmulatedLink link = {traffic.seconds, topology->links.sms[group]};
        collective_emulate(out, in, kind == ALL_GATHER ? 0 : bytes, bytes, topology_group_size(topology, group), link);
        return;
    }
    watch_on_stream_begin(kind == ALL_GATHER ? "the all-gather of" : "the all-to-all of the gradient of", subject);
    (kind == ALL_GATHER ? collective_all_gather : collective_all_to_all)(out, in, bytes, group);
    watch_on_stream_end();
}

// --profile shows this as the time that compute lost to collectives, or to the host.
static void compute_waits_as(const char *name, Event *event) {
    op_begin(name, STREAM_COMPUTE, 0, 0);
    stream_wait(STREAM_COMPUTE, event);
    op_end();
}

// ---------------------------------------------------------------------------------------------------------------
// Weights

static bool is_cast(const Fsdp *fsdp, int unit) { return shape_of(fsdp, unit)->n_cast_groups > 0; }

// Each rank takes the largest over one piece of the scales, and then all get all. An emulation moves as many bytes, but
// keeps its scales as they are.
static void agree_on_scales(Fsdp *fsdp, float *scales, size_t count) {
    if (!is_sharded(fsdp) || count == 0) return;
    const State *state = &fsdp->state;
    const size_t size = count / state->topology.shard_ranks;
    float *agreed = state->topology.emulated ? fsdp->scale_pieces : scales;
    float *own = agreed + size * state->topology.shard_rank;
    const char *name = "the weights' scales";
    event_record(fsdp->scales_measured, STREAM_COMPUTE);
    stream_wait(STREAM_COLLECTIVE, fsdp->scales_measured);
    exchange(fsdp, ALL_TO_ALL, fsdp->scale_pieces, scales, size * sizeof(float), GROUP_SHARD, name);
    largest_of_pieces(own, fsdp->scale_pieces, state->topology.shard_ranks, size, STREAM_COLLECTIVE);
    exchange(fsdp, ALL_GATHER, agreed, own, size * sizeof(float), GROUP_SHARD, name);
    event_record(fsdp->scales_agreed, STREAM_COLLECTIVE);
    compute_waits_as(WAIT_OP_NAME, fsdp->scales_agreed);
}

// Trained weights are cast each time they are needed: that costs less than recomputing does, so a copy is kept
// only where nothing is recomputed.
static uint8_t *cast_own_share(Fsdp *fsdp, int unit, uint8_t *place) {
    State *state = &fsdp->state;
    if (!shape_of(fsdp, unit)->n_trained) return state->shares[unit].frozen_bytes;
    fsdp_await_update(fsdp, unit);
    if (!fsdp->scales_are_current) {
        // Only a whole INT8 row finds its scale as it is cast. Other scales are set for all units at once.
        const bool reads_all = is_sharded(fsdp) || state->table->format == FORMAT_E4M3;
        for (int u = 0; reads_all && u < state->table->n_units; u++) fsdp_await_update(fsdp, u);
        cast_measure(state, fsdp->has_been_updated);
        agree_on_scales(fsdp, state->int8_scales, state->n_int8_scales);
        fsdp->scales_are_current = true;
    }
    uint8_t *bytes = keeps_cast(fsdp, unit) ? state->shares[unit].kept : place;
    if (!fsdp->progress[unit].is_kept) cast_share(bytes, state, unit);
    fsdp->progress[unit].is_kept = keeps_cast(fsdp, unit);
    return bytes;
}

static UnitWeights gathered_weights(Fsdp *fsdp, int unit) {
    floatX *plain = fsdp_keeps_gathered(fsdp, unit) ? fsdp->state.shares[unit].kept : slot_of(fsdp, unit)->weights;
    return (UnitWeights){plain,
                         (uint8_t *)(plain + fsdp->state.shares[unit].plain_size * fsdp->state.topology.shard_ranks)};
}

// Fills `whole` with every rank's `bytes`, of which this rank's are `own`.
static void gather_bytes(const Fsdp *fsdp, int unit, void *whole, const void *own, size_t bytes) {
    if (fsdp->state.shares[unit].weights_on_host) {
        void *own_place = (char *)whole + bytes * fsdp->state.topology.shard_rank;
        pinned_copy(own_place, own, bytes, STREAM_COLLECTIVE);
        own = own_place;
    }
    if (is_sharded(fsdp)) exchange(fsdp, ALL_GATHER, whole, own, bytes, GROUP_SHARD, shape_of(fsdp, unit)->name);
}

static void gather(Fsdp *fsdp, int unit, bool from_here_on) {
    Slot *slot = slot_of(fsdp, unit);
    const bool stays = fsdp_keeps_gathered(fsdp, unit);
    if (stays ? fsdp->progress[unit].is_kept : slot->unit == unit) return;
    const Share *share = &fsdp->state.shares[unit];
    UnitWeights whole = gathered_weights(fsdp, unit);
    // In the forward pass the buffer is free already, and a cast straight into it saves a copy.
    const bool is_free = stays || !slot->is_on_link;
    uint8_t *place = is_free ? whole.bytes + share->size * fsdp->state.topology.shard_rank : slot->own_bytes;
    const uint8_t *bytes = is_cast(fsdp, unit) ? cast_own_share(fsdp, unit, place) : NULL;
    if (from_here_on || bytes) event_record(slot->released, STREAM_COMPUTE);
    stream_wait(STREAM_COLLECTIVE, slot->released);
    stream_wait(STREAM_COLLECTIVE, fsdp->progress[unit].updated);
    if (share->plain_size > 0) gather_bytes(fsdp, unit, whole.plain, share->plain, share->plain_size * sizeof(floatX));
    if (bytes) gather_bytes(fsdp, unit, whole.bytes, bytes, share->size);
    event_record(slot->gathered, STREAM_COLLECTIVE);
    if (stays) {
        fsdp->progress[unit].is_kept = true;
    } else {
        slot->unit = unit, slot->is_on_link = true;
    }
}

void fsdp_prefetch(Fsdp *fsdp, int unit) {
    if (comes_to_slot(fsdp, unit) && !slot_of(fsdp, unit)->in_use) gather(fsdp, unit, true);
}

void fsdp_prefetch_from_host(Fsdp *fsdp, int unit) {
    if (fsdp->state.shares[unit].weights_on_host) fsdp_prefetch(fsdp, unit);
}

static UnitWeights whole_weights(Fsdp *fsdp, int unit) {
    const Share *share = &fsdp->state.shares[unit];
    Slot *slot = slot_of(fsdp, unit);
    fsdp_await_update(fsdp, unit);
    if (!comes_to_slot(fsdp, unit)) {
        floatX *plain = share->weights_on_host ? device_address(share->plain) : share->plain;
        return (UnitWeights){plain, is_cast(fsdp, unit) ? cast_own_share(fsdp, unit, slot->own_bytes) : NULL};
    }
    gather(fsdp, unit, false);
    compute_waits_as(share->weights_on_host ? HOST_WAIT_OP_NAME : WAIT_OP_NAME, slot->gathered);
    slot->in_use = true, slot->is_on_link = false;
    return gathered_weights(fsdp, unit);
}

UnitWeights fsdp_acquire(Fsdp *fsdp, int unit) {
    const UnitWeights whole = whole_weights(fsdp, unit);
    if (fsdp->state.n_column_scales > 0 && is_cast(fsdp, unit) && !fsdp->progress[unit].has_column_scales) {
        cast_measure_columns(&fsdp->state, unit, whole.bytes);
        fsdp->progress[unit].has_column_scales = fsdp->column_scales_differ = true;
    }
    return whole;
}

void fsdp_ready_for_backward(Fsdp *fsdp) {
    if (fsdp->column_scales_differ) agree_on_scales(fsdp, fsdp->state.column_scales, fsdp->state.n_column_scales);
    fsdp->column_scales_differ = false;
}

void fsdp_borrow_slot(Fsdp *fsdp, int unit) { slot_of(fsdp, unit)->unit = -1, slot_of(fsdp, unit)->in_use = true; }

void fsdp_release(Fsdp *fsdp, int unit) {
    Slot *slot = slot_of(fsdp, unit);
    event_record(slot->released, STREAM_COMPUTE);
    slot->in_use = false;
}

// ---------------------------------------------------------------------------------------------------------------
// Updates. The bus carries both directions at once, so each has a stream, and AdamW a third between them.

// State on the device is updated in the gaps between the next forward pass's kernels, unless a gather would have to
// wait for that. A profile times it alone.
static Stream update_stream(const Fsdp *fsdp, int unit) {
    if (fsdp->state.shares[unit].optimizer_on_host) return STREAM_UPDATE;
    return is_sharded(fsdp) || is_profiling() ? STREAM_COMPUTE : STREAM_SPARE;
}

static Moments moments_from(const Share *share, size_t first) {
    return (Moments){share->m + first, share->v + first, share->low_bits ? share->low_bits + first : NULL};
}

static void copy_moments(Moments out, Moments in, size_t count, Stream stream) {
    pinned_copy(out.m, in.m, count * sizeof(floatX), stream);
    pinned_copy(out.v, in.v, count * sizeof(floatX), stream);
    if (in.low_bits) pinned_copy(out.low_bits, in.low_bits, count, stream);
}

// A piece gets the same stage in every step. So once that stage is free, the piece's last update is home too.
void fsdp_begin_update(Fsdp *fsdp) {
    fsdp->next_stage = 0;
    event_record(fsdp->update_begun, STREAM_COMPUTE);
}

Piece fsdp_acquire_piece(Fsdp *fsdp, int unit, size_t first, size_t most) {
    const Share *share = &fsdp->state.shares[unit];
    const Stream stream = update_stream(fsdp, unit);
    stream_wait(stream, fsdp->update_begun);
    if (!share->optimizer_on_host) return (Piece){first, most, moments_from(share, first), stream};
    const MomentStage *stage = &fsdp->stages[fsdp->next_stage];
    const Piece piece = {first, MIN(most, fsdp->stage_size), stage->moments, stream};
    stream_wait(STREAM_UPLOAD, stage->left);
    copy_moments(piece.moments, moments_from(share, first), piece.count, STREAM_UPLOAD);
    event_record(stage->arrived, STREAM_UPLOAD);
    stream_wait(STREAM_UPDATE, stage->arrived);
    return piece;
}

void fsdp_release_piece(Fsdp *fsdp, int unit, const Piece *piece) {
    const Share *share = &fsdp->state.shares[unit];
    if (!share->optimizer_on_host) return;
    const MomentStage *stage = &fsdp->stages[fsdp->next_stage];
    event_record(stage->updated, STREAM_UPDATE);
    stream_wait(STREAM_DOWNLOAD, stage->updated);
    copy_moments(moments_from(share, piece->first), piece->moments, piece->count, STREAM_DOWNLOAD);
    event_record(stage->left, STREAM_DOWNLOAD);
    fsdp->next_stage = (fsdp->next_stage + 1) % N_STAGES;
}

void fsdp_await_update(Fsdp *fsdp, int unit) {
    if (fsdp->state.shares[unit].optimizer_on_host) {
        compute_waits_as(HOST_WAIT_OP_NAME, fsdp->progress[unit].updated);
    } else if (!is_sharded(fsdp) && shape_of(fsdp, unit)->n_trained) {
        stream_wait(STREAM_COMPUTE, fsdp->progress[unit].updated);
    }
}

void fsdp_weights_updated(Fsdp *fsdp, int unit) {
    event_record(fsdp->progress[unit].updated, update_stream(fsdp, unit));
    slot_of(fsdp, unit)->unit = -1;
    fsdp->scales_are_current = fsdp->progress[unit].is_kept = fsdp->progress[unit].has_column_scales = false;
    fsdp->has_been_updated = true;
}

void fsdp_weights_loaded(Fsdp *fsdp) {
    for (int u = 0; u < fsdp->state.table->n_units; u++) fsdp_weights_updated(fsdp, u);
    fsdp->has_been_updated = false;  // so no optimizer has measured them
}

// ---------------------------------------------------------------------------------------------------------------
// The layers' inputs have a stream of their own, so that they never queue behind a unit or behind an update.

void fsdp_start_transfer(const Transfer *transfer, void *out, const void *in, size_t bytes) {
    event_record(transfer->due, STREAM_COMPUTE);
    stream_wait(STREAM_INPUTS, transfer->due);
    pinned_copy(out, in, bytes, STREAM_INPUTS);
    event_record(transfer->done, STREAM_INPUTS);
}

void fsdp_await_transfer(const Transfer *transfer) {
    // Until then, the buffer is being read or written.
    compute_waits_as(HOST_WAIT_OP_NAME, transfer->done);
}

// ---------------------------------------------------------------------------------------------------------------
// Gradients. A reduction is an all-to-all and a local sum in rank order: that is deterministic, sums in fp32, and
// can run on the copy engines, none of which holds for a reduce-scatter.

void fsdp_begin_step(Fsdp *fsdp, uint32_t seed, int step, int packs) {
    fsdp->step_key = random_bits(random_bits(seed, 0), step);
    fsdp->packs = packs;
    for (int u = 0; u < fsdp->state.table->n_units; u++) fsdp->progress[u].reductions = 0;
    const Vectors *vectors = &fsdp->state.vectors;
    if (vectors->gradient) device_zero(vectors->gradient, vectors->size * sizeof(float), STREAM_COMPUTE);
}

static bool writes_in_place(const Fsdp *fsdp, int unit) {
    return !is_sharded(fsdp) && (fsdp->progress[unit].reductions == 0 || fsdp->progress[unit].adds_in_place);
}

floatX *fsdp_gradient(Fsdp *fsdp, int unit) {
    Slot *slot = slot_of(fsdp, unit);
    if (is_sharded(fsdp) || fsdp->progress[unit].reductions > 0) {
        compute_waits_as(WAIT_OP_NAME, slot->reduced);
    }
    return writes_in_place(fsdp, unit) ? fsdp->state.shares[unit].gradient : slot->gradient;
}

static int reductions_due(const Fsdp *fsdp, int unit) {
    return shape_of(fsdp, unit)->n_trained ? fsdp->packs * shape_of(fsdp, unit)->uses : 0;
}

// The optimizer rounds with key 0 of a step, reduction n with key n, and the sum over replicas with the next.
static Noise rounding_noise(const Fsdp *fsdp, int unit, int number, size_t first) {
    return (Noise){random_bits(fsdp->step_key, number), fsdp->state.shares[unit].first_index + first};
}

// A rank that holds the whole gradient lets the op do the reduction's work, on the few rows that change.
TableGradient fsdp_table_gradient(Fsdp *fsdp, int unit) {
    UnitProgress *progress = &fsdp->progress[unit];
    progress->adds_in_place = !is_sharded(fsdp) && progress->reductions > 0;
    const Noise noise = rounding_noise(fsdp, unit, progress->reductions + 1, 0);
    return (TableGradient){fsdp_gradient(fsdp, unit), progress->adds_in_place, noise};
}

// Each replica sums one piece of the share, and then all get all.
static void sum_over_replicas(Fsdp *fsdp, int unit, floatX *pieces) {
    const Topology *topology = &fsdp->state.topology;
    const Share *share = &fsdp->state.shares[unit];
    const char *name = shape_of(fsdp, unit)->name;
    size_t size = share->size / topology->replicas, first = size * topology->replica;
    Noise noise = rounding_noise(fsdp, unit, fsdp->progress[unit].reductions + 1, first);
    exchange(fsdp, ALL_TO_ALL, pieces, share->gradient, size * sizeof(floatX), GROUP_REPLICA, name);
    gradient_reduce(share->gradient + first, NULL, pieces, topology->replicas, size, size, false, noise,
                    STREAM_COLLECTIVE);
    exchange(fsdp, ALL_GATHER, share->gradient, share->gradient + first, size * sizeof(floatX), GROUP_REPLICA, name);
    gradient_reduce(share->gradient, &fsdp->sum_squares[unit], NULL, 0, 0, share->count, false, noise,
                    STREAM_COLLECTIVE);
}

void fsdp_reduce(Fsdp *fsdp, int unit) {
    const Topology *topology = &fsdp->state.topology;
    const Share *share = &fsdp->state.shares[unit];
    Slot *slot = slot_of(fsdp, unit);
    event_record(slot->written, STREAM_COMPUTE);
    stream_wait(STREAM_COLLECTIVE, slot->written);

    // The model has finished with the slot's weights, so that half of it receives the other ranks' pieces.
    slot->unit = -1, slot->is_on_link = true;
    const floatX *pieces = slot->gradient;
    if (is_sharded(fsdp)) {
        exchange(fsdp, ALL_TO_ALL, slot->weights, slot->gradient, share->size * sizeof(floatX), GROUP_SHARD,
                 shape_of(fsdp, unit)->name);
        pieces = slot->weights;
    }
    int earlier = fsdp->progress[unit].reductions;
    int n_pieces = writes_in_place(fsdp, unit) ? 0 : topology->shard_ranks;
    fsdp->progress[unit].adds_in_place = false;
    bool is_last = earlier + 1 == reductions_due(fsdp, unit);
    double *sum_squares = is_last && topology->replicas == 1 ? &fsdp->sum_squares[unit] : NULL;
    Noise noise = rounding_noise(fsdp, unit, ++fsdp->progress[unit].reductions, 0);
    if (n_pieces > 0 || sum_squares) {
        gradient_reduce(share->gradient, sum_squares, pieces, n_pieces, share->size, share->count, earlier > 0, noise,
                        STREAM_COLLECTIVE);
    }
    event_record(slot->reduced, STREAM_COLLECTIVE);
    if (is_last && topology->replicas > 1) sum_over_replicas(fsdp, unit, slot->weights);
}

static void sum_vector_gradients(Fsdp *fsdp, Group group) {
    const Vectors *vectors = &fsdp->state.vectors;
    int ranks = topology_group_size(&fsdp->state.topology, group);
    if (ranks == 1) return;
    size_t size = vectors->size / ranks;
    float *own = vectors->gradient + size * rank_in(&fsdp->state.topology, group);
    const char *name = "the small tensors";
    exchange(fsdp, ALL_TO_ALL, fsdp->vector_pieces, vectors->gradient, size * sizeof(float), group, name);
    gradient_reduce_fp32(own, NULL, fsdp->vector_pieces, ranks, size, STREAM_COLLECTIVE);
    exchange(fsdp, ALL_GATHER, vectors->gradient, own, size * sizeof(float), group, name);
}

// A unit's last reduction takes its norm and sums its replicas. With one too few, neither would happen.
static void check_reductions(const Fsdp *fsdp, int unit) {
    const int made = fsdp->progress[unit].reductions, due = reductions_due(fsdp, unit);
    if (made == due) return;
    fail_run("the gradient of %s was reduced %d times in a step, not %d. This is a bug in train_qwen.",
             shape_of(fsdp, unit)->name, made, due);
}

double fsdp_finish_step(Fsdp *fsdp) {
    const Vectors *vectors = &fsdp->state.vectors;
    int n_units = fsdp->state.table->n_units;
    for (int u = 0; u < n_units; u++) check_reductions(fsdp, u);
    if (vectors->gradient) {
        // Where the lowest layer trains its vectors alone, no fsdp_reduce() has followed their gradient.
        event_record(fsdp->vectors_written, STREAM_COMPUTE);
        stream_wait(STREAM_COLLECTIVE, fsdp->vectors_written);
        sum_vector_gradients(fsdp, GROUP_SHARD);
        sum_vector_gradients(fsdp, GROUP_REPLICA);
        gradient_reduce_fp32(vectors->gradient, &fsdp->sum_squares[n_units], vectors->gradient, 1, vectors->size,
                             STREAM_COLLECTIVE);
    }
    event_record(fsdp->step_finished, STREAM_COLLECTIVE);
    compute_waits_as(WAIT_OP_NAME, fsdp->step_finished);

    double *squares = allocate(n_units + 1, sizeof *squares), of_matrices = 0;
    device_download(squares, fsdp->sum_squares, (n_units + 1) * sizeof *squares);
    for (int u = 0; u < n_units; u++) of_matrices += squares[u];
    if (topology_communicates(&fsdp->state.topology)) ranks_sum(&of_matrices, 1, GROUP_SHARD);
    double norm = sqrt(of_matrices + squares[n_units]);
    free(squares);
    return norm;
}

void fsdp_sum(const Fsdp *fsdp, double *values, int count) {
    if (topology_communicates(&fsdp->state.topology)) ranks_sum(values, count, GROUP_WORLD);
}
