#include "lib/state/cast_weights.h"

#include <stdlib.h>

// The part of a unit's elements [begin, end) that this rank holds, counted from its share's start.
static Range own_part(const State *state, int unit, size_t begin, size_t end) {
    const Share *share = &state->shares[unit];
    size_t first = share->size * state->topology.shard_rank;
    begin = MAX(begin, first);
    end = MIN(end, first + share->count);
    return begin < end ? (Range){begin - first, end - begin} : (Range){0, 0};
}

// Maxima are compared as their bits.
static void take_largest_over_ranks(uint32_t *maxima, int count) {
    int ranks = group_size(GROUP_SHARD);
    uint32_t *all = allocate((size_t)ranks * count, sizeof *all);
    ranks_all_gather(all, maxima, count * sizeof *all, GROUP_SHARD);
    for (int i = 0; i < ranks * count; i++) maxima[i % count] = MAX(maxima[i % count], all[i]);
    free(all);
}

// An emulated gather repeats this rank's piece, so the groups that it has no part of hold such values too.
static void take_largest_of_all(uint32_t *maxima, int count) {
    uint32_t largest = 0;
    for (int i = 0; i < count; i++) largest = MAX(largest, maxima[i]);
    for (int i = 0; i < count; i++) maxima[i] = largest;
}

size_t share_next_run(float **maximum, const State *state, int unit, size_t first) {
    const UnitShape *shape = &state->table->units[unit];
    *maximum = NULL;
    for (int i = 0, g = shape->first_cast_group; i < shape->n_cast_groups; i++, g++) {
        const CastGroup *group = &state->table->cast_groups[g];
        Range own = own_part(state, unit, group->offset, group->offset + group->elements);
        if (first < own.first) return own.first - first;
        if (first >= own.first + own.count) continue;
        *maximum = &state->fp8_maxima[g];
        return own.count;
    }
    return state->shares[unit].count - first;
}

// Frozen units keep theirs. Neighbours that train are cleared together.
void cast_clear_maxima(State *state) {
    const ParameterTable *table = state->table;
    for (int u = 0, first = 0; u <= table->n_units; u++) {
        const UnitShape *unit = u < table->n_units ? &table->units[u] : NULL;
        if (unit && unit->n_trained) continue;
        const int end = unit ? unit->first_cast_group : table->n_cast_groups;
        if (end > first) device_zero(state->fp8_maxima + first, (end - first) * sizeof(float), STREAM_COMPUTE);
        first = end + (unit ? unit->n_cast_groups : 0);
    }
}

static void measure_maxima(State *state, int unit) {
    float *maximum;
    for (size_t first = 0, count; first < state->shares[unit].count; first += count) {
        count = share_next_run(&maximum, state, unit, first);
        if (maximum) measure_maximum(maximum, state->shares[unit].weight + first, count);
    }
}

// Of the groups [first, first + count), from each rank's own maxima.
static void agree_on_scales(State *state, int first, int count) {
    uint32_t *maxima = allocate(count, sizeof *maxima);
    Scale *scales = allocate(count, sizeof *scales);
    device_download(maxima, state->fp8_maxima + first, count * sizeof *maxima);
    if (state->topology.shard_ranks > 1) {
        (state->topology.emulated ? take_largest_of_all : take_largest_over_ranks)(maxima, count);
    }
    for (int i = 0; i < count; i++) scales[i].value = e4m3_scale(float_of_bits(maxima[i]));
    device_upload(state->fp8_maxima + first, maxima, count * sizeof *maxima);
    device_upload(state->fp8_scales + first, scales, count * sizeof *scales);
    free(maxima), free(scales);
}

void cast_set_scales(State *state, bool maxima_are_known) {
    if (!maxima_are_known) cast_clear_maxima(state);
    for (int u = 0; !maxima_are_known && u < state->table->n_units; u++) {
        if (state->table->units[u].n_trained) measure_maxima(state, u);
    }
    agree_on_scales(state, 0, state->table->n_cast_groups);
}

// The floatX matrices at the unit's start are cast along with the first group, so that no byte that travels is stale.
void cast_share(uint8_t *out, const State *state, int unit) {
    const UnitShape *shape = &state->table->units[unit];
    for (int i = 0, g = shape->first_cast_group; i < shape->n_cast_groups; i++, g++) {
        const CastGroup *group = &state->table->cast_groups[g];
        Range own = own_part(state, unit, i == 0 ? 0 : group->offset, group->offset + group->elements);
        if (own.count == 0) continue;
        cast_e4m3(out + own.first, NULL, NULL, state->shares[unit].weight + own.first, &state->fp8_maxima[g], 1,
                  (int)own.count);
    }
}

void cast_unit_loaded(State *state, int unit) {
    const Share *share = &state->shares[unit];
    if (!share->frozen_bytes) return;
    const UnitShape *shape = &state->table->units[unit];
    device_zero(state->fp8_maxima + shape->first_cast_group, shape->n_cast_groups * sizeof(float), STREAM_COMPUTE);
    measure_maxima(state, unit);
    agree_on_scales(state, shape->first_cast_group, shape->n_cast_groups);
    cast_share(share->frozen_bytes, state, unit);
    if (share->plain_size > 0)
        device_copy(share->plain, share->weight, share->plain_size * sizeof(floatX), STREAM_COMPUTE);
}
