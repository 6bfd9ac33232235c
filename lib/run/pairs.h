// Between the head and a preference objective: sums a pack's log-probabilities by member, and spreads each member's
// weight over its targets. It runs on the host, in double and in row order, since what matters is a small difference of
// two long sums.
#pragma once

#include "dataloader.h"
#include "lib/report/metrics.h"
#include "lib/run/objective.h"
#include "lib/state/fsdp.h"

BEGIN_C_LINKAGE

// (2 * n_pairs) chosen and rejected in turns, to be freed. `device_log_p` is the head's, and this waits for it.
Member *pack_members(const Pack *pack, const float *device_log_p);

// Adds the pack's pairs to `sums`. Unless `device_weights` is NULL, it gets what each target counts for in the mean
// loss of `pairs_in_step` pairs.
void pairs_judge(PairSums *sums, const Objective *objective, const Pack *pack, const float *device_log_p,
                 float *device_weights, int pairs_in_step);

// Makes `sums` those of all ranks.
double pairs_mean_loss(PairSums *sums, const Fsdp *fsdp);

END_C_LINKAGE
