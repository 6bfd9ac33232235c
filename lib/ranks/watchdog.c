#include "lib/ranks/watchdog.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/error.h"
#include "lib/base/signals.h"

#define TICK_SECONDS 0.1
#define PATIENCE_AFTER_SIGTERM 5.0  // seconds, at least

// The host runs ahead of the GPU, so the collective that is stuck is the oldest one whose event is still to come.
typedef struct Queued {
    const char *name, *subject;
    Event *done;  // NULL until the call that queues it has returned
    struct Queued *next;
} Queued;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t thread;
static bool running;
static int own_rank;
static double timeout, quiet_seconds, longest_usual_wait;
static bool waits_for_disk = true;
static char activity[128] = "start-up";
static const char *on_host;  // the outermost call
static int host_depth;
static Queued *oldest, *newest;

static void drop_finished(void) {
    while (oldest && oldest->done && event_reached(oldest->done)) {
        Queued *finished = oldest;
        oldest = finished->next;
        event_destroy(finished->done);
        free(finished);
        quiet_seconds = 0;
    }
}

static NO_RETURN void give_up(const char *advice) {
    char *name = oldest ? format_text("%s %s", oldest->name, oldest->subject) : format_text("%s", on_host);
    fprintf(stderr,
            "rank %d: %s has made no progress for %.0f s, during %s. Another rank or the network has stopped. Start "
            "again with --resume%s.\n",
            own_rank, name, quiet_seconds, activity, advice);
    _exit(EXIT_RUN_FAILED);  // MPI belongs to the main thread; the launcher or their own watchdogs end the others
}

// Counts its own ticks, not the clock, so a job that was suspended as a whole goes on.
static void *watch(void *unused) {
    for (bool go_on = true; go_on; usleep((useconds_t)(TICK_SECONDS * 1e6))) {
        pthread_mutex_lock(&lock);
        drop_finished();
        quiet_seconds = oldest || on_host ? quiet_seconds + TICK_SECONDS : 0;
        if (quiet_seconds > timeout) give_up("; on slow disks, raise --collective-timeout");
        // A launcher also sends SIGTERM when a rank has died. Then there will be no next step at which to save.
        if (!waits_for_disk && !termination_received()) longest_usual_wait = MAX(longest_usual_wait, quiet_seconds);
        if (!waits_for_disk && quiet_seconds > MAX(PATIENCE_AFTER_SIGTERM, 2 * longest_usual_wait)) give_up("");
        go_on = running;
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

void watchdog_start(double timeout_seconds, int rank, int ranks) {
    if (ranks == 1) return;
    own_rank = rank;
    timeout = timeout_seconds;
    running = true;
    if (pthread_create(&thread, NULL, watch, NULL) != 0) fail_run("cannot start the watchdog's thread");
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
