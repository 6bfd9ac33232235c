// What --eval-only writes: lines on the terminal, and with --out also a run.json and a metrics.jsonl there.
#pragma once

#include "lib/report/metrics.h"
#include "lib/run/history.h"
#include "lib/run/options.h"

BEGIN_C_LINKAGE

// Claims --out, if it is given. Never replaces a run that has trained.
void eval_only_check(const Options *options);

Metrics eval_only_start(const Options *options);

// The last line, in JSON.
void eval_only_finish(Evaluation evaluation, const Dataset *data);

END_C_LINKAGE
