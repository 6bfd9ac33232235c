// A run that only sleeps, on GPUs at the PCI buses 1, 2, 3...: idle_run METRICS_FILE STEPS. It shows its progress
// when METRICS_FILE is "-", and else prints the shortest time that metrics_step() took.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"
#include "lib/report/health.h"
#include "lib/report/metrics.h"

#define STEP_MICROSECONDS 100000

static void show_progress(int steps) {
    progress_begin("sleeping", steps);
    for (int step = 0; step < steps; step++) {
        usleep(STEP_MICROSECONDS);
        progress_add(1);
    }
    progress_end();
    say("awake");
}

static void record_steps(const char *path, int steps) {
    char bus_id[32];
    snprintf(bus_id, sizeof bus_id, "0000:%02X:00.0", this_rank() + 1);
    health_start(bus_id);
    static Metrics metrics;
    metrics = metrics_open(path, 0, 0);
    double shortest = INFINITY;
    for (int step = 1; step <= steps; step++) {
        usleep(STEP_MICROSECONDS);
        StepReport report = {.step = step, .n_steps = steps, .epoch = 1, .tokens = 1, .seconds = 1};
        double start = seconds_now();
        metrics_step(&metrics, &report);
        shortest = fmin(shortest, seconds_now() - start);
    }
    say("%.6f", shortest);
}

int main(int argc, char **argv) {
    if (argc != 3) return EXIT_BAD_INPUT;
    ranks_start();
    int steps = (int)strtol(argv[2], NULL, 10);
    if (strcmp(argv[1], "-") == 0) {
        show_progress(steps);
    } else {
        record_steps(argv[1], steps);
    }
    ranks_finish();
    return 0;
}
