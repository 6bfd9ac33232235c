// A fine-tuning run's life on the disk: starting or resuming, when to save, when to stop, and how to end. All ranks
// call these.
#pragma once

#include "lib/report/metrics.h"
#include "lib/report/wall_time.h"
#include "lib/run/best.h"
#include "lib/run/outputs.h"
#include "lib/run/saver.h"

BEGIN_C_LINKAGE

typedef struct {
    const Options *options;
    const ModelFiles *source;
    Inputs model_inputs, data_inputs;
    Checkpoint resumed;  // its folder is NULL for a fresh start
    bool is_finished;    // before this program began: there is nothing to do
    Progress progress;
    int n_steps;
    History history;
    Best best;
    Metrics metrics;
    char *description;  // JSON: the model's and the data's fingerprints, the options, and the data's renderings
    Serving serving;

    char *checkpoints;  // the folder
    Saver saver;
    int saved_step;  // of the newest checkpoint, whole or under way; 0 without one
    double last_saved, last_step_ended;
    bool owes_save;
} Run;

// Claims --out. With --resume it finds the checkpoint, and takes its options. Nothing in --out changes yet.
Run run_open(Options *options, const ModelFiles *source, const Dataset *train, const Dataset *validation);

// Refuses a run that would find the disk full, or that is past its end. From here on `run` must stay where it is.
void run_check(Run *run, int n_steps, const Outputs *outputs);

// Loads the model's state, and only then makes --out this run's. What trains is in `trained`, which may be `model`,
// and comes from the checkpoint or else from `fresh_weights`.
void run_start(Run *run, State *model, State *trained, Source fresh_weights, double peak_flops);

// Counts a step and returns whether it may change the weights. If a shard has changed, it saves and ends the run.
bool run_accepts_step(Run *run, StepReport *report);

// Saves if that is due. Returns false if a signal or the time limit has ended the run. Several bad steps in a row
// end it as a failure.
bool run_goes_on(Run *run);

// With validation data, a run evaluates before its first step, after every so many, and after the last.
bool run_evaluates(const Run *run);

// Reports an evaluation of the present weights, and saves them if they are to be kept. Returns false if --patience has
// run out.
bool run_takes_evaluation(Run *run, Evaluation evaluation);

// Exports `trained`, or with --keep-best the best weights, and records that the run has finished. `last_loss` is that
// of the final weights on any data: if it is not finite the run fails. If the export fails, the run saves before it
// ends.
void run_finish(Run *run, const Outputs *outputs, Source trained, double last_loss);

// For --export-from. The first claims --out, verifies the checkpoint, and takes its options as --resume would.
Checkpoint open_checkpoint_to_export(Options *options, const ModelFiles *source);
void export_opened_checkpoint(const Checkpoint *checkpoint, const Outputs *outputs);

END_C_LINKAGE
