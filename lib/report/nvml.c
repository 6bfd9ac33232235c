#include "lib/report/nvml.h"

#include <dlfcn.h>
#include <math.h>
#include <stddef.h>

#include "kernels/linkage.h"

// From NVML's reference. Its enums are ints, and each function returns 0 for success.
enum { SENSOR_OF_DIE = 0, CLOCK_OF_SMS = 1, ERRORS_CORRECTED = 0, ERRORS_UNCORRECTED = 1, SINCE_DRIVER_LOAD = 0 };
typedef struct {
    unsigned long long total, free, used;
} MemoryBytes;

static struct {
    void *gpu;
    int (*power)(void *gpu, unsigned *milliwatts);
    int (*temperature)(void *gpu, int sensor, unsigned *celsius);
    int (*clock)(void *gpu, int clock, unsigned *mhz);
    int (*throttle)(void *gpu, unsigned long long *reasons);
    int (*memory)(void *gpu, MemoryBytes *bytes);
    int (*errors)(void *gpu, int kind, int since, unsigned long long *count);
} nvml;

const char *throttle_name(int bit) {
    static const char *const names[] = {"idle",       "clock_setting", "power_cap",  "hw_slowdown",
                                        "sync_boost", "sw_thermal",    "hw_thermal", "power_brake",
                                        "display",    "board_limit",   "reliability"};
    return bit < COUNT_OF(names) ? names[bit] : NULL;
}

bool nvml_open(const char *bus_id) {
    void *library = *bus_id ? dlopen("libnvidia-ml.so.1", RTLD_NOW) : NULL;
    if (!library) return false;
    int (*start)(void) = dlsym(library, "nvmlInit_v2");
    int (*find)(const char *bus_id, void **gpu) = dlsym(library, "nvmlDeviceGetHandleByPciBusId_v2");
    nvml.power = dlsym(library, "nvmlDeviceGetPowerUsage");
    nvml.temperature = dlsym(library, "nvmlDeviceGetTemperature");
    nvml.clock = dlsym(library, "nvmlDeviceGetClockInfo");
    nvml.throttle = dlsym(library, "nvmlDeviceGetCurrentClocksEventReasons");
    if (!nvml.throttle) nvml.throttle = dlsym(library, "nvmlDeviceGetCurrentClocksThrottleReasons");  // its older name
    nvml.memory = dlsym(library, "nvmlDeviceGetMemoryInfo");
    nvml.errors = dlsym(library, "nvmlDeviceGetTotalEccErrors");
    return start && find && start() == 0 && find(bus_id, &nvml.gpu) == 0;
}

static double count_errors(int kind) {
    unsigned long long count = 0;
    return nvml.errors && nvml.errors(nvml.gpu, kind, SINCE_DRIVER_LOAD, &count) == 0 ? (double)count : NAN;
}

GpuReading nvml_read(void) {
    GpuReading reading = {NAN, NAN, NAN, NAN, count_errors(ERRORS_CORRECTED), count_errors(ERRORS_UNCORRECTED), 0};
    unsigned value = 0;
    unsigned long long reasons = 0;
    MemoryBytes memory = {0};
    if (nvml.power && nvml.power(nvml.gpu, &value) == 0) reading.watts = value / 1e3;
    if (nvml.temperature && nvml.temperature(nvml.gpu, SENSOR_OF_DIE, &value) == 0) reading.celsius = value;
    if (nvml.clock && nvml.clock(nvml.gpu, CLOCK_OF_SMS, &value) == 0) reading.clock_mhz = value;
    if (nvml.throttle && nvml.throttle(nvml.gpu, &reasons) == 0) reading.throttle = reasons;
    if (nvml.memory && nvml.memory(nvml.gpu, &memory) == 0) reading.memory_gib = (double)memory.used / (1 << 30);
    return reading;
}
