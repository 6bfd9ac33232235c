// The memory plan: how much each layer keeps for the backward pass, how many ranks split the state, and what
// is offloaded to the host.
//
// It rehearses the real layout with a counting arena, so it needs no device and no weights, and is exact.
#pragma once

#include "lib/run/options.h"
#include "lib/state/activations.h"
#include "lib/state/state.h"

BEGIN_C_LINKAGE

typedef struct {
    const char *name;  // of what it computes again
    Keep keep;
} Level;

#define MAX_LEVELS 5

typedef struct {
    Topology topology;
    int rows, tiles;  // the most that a pack has
    int batch;
    int first_layer, n_layers;        // those that have a backward pass: the top ones, down to the lowest that trains
    const Level *levels[MAX_LEVELS];  // that a layer may take, smallest first; then NULL
    int climbed;                      // the sum of the layers' places in that list
    KeptWeights kept_weights;
    int offloads[N_OFFLOADS];  // the most pieces of each kind that go to the host
} Sizing;

static inline Keep layer_keeps(const Sizing *sizing, int layer) {
    if (layer < sizing->first_layer) return KEEP_NOTHING;
    return sizing->levels[(sizing->climbed + layer - sizing->first_layer) / sizing->n_layers]->keep;
}

typedef struct {
    void (*lay_out)(void *model, Arena *arena, const Sizing *sizing);
    void *model;
} Rehearsal;

typedef struct {
    double bytes;  // that are available
    int ranks;     // which share them
} Host;

typedef struct {
    Sizing sizing;
    Arena counted;
    size_t budget;
    void *collective_memory;  // the arena's first parts, if the ranks have been joined
    Host host;
    bool fits;
    bool rounds_unasked;  // if any layer rounds gate and up, that is the planner's choice
} Plan;

// Starts the back end and prints a run's first line. With --plan --gpu-gib it only describes such a GPU.
Device device_start(const Options *options);

// Fills in `needs`' topology and levels. Every rank calls it and gets the same plan. Under --plan it may not fit;
// otherwise that is an error. Other than under --plan it joins the ranks, and counts the memory that this takes.
Plan plan_memory(const Options *options, const Device *device, Sizing needs, Rehearsal rehearsal);

// The same packs with all the state on one rank, and little kept.
Plan plan_for_one_rank(const Plan *plan, Rehearsal rehearsal);

Arena plan_allocate(const Plan *plan);

void plan_print(const Plan *plan, bool with_parts);
// No packs: there is no data. Takes the text of traffic_print(), and frees it.
void plan_print_json(const Plan *plan, uint64_t disk_bytes, int packs, double fill, char *traffic);
double plan_peak_gib(const Plan *plan);
double plan_node_host_gib(const Plan *plan);  // what a node's ranks offload, with room for the processes themselves

END_C_LINKAGE
