// The layers' inputs that wait on the host for the backward pass.
//
// Even and odd layers each take turns in one slot on the device. An input leaves while the next layer runs forward, and
// comes back while the layer above runs backward. The lowest layers' inputs go; each slot's last one stays where it is.
#pragma once

#include "lib/state/fsdp.h"

BEGIN_C_LINKAGE

typedef struct {
    floatX *memory;
    bool has_room;  // while laying out: the last input in it has left
    Transfer transfer;
} InputSlot;

typedef struct {
    InputSlot *slot;  // NULL if the input has other memory
    floatX *on_host;  // NULL if it stays on the device
} SavedInput;

typedef struct {
    InputSlot slots[2];
    SavedInput *layers;
    int n_layers, channels;
    size_t elements;  // of the largest pack's input
} SavedInputs;

// Begin, then place the inputs that need memory of their own, from the bottom up. That gives where the input's address
// is, or NULL if it has no slot. Lay out as often as needed, then start once.
void saved_inputs_begin(SavedInputs *inputs, int n_layers, int max_rows, int channels);
floatX **saved_inputs_place(SavedInputs *inputs, Arena *arena, int layer);
void saved_inputs_start(SavedInputs *inputs);

// Each does nothing for a layer that does not need it.
void saved_input_await(const SavedInputs *inputs, int layer);  // before the layer, in either direction
void saved_input_send(const SavedInputs *inputs, int layer, int rows);
void saved_input_fetch(const SavedInputs *inputs, int layer, int rows);  // `layer` may be -1

END_C_LINKAGE
