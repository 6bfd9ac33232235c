// What a mixture's routers have in common: which rows are padding, how even the experts' load is, and the loss that
// evens it out. For a dense model all of this does nothing.
//
// That loss is E sum_e f_e P_e, where f_e is the share of rows that chose expert e, and P_e their mean probability of
// it, both over all layers' rows together. f is known only after a whole forward pass. So each pack has a loss of its
// own, and the step's is their mean, weighted by their tokens.
#pragma once

#include "dataloader.h"
#include "kernels/experts.h"
#include "lib/hf/config.h"
#include "lib/report/metrics.h"
#include "lib/run/options.h"
#include "lib/state/fsdp.h"

BEGIN_C_LINKAGE

typedef struct {
    const Config *config;
    RouterShape shape;
    double balance_weight;
    bool is_skewed;
    int64_t step_tokens;  // of all ranks

    // On the device:
    int *marks;                      // (T) -1 for a row of padding
    float *bias;                     // (E) on the logits, for --bench-skewed; else NULL
    float *counts;                   // (layers, E) over this rank's packs of the step
    float *pack_counts, *pack_sums;  // (E) of choices and of probabilities, over the layers
    float *d_probability;            // (E) the balancing loss's gradient, the same for every row; NULL if it is off
    double *balance_loss;            // this rank's part of the step's
} Routers;

Routers routers_for(const Config *config, const Options *options);  // refuses their flags for a dense model
void routers_lay_out(Routers *routers, Arena *arena, int max_rows);
void routers_start(const Routers *routers);

// route_backward() needs all probabilities, and not only the chosen experts' weights.
static inline bool routers_keep_probabilities(const Routers *routers) {
    return routers->balance_weight > 0 || !routers->shape.normalizes;
}

void routers_begin_pack(const Routers *routers, const Pack *pack);  // any pack

// A step counts each of its packs' layers once, and ends each forward pass before the backward pass begins.
void routers_begin_step(Routers *routers, int64_t tokens);
void routers_count(const Routers *routers, int layer, const Routing *routing, const float *probabilities);
void routers_end_forward(const Routers *routers, const Pack *pack);
LoadReport routers_finish_step(const Routers *routers, const Fsdp *fsdp);  // every rank calls it; waits for the device

END_C_LINKAGE
