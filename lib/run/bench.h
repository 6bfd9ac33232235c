// What --bench reports.
#pragma once

#include "lib/report/metrics.h"
#include "lib/run/plan.h"

BEGIN_C_LINKAGE

// Sums over the timed steps.
typedef struct {
    int steps;
    int64_t tokens;  // of this rank, without padding
    double flops;    // of all real ranks
    double seconds;
    long launches;
    double link_bytes;
    LoadReport load;        // of the last step
    double reference_rate;  // tokens a second of the reference pass; 0 without one
} BenchResult;

void bench_print(const BenchResult *result, const Plan *plan, const Device *device);

END_C_LINKAGE
