#include "kernels/profile.h"

#include <stdlib.h>
#include <string.h>

typedef struct Span {
    OpTotal op;
    Event *start, *stop;
    struct Span *previous;
} Span;

static long launches;
static Event *profile_began;  // NULL unless profiling
static Span *newest_span;

void count_launch(void) { launches++; }
long launches_so_far(void) { return launches; }

static Event *timed_event_on(Stream stream) {
    Event *event = event_create(true);
    event_record(event, stream);
    return event;
}

void op_begin(const char *name, Stream stream, double flops, double bytes) {
    if (!profile_began) return;
    Span *span = allocate(1, sizeof *span);
    *span = (Span){{name, stream, launches, 0, flops, bytes}, timed_event_on(stream), NULL, newest_span};
    newest_span = span;
}

void op_end(void) {
    if (!profile_began) return;
    newest_span->stop = timed_event_on(newest_span->op.stream);
    newest_span->op.launches = launches - newest_span->op.launches;
}

void profile_start(void) { profile_began = timed_event_on(STREAM_COMPUTE); }

int profile_stop(OpTotal totals[MAX_OP_TOTALS], double *elapsed_seconds) {
    Event *ended = timed_event_on(STREAM_COMPUTE);
    *elapsed_seconds = event_seconds(profile_began, ended);
    event_destroy(ended);
    event_destroy(profile_began);
    profile_began = NULL;

    int count = 0;
    while (newest_span) {
        Span *span = newest_span;
        int i = 0;
        while (i < count && (strcmp(totals[i].name, span->op.name) != 0 || totals[i].stream != span->op.stream)) i++;
        if (i == MAX_OP_TOTALS) fail_run("the profile has more than %d kinds of op", MAX_OP_TOTALS);
        if (i == count) totals[count++] = (OpTotal){.name = span->op.name, .stream = span->op.stream};
        totals[i].launches += span->op.launches;
        totals[i].seconds += event_seconds(span->start, span->stop);
        totals[i].flops += span->op.flops;
        totals[i].bytes += span->op.bytes;
        event_destroy(span->start);
        event_destroy(span->stop);
        newest_span = span->previous;
        free(span);
    }
    return count;
}
