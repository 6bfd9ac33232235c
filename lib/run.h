// A fine-tuning run's life on the disk: starting or resuming, when to save, and when to stop. All ranks call these.
#pragma once

#include "lib/checkpoint.h"
#include "lib/metrics.h"
#include "lib/model_files.h"
#include "lib/options.h"

BEGIN_C_LINKAGE

typedef struct {
    const Options *options;
    const ModelFiles *source;
    Checkpoint resumed;  // its folder is NULL for a fresh start
    Progress progress;
    Metrics metrics;
    char *checkpoints;  // the folder
    char *description;  // JSON: the model's and the data's fingerprints, and the options
    double started, last_saved;
} Run;

// Claims --out. With --resume it finds the checkpoint, and takes its options. Nothing in --out changes yet.
Run run_open(Options *options, const ModelFiles *source, uint32_t data_fingerprint);

// Refuses a run that would find the disk full, or that has nothing left to do.
void run_check(const Run *run, int n_steps);

// Loads the state from the checkpoint or the source, and only then makes --out this run's.
void run_start(Run *run, State *state, double peak_flops);

// Counts a step and returns whether it may change the weights. Ends the run after several bad steps in a row.
bool run_accepts_step(Run *run, StepReport *report);

// Saves if that is due. Returns false if a signal or the time limit has ended the run.
bool run_goes_on(Run *run, const State *state);

// --export-from
void export_from_checkpoint(const Options *options, const ModelFiles *source);

END_C_LINKAGE
