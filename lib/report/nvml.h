// One GPU's sensors, through NVIDIA's management library. That comes with the driver, so it is opened at run time.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// NaN where the GPU does not tell.
typedef struct {
    double watts, celsius, clock_mhz, memory_gib;
    double corrected_errors, uncorrected_errors;  // of ECC, since the driver was loaded
    uint64_t throttle;                            // why the clock is below its highest: bits, as throttle_name() says
} GpuReading;

#define THROTTLED_FOR_HEAT (0x20 | 0x40)
const char *throttle_name(int bit);  // NULL for one that this program does not know

// By PCI address, since CUDA and NVML number the GPUs differently. False without the library or the GPU.
bool nvml_open(const char *bus_id);
GpuReading nvml_read(void);  // may take milliseconds
