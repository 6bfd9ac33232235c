// Stands in for libnvidia-ml.so.1. The GPU at PCI bus N is described by the variable GPU_N:
// "mhz throttle_bits corrected_errors corrected_errors_a_reading uncorrected_errors"; "mute" answers nothing.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
enum { MHZ, THROTTLE, CORRECTED, CORRECTED_A_READING, UNCORRECTED, N_VALUES };

static struct {
    unsigned bus, values[N_VALUES];
    int status;
} gpu;

atomic_int mock_readings;

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **handle) {
    char name[16];
    gpu.bus = strtoul(strchr(bus_id, ':') + 1, NULL, 16);
    snprintf(name, sizeof name, "GPU_%u", gpu.bus);
    char *description = getenv(name);
    if (!description) return NOT_FOUND;
    gpu.status = strcmp(description, "mute") == 0 ? NOT_SUPPORTED : 0;
    for (int i = 0; i < N_VALUES; i++) gpu.values[i] = strtoul(description, &description, 0);
    *handle = &gpu;
    return 0;
}

static int status_of(void *handle, int is_valid) { return handle == &gpu && is_valid ? gpu.status : INVALID_ARGUMENT; }

int nvmlDeviceGetPowerUsage(void *handle, unsigned *milliwatts) {
    if (mock_readings++ > 0 && syscall(SYS_gettid) == getpid()) fputs("a step waited for the sensors\n", stderr);
    *milliwatts = 1000 * (600 + gpu.bus);
    return status_of(handle, 1);
}

int nvmlDeviceGetTemperature(void *handle, int sensor, unsigned *celsius) {
    *celsius = 70 + gpu.bus;
    return status_of(handle, sensor == 0);
}

int nvmlDeviceGetClockInfo(void *handle, int clock, unsigned *mhz) {
    *mhz = gpu.values[MHZ];
    return status_of(handle, clock == 1);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void *handle, unsigned long long *reasons) {
    *reasons = gpu.values[THROTTLE];
    return status_of(handle, 1);
}

int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long total_free_used[3]) {
    memcpy(total_free_used, (unsigned long long[]){80ULL << 30, 20ULL << 30, 60ULL << 30}, 3 * sizeof *total_free_used);
    return status_of(handle, 1);
}

int nvmlDeviceGetTotalEccErrors(void *handle, int is_uncorrected, int since, unsigned long long *count) {
    if (!is_uncorrected) gpu.values[CORRECTED] += gpu.values[CORRECTED_A_READING];
    *count = gpu.values[is_uncorrected ? UNCORRECTED : CORRECTED];
    return status_of(handle, since == 0);
}
