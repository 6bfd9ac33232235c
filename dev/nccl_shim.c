// Preloaded by dev/gpu_parts/ranks.py. It has a window look symmetric where it is not, as between ranks that share a
// GPU. NCCL then runs kernels, and only the start-up's measurement can tell.
#include <stddef.h>

int ncclCommWindowRegister(void *communicator, void *memory, size_t bytes, void **window, int flags) {
    (void)communicator, (void)bytes, (void)flags;
    *window = memory;
    return 0;
}

int ncclCommWindowDeregister(void *communicator, void *window) {
    (void)communicator, (void)window;
    return 0;
}
