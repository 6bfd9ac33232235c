#include "lib/state/load.h"

#include <stdlib.h>

#include "lib/ranks/progress.h"
#include "lib/state/cast_weights.h"

static void load_parameter(State *state, const Parameter *parameter, Array array, Source source, float *buffer) {
    Range held = state_range(state, parameter, is_in_unit(parameter) ? state->topology.shard_rank : 0);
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
        if (is_in_unit(parameter) &&
            parameter->offset + parameter->elements == state->table->units[parameter->unit].elements) {
            cast_unit_loaded(state, parameter->unit);
        }
    }
    free(buffer);
    device_synchronize();
    progress_end();
}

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
        cast_unit_loaded(state, u);
    }
    float *buffer = allocate(STREAM_ELEMENTS, sizeof *buffer);
    for (int p = 0; p < state->table->n_parameters; p++) {
        const Parameter *parameter = &state->table->parameters[p];
        Source source = {read_random_vector, &seed};
        if (!is_in_unit(parameter)) load_parameter(state, parameter, ARRAY_WEIGHT, source, buffer);
    }
    free(buffer);
    device_synchronize();
}
