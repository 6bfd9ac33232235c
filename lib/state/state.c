#include "lib/state/state.h"

#include <stdlib.h>

#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"
#include "lib/state/fp8_weights.h"

#define PIECE_ALIGNMENT ((size_t)128)  // elements of whatever one rank sends to another

static void lay_out_share(Share *share, Arena *arena, const ParameterTable *table, int u, Topology topology) {
    const UnitShape *unit = &table->units[u];
    size_t size = ROUND_UP(CEIL_DIV(unit->elements, topology.shard_ranks), PIECE_ALIGNMENT * topology.replicas);
    size_t first = MIN(size * topology.shard_rank, unit->elements);
    *share = (Share){size, MIN(size, unit->elements - first), .first_index = unit->first_index + first};
    share->plain_size =
        unit->n_fp8_groups ? MIN(size, ROUND_UP(table_plain_elements(table, u), PIECE_ALIGNMENT)) : size;
    if (table->frozen && unit->n_fp8_groups > 0) {
        share->plain = arena_take_floatx(arena, PART_WEIGHTS, share->plain_size);
        share->frozen_fp8 = arena_take(arena, PART_WEIGHTS, size);
        size_t mark = arena_mark(arena, PART_SCRATCH);
        share->weight = arena_take_floatx(arena, PART_SCRATCH, size);
        arena_move_to(arena, PART_SCRATCH, mark);
        return;
    }
    share->weight = share->plain = arena_take_floatx(arena, PART_WEIGHTS, size);
    if (table->frozen) return;
    share->gradient = arena_take_floatx(arena, PART_GRADIENTS, size);
    share->m = arena_take_floatx(arena, PART_OPTIMIZER, size);
    share->v = arena_take_floatx(arena, PART_OPTIMIZER, size);
    if (arena->floatx_bytes == sizeof(bf16)) share->low_bits = arena_take(arena, PART_OPTIMIZER, size);
}

void state_lay_out(State *state, Arena *arena, const ParameterTable *table, Topology topology) {
    state->table = table;
    state->topology = topology;
    state->shares = reallocate(state->shares, table->n_units, sizeof(Share));
    for (int u = 0; u < table->n_units; u++) lay_out_share(&state->shares[u], arena, table, u, topology);
    state->fp8_maxima = arena_take_floats(arena, PART_SMALL, table->n_fp8_groups);
    state->fp8_scales = arena_take(arena, PART_SMALL, table->n_fp8_groups * sizeof(Scale));

    Vectors *vectors = &state->vectors;
    *vectors = (Vectors){.size = ROUND_UP(table->vector_elements, PIECE_ALIGNMENT * topology_ranks(&topology))};
    vectors->weight = arena_take_floats(arena, PART_WEIGHTS, vectors->size);
    if (table->frozen) return;
    vectors->gradient = arena_take_floats(arena, PART_SLOTS, vectors->size);  // it travels whole
    vectors->m = arena_take_floats(arena, PART_OPTIMIZER, vectors->size);
    vectors->v = arena_take_floats(arena, PART_OPTIMIZER, vectors->size);
}

Range state_range(const State *state, const Parameter *parameter, int shard_rank) {
    if (!parameter->is_matrix) return (Range){0, shard_rank == 0 ? parameter->elements : 0};
    size_t size = state->shares[parameter->unit].size;
    size_t begin = MAX(size * shard_rank, parameter->offset);
    size_t end = MIN(size * (shard_rank + 1), parameter->offset + parameter->elements);
    return begin < end ? (Range){begin - parameter->offset, end - begin} : (Range){0, 0};
}

size_t state_element_bytes(const Parameter *parameter, Array array) {
    size_t bytes = parameter->is_matrix ? sizeof(floatX) : sizeof(float);
    return array == ARRAY_LOW_BITS ? bytes == sizeof(bf16) : bytes;
}

void *state_address(const State *state, const Parameter *parameter, Array array, size_t element) {
    const Vectors *vectors = &state->vectors;
    const Share *share = &state->shares[parameter->unit];
    void *of_vectors[] = {vectors->weight, NULL, vectors->m, vectors->v, vectors->gradient};
    void *of_share[] = {share->weight, share->low_bits, share->m, share->v, share->gradient};
    char *base = parameter->is_matrix ? of_share[array] : of_vectors[array];
    size_t index = parameter->offset + element - (parameter->is_matrix ? share->size * state->topology.shard_rank : 0);
    return base ? base + index * state_element_bytes(parameter, array) : NULL;
}

void state_read(float *out, const State *state, const Parameter *parameter, Array array, Range range) {
    const void *device = state_address(state, parameter, array, range.first);
    if (state_element_bytes(parameter, array) == sizeof(float)) {
        device_download(out, device, range.count * sizeof(float));
        return;
    }
    bf16 *values = allocate(range.count, sizeof *values + 1);
    int8_t *low_bits = (int8_t *)(values + range.count);
    device_download(values, device, range.count * sizeof *values);
    if (array == ARRAY_WEIGHT) {
        device_download(low_bits, state_address(state, parameter, ARRAY_LOW_BITS, range.first), range.count);
    }
    for (size_t i = 0; i < range.count; i++) out[i] = master_join(values[i], low_bits[i]);
    free(values);
}

void state_write(State *state, const Parameter *parameter, Array array, Range range, const float *in) {
    void *device = state_address(state, parameter, array, range.first);
    if (state_element_bytes(parameter, array) == sizeof(float)) {
        device_upload(device, in, range.count * sizeof(float));
        return;
    }
    bf16 *values = allocate(range.count, sizeof *values + 1);
    int8_t *low_bits = (int8_t *)(values + range.count);
    for (size_t i = 0; i < range.count; i++) master_split(&values[i], &low_bits[i], in[i], 128);
    device_upload(device, values, range.count * sizeof *values);
    if (array == ARRAY_WEIGHT && !state->table->frozen) {
        device_upload(state_address(state, parameter, ARRAY_LOW_BITS, range.first), low_bits, range.count);
    }
    free(values);
}

static void load_parameter(State *state, const Parameter *parameter, Array array, Source source, float *buffer) {
    Range held = state_range(state, parameter, parameter->is_matrix ? state->topology.shard_rank : 0);
    for (size_t done = 0; done < held.count; done += STREAM_ELEMENTS) {
        Range range = {held.first + done, MIN(STREAM_ELEMENTS, held.count - done)};
        source.read(buffer, source.context, parameter, array, range);
        state_write(state, parameter, array, range, buffer);
    }
}

void state_load(State *state, Array array, Source source) {
    progress_begin(array == ARRAY_WEIGHT ? "loading weights" : "loading moments", (double)state->table->total_elements);
    float *buffer = allocate(STREAM_ELEMENTS, sizeof *buffer);
    for (int p = 0; p < state->table->n_parameters; p++) {
        const Parameter *parameter = &state->table->parameters[p];
        load_parameter(state, parameter, array, source, buffer);
        progress_add((double)parameter->elements);
        if (parameter->is_matrix &&
            parameter->offset + parameter->elements == state->table->units[parameter->unit].elements) {
            fp8_unit_loaded(state, parameter->unit);
        }
    }
    free(buffer);
    device_synchronize();
    progress_end();
}

static void collect_on_first_rank(float *out, const void *context, const Parameter *parameter, Array array,
                                  Range range) {
    const State *state = context;
    for (int owner = 0; owner < state->topology.shard_ranks; owner++) {
        Range held = state_range(state, parameter, owner);
        size_t begin = MAX(held.first, range.first), end = MIN(held.first + held.count, range.first + range.count);
        if (begin >= end) continue;
        float *piece = out + (begin - range.first);
        if (owner == this_rank()) state_read(piece, state, parameter, array, (Range){begin, end - begin});
        ranks_send_to_first(piece, (end - begin) * sizeof *piece, owner);
    }
}

Source state_as_source(const State *state) { return (Source){collect_on_first_rank, state}; }

static void read_random_vector(float *out, const void *seed, const Parameter *parameter, Array array, Range range) {
    (void)array;
    for (size_t i = 0; i < range.count; i++) {
        out[i] = 0.5f * random_signed_unit(*(const uint32_t *)seed, parameter->offset + range.first + i);
    }
}

void state_fill_random(State *state, uint32_t seed) {
    for (int u = 0; u < state->table->n_units; u++) {
        const Share *share = &state->shares[u];
        fill_random(share->weight, share->count, 0.035f, (Noise){seed, share->first_index});  // deviation 0.02
        fp8_unit_loaded(state, u);
    }
    float *buffer = allocate(STREAM_ELEMENTS, sizeof *buffer);
    for (int p = 0; p < state->table->n_parameters; p++) {
        const Parameter *parameter = &state->table->parameters[p];
        Source source = {read_random_vector, &seed};
        if (!parameter->is_matrix) load_parameter(state, parameter, ARRAY_WEIGHT, source, buffer);
    }
    free(buffer);
    device_synchronize();
}
