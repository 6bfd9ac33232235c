// The model's view of its parameters: units that come and go, and their matrices as linear layers. LoRA's adapters
// are a second table, whose units travel with the model's, so the model's code is the same with and without them.
#pragma once

#include "lib/state/activations.h"
#include "lib/state/adapters.h"
#include "lib/state/fsdp.h"

BEGIN_C_LINKAGE

typedef struct {
    ParameterTable table;
    Adapters adapters;
    Fsdp of_model, of_adapters;
    Fsdp *trained;  // one of those two

    // Scratch that all linear layers share. weights_add_scratch() gives the first three memory.
    void *by_columns;                  // a weight's copy in 8 bits, for the gradient of its input
    void *experts_scales;              // its scales, if it holds experts
    void *block_diagonal;              // see Adapter
    floatX *joined, *joined_gradient;  // (table.joined_elements) stacks of which only some matrices train
} Weights;

// Once the table is whole: either its parameters train, or their adapters alone, but none that `frozen` marks.
void weights_choose_trained(Weights *weights, const bool *frozen, const LoraOptions *lora, uint32_t seed);
void weights_freeze_all(Weights *weights);  // the adapters too

// Whether one of the table's parameters, or its adapter, trains.
bool weights_train(const Weights *weights, int parameter);

// The elements that one token meets in a unit's matrices, and in its frozen part's: all, and those that train.
typedef struct {
    double all, trained;
} UnitElements;
UnitElements unit_elements(const Weights *weights, int unit, int chosen_experts);

static inline bool weights_are_frozen(const Weights *weights) { return weights->trained != &weights->of_model; }

// As for fsdp_lay_out() and fsdp_start().
void weights_lay_out(Weights *weights, Arena *arena, Topology topology, bool accumulates);
void weights_start(Weights *weights);
void weights_add_scratch(Weights *weights, ActivationTable *common);

// A unit while it is whole on this rank. Gradients are NULL unless they were asked for and something trains.
typedef struct {
    int index;
    UnitWeights weights, frozen_part;
    floatX *gradient;
    floatX *adapters, *adapter_gradient;
} Unit;

void unit_prefetch(Weights *weights, int unit);            // starts its gather, if its slot is free
void unit_prefetch_from_host(Weights *weights, int unit);  // only of what lives there
Unit unit_acquire(Weights *weights, int unit, bool with_gradient);
void unit_release(Weights *weights, const Unit *unit);  // and sends its gradient off, which must be written whole

// The table's matrices [first, first + count), stacked. The caller adds the adapter's `hidden` and `d_hidden`, and the
// experts' rows.
Linear unit_linear(const Weights *weights, const Unit *unit, int first, int count);

typedef struct {
    const float *weight;
    float *gradient;  // NULL if it is frozen
} Vector;

Vector weights_vector(const Weights *weights, int parameter);

END_C_LINKAGE
