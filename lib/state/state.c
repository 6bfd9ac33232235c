#include "lib/state/state.h"

#include <stdlib.h>

#include "lib/base/error.h"

#define PIECE_ALIGNMENT ((size_t)128)  // elements of whatever one rank sends to another

static void lay_out_frozen(Share *share, Arena *arena, bool is_cast) {
    const size_t plain_bytes = share->plain_size * arena->floatx_bytes,
                 bytes = plain_bytes + (is_cast ? share->size : 0);
    share->weight = share->plain = share->weights_on_host ? arena_take_host(arena, OFFLOAD_WEIGHTS, bytes)
                                                          : arena_take(arena, PART_WEIGHTS, bytes);
    if (!is_cast) return;
    share->frozen_bytes = share->plain ? (uint8_t *)share->plain + plain_bytes : NULL;
    share->weight = arena_take_at(arena, PART_SCRATCH, 0, share->size * arena->floatx_bytes);
}

Moments moments_take(Arena *arena, size_t count, bool on_host) {
    const bool has_low_bits = arena->floatx_bytes == sizeof(bf16);
    const size_t bytes = count * (2 * arena->floatx_bytes + has_low_bits);
    floatX *m = on_host ? arena_take_host(arena, OFFLOAD_OPTIMIZER, bytes) : arena_take(arena, PART_OPTIMIZER, bytes);
    return m ? (Moments){m, m + count, has_low_bits ? (int8_t *)(m + 2 * count) : NULL} : (Moments){0};
}

static void lay_out_share(Share *share, Arena *arena, const ParameterTable *table, int u, Topology topology) {
    const UnitShape *unit = &table->units[u];
    const size_t size = ROUND_UP(CEIL_DIV(unit->elements, topology.shard_ranks), PIECE_ALIGNMENT * topology.replicas);
    const size_t first = MIN(size * topology.shard_rank, unit->elements);
    share->size = size, share->count = MIN(size, unit->elements - first),
    share->first_index = unit->first_index + first;
    share->plain_size =
        unit->n_cast_groups ? MIN(size, ROUND_UP(table_plain_elements(table, u), PIECE_ALIGNMENT)) : size;
    if (!unit->n_trained) {
        lay_out_frozen(share, arena, unit->n_cast_groups > 0);
        return;
    }
    share->weight = share->plain = arena_take_floatx(arena, PART_WEIGHTS, size);
    share->gradient = arena_take_floatx(arena, PART_GRADIENTS, size);
    const Moments moments = moments_take(arena, size, share->optimizer_on_host);
    share->m = moments.m, share->v = moments.v, share->low_bits = moments.low_bits;
}

// Frozen units go from the bottom up. So the head is last, tied or not: it needs the largest slot, and only one layer
// hides its copy. Optimizer state goes from the top down, since the next forward pass needs those units last.
static void choose_offloaded(Share *shares, Arena *arena, const ParameterTable *table) {
    for (int is_tied = 0; is_tied <= 1; is_tied++) {
        for (int u = 0; u < table->n_units; u++) {
            if (table->units[u].n_trained || (table->units[u].uses > 1) != is_tied) continue;
            shares[u].weights_on_host = arena_offloads(arena, OFFLOAD_WEIGHTS);
        }
    }
    for (int u = table->n_units - 1; u >= 0; u--) {
        if (table->units[u].n_trained) shares[u].optimizer_on_host = arena_offloads(arena, OFFLOAD_OPTIMIZER);
    }
}

void state_lay_out(State *state, Arena *arena, const ParameterTable *table, Topology topology) {
    state->table = table;
    state->topology = topology;
    free(state->shares);
    state->shares = allocate(table->n_units, sizeof(Share));
    choose_offloaded(state->shares, arena, table);
    for (int u = 0; u < table->n_units; u++) lay_out_share(&state->shares[u], arena, table, u, topology);
    state->fp8_maxima = arena_take_floats(arena, PART_SMALL, table->n_cast_groups);
    state->fp8_scales = arena_take(arena, PART_SMALL, table->n_cast_groups * sizeof(Scale));
    const size_t piece = PIECE_ALIGNMENT * topology.shard_ranks;
    const bool int8 = table->format == FORMAT_INT8;
    state->n_int8_scales = int8 ? ROUND_UP(table->cast_rows, piece) : 0;
    state->n_column_scales = int8 ? ROUND_UP(table->cast_columns, piece) : 0;
    state->int8_scales = arena_take_floats(arena, PART_SLOTS, state->n_int8_scales);  // they travel
    state->column_scales = arena_take_floats(arena, PART_SLOTS, state->n_column_scales);

    Vectors *vectors = &state->vectors;
    *vectors = (Vectors){.size = ROUND_UP(table->vector_elements, PIECE_ALIGNMENT * topology_ranks(&topology))};
    vectors->weight = arena_take_floats(arena, PART_WEIGHTS, vectors->size);
    if (!table->n_trained_vectors) return;
    vectors->gradient = arena_take_floats(arena, PART_SLOTS, vectors->size);  // it travels whole
    vectors->m = arena_take_floats(arena, PART_OPTIMIZER, vectors->size);
    vectors->v = arena_take_floats(arena, PART_OPTIMIZER, vectors->size);
}

Range state_range(const State *state, const Parameter *parameter, int shard_rank) {
    if (!is_in_unit(parameter)) return (Range){0, shard_rank == 0 ? parameter->elements : 0};
    size_t size = state->shares[parameter->unit].size;
    size_t begin = MAX(size * shard_rank, parameter->offset);
    size_t end = MIN(size * (shard_rank + 1), parameter->offset + parameter->elements);
    return begin < end ? (Range){begin - parameter->offset, end - begin} : (Range){0, 0};
}

Range state_own_part(const State *state, const Parameter *parameter) {
    const Topology *topology = &state->topology;
    Range held = state_range(state, parameter, topology->shard_rank);
    size_t first = held.count * topology->replica / topology->replicas;
    return (Range){held.first + first, held.count * (topology->replica + 1) / topology->replicas - first};
}

size_t state_element_bytes(const Parameter *parameter, Array array) {
    size_t bytes = is_in_unit(parameter) ? sizeof(floatX) : sizeof(float);
    return array == ARRAY_LOW_BITS ? bytes == sizeof(bf16) : bytes;
}

void *state_address(const State *state, const Parameter *parameter, Array array, size_t element) {
    const Vectors *vectors = &state->vectors;
    const Share *share = &state->shares[parameter->unit];
    void *of_vectors[] = {vectors->weight, NULL, vectors->m, vectors->v, vectors->gradient};
    void *of_share[] = {share->weight, share->low_bits, share->m, share->v, share->gradient};
    char *base = is_in_unit(parameter) ? of_share[array] : of_vectors[array];
    size_t index = parameter->offset + element - (is_in_unit(parameter) ? share->size * state->topology.shard_rank : 0);
    return base ? base + index * state_element_bytes(parameter, array) : NULL;
}

void state_read(float *out, const State *state, const Parameter *parameter, Array array, Range range) {
    const void *device = state_address(state, parameter, array, range.first);
    if (state_element_bytes(parameter, array) == sizeof(float)) {
        device_copy_aside(out, device, range.count * sizeof(float));
        return;
    }
    bf16 *values = allocate(range.count, sizeof *values + 1);
    int8_t *low_bits = (int8_t *)(values + range.count);
    device_copy_aside(values, device, range.count * sizeof *values);
    if (array == ARRAY_WEIGHT && state->shares[parameter->unit].low_bits) {
        device_copy_aside(low_bits, state_address(state, parameter, ARRAY_LOW_BITS, range.first), range.count);
    }
    for (size_t i = 0; i < range.count; i++) out[i] = master_join(values[i], low_bits[i]);
    free(values);
}

void state_write(State *state, const Parameter *parameter, Array array, Range range, const float *in) {
    void *device = state_address(state, parameter, array, range.first);
    if (state_element_bytes(parameter, array) == sizeof(float)) {
        device_copy_aside(device, in, range.count * sizeof(float));
        return;
    }
    bf16 *values = allocate(range.count, sizeof *values + 1);
    int8_t *low_bits = (int8_t *)(values + range.count);
    for (size_t i = 0; i < range.count; i++) master_split(&values[i], &low_bits[i], in[i], 128);
    device_copy_aside(device, values, range.count * sizeof *values);
    if (array == ARRAY_WEIGHT && state->shares[parameter->unit].low_bits) {
        device_copy_aside(state_address(state, parameter, ARRAY_LOW_BITS, range.first), low_bits, range.count);
    }
    free(values);
}
