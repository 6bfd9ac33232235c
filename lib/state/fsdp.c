#include "lib/state/fsdp.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/profile.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"
#include "lib/state/fp8_weights.h"

static bool is_sharded(const Shards *shards) { return shards->state.topology.shard_ranks > 1; }
static const UnitShape *shape_of(const Shards *shards, int unit) { return &shards->state.table->units[unit]; }
static Slot *slot_of(Shards *shards, int unit) { return &shards->slots[shape_of(shards, unit)->slot]; }

static void lay_out_slot(Shards *shards, Arena *arena, int s) {
    const ParameterTable *table = shards->state.table;
    const size_t ranks = shards->state.topology.shard_ranks, element_bytes = arena->floatx_bytes;
    const bool trained = !table->frozen, travels = topology_ranks(&shards->state.topology) > 1;
    size_t weight_bytes = 0, gradient = 0, own_fp8 = 0;
    for (int u = 0; u < table->n_units; u++) {
        const UnitShape *unit = &table->units[u];
        const Share *share = &shards->state.shares[u];
        if (unit->slot != s) continue;
        size_t fp8 = unit->n_fp8_groups > 0 ? share->size : 0;
        if (is_sharded(shards)) weight_bytes = MAX(weight_bytes, (share->plain_size * element_bytes + fp8) * ranks);
        if (!trained) continue;
        own_fp8 = MAX(own_fp8, fp8);
        if (travels) weight_bytes = MAX(weight_bytes, share->size * element_bytes * ranks);  // it receives gradients
        if (is_sharded(shards) || shards->accumulates || unit->uses > 1) gradient = MAX(gradient, share->size * ranks);
    }
    shards->slots[s].weights = arena_take(arena, PART_SLOTS, weight_bytes);
    shards->slots[s].gradient = arena_take_floatx(arena, PART_SLOTS, gradient);
    shards->slots[s].own_fp8 = arena_take(arena, PART_SLOTS, own_fp8);
}

void shard_lay_out(Shards *shards, Arena *arena, const ParameterTable *table, Topology topology, bool accumulates) {
    state_lay_out(&shards->state, arena, table, topology);
    shards->accumulates = accumulates;
    for (int s = 0; s < COUNT_OF(shards->slots); s++) lay_out_slot(shards, arena, s);
    bool vectors_travel = topology_ranks(&topology) > 1 && !table->frozen;
    shards->vector_pieces = arena_take_floats(arena, PART_SLOTS, vectors_travel ? shards->state.vectors.size : 0);
    shards->sum_squares = arena_take(arena, PART_SMALL, (table->n_units + 1) * sizeof(double));
}

bool shard_lend_gradient(const Shards *shards, int unit, size_t elements, floatX **memory) {
    const Share *share = &shards->state.shares[unit];
    if (!is_sharded(shards) || shards->accumulates || shards->state.table->frozen || share->size < elements)
        return false;
    *memory = share->gradient;
    return true;
}

void shard_start(Shards *shards) {
    for (int s = 0; s < COUNT_OF(shards->slots); s++) {
        Slot *slot = &shards->slots[s];
        slot->unit = -1;
        Event **events[] = {&slot->gathered, &slot->released, &slot->written, &slot->reduced};
        for (int e = 0; e < COUNT_OF(events); e++) *events[e] = event_create(false);
    }
    shards->progress = allocate(shards->state.table->n_units, sizeof(UnitProgress));
    for (int u = 0; u < shards->state.table->n_units; u++) shards->progress[u].updated = event_create(false);
    shards->step_finished = event_create(false);
}

// ---------------------------------------------------------------------------------------------------------------
// Collectives, real or emulated, under the watchdog's eye

typedef enum { ALL_GATHER, ALL_TO_ALL } Exchange;

static int ranks_in(const Topology *t, Group group) { return group == GROUP_SHARD ? t->shard_ranks : t->replicas; }
static int rank_in(const Topology *t, Group group) { return group == GROUP_SHARD ? t->shard_rank : t->replica; }

static double link_bytes;
double shard_link_bytes(void) { return link_bytes; }

static void exchange(const Shards *shards, Exchange kind, void *out, const void *in, size_t bytes, Group group,
                     const char *subject) {
    const Topology *topology = &shards->state.topology;
    int ranks = ranks_in(topology, group);
    double received = (double)bytes * (ranks - 1);
    link_bytes += received;
    if (topology->emulated) {
        double seconds = topology->link_rate > 0 ? received / topology->link_rate : 0;
        collective_emulate(out, in, kind == ALL_GATHER ? 0 : bytes, bytes, ranks, seconds);
        return;
    }
    watch_on_stream_begin(kind == ALL_GATHER ? "the all-gather of" : "the all-to-all of the gradient of", subject);
    (kind == ALL_GATHER ? collective_all_gather : collective_all_to_all)(out, in, bytes, group);
    watch_on_stream_end();
}

// --profile shows this as the time that compute lost to collectives.
static void compute_waits_for(Event *event) {
    op_begin(WAIT_OP_NAME, STREAM_COMPUTE, 0, 0);
    stream_wait(STREAM_COMPUTE, event);
    op_end();
}

// ---------------------------------------------------------------------------------------------------------------
// Weights

static bool has_fp8(const Shards *shards, int unit) { return shape_of(shards, unit)->n_fp8_groups > 0; }

// Trained weights are cast each time they are needed: that costs less than the memory for a copy would save.
static uint8_t *own_fp8_weights(Shards *shards, int unit) {
    State *state = &shards->state;
    if (state->table->frozen) return state->shares[unit].frozen_fp8;
    if (!shards->scales_are_current) fp8_set_scales(state, shards->has_been_updated);
    shards->scales_are_current = true;
    fp8_cast_share(slot_of(shards, unit)->own_fp8, state, unit);
    return slot_of(shards, unit)->own_fp8;
}

static UnitWeights weights_in_slot(Shards *shards, int unit) {
    floatX *plain = slot_of(shards, unit)->weights;
    return (UnitWeights){
        plain, (uint8_t *)(plain + shards->state.shares[unit].plain_size * shards->state.topology.shard_ranks)};
}

static void gather(Shards *shards, int unit, bool from_here_on) {
    Slot *slot = slot_of(shards, unit);
    if (slot->unit == unit) return;
    const Share *share = &shards->state.shares[unit];
    const char *name = shape_of(shards, unit)->name;
    UnitWeights whole = weights_in_slot(shards, unit);
    const uint8_t *fp8 = has_fp8(shards, unit) ? own_fp8_weights(shards, unit) : NULL;
    if (from_here_on || fp8) event_record(slot->released, STREAM_COMPUTE);
    stream_wait(STREAM_COLLECTIVE, slot->released);
    stream_wait(STREAM_COLLECTIVE, shards->progress[unit].updated);
    if (share->plain_size > 0) {
        exchange(shards, ALL_GATHER, whole.plain, share->plain, share->plain_size * sizeof(floatX), GROUP_SHARD, name);
    }
    if (fp8) exchange(shards, ALL_GATHER, whole.fp8, fp8, share->size, GROUP_SHARD, name);
    event_record(slot->gathered, STREAM_COLLECTIVE);
    slot->unit = unit;
}

void shard_prefetch(Shards *shards, int unit) {
    if (is_sharded(shards) && !slot_of(shards, unit)->in_use) gather(shards, unit, true);
}

UnitWeights shard_acquire(Shards *shards, int unit) {
    if (!is_sharded(shards)) {
        return (UnitWeights){shards->state.shares[unit].plain,
                             has_fp8(shards, unit) ? own_fp8_weights(shards, unit) : NULL};
    }
    gather(shards, unit, false);
    compute_waits_for(slot_of(shards, unit)->gathered);
    slot_of(shards, unit)->in_use = true;
    return weights_in_slot(shards, unit);
}

Operand shard_operand(const Shards *shards, UnitWeights weights, const Parameter *matrix) {
    if (matrix->fp8_group < 0) return operand(weights.plain + matrix->offset);
    return operand_in(FORMAT_E4M3, weights.fp8 + matrix->offset, &shards->state.fp8_scales[matrix->fp8_group].value);
}

void shard_release(Shards *shards, int unit) {
    Slot *slot = slot_of(shards, unit);
    event_record(slot->released, STREAM_COMPUTE);
    slot->in_use = false;
}

void shard_weights_updated(Shards *shards, int unit) {
    event_record(shards->progress[unit].updated, STREAM_COMPUTE);
    slot_of(shards, unit)->unit = -1;
    shards->scales_are_current = false;
    shards->has_been_updated = true;
}

// ---------------------------------------------------------------------------------------------------------------
// Gradients. A reduction is an all-to-all and a local sum in rank order: that is deterministic, sums in fp32, and
// can run on the copy engines, none of which holds for a reduce-scatter.

void shard_begin_step(Shards *shards, uint32_t seed, int step, int packs) {
    shards->step_key = random_bits(random_bits(seed, 0), step);
    shards->packs = packs;
    for (int u = 0; u < shards->state.table->n_units; u++) shards->progress[u].reductions = 0;
    const Vectors *vectors = &shards->state.vectors;
    if (vectors->size > 0) device_zero(vectors->gradient, vectors->size * sizeof(float), STREAM_COMPUTE);
}

static bool writes_in_place(const Shards *shards, int unit) {
    return !is_sharded(shards) && shards->progress[unit].reductions == 0;
}

floatX *shard_gradient(Shards *shards, int unit) {
    if (writes_in_place(shards, unit)) return shards->state.shares[unit].gradient;
    Slot *slot = slot_of(shards, unit);
    compute_waits_for(slot->reduced);
    return slot->gradient;
}

// The optimizer rounds with key 0 of a step, and each reduction with the next.
static Noise next_noise(Shards *shards, int unit, size_t first) {
    int number = ++shards->progress[unit].reductions;
    return (Noise){random_bits(shards->step_key, number), shards->state.shares[unit].first_index + first};
}

// Each replica sums one piece of the share, and then all get all.
static void sum_over_replicas(Shards *shards, int unit, floatX *pieces) {
    const Topology *topology = &shards->state.topology;
    const Share *share = &shards->state.shares[unit];
    const char *name = shape_of(shards, unit)->name;
    size_t size = share->size / topology->replicas, first = size * topology->replica;
    Noise noise = next_noise(shards, unit, first);
    exchange(shards, ALL_TO_ALL, pieces, share->gradient, size * sizeof(floatX), GROUP_REPLICA, name);
    gradient_reduce(share->gradient + first, NULL, pieces, topology->replicas, size, size, false, noise,
                    STREAM_COLLECTIVE);
    exchange(shards, ALL_GATHER, share->gradient, share->gradient + first, size * sizeof(floatX), GROUP_REPLICA, name);
    gradient_reduce(share->gradient, &shards->sum_squares[unit], NULL, 0, 0, share->count, false, noise,
                    STREAM_COLLECTIVE);
}

void shard_reduce(Shards *shards, int unit) {
    const Topology *topology = &shards->state.topology;
    const Share *share = &shards->state.shares[unit];
    Slot *slot = slot_of(shards, unit);
    event_record(slot->written, STREAM_COMPUTE);
    stream_wait(STREAM_COLLECTIVE, slot->written);

    // The model has finished with the slot's weights, so that half of it receives the other ranks' pieces.
    slot->unit = -1;
    const floatX *pieces = slot->gradient;
    if (is_sharded(shards)) {
        exchange(shards, ALL_TO_ALL, slot->weights, slot->gradient, share->size * sizeof(floatX), GROUP_SHARD,
                 shape_of(shards, unit)->name);
        pieces = slot->weights;
    }
    int earlier = shards->progress[unit].reductions;
    int n_pieces = writes_in_place(shards, unit) ? 0 : topology->shard_ranks;
    bool is_last = earlier + 1 == shards->packs * shape_of(shards, unit)->uses;
    double *sum_squares = is_last && topology->replicas == 1 ? &shards->sum_squares[unit] : NULL;
    Noise noise = next_noise(shards, unit, 0);
    if (n_pieces > 0 || sum_squares) {
        gradient_reduce(share->gradient, sum_squares, pieces, n_pieces, share->size, share->count, earlier > 0, noise,
                        STREAM_COLLECTIVE);
    }
    event_record(slot->reduced, STREAM_COLLECTIVE);
    if (is_last && topology->replicas > 1) sum_over_replicas(shards, unit, slot->weights);
}

static void sum_vector_gradients(Shards *shards, Group group) {
    const Vectors *vectors = &shards->state.vectors;
    int ranks = ranks_in(&shards->state.topology, group);
    if (ranks == 1) return;
    size_t size = vectors->size / ranks;
    float *own = vectors->gradient + size * rank_in(&shards->state.topology, group);
    const char *name = "the small tensors";
    exchange(shards, ALL_TO_ALL, shards->vector_pieces, vectors->gradient, size * sizeof(float), group, name);
    gradient_reduce_fp32(own, NULL, shards->vector_pieces, ranks, size, STREAM_COLLECTIVE);
    exchange(shards, ALL_GATHER, vectors->gradient, own, size * sizeof(float), group, name);
}

// The step's last shard_reduce() came after every write to the vectors' gradient.
double shard_finish_step(Shards *shards) {
    const Vectors *vectors = &shards->state.vectors;
    int n_units = shards->state.table->n_units;
    if (vectors->size > 0) {
        sum_vector_gradients(shards, GROUP_SHARD);
        sum_vector_gradients(shards, GROUP_REPLICA);
        gradient_reduce_fp32(vectors->gradient, &shards->sum_squares[n_units], vectors->gradient, 1, vectors->size,
                             STREAM_COLLECTIVE);
    }
    event_record(shards->step_finished, STREAM_COLLECTIVE);
    compute_waits_for(shards->step_finished);

    double *squares = allocate(n_units + 1, sizeof *squares), of_matrices = 0;
    device_download(squares, shards->sum_squares, (n_units + 1) * sizeof *squares);
    for (int u = 0; u < n_units; u++) of_matrices += squares[u];
    if (topology_communicates(&shards->state.topology)) ranks_sum(&of_matrices, 1, GROUP_SHARD);
    double norm = sqrt(of_matrices + squares[n_units]);
    free(squares);
    return norm;
}

void shard_sum(const Shards *shards, double *values, int count) {
    if (topology_communicates(&shards->state.topology)) ranks_sum(values, count, GROUP_WORLD);
}
