// The host as a device: its cores and its memory.
#include <cblas.h>
#include <omp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cpu/common.h"

#define ALLOCATION_HEADER 4096  // holds the size, and keeps the alignment

static size_t host_bytes(void) { return (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE); }

Device backend_init(int local_rank, int local_ranks) {
    (void)local_rank;
    // OpenMP splits the products too: two thread pools would spin against each other.
    openblas_set_num_threads(1);
    if (!getenv("OMP_NUM_THREADS")) {
        int share_of_cores = (int)sysconf(_SC_NPROCESSORS_ONLN) / local_ranks;
        omp_set_num_threads(MAX(1, MIN(omp_get_num_procs(), share_of_cores)));
    }
    Device device = {.backend = "cpu", .has_fp8 = true, .memory_bytes = host_bytes(), .sharers = local_ranks};
    device.free_bytes = device.memory_bytes;
    int threads = omp_get_max_threads();
    snprintf(device.name, sizeof device.name, "%s cores, %d thread%s a rank", openblas_get_corename(), threads,
             threads == 1 ? "" : "s");
    return device;
}

size_t backend_free_bytes(void) { return (size_t)sysconf(_SC_AVPHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE); }

const char *backend_libraries(void) { return openblas_get_config(); }

void backend_set_workspace(void *memory) { (void)memory; }

// Mapped, so that the buffers which only CUDA's ops fill cost nothing.
void *device_allocate(size_t bytes) {
    size_t total = bytes + ALLOCATION_HEADER;
    char *memory = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail_run("out of host memory: cannot allocate %.2f GiB", (double)bytes / 0x1p30);
    madvise(memory, total, MADV_HUGEPAGE);  // only a hint
    memcpy(memory, &total, sizeof total);
    return memory + ALLOCATION_HEADER;
}

void device_free(void *memory) {
    if (!memory) return;
    size_t *header = (size_t *)((char *)memory - ALLOCATION_HEADER);
    munmap(header, *header);
}

void device_zero(void *memory, size_t bytes, Stream stream) {
    CPU_OP_ON(stream, "zero", 0);
    declare_access(memory, bytes, true);
    memset(memory, 0, bytes);
}

void device_forget(void *memory, size_t bytes) { memset(memory, 0xff, bytes); }

static void copy(const char *name, void *out, const void *in, size_t bytes, Stream stream) {
    CPU_OP_ON(stream, name, 0);
    declare_access(in, bytes, false);
    declare_access(out, bytes, true);
    memcpy(out, in, bytes);
}

void device_copy(void *out, const void *in, size_t bytes, Stream stream) { copy("copy", out, in, bytes, stream); }

void device_upload(void *device, const void *host, size_t bytes) {
    copy("upload", device, host, bytes, STREAM_COMPUTE);
}

void device_download(void *host, const void *device, size_t bytes) {
    copy("download", host, device, bytes, STREAM_COMPUTE);
    stream_synchronize(STREAM_COMPUTE);
}

void device_copy_aside(void *out, const void *in, size_t bytes) { memcpy(out, in, bytes); }

bool host_pin(void *memory, size_t bytes) {
    (void)memory, (void)bytes;
    return true;
}

void host_unpin(void *memory) { (void)memory; }

void pinned_copy(void *out, const void *in, size_t bytes, Stream stream) {
    copy("pinned_copy", out, in, bytes, stream);
}

void *device_address(void *memory) { return memory; }
