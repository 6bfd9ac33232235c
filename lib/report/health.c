#include "lib/report/health.h"

#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/ranks/ranks.h"
#include "lib/report/nvml.h"

#define READING_SECONDS 0.25
#define REPEAT_SECONDS 1800  // of a warning whose cause lasts
// Ranks run in lockstep, so all take equally long over a step; the one that holds them up shows by its clock.
#define LAGGING_CLOCK 0.85  // of the median
#define LAGGING_STEPS 5     // in a row, counting only those with a new reading

// ---------------------------------------------------------------------------------------------------------------------
// This rank's readings

// Power and clock are the readings' means, the temperature their highest, the throttle reasons all that were seen.
typedef struct {
    GpuReading reading;
    int n_readings;  // 0: the step was too short for one, and these are the figures of the step before
    bool exists;
} Summary;

static Summary own;
static pthread_mutex_t own_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t reader;
static sem_t stop_reading;

static double running_mean(double mean, double value, int count) {
    return isnan(mean) ? value : isnan(value) ? mean : mean + (value - mean) / count;
}

static void add_reading(GpuReading next) {
    pthread_mutex_lock(&own_lock);
    if (own.n_readings++ > 0) {
        next.watts = running_mean(own.reading.watts, next.watts, own.n_readings);
        next.clock_mhz = running_mean(own.reading.clock_mhz, next.clock_mhz, own.n_readings);
        next.celsius = fmax(own.reading.celsius, next.celsius);
        next.throttle |= own.reading.throttle;
    }
    own.reading = next;
    pthread_mutex_unlock(&own_lock);
}

static struct timespec time_after(double seconds) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    long nanoseconds = time.tv_nsec + (long)(seconds * 1e9);
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

static void *read_until_exit(void *unused) {
    for (;;) {
        struct timespec next = time_after(READING_SECONDS);
        if (sem_timedwait(&stop_reading, &next) == 0) return unused;
        add_reading(nvml_read());
    }
}

// NVML must not be unloaded under a call; but a call to a GPU that has failed may never return.
static void stop_reader(void) {
    sem_post(&stop_reading);
    struct timespec limit = time_after(2);
    pthread_timedjoin_np(reader, NULL, &limit);
}

static void start_reader(void) {
    sigset_t all, before;
    sigfillset(&all);
    sem_init(&stop_reading, 0, 0);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // the thread inherits this, so signals go to the others
    if (pthread_create(&reader, NULL, read_until_exit, NULL) != 0)
        fail_run("cannot start a thread for the GPU's sensors.");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    atexit(stop_reader);
}

// ---------------------------------------------------------------------------------------------------------------------
// All ranks' GPUs, as rank 0 follows them

typedef enum { TROUBLE_HEAT, TROUBLE_LAG, TROUBLE_CORRECTED, TROUBLE_UNCORRECTED, N_TROUBLES } Trouble;

typedef struct {
    char name[160];
    bool exists;
    double corrected_errors, uncorrected_errors;  // that need no further word
    int lagging_steps;
    double quiet_until[N_TROUBLES];
} Gpu;

static Gpu *gpus;  // (ranks), or NULL if none can be read

void health_start(const char *bus_id) {
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    Gpu gpu = {.exists = own.exists = nvml_open(bus_id)};
    snprintf(gpu.name, sizeof gpu.name, "the GPU of rank %d (%s on %s)", this_rank(), bus_id, host);
    if (gpu.exists) {
        add_reading(nvml_read());
        gpu.corrected_errors = fmax(own.reading.corrected_errors, 0);  // those of earlier jobs did no harm
        start_reader();
    }
    if (ranks_minimum(!gpu.exists) > 0) return;
    gpus = allocate(rank_count(), sizeof *gpus);
    ranks_all_gather(gpus, &gpu, sizeof gpu, GROUP_WORLD);
}

static bool may_warn(Gpu *gpu, Trouble trouble) {
    if (seconds_now() < gpu->quiet_until[trouble]) return false;
    gpu->quiet_until[trouble] = seconds_now() + REPEAT_SECONDS;
    return true;
}

static int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

// The upper median, so that of two GPUs the slower is held against the faster.
static double median_clock(const Summary *all) {
    double *clocks = allocate(rank_count(), sizeof *clocks);
    int count = 0;
    for (int rank = 0; rank < rank_count(); rank++) {
        if (all[rank].exists && !isnan(all[rank].reading.clock_mhz)) clocks[count++] = all[rank].reading.clock_mhz;
    }
    qsort(clocks, count, sizeof *clocks, compare_doubles);
    double median = clocks[count / 2];
    free(clocks);
    return median;
}

static void warn_of_troubles(Gpu *gpu, const GpuReading *now, double usual_mhz, int step) {
    if ((now->throttle & THROTTLED_FOR_HEAT) && may_warn(gpu, TROUBLE_HEAT)) {
        warn("step %d: %s throttles for heat, at %.0f C and %.0f MHz. Check its cooling.", step, gpu->name,
             now->celsius, now->clock_mhz);
    }
    gpu->lagging_steps = now->clock_mhz < LAGGING_CLOCK * usual_mhz ? gpu->lagging_steps + 1 : 0;
    if (gpu->lagging_steps >= LAGGING_STEPS && may_warn(gpu, TROUBLE_LAG)) {
        warn("step %d: %s lags the others, at %.0f MHz against %.0f, and all wait for it. Check its power and clocks.",
             step, gpu->name, now->clock_mhz, usual_mhz);
    }
    if (now->corrected_errors > gpu->corrected_errors && may_warn(gpu, TROUBLE_CORRECTED)) {
        warn("step %d: %s reports %.0f new corrected ECC errors. The results are right, but its memory may be failing.",
             step, gpu->name, now->corrected_errors - gpu->corrected_errors);
        gpu->corrected_errors = now->corrected_errors;
    }
    if (now->uncorrected_errors > gpu->uncorrected_errors && may_warn(gpu, TROUBLE_UNCORRECTED)) {
        warn(
            "step %d: %s reports %.0f uncorrected ECC errors since its driver was loaded. Move the run to another GPU.",
            step, gpu->name, now->uncorrected_errors);
        gpu->uncorrected_errors = now->uncorrected_errors;
    }
}

static void write_reading(FILE *out, const GpuReading *reading) {
    const struct {
        const char *key;
        double value;
        int decimals;
    } members[] = {{"power_w", reading->watts, 0},
                   {"temperature_c", reading->celsius, 0},
                   {"clock_mhz", reading->clock_mhz, 0},
                   {"memory_gib", reading->memory_gib, 2},
                   {"ecc_corrected", reading->corrected_errors, 0},
                   {"ecc_uncorrected", reading->uncorrected_errors, 0}};
    for (int i = 0; i < COUNT_OF(members); i++) {
        fprintf(out, "%s\"%s\": ", i ? ", " : "{", members[i].key);
        fprintf(out, isnan(members[i].value) ? "null" : "%.*f", members[i].decimals, members[i].value);
    }
    fputs(", \"throttle\": [", out);
    for (int bit = 0, count = 0; throttle_name(bit); bit++) {
        if (reading->throttle >> bit & 1) fprintf(out, "%s\"%s\"", count++ ? ", " : "", throttle_name(bit));
    }
    fputs("]}", out);
}

static char *judge_and_describe(const Summary *all, int step) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (!out) fail_run("out of host memory");
    double usual_mhz = median_clock(all);
    for (int rank = 0; rank < rank_count(); rank++) {
        fputs(rank ? ", " : "[", out);
        if (all[rank].n_readings > 0) warn_of_troubles(&gpus[rank], &all[rank].reading, usual_mhz, step);
        if (all[rank].exists) write_reading(out, &all[rank].reading);
        if (!all[rank].exists) fputs("null", out);
    }
    fputc(']', out);
    if (fclose(out) != 0) fail_run("out of host memory");
    return text;
}

char *health_check(int step) {
    if (!gpus) return NULL;
    pthread_mutex_lock(&own_lock);
    Summary summary = own;
    own.n_readings = 0;
    pthread_mutex_unlock(&own_lock);

    Summary *all = allocate(rank_count(), sizeof *all);
    ranks_all_gather(all, &summary, sizeof summary, GROUP_WORLD);
    char *text = this_rank() == 0 ? judge_and_describe(all, step) : NULL;
    free(all);
    return text;
}
