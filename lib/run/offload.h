// Offloading as the user sees it: what a plan costs, and whether the bus keeps up. plan.c
// chooses what goes, and lib/state/fsdp.c moves it.
#pragma once

#include "lib/run/plan.h"
#include "lib/state/weights.h"

BEGIN_C_LINKAGE

// What a plan offloads and what that costs. It prints nothing for a run that keeps to the GPU unasked.
void offload_print(const Plan *plan, bool with_parts);

// Pins what the arena has on the host, and then measures the bus. Nothing may have been loaded yet.
void offload_start(const Plan *plan, const Arena *arena, const Weights *weights, int chosen_experts);

// A forward pass of the layers is the shortest stretch that has to hide a copy: the backward pass takes longer.
typedef struct {
    double bus_rate, flop_rate;  // a second
    double flops;                // of the layers, for one token
    double weight_bytes_a_flop;  // of a layer whose weights are on the host, over its flops for one token
    double input_bytes_a_flop;   // likewise, for one token's input
    double optimizer_bytes;      // each way, in a step
} BusLoad;

// The fewest tokens in a pack that hide the weights and the optimizer state.
double offload_hiding_tokens(const BusLoad *load);

END_C_LINKAGE
