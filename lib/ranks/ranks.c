#include "lib/ranks/ranks.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/ranks/bug_report.h"
#include "lib/ranks/transport.h"
#include "lib/ranks/watchdog.h"

static Place place = {0, 1, 0, 1};
static int ranks_in_shard_group = 1;
static double start_time;

#define FIRST_EXCHANGE_SECONDS 45
#define SECONDS_TO_END 7  // and a launcher takes about 2 more for the other ranks

// Most faults strike every rank alike. Higher ranks wait a little, and keep quiet if another has spoken.
static void fail_all_ranks(int exit_status, const char *message) {
    signal(SIGTERM, SIG_DFL);
    alarm(SECONDS_TO_END);  // in case MPI hangs too
    double patience = place.rank == 0 ? 0 : MIN(1.5 + 0.1 * place.rank, 4), start = seconds_now();
    bool reported = false;
    while (!(reported = transport_failure_announced()) && seconds_now() - start < patience) usleep(10000);
    if (reported) {
        sleep(2);  // the rank that spoke is ending the job
    } else {
        bug_report_print("failed: ", message);
        fflush(stdout);
        fprintf(stderr, "rank %d: %s\n", place.rank, message);
        transport_announce_failure();
    }
    transport_abort(exit_status);
}

static FailureHandler fail_alone;

static void report_and_fail_alone(int exit_status, const char *message) {
    bug_report_print("failed: ", message);
    fail_alone(exit_status, message);
}

void ranks_keep_bug_report(void) {
    bug_report_begin();
    if (place.size == 1) fail_alone = set_failure_handler(report_and_fail_alone);
}

// MPI connects two hosts when they first talk, and waits for long if it has chosen an interface that leads nowhere.
static void meet_other_ranks(void) {
    watchdog_set_rank(place.rank);
    watch_link("MPI's first exchange", FIRST_EXCHANGE_SECONDS,
               "Set OMPI_MCA_btl_tcp_if_include to the interface that joins the nodes, and check their firewalls.");
    place = transport_find_node();
    char *sent = allocate(2, place.size);
    transport_all_to_all(sent + place.size, sent, 1, GROUP_WORLD);
    free(sent);
    watch_link(NULL, 0, NULL);
}

// How many ranks the launcher says that it started; 0 if it says only that it is there, -1 without one.
static int launched_ranks(void) {
    const char *names[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        const char *value = getenv(names[i]);
        if (value) return (int)strtol(value, NULL, 10);
    }
    return getenv("PMIX_RANK") ? 0 : -1;
}

void ranks_start(void) {
    start_time = seconds_now();
    setvbuf(stdout, NULL, _IOLBF, 0);
    int launched = launched_ranks();
    if (launched == -1 || launched == 1) return;
    watchdog_start();
    place = transport_start();
    if (launched > place.size) {
        fail_input("the launcher started %d ranks, and %s sees %d. Use that library's mpirun, or srun with --mpi=pmix.",
                   launched, transport_name(), place.size);
    }
    if (place.size == 1) {
        transport_finish();
        watchdog_stop();
        return;
    }
    set_failure_handler(fail_all_ranks);
    meet_other_ranks();
}

void ranks_split(int shard_ranks) {
    ranks_in_shard_group = shard_ranks;
    if (place.size == 1) return;
    watch_on_host("the split into shard groups");
    transport_split(shard_ranks);
    watch_on_host(NULL);
}

void ranks_finish(void) {
    if (place.size == 1) return;
    ranks_barrier();
    watch_on_host("the end of MPI");
    transport_finish();
    watch_on_host(NULL);
    watchdog_stop();
}

double seconds_since_start(void) { return seconds_now() - start_time; }

int rank_on_node(void) { return place.local_rank; }
int ranks_on_node(void) { return place.local_size; }

int group_size(Group group) {
    if (group == GROUP_WORLD) return place.size;
    return group == GROUP_SHARD ? ranks_in_shard_group : place.size / ranks_in_shard_group;
}

int group_rank(Group group) {
    if (group == GROUP_WORLD) return place.rank;
    return group == GROUP_SHARD ? place.rank % ranks_in_shard_group : place.rank / ranks_in_shard_group;
}

void ranks_broadcast(void *data, size_t bytes, int root, Group group) {
    if (group_size(group) == 1) return;
    watch_on_host("a broadcast between hosts");
    transport_broadcast(data, bytes, root, group);
    watch_on_host(NULL);
}

void ranks_all_gather(void *out, const void *in, size_t bytes, Group group) {
    if (group_size(group) == 1) {
        memmove(out, in, bytes);
        return;
    }
    watch_on_host("an all-gather between hosts");
    transport_all_gather(out, in, bytes, group);
    watch_on_host(NULL);
}

void ranks_all_to_all(void *out, const void *in, size_t bytes, Group group) {
    if (group_size(group) == 1) {
        memcpy(out, in, bytes);
        return;
    }
    watch_on_host("an all-to-all between hosts");
    transport_all_to_all(out, in, bytes, group);
    watch_on_host(NULL);
}

// (group size, count), to be freed.
static double *gather_doubles(const double *values, int count, Group group) {
    double *all = allocate((size_t)group_size(group) * count, sizeof *all);
    ranks_all_gather(all, values, count * sizeof *all, group);
    return all;
}

void ranks_sum(double *values, int count, Group group) {
    double *all = gather_doubles(values, count, group);
    memset(values, 0, count * sizeof *values);
    for (int i = 0; i < group_size(group) * count; i++) values[i % count] += all[i];
    free(all);
}

double ranks_minimum(double value) {
    double *all = gather_doubles(&value, 1, GROUP_WORLD);
    for (int rank = 0; rank < place.size; rank++) value = MIN(value, all[rank]);
    free(all);
    return value;
}

void ranks_barrier(void) {
    watch_on_host("a barrier");
    ranks_minimum(0);
    watch_on_host(NULL);
}

bool ranks_try(void (*function)(void *context), void *context, Failure *failure) {
    int witness = (int)ranks_minimum(try_call(function, context, failure) ? place.size : place.rank);
    if (witness < place.size) ranks_broadcast(failure, sizeof *failure, witness, GROUP_WORLD);
    return witness == place.size;
}

static void print_line(FILE *out, const char *prefix, const char *format, va_list arguments) {
    char raw[4096], line[sizeof raw];
    vsnprintf(raw, sizeof raw, format, arguments);
    bug_report_add("%s%s", prefix, raw);
    if (place.rank != 0) return;
    spell_out_controls(line, sizeof line, raw, true);
    fprintf(out, "%s%s\n", prefix, line);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(stdout, "", format, arguments);
    va_end(arguments);
}

void warn(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(stderr, "warning: ", format, arguments);
    va_end(arguments);
}
