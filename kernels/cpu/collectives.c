// Collectives on the CPU are MPI's.
#include <time.h>

#include "kernels/cpu/common.h"

const char *collectives_init(void **memory, size_t bytes, bool heavy) {
    (void)heavy;
    *memory = device_allocate(bytes);
    return "MPI";
}

void collective_all_gather(void *out, const void *in, size_t bytes, Group group) {
    CPU_OP_ON(STREAM_COLLECTIVE, "all_gather", 0);
    declare_access(in, bytes, false);
    declare_access(out, bytes * group_size(group), true);
    ranks_all_gather(out, in, bytes, group);
}

void collective_all_to_all(void *out, const void *in, size_t bytes, Group group) {
    CPU_OP_ON(STREAM_COLLECTIVE, "all_to_all", 0);
    declare_access(in, bytes * group_size(group), false);
    declare_access(out, bytes * group_size(group), true);
    ranks_all_to_all(out, in, bytes, group);
}

void collective_emulate(void *out, const void *in, size_t in_stride, size_t bytes, int pieces, EmulatedLink link) {
    CPU_OP_ON(STREAM_COLLECTIVE, "emulated_collective", 0);
    declare_access(in, in_stride * (pieces - 1) + bytes, false);
    declare_access(out, bytes * pieces, true);
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    for (int p = 0; p < pieces; p++) memmove((char *)out + p * bytes, (const char *)in + p * in_stride, bytes);
    long nanoseconds = deadline.tv_nsec + (long)(link.seconds * 1e9);
    deadline = (struct timespec){deadline.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL);
}

void collectives_finalize(void) {}

void collectives_emulate_sms(int sms) { (void)sms; }
