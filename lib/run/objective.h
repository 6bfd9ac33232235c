// The preference objectives. Each is a function from the log-probabilities of a pair's two members to a loss and its
// derivatives, and knows nothing of packs or of the model. docs/preferences.md has the formulas.
#pragma once

#include <stdbool.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

typedef enum { OBJECTIVE_SFT, OBJECTIVE_DPO, OBJECTIVE_IPO, OBJECTIVE_SIMPO, OBJECTIVE_ORPO } ObjectiveKind;
#define OBJECTIVE_CHOICES "sft|dpo|ipo|simpo|orpo"

typedef struct {
    int kind;
    double beta, margin, sft_weight;  // negative where the objective has no such thing
} Objective;

static inline bool objective_takes_pairs(const Objective *o) { return o->kind != OBJECTIVE_SFT; }
static inline bool objective_has_reference(const Objective *o) {
    return o->kind == OBJECTIVE_DPO || o->kind == OBJECTIVE_IPO;
}

typedef struct {
    double log_p;            // the sum over its targets
    double reference_log_p;  // the same under the reference
    int targets;
} Member;

typedef struct {
    double loss;
    double d_chosen, d_rejected;  // its derivatives by each member's log_p
    double reward_margin;         // positive if the model prefers the chosen member
} PairLoss;

PairLoss pair_loss(const Objective *objective, Member chosen, Member rejected);

END_C_LINKAGE
