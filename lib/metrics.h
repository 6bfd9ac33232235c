// What a run reports as it goes: a line on the terminal and an object in metrics.jsonl. Only rank 0 writes.
#pragma once

#include "lib/files.h"

BEGIN_C_LINKAGE

typedef struct {
    int step, n_steps, epoch;  // from 1
    double loss, gradient_norm, lr;
    int64_t tokens, supervised_tokens;  // of all ranks, without padding
    double seconds, flops;
    bool skipped;  // the weights were left as they were
} StepReport;

typedef struct {
    File file;
    uint64_t bytes;
    double peak_flops;     // of all ranks; 0 when unknown
    double usual_seconds;  // a running mean of the steps', for the time left
    int steps_timed;
} Metrics;

// A run that resumes after `step` > 0 keeps the records of the steps up to it, and makes later ones again.
Metrics metrics_open(const char *path, int step, double peak_flops);
void metrics_step(Metrics *metrics, const StepReport *report);
void metrics_validation(Metrics *metrics, int step, double loss);
void metrics_sync(const Metrics *metrics);

END_C_LINKAGE
