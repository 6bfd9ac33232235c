// What a run reports as it goes: lines on the terminal, and objects in metrics.jsonl and samples.jsonl. Only rank 0
// writes. docs/running.md lists the keys.
#pragma once

#include "lib/base/files.h"

BEGIN_C_LINKAGE

// How a step's tokens, of all ranks, were spread over the experts. All zeros for a dense model.
typedef struct {
    double busiest;       // the most that any expert got, over the mean
    double top_tenth;     // the share that went to a layer's busiest tenth, as a mean over the layers
    double idle;          // the share of experts that got none
    double balance_loss;  // before its weight; 0 unless it is on
} LoadReport;

// Sums over preference pairs. All zeros in plain fine-tuning.
typedef struct {
    double pairs, loss;
    double wins;  // pairs whose reward margin is above 0
    double reward_margin, chosen_log_p, rejected_log_p;
} PairSums;

char *pairs_as_json(const PairSums *sums, const char *prefix);  // their means, as keys to append; to be freed

typedef struct {
    int step, n_steps, epoch;  // from 1
    double loss, gradient_norm, lr;
    int64_t tokens, supervised_tokens;  // of all ranks, without padding
    double seconds, flops;
    LoadReport load;
    PairSums pairs;
    bool skipped;  // the weights were left as they were
} StepReport;

typedef struct {
    int step, number;
    const char *prompt, *answer;
    const int *answer_ids;  // with the token that ended it, if one did
    int answer_length;
    bool finished;
} SampleReport;

// One JSON object a line. The file is made with the first. Without a path they are dropped.
typedef struct {
    char *path;
    File file;
    uint64_t bytes;
} Journal;

typedef struct {
    Journal steps, samples;
    double peak_flops;     // of all ranks; 0 when unknown
    double usual_seconds;  // a running mean of the steps', for the time left
    int steps_timed;
} Metrics;

// samples.jsonl lies beside `path`. A run that resumes after `step` > 0 keeps the records of the steps up to it, and
// makes later ones again.
Metrics metrics_open(const char *path, int step, double peak_flops);
void metrics_step(Metrics *metrics, const StepReport *report);  // all ranks call this: it gathers the GPUs' health
void metrics_validation(Metrics *metrics, int step, double loss, double accuracy, const PairSums *pairs);
void metrics_sample(Metrics *metrics, const SampleReport *report);

// The last record of a run that has exported, and of no other.
void metrics_finish(Metrics *metrics, int steps);
bool metrics_end_in_finish(const char *path);

END_C_LINKAGE
