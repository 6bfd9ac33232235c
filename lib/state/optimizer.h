// AdamW as in PyTorch, with gradient clipping and the learning rate's schedule.
#pragma once

#include "lib/base/flags.h"
#include "lib/state/fsdp.h"

BEGIN_C_LINKAGE

typedef enum { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE } Schedule;
#define SCHEDULE_CHOICES "constant|linear|cosine"

typedef struct {
    double lr, beta1, beta2, eps, weight_decay, clip;
    int schedule;   // a Schedule
    Amount warmup;  // in steps; negative for 3% of them
} OptimizerOptions;

// `step` is from 1. The rate rises to its peak at the last warm-up step, and would reach 0 one step after the run.
double learning_rate(const OptimizerOptions *options, int step, int n_steps);

// `update` counts the updates made, from 1. Follows fsdp_finish_step(), which gave the norm.
void optimizer_update(Fsdp *fsdp, const OptimizerOptions *options, double lr, double gradient_norm, int update);

END_C_LINKAGE
