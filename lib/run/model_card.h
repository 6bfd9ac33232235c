// An export's README.md, as the Hugging Face hub shows it: the base model, the data's counts, the flags and the losses.
// It holds no path and no time, so that it can be published, and so that equal runs give equal exports.
#pragma once

#include "lib/run/history.h"
#include "lib/run/options.h"

BEGIN_C_LINKAGE

typedef struct {
    const Options *options;
    const History *history;
    int step;  // after which the weights were taken
} ModelCard;

// A README.md that `folder` has from the base model stays, under another name.
void model_card_write(const char *folder, const ModelCard *card, bool is_adapter);

END_C_LINKAGE
