#include "kernels/profile.h"

#include <string.h>

// The host stays at most this many ops ahead. Further on it would block inside a launch, which looks like work.
#define OPS_IN_FLIGHT 128

typedef struct {
    OpTotal op;
    Event *start, *stop;
} Span;

static long launches;
static Event *began;  // NULL unless profiling
static Profile profile;
static Span spans[OPS_IN_FLIGHT];
static long n_begun, n_counted;

void count_launch(void) { launches++; }
long launches_so_far(void) { return launches; }
bool is_profiling(void) { return began; }

static OpTotal *total_of(const OpTotal *op) {
    for (OpTotal *total = profile.ops; total < profile.ops + profile.n_ops; total++) {
        if (strcmp(total->name, op->name) == 0 && total->stream == op->stream) return total;
    }
    if (profile.n_ops == MAX_OP_TOTALS) fail_run("the profile has more than %d kinds of op", MAX_OP_TOTALS);
    profile.ops[profile.n_ops] = (OpTotal){.name = op->name, .stream = op->stream};
    return &profile.ops[profile.n_ops++];
}

static void count_oldest_span(void) {
    const Span *span = &spans[n_counted++ % OPS_IN_FLIGHT];
    OpTotal *total = total_of(&span->op);
    double before = seconds_now();
    total->seconds += event_seconds(span->start, span->stop);
    profile.host_seconds -= seconds_now() - before;
    total->launches += span->op.launches;
    total->flops += span->op.flops;
    total->bytes += span->op.bytes;
}

void op_begin(const char *name, Stream stream, double flops, double bytes) {
    if (!began) return;
    if (n_begun - n_counted == OPS_IN_FLIGHT) count_oldest_span();
    Span *span = &spans[n_begun % OPS_IN_FLIGHT];
    span->op = (OpTotal){name, stream, launches, 0, flops, bytes};
    event_record(span->start, stream);
}

void op_end(void) {
    if (!began) return;
    Span *span = &spans[n_begun++ % OPS_IN_FLIGHT];
    event_record(span->stop, span->op.stream);
    span->op.launches = launches - span->op.launches;
}

void profile_start(void) {
    for (int i = 0; i < OPS_IN_FLIGHT; i++) spans[i] = (Span){.start = event_create(true), .stop = event_create(true)};
    device_synchronize();
    profile = (Profile){.host_seconds = -seconds_now()};
    began = event_create(true);
    event_record(began, STREAM_COMPUTE);
}

void profile_catch_up(void) {
    while (n_counted < n_begun) count_oldest_span();
}

Profile profile_stop(void) {
    Event *ended = event_create(true);
    event_record(ended, STREAM_COMPUTE);
    profile_catch_up();
    profile.host_seconds += seconds_now();
    profile.seconds = event_seconds(began, ended);
    for (int i = 0; i < OPS_IN_FLIGHT; i++) event_destroy(spans[i].start), event_destroy(spans[i].stop);
    event_destroy(ended);
    event_destroy(began);
    began = NULL;
    return profile;
}
