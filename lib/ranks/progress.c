#include "lib/ranks/progress.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/ranks/ranks.h"

#define REDRAW_SECONDS 0.2
#define FIRST_LINE_SECONDS 2  // in a log; the pauses then grow with the time spent
#define LONGEST_PAUSE_SECONDS 60
#define BAR "========================"

static struct {
    const char *task;
    double total, done, started, next_shown;
    bool in_place, is_drawn;
} current;

// Open MPI gives every rank a pseudo-terminal, wherever its own output goes.
bool output_is_terminal(void) {
    const char *terminal = getenv("TERM");
    if (!isatty(STDOUT_FILENO) || (terminal && strcmp(terminal, "dumb") == 0)) return false;
    return !getenv("OMPI_COMM_WORLD_SIZE");
}

DurationText as_duration(double seconds) {
    DurationText result;
    long whole = (long)fmin(ceil(seconds), 1e9);
    snprintf(result.text, sizeof result.text, "%ld:%02ld:%02ld", whole / 3600, whole / 60 % 60, whole % 60);
    return result;
}

void progress_begin(const char *task, double total) {
    progress_end();
    if (this_rank() != 0) return;
    current.task = task;
    current.total = total;
    current.done = 0;
    current.in_place = output_is_terminal();
    current.started = seconds_now();
    current.next_shown = current.in_place ? REDRAW_SECONDS : FIRST_LINE_SECONDS;
}

void progress_add(double done) {
    current.done += done;
    double spent = seconds_now() - current.started;
    if (!current.task || spent < current.next_shown || current.done <= 0 || current.done >= current.total) return;
    double share = current.done / current.total;
    DurationText left = as_duration(spent / share - spent);
    if (!current.in_place) {
        say("%s: %d%% | %s left", current.task, (int)(100 * share), left.text);
        current.next_shown = spent + fmin(2 * spent, LONGEST_PAUSE_SECONDS);
        return;
    }
    // The cursor goes back to the margin, so that an error is written over the bar and not after it.
    const int width = (int)strlen(BAR);
    printf("%s [%-*.*s] %2d%% | %s left\033[K\r", current.task, width, (int)(width * share), BAR, (int)(100 * share),
           left.text);
    fflush(stdout);
    current.is_drawn = true;
    current.next_shown = spent + REDRAW_SECONDS;
}

void progress_end(void) {
    if (current.is_drawn) {
        fputs("\033[K", stdout);
        fflush(stdout);
    }
    current.task = NULL;
    current.is_drawn = false;
}
