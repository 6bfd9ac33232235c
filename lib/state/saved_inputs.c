#include "lib/state/saved_inputs.h"

#include <stdlib.h>

void saved_inputs_begin(SavedInputs *inputs, int n_layers, int max_rows, int channels) {
    free(inputs->layers);
    *inputs =
        (SavedInputs){.layers = allocate(n_layers, sizeof(SavedInput)), .n_layers = n_layers, .channels = channels};
    inputs->elements = (size_t)max_rows * channels;
}

floatX **saved_inputs_place(SavedInputs *inputs, Arena *arena, int layer) {
    InputSlot *slot = &inputs->slots[layer % 2];
    const bool leaves = layer + 2 < inputs->n_layers && arena_offloads(arena, OFFLOAD_INPUTS);
    if (!leaves && !slot->has_room) return NULL;
    if (!slot->has_room) slot->memory = arena_take_floatx(arena, PART_KEPT, inputs->elements);
    slot->has_room = leaves;
    floatX *on_host = leaves ? arena_take_host(arena, OFFLOAD_INPUTS, inputs->elements * arena->floatx_bytes) : NULL;
    inputs->layers[layer] = (SavedInput){slot, on_host};
    return &slot->memory;
}

void saved_inputs_start(SavedInputs *inputs) {
    for (int s = 0; s < 2; s++) inputs->slots[s].transfer = (Transfer){event_create(false), event_create(false)};
}

static size_t bytes_of(const SavedInputs *inputs, int rows) { return (size_t)rows * inputs->channels * sizeof(floatX); }

void saved_input_await(const SavedInputs *inputs, int layer) {
    if (inputs->layers[layer].slot) fsdp_await_transfer(&inputs->layers[layer].slot->transfer);
}

void saved_input_send(const SavedInputs *inputs, int layer, int rows) {
    const SavedInput *input = &inputs->layers[layer];
    if (!input->on_host) return;
    fsdp_start_transfer(&input->slot->transfer, input->on_host, input->slot->memory, bytes_of(inputs, rows));
}

void saved_input_fetch(const SavedInputs *inputs, int layer, int rows) {
    if (layer < 0 || !inputs->layers[layer].on_host) return;
    const SavedInput *input = &inputs->layers[layer];
    fsdp_start_transfer(&input->slot->transfer, input->slot->memory, input->on_host, bytes_of(inputs, rows));
}
