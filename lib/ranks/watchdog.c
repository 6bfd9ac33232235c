#include "lib/ranks/watchdog.h"

#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/error.h"
#include "lib/base/signals.h"
#include "lib/ranks/bug_report.h"

#define LINK_VARIABLE "TRAIN_QWEN_LINK_SECONDS"
#define SECONDS_TO_WARNING 50
#define SECONDS_FOR_RANK_0 5
#define TICK_SECONDS 0.1
#define PATIENCE_AFTER_SIGTERM 5.0  // seconds, at least

// The host runs ahead of the GPU, so the collective that is stuck is the oldest one whose event is still to come.
typedef struct Queued {
    const char *name, *subject;
    Event *done;  // NULL until the call that queues it has returned
    struct Queued *next;
} Queued;

typedef struct {
    const char *name, *advice;
    double limit, seconds;
} LinkWatch;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t thread;
static bool running;
static int own_rank = -1;  // while MPI starts
static double timeout = INFINITY, quiet_seconds, longest_usual_wait;
static double link_seconds;  // of LINK_VARIABLE, or 0
static LinkWatch link_watch;
static bool waits_for_disk = true, has_warned;
static char activity[128] = "start-up";
static const char *on_host;  // the outermost call
static int host_depth;
static Queued *oldest, *newest;

static double link_limit(double usual_seconds) { return link_seconds > 0 ? link_seconds : usual_seconds; }

static void drop_finished(void) {
    while (oldest && oldest->done && event_reached(oldest->done)) {
        Queued *finished = oldest;
        oldest = finished->next;
        event_destroy(finished->done);
        free(finished);
        quiet_seconds = 0;
    }
}

// MPI belongs to the main thread; the launcher or their own watchdogs end the other ranks.
static NO_RETURN void end_run(const char *message) {
    fprintf(stderr, "rank %d: %s\n", own_rank, message);
    // A hang strikes all ranks at once, and one report will do. When rank 0 ends, the launcher ends those that wait.
    // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): the lock keeps the main thread from going on
    if (own_rank != 0 && bug_report_is_kept()) sleep(SECONDS_FOR_RANK_0);
    bug_report_print("failed: ", message);
    _exit(EXIT_RUN_FAILED);
}

// To be freed.
static char *describe_stall(void) {
    return format_text("%s%s%s has made no progress for %.0f s, during %s", oldest ? oldest->name : on_host,
                       oldest ? " " : "", oldest ? oldest->subject : "", quiet_seconds, activity);
}

static NO_RETURN void give_up(const char *advice) {
    end_run(format_text("%s. Another rank or the network has stopped. Start again with --resume%s.", describe_stall(),
                        advice));
}

// A link may come back, and a slow rank is no fault, so the run goes on waiting.
static void warn_of_stall(void) {
    char *stall = describe_stall();
    fprintf(stderr,
            "warning: rank %d: %s. The run ends if that lasts %.0f s. If a link is at fault, try NCCL_P2P_DISABLE=1 "
            "within a node, and between nodes another interface in NCCL_SOCKET_IFNAME and "
            "OMPI_MCA_btl_tcp_if_include.\n",
            own_rank, stall, timeout);
    free(stall);
    has_warned = true;
}

// A node that fetches its container starts minutes after the others, so this is no reason to end the run.
static void warn_of_slow_start(void) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    fprintf(stderr,
            "warning: %s: MPI has waited %.0f s for the other ranks to start, and goes on waiting. If all are running, "
            "set OMPI_MCA_oob_tcp_if_include to the interface that joins the nodes (PRTE_MCA_prte_if_include in Open "
            "MPI 5), and check their firewalls.\n",
            host, link_watch.seconds);
    has_warned = true;
}

static void check_link(void) {
    link_watch.seconds += TICK_SECONDS;
    if (own_rank < 0 && !has_warned && link_watch.seconds > link_limit(SECONDS_TO_WARNING)) warn_of_slow_start();
    if (!link_watch.name || link_watch.seconds <= link_watch.limit) return;
    end_run(format_text("%s has not ended after %.0f s. %s If it is only slow, raise " LINK_VARIABLE ".",
                        link_watch.name, link_watch.limit, link_watch.advice));
}

// Counts its own ticks, not the clock, so a job that was suspended as a whole goes on.
static void *watch(void *unused) {
    for (bool go_on = true; go_on; usleep((useconds_t)(TICK_SECONDS * 1e6))) {
        pthread_mutex_lock(&lock);
        drop_finished();
        quiet_seconds = oldest || on_host ? quiet_seconds + TICK_SECONDS : 0;
        check_link();
        if (!waits_for_disk && !has_warned && quiet_seconds > link_limit(SECONDS_TO_WARNING)) warn_of_stall();
        if (quiet_seconds > timeout) give_up("; on slow disks, raise --collective-timeout");
        // A launcher also sends SIGTERM when a rank has died. Then there will be no next step at which to save.
        if (!waits_for_disk && !termination_received()) longest_usual_wait = MAX(longest_usual_wait, quiet_seconds);
        if (!waits_for_disk && quiet_seconds > MAX(PATIENCE_AFTER_SIGTERM, 2 * longest_usual_wait)) give_up("");
        go_on = running;
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

void watchdog_start(void) {
    const char *setting = getenv(LINK_VARIABLE);
    if (setting) {
        char *end = NULL;
        const double seconds = strtod(setting, &end);
        link_seconds = *end ? 0 : seconds;
    }
    running = true;
    if (pthread_create(&thread, NULL, watch, NULL) != 0) fail_run("cannot start the watchdog's thread");
}

void watchdog_set_rank(int rank) {
    const char *setting = getenv(LINK_VARIABLE);  // refused only now, when one rank can speak for all
    if (setting && *setting && !(link_seconds > 0))
        fail_input(LINK_VARIABLE ": expected seconds above 0, found %s.", setting);
    pthread_mutex_lock(&lock);
    own_rank = rank, has_warned = false;
    pthread_mutex_unlock(&lock);
}

void watchdog_set_timeout(double seconds) {
    pthread_mutex_lock(&lock);
    timeout = seconds;
    pthread_mutex_unlock(&lock);
}

void watch_link(const char *name, double seconds, const char *advice) {
    pthread_mutex_lock(&lock);
    link_watch = (LinkWatch){name, advice, link_limit(seconds), 0};
    pthread_mutex_unlock(&lock);
}

void watchdog_stop(void) {
    if (!running) return;
    pthread_mutex_lock(&lock);
    running = false;
    pthread_mutex_unlock(&lock);
    pthread_join(thread, NULL);
}

void watch_activity(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&lock);
    vsnprintf(activity, sizeof activity, format, arguments);
    waits_for_disk = false;
    pthread_mutex_unlock(&lock);
    va_end(arguments);
}

void watch_expect_disk_waits(void) {
    pthread_mutex_lock(&lock);
    waits_for_disk = true;
    pthread_mutex_unlock(&lock);
}

void watch_on_host(const char *name) {
    pthread_mutex_lock(&lock);
    host_depth += name ? 1 : -1;
    if (host_depth == (name ? 1 : 0)) on_host = name;
    quiet_seconds = 0;
    pthread_mutex_unlock(&lock);
}

void watch_on_stream_begin(const char *name, const char *subject) {
    if (!running) return;
    Queued *queued = allocate(1, sizeof *queued);
    *queued = (Queued){.name = name, .subject = subject};
    pthread_mutex_lock(&lock);
    *(oldest ? &newest->next : &oldest) = queued;
    newest = queued;
    pthread_mutex_unlock(&lock);
}

void watch_on_stream_end(void) {
    if (!running) return;
    Event *done = event_create(false);
    event_record(done, STREAM_COLLECTIVE);
    pthread_mutex_lock(&lock);
    newest->done = done;
    pthread_mutex_unlock(&lock);
}
