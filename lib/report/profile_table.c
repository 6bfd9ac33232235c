#include "lib/report/profile_table.h"

#include <stdio.h>
#include <stdlib.h>

#include "lib/ranks/ranks.h"

// Bytes read and written a second, at best of a few tries.
static double copy_bandwidth(const Arena *arena) {
    size_t half = arena->size[PART_SCRATCH] / 512 * 256;
    Event *start = event_create(true), *stop = event_create(true);
    double best = 0;
    for (int i = 0; i < 3; i++) {
        event_record(start, STREAM_COMPUTE);
        device_copy(arena->base[PART_SCRATCH] + half, arena->base[PART_SCRATCH], half, STREAM_COMPUTE);
        event_record(stop, STREAM_COMPUTE);
        double rate = 2.0 * (double)half / event_seconds(start, stop);
        best = MAX(best, rate);
    }
    event_destroy(start), event_destroy(stop);
    return best;
}

static bool is_wait(const OpTotal *op) {
    return strcmp(op->name, WAIT_OP_NAME) == 0 || strcmp(op->name, HOST_WAIT_OP_NAME) == 0;
}

static double seconds_of(const Profile *profile, const char *name) {
    for (int i = 0; i < profile->n_ops; i++) {
        if (strcmp(profile->ops[i].name, name) == 0) return profile->ops[i].seconds;
    }
    return 0;
}

double profile_waited_seconds(const Profile *profile) { return seconds_of(profile, WAIT_OP_NAME); }

static int by_stream_then_slowest(const void *a, const void *b) {
    const OpTotal *x = a, *y = b;
    if (x->stream != y->stream) return x->stream < y->stream ? -1 : 1;
    return (x->seconds < y->seconds) - (x->seconds > y->seconds);
}

static void print_op(const OpTotal *op, double step_seconds, double peak_flops, double peak_bytes) {
    bool by_flops = op->flops > 0;
    if (strstr(op->name, "fp8") || strstr(op->name, "int8")) peak_flops *= 2;
    double rate = (by_flops ? op->flops : op->bytes) / op->seconds, ceiling = by_flops ? peak_flops : peak_bytes;
    char rate_text[32] = "", share_text[16] = "";
    if (rate > 0) {
        snprintf(rate_text, sizeof rate_text, "%.*f %s", by_flops && rate < 1e13 ? 2 : 0,
                 rate / (by_flops ? 1e12 : 1e9), by_flops ? "TFLOP/s" : "GB/s   ");
    }
    if (rate > 0 && ceiling > 0) snprintf(share_text, sizeof share_text, "%.0f%%", 100 * rate / ceiling);
    say("  %-28s %9.2f %6.1f%% %9ld %14s %8s", op->name, 1e3 * op->seconds, 100 * op->seconds / step_seconds,
        op->launches, rate_text, share_text);
}

void profile_print(Profile profile, const Device *device, const Arena *arena) {
    const char *streams[N_STREAMS] = {"compute", "collective", "inputs'", "upload", "update", "download", "spare"};
    double bandwidth = copy_bandwidth(arena), busy = 0;
    long launches = 0;
    qsort(profile.ops, profile.n_ops, sizeof(OpTotal), by_stream_then_slowest);
    say("profile of one step on rank 0: %.1f ms", 1e3 * profile.seconds);
    say("  %-28s %9s %7s %9s %14s %8s", "op", "ms", "share", "launches", "rate   ", "ceiling");
    for (const OpTotal *op = profile.ops; op < profile.ops + profile.n_ops; op++) {
        bool computes = op->stream == STREAM_COMPUTE;
        if (!computes && op > profile.ops && op[-1].stream != op->stream)
            say(" on the %s stream:", streams[op->stream]);
        if (!is_wait(op)) print_op(op, profile.seconds, device->peak_flops, computes ? bandwidth : 0);
        if (computes || !device->is_gpu) busy += op->seconds;  // the CPU runs the streams in turn
        launches += op->launches;
    }
    if (device->is_gpu) {
        say("  ceilings: %.0f TFLOP/s from the data sheet, twice that in FP8; %.0f GB/s of a copy, measured now",
            device->peak_flops / 1e12, bandwidth / 1e9);
    }
    say("  the host took %.1f ms to queue the step's %s launches", 1e3 * profile.host_seconds,
        with_commas(launches).text);
    say("  the device idled %.1f ms between ops", 1e3 * (profile.seconds - busy));
    say("  compute waited %.1f ms on collectives", 1e3 * profile_waited_seconds(&profile));
    const double for_host = seconds_of(&profile, HOST_WAIT_OP_NAME);
    if (for_host > 0) say("  compute waited %.1f ms on copies to and from the host", 1e3 * for_host);
}

double profile_print_wait(const Profile *profile, const Device *device) {
    double waited = profile_waited_seconds(profile);
    for (int i = 0; !device->is_gpu && i < profile->n_ops; i++) {
        if (profile->ops[i].stream == STREAM_COLLECTIVE) waited += profile->ops[i].seconds;  // a CPU hides nothing
    }
    waited = -ranks_minimum(-waited);
    say("wait that was not hidden: %.1f ms of a step of %.1f ms, on the rank that waited longest", 1e3 * waited,
        1e3 * profile->seconds);
    return waited;
}
