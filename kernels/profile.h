// Counts launches and, when asked, times every op. Each op of a back end runs between op_begin() and op_end().
#pragma once

#include "kernels/backend.h"

BEGIN_C_LINKAGE

// `name` is a literal. `flops` and `bytes` are what the maths needs; an op gives the one that bounds it and 0.
void op_begin(const char *name, Stream stream, double flops, double bytes);
void op_end(void);
void count_launch(void);
long launches_so_far(void);

#define WAIT_OP_NAME "wait"                // spans in which compute waits for collectives,
#define HOST_WAIT_OP_NAME "wait_for_host"  // and for what is offloaded
#define MAX_OP_TOTALS 64

typedef struct {
    const char *name;
    Stream stream;
    long launches;
    double seconds, flops, bytes;
} OpTotal;

typedef struct {
    OpTotal ops[MAX_OP_TOTALS];  // one a name and stream
    int n_ops;
    double seconds;       // on the compute stream, from start to stop
    double host_seconds;  // spent queueing, not waiting for the device
} Profile;

bool is_profiling(void);
void profile_start(void);
void profile_catch_up(void);  // before the host blocks on the device, so that this does not count as queueing
Profile profile_stop(void);

END_C_LINKAGE
