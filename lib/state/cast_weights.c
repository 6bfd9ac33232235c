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

// ---------------------------------------------------------------------------------------------------------------
// FP8

// An emulated gather repeats this rank's piece, so the groups that it has no part of hold such values too.
static void take_largest_of_all(uint32_t *maxima, int count) {
    uint32_t largest = 0;
    for (int i = 0; i < count; i++) largest = MAX(largest, maxima[i]);
    for (int i = 0; i < count; i++) maxima[i] = largest;
}

size_t share_next_run(float **maximum, const State *state, int unit, size_t first) {
    const UnitShape *shape = &state->table->units[unit];
    *maximum = NULL;
    if (state->table->format != FORMAT_E4M3) return state->shares[unit].count - first;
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
    if (table->format != FORMAT_E4M3) return;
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

// The floatX matrices at the unit's start are cast along with the first group, so that no byte that travels is stale.
static void cast_share_to_e4m3(uint8_t *out, const State *state, int unit) {
    const UnitShape *shape = &state->table->units[unit];
    for (int i = 0, g = shape->first_cast_group; i < shape->n_cast_groups; i++, g++) {
        const CastGroup *group = &state->table->cast_groups[g];
        Range own = own_part(state, unit, i == 0 ? 0 : group->offset, group->offset + group->elements);
        if (own.count == 0) continue;
        cast_e4m3(out + own.first, NULL, NULL, state->shares[unit].weight + own.first, &state->fp8_maxima[g], 1,
                  (int)own.count);
    }
}

// ---------------------------------------------------------------------------------------------------------------
// INT8

// Without `out` it only sets the scales.
static void cast_share_to_int8(uint8_t *out, const State *state, int unit, bool scales_are_known) {
    const UnitShape *shape = &state->table->units[unit];
    const Share *share = &state->shares[unit];
    for (int i = 0; i < shape->n_cast_groups; i++) {
        const CastGroup *group = &state->table->cast_groups[shape->first_cast_group + i];
        const Range own = own_part(state, unit, group->offset, group->offset + group->elements);
        if (own.count == 0) continue;
        const Stretch stretch = {share->size * state->topology.shard_rank + own.first - group->offset, own.count,
                                 group->columns};
        cast_int8_rows(out ? (int8_t *)out + own.first : NULL, state->int8_scales + group->first_row,
                       share->weight + own.first, stretch, scales_are_known);
    }
}

// Through the host, which is too slow for every step. Emulated ranks lend their rows a scale of this rank's, since with
// zeros the products would draw less power, and run faster than real ones.
static void agree_on_rows(State *state, Range rows) {
    uint32_t *scales = allocate(rows.count, sizeof *scales), typical = 0;
    device_download(scales, state->int8_scales + rows.first, rows.count * sizeof *scales);
    if (state->topology.emulated) {
        for (size_t i = 0; i < rows.count && !typical; i++) typical = scales[i];
        for (size_t i = 0; i < rows.count; i++) scales[i] = scales[i] ? scales[i] : typical;
    } else {
        take_largest_over_ranks(scales, (int)rows.count);
    }
    device_upload(state->int8_scales + rows.first, scales, rows.count * sizeof *scales);
    free(scales);
}

static Range rows_of_unit(const ParameterTable *table, int unit) {
    const CastGroup *first = &table->cast_groups[table->units[unit].first_cast_group];
    const CastGroup *last = first + table->units[unit].n_cast_groups - 1;
    return (Range){first->first_row, last->first_row + last->elements / last->columns - first->first_row};
}

void cast_measure_columns(const State *state, int unit, uint8_t *bytes) {
    const UnitShape *shape = &state->table->units[unit];
    const Topology *t = &state->topology;
    Tensor parts[MAX_MEASURED_WEIGHTS];
    int count = 0;
    for (int i = 0, g = shape->first_cast_group; i < shape->n_cast_groups; i++, g++) {
        const CastGroup *group = &state->table->cast_groups[g], *last = group + (shape->n_cast_groups - 1 - i);
        float *scales = state->column_scales + group->first_column;
        if (i == 0) {
            const size_t end = last->first_column + (last->is_of_experts ? 0 : last->columns);
            device_zero(scales, (end - group->first_column) * sizeof *scales, STREAM_COMPUTE);
        }
        const size_t blocks = group->elements / group->columns / ROTATION;
        const size_t first = CEIL_DIV(blocks * t->shard_rank, t->shard_ranks) * ROTATION;
        const size_t end = CEIL_DIV(blocks * (t->shard_rank + 1), t->shard_ranks) * ROTATION;
        if (group->is_of_experts || first == end) continue;
        Tensor part = {.rows = (int)(end - first), .columns = group->columns};
        part.by_rows = cast_group_operand(state, g, bytes + first * group->columns);
        part.by_rows.scales += first;
        part.by_columns = operand_in(FORMAT_INT8, NULL, scales);
        if (count == COUNT_OF(parts)) measure_weight_columns(parts, count), count = 0;
        parts[count++] = part;
    }
    measure_weight_columns(parts, count);
}

// ---------------------------------------------------------------------------------------------------------------
// Either

static bool is_split(const State *state) { return state->topology.shard_ranks > 1; }

static void measure_unit(State *state, int unit) {
    const UnitShape *shape = &state->table->units[unit];
    if (state->table->format == FORMAT_E4M3) {
        device_zero(state->fp8_maxima + shape->first_cast_group, shape->n_cast_groups * sizeof(float), STREAM_COMPUTE);
        measure_maxima(state, unit);
    } else if (is_split(state)) {  // else a cast has whole rows, and finds their scales itself
        const Range rows = rows_of_unit(state->table, unit);
        if (!state->topology.emulated)
            device_zero(state->int8_scales + rows.first, rows.count * sizeof(float), STREAM_COMPUTE);
        cast_share_to_int8(NULL, state, unit, false);
    }
}

void cast_measure(State *state, bool after_update) {
    const ParameterTable *table = state->table;
    const bool e4m3 = table->format == FORMAT_E4M3;
    for (int u = 0; u < table->n_units && !(e4m3 && after_update); u++) {
        if (table->units[u].n_cast_groups > 0 && table->units[u].n_trained) measure_unit(state, u);
    }
    if (e4m3) agree_on_scales(state, 0, table->n_cast_groups);
    if (!e4m3 && state->topology.emulated && !after_update) agree_on_rows(state, (Range){0, table->cast_rows});
}

void cast_share(uint8_t *out, const State *state, int unit) {
    if (state->table->format == FORMAT_E4M3) {
        cast_share_to_e4m3(out, state, unit);
    } else {
        cast_share_to_int8(out, state, unit, is_split(state));
    }
}

void cast_unit_loaded(State *state, int unit) {
    const Share *share = &state->shares[unit];
    if (!share->frozen_bytes) return;
    const UnitShape *shape = &state->table->units[unit];
    measure_unit(state, unit);
    if (state->table->format == FORMAT_E4M3) {
        agree_on_scales(state, shape->first_cast_group, shape->n_cast_groups);
    } else if (is_split(state)) {
        agree_on_rows(state, rows_of_unit(state->table, unit));
    }
    cast_share(device_address(share->frozen_bytes), state, unit);
    if (share->plain_size > 0)
        device_copy(share->plain, share->weight, share->plain_size * sizeof(floatX), STREAM_COMPUTE);
}

Operand cast_group_operand(const State *state, int group, uint8_t *bytes) {
    const ParameterTable *table = state->table;
    const CastGroup *cast = &table->cast_groups[group];
    float *scales =
        table->format == FORMAT_E4M3 ? &state->fp8_scales[group].value : state->int8_scales + cast->first_row;
    return operand_in(table->format, bytes + cast->offset, scales);
}
