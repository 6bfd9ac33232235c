// A run that does nothing, on GPUs at the PCI buses 1, 2, 3...: idle_run METRICS_FILE STEPS. When METRICS_FILE is "-"
// it shows its progress instead, by a clock of its own on which a step takes 1/8 s.
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"
#include "lib/report/health.h"
#include "lib/report/metrics.h"

static _Thread_local long eighths = -1;  // negative: the real clock

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library uses reserved ones
int clock_gettime(clockid_t clock, struct timespec *now) {
    if (eighths < 0) return (int)syscall(SYS_clock_gettime, clock, now);
    *now = (struct timespec){eighths / 8, eighths % 8 * 125000000};
    return 0;
}

static void show_progress(int steps) {
    eighths = 0;
    progress_begin("sleeping", steps);
    while (eighths++ < steps) progress_add(1);
    progress_end();
    eighths = -1;
    say("awake");
}

// A step lasts until mock_nvml.c is asked once more.
static void wait_for_reading(void) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NOLOAD);
    atomic_int *readings = library ? dlsym(library, "mock_readings") : NULL;
    for (int before = readings ? *readings : 0; before > 0 && *readings == before;) usleep(1000);
}

static void record_steps(const char *path, int steps) {
    char bus_id[32];
    snprintf(bus_id, sizeof bus_id, "0000:%02X:00.0", this_rank() + 1);
    health_start(bus_id);
    static Metrics metrics;
    metrics = metrics_open(path, 0, 0);
    for (int step = 1; step <= steps; step++) {
        wait_for_reading();
        StepReport report = {.step = step, .n_steps = steps, .epoch = 1, .tokens = 1, .seconds = 1};
        metrics_step(&metrics, &report);
    }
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
