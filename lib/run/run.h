// A fine-tuning run's life on the disk: starting or resuming, when to save, and when to stop. All ranks call these.
#pragma once

#include "lib/hf/model_files.h"
#include "lib/report/metrics.h"
#include "lib/run/options.h"
#include "lib/state/checkpoint.h"

BEGIN_C_LINKAGE

typedef struct {
    const Options *options;
    const ModelFiles *source;
    Checkpoint resumed;  // its folder is NULL for a fresh start
    Progress progress;
    Metrics metrics;
    char *checkpoints;  // the folder
    char *description;  // JSON: the model's and the data's fingerprints, and the options
    double last_saved;
    bool owes_save;
} Run;

// Claims --out. With --resume it finds the checkpoint, and takes its options. Nothing in --out changes yet.
Run run_open(Options *options, const ModelFiles *source, uint32_t data_fingerprint);

// Refuses a run that would find the disk full, or that is past its end. Checkpoints hold the table `trained`, and the
// run ends by writing `output_bytes`.
void run_check(const Run *run, int n_steps, const ParameterTable *trained, uint64_t output_bytes);

// Loads the trained state from the checkpoint or from `fresh_weights`, and only then makes --out this run's.
void run_start(Run *run, State *state, Source fresh_weights, double peak_flops);

// Counts a step and returns whether it may change the weights.
bool run_accepts_step(Run *run, StepReport *report);

// Saves if that is due. Returns false if a signal or the time limit has ended the run. Several bad steps in a row
// end it as a failure.
bool run_goes_on(Run *run, const State *state);

// For --export-from: claims --out, verifies the checkpoint, and takes its options as --resume would.
Checkpoint open_checkpoint_to_export(Options *options, const ModelFiles *source);

END_C_LINKAGE
