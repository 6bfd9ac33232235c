// What a run has seen so far: the data's counts, and its first, best and latest losses. Every checkpoint holds a copy,
// so --keep-best and --patience survive a resume, and any export can say how it came about.
#pragma once

#include "lib/base/json.h"
#include "lib/formats/dataset.h"
#include "lib/report/metrics.h"

BEGIN_C_LINKAGE

typedef struct {
    double loss, accuracy;
    int step;  // -1: there is none
} Score;

typedef struct {
    Score score;
    PairSums pairs;
} Evaluation;

typedef struct {
    int64_t examples, tokens;
    uint32_t fingerprint;
} DataCounts;

typedef struct {
    DataCounts train, validation;
    Score first_step, last_step;  // of training, which has no accuracy
    Score first, best, last;      // of validation
    int evaluations_without_gain;
    bool began_from_adapter;
    uint32_t reference_fingerprint;  // 0 without a reference
} History;

// `saved` is what history_as_json() wrote, or NULL.
History history_from_json(const Json *saved);
char *history_as_json(const History *history);  // to be freed

// Losses on other validation data cannot be compared, and are dropped with a warning.
void history_set_data(History *history, const Dataset *train, const Dataset *validation);

void history_add_step(History *history, int step, double loss);

// A resumed run evaluates its checkpoint's step again. That counts once.
void history_add_evaluation(History *history, Score score);

void history_forget_best(History *history);

END_C_LINKAGE
