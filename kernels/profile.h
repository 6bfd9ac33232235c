// Counts launches and, when asked, times every op. Each op of a back end runs between op_begin() and op_end().
#pragma once

#include "kernels/backend.h"

BEGIN_C_LINKAGE

// `name` is a literal. `flops` and `bytes` are what the maths needs; an op gives the one that bounds it and 0.
void op_begin(const char *name, Stream stream, double flops, double bytes);
void op_end(void);
void count_launch(void);
long launches_so_far(void);

typedef struct {
    const char *name;
    Stream stream;
    long launches;
    double seconds, flops, bytes;
} OpTotal;

#define MAX_OP_TOTALS 64
void profile_start(void);
int profile_stop(OpTotal totals[MAX_OP_TOTALS], double *elapsed_seconds);  // one total a name; returns their count

END_C_LINKAGE
