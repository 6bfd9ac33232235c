#include "lib/state/source.h"

#include <stdlib.h>

#include "lib/base/threads.h"

#define PAGE_BYTES 65536  // or a divisor of it; two pinned ranges must not share a page

void *block_buffer(int worker) {
    static void *buffers[MAX_WORKERS];
    if (buffers[worker]) return buffers[worker];
    buffers[worker] = aligned_alloc(PAGE_BYTES, BLOCK_BYTES);
    if (!buffers[worker]) fail_run("out of host memory");
    host_pin(buffers[worker], BLOCK_BYTES);
    return buffers[worker];
}

Dtype state_dtype(const Parameter *parameter, Array array) {
    const Dtype of_size[] = {DTYPE_OTHER, DTYPE_I8, DTYPE_BF16, DTYPE_OTHER, DTYPE_F32};
    return of_size[state_element_bytes(parameter, array)];
}

static void read_floats(float *out, const void *state, const Parameter *parameter, Array array, Range range) {
    state_read(out, state, parameter, array, range);
}

static bool read_bytes(void *out, Dtype dtype, const void *state, const Parameter *parameter, Array array,
                       Range range) {
    if (dtype != state_dtype(parameter, array)) return false;
    device_copy_aside(out, state_address(state, parameter, array, range.first), range.count * dtype_bytes(dtype));
    return true;
}

Source state_as_source(const State *state) {
    device_synchronize();
    return (Source){read_floats, read_bytes, state, state};
}
