#include "lib/state/load.h"

#include <stdlib.h>

#include "lib/base/threads.h"
#include "lib/ranks/progress.h"
#include "lib/state/cast_weights.h"

typedef struct {
    const Parameter *parameter;
    Range range;
} Block;

typedef struct {
    State *state;
    Array array;
    Source source;
    Block *blocks;
    size_t n_blocks;
} Load;

static bool upload_as_stored(const Load *load, Block block, Array array, void *buffer) {
    const Source *source = &load->source;
    Dtype dtype = state_dtype(block.parameter, array);
    void *device = state_address(load->state, block.parameter, array, block.range.first);
    if (!device || !source->read_stored) return false;
    if (!source->read_stored(buffer, dtype, source->context, block.parameter, array, block.range)) return false;
    device_copy_aside(device, buffer, block.range.count * dtype_bytes(dtype));
    return true;
}

static void load_block(void *context, size_t item, int worker) {
    const Load *load = context;
    Block block = load->blocks[item];
    void *buffer = block_buffer(worker);
    if (!upload_as_stored(load, block, load->array, buffer)) {
        load->source.read(buffer, load->source.context, block.parameter, load->array, block.range);
        state_write(load->state, block.parameter, load->array, block.range, buffer);
    } else if (load->array == ARRAY_WEIGHT) {
        upload_as_stored(load, block, ARRAY_LOW_BITS, buffer);  // a model's files have none, and they stay zero
    }
}

static Range held_range(const State *state, const Parameter *parameter) {
    return state_range(state, parameter, is_in_unit(parameter) ? state->topology.shard_rank : 0);
}

static void add_blocks(Load *load, const Parameter *parameter) {
    Range held = held_range(load->state, parameter);
    load->blocks = reallocate(load->blocks, load->n_blocks + CEIL_DIV(held.count, BLOCK_ELEMENTS), sizeof(Block));
    for (size_t done = 0; done < held.count; done += BLOCK_ELEMENTS) {
        load->blocks[load->n_blocks++] =
            (Block){parameter, {held.first + done, MIN(BLOCK_ELEMENTS, held.count - done)}};
    }
}

static void load_blocks(Load *load) {
    device_synchronize();
    work_in_parallel(load_block, load, load->n_blocks, progress_add);
    free(load->blocks);
    load->blocks = NULL, load->n_blocks = 0;
}

static bool is_wanted(const Parameter *parameter, LoadWhich which) {
    return which & (parameter->trains ? LOAD_TRAINED : LOAD_FROZEN);
}

void state_load(State *state, Array array, Source source, LoadWhich which) {
    const ParameterTable *table = state->table;
    const Parameter *end = table->parameters + table->n_parameters;
    size_t total_blocks = 0;
    for (const Parameter *parameter = table->parameters; parameter < end; parameter++) {
        if (is_wanted(parameter, which)) total_blocks += CEIL_DIV(held_range(state, parameter).count, BLOCK_ELEMENTS);
    }
    progress_begin(array == ARRAY_WEIGHT ? "loading weights" : "loading moments", (double)total_blocks);
    Load load = {.state = state, .array = array, .source = source};
    for (int unit = -1; unit < table->n_units; unit++) {  // the vectors first
        for (const Parameter *parameter = table->parameters; parameter < end; parameter++) {
            bool belongs = (is_in_unit(parameter) ? parameter->unit : -1) == unit;
            if (belongs && is_wanted(parameter, which)) add_blocks(&load, parameter);
        }
        // Frozen units that are kept in 8 bits all pass through one buffer, so each is cast before the next is read.
        if (unit < 0 || !state->shares[unit].frozen_bytes || !(which & LOAD_FROZEN)) continue;
        load_blocks(&load);
        cast_unit_loaded(state, unit);
    }
    load_blocks(&load);
    progress_end();
}

static void read_random_vector(float *out, const void *seed, const Parameter *parameter, Array array, Range range) {
    (void)array;
    for (size_t i = 0; i < range.count; i++) {
        out[i] = RANDOM_VECTOR_BOUND * random_signed_unit(*(const uint32_t *)seed, parameter->offset + range.first + i);
    }
}

void state_fill_random(State *state, uint32_t seed) {
    for (int u = 0; u < state->table->n_units; u++) {
        const Share *share = &state->shares[u];
        fill_random(device_address(share->weight), share->count, RANDOM_MATRIX_BOUND,
                    (Noise){seed, share->first_index});
        cast_unit_loaded(state, u);
    }
    Load load = {.state = state, .array = ARRAY_WEIGHT, .source = {.read = read_random_vector, .context = &seed}};
    for (int p = 0; p < state->table->n_parameters; p++) {
        if (!is_in_unit(&state->table->parameters[p])) add_blocks(&load, &state->table->parameters[p]);
    }
    load_blocks(&load);
}
