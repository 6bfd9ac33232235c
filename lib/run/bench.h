// What --bench reports.
#pragma once

#include "lib/report/metrics.h"
#include "lib/report/profile_table.h"
#include "lib/run/plan.h"
#include "lib/state/links.h"

BEGIN_C_LINKAGE

// Sums over the timed steps.
typedef struct {
    int steps;
    int64_t tokens;  // of this rank, without padding
    double flops;    // of all real ranks
    double seconds;
    long launches;
    Traffic traffic;
    LoadReport load;        // of the last step
    double reference_rate;  // tokens a second of the reference pass; 0 without one
} BenchResult;

// Around the timed steps. Both wait for the device.
BenchResult bench_begin(int steps);
void bench_end(BenchResult *result);

// Whether one more step should be profiled, for --profile or to measure the wait for real or rated links.
bool bench_profiles(const Options *options);

// `profile` is of that step, or NULL.
void bench_print(const BenchResult *result, const Profile *profile, const Plan *plan, const Device *device);

END_C_LINKAGE
