// Memory, streams, events and collectives. "Device" memory is the GPU's under CUDA and the host's on the CPU.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "kernels/host.h"

BEGIN_C_LINKAGE

typedef enum {
    STREAM_COMPUTE,     // every op that takes no stream
    STREAM_COLLECTIVE,  // units on their way here, from the other ranks or from the host, and gradients on their way
                        // out
    STREAM_INPUTS,      // the layers' inputs, to the host and back
    STREAM_UPLOAD,      // optimizer state that lives on the host passes through these three in turn
    STREAM_UPDATE,
    STREAM_DOWNLOAD,
    STREAM_SPARE,  // runs in the gaps that all others leave
    N_STREAMS
} Stream;

typedef struct {
    const char *backend;  // "cuda" or "cpu"
    char name[256];
    char bus_id[32];  // a GPU's PCI address, by which NVML knows it
    char uuid[16];    // tells GPUs apart where that does not: on other nodes, in containers, and as parts of one card
    int visible_gpus, direct_peers;  // that this rank sees, and the others among them whose memory it can reach
    bool is_gpu, has_fp8;
    size_t memory_bytes;  // all of the device's, or of the host's
    size_t free_bytes;
    int sharers;        // ranks that use it
    double peak_flops;  // the data sheet's dense bf16 rate, for MFU; 0 when unknown
} Device;

// Takes the device of rank `local_rank` among this node's `local_ranks`.
Device backend_init(int local_rank, int local_ranks);
size_t backend_free_bytes(void);
const char *backend_libraries(void);  // their names and versions; needs no device

// Ops keep partial sums and cuBLASLt's workspace here. Set it before the first op.
#define WORKSPACE_BYTES ((size_t)64 << 20)
void backend_set_workspace(void *memory);

void *device_allocate(size_t bytes);  // zeroed, aligned to 256 bytes
void device_free(void *memory);
void device_zero(void *memory, size_t bytes, Stream stream);
// Says that nothing will read these bytes. The CPU fills them with NaN, so that a test notices if something does.
void device_forget(void *memory, size_t bytes);
void device_copy(void *out, const void *in, size_t bytes, Stream stream);
void device_upload(void *device, const void *host, size_t bytes);    // in compute order; `host` is free on return
void device_download(void *host, const void *device, size_t bytes);  // waits for the compute stream
void stream_synchronize(Stream stream);
void device_synchronize(void);

// For threads that move files. They work from any thread, beside the streams and in no order with them: the caller sees
// to it that no op writes what they read, or touches what they write.
void device_copy_aside(void *out, const void *in, size_t bytes);  // to or from the host; returns when it is done
bool host_pin(void *memory, size_t bytes);  // if it can: copies within one pinned range then run at the link's speed
void host_unpin(void *memory);

// Between the device and one pinned range, in either direction. It returns at once.
void pinned_copy(void *out, const void *in, size_t bytes, Stream stream);
// The address by which ops reach `memory`, which is the device's or pinned. Pinned bytes cross the bus at each access.
void *device_address(void *memory);

typedef struct Event Event;
Event *event_create(bool timed);
void event_destroy(Event *event);
void event_record(Event *event, Stream stream);
void stream_wait(Stream stream, Event *event);    // an event that was never recorded holds nothing up
bool event_reached(Event *event);                 // from any thread
double event_seconds(Event *start, Event *stop);  // both timed; waits for `stop`

// ---------------------------------------------------------------------------------------------------------------
// Collectives. `bytes` is one rank's piece, and `in` of a gather may be this rank's piece of `out`.

// Allocates the zeroed memory that collectives read and write: `bytes` of it, the same on every rank. On return they
// have taken all else that they need. Returns a line on the path that they take. `heavy`: they will run for much of a
// step, so compute should make room.
const char *collectives_init(void **memory, size_t bytes, bool heavy);
void collective_all_gather(void *out, const void *in, size_t bytes, Group group);
void collective_all_to_all(void *out, const void *in, size_t bytes, Group group);
void collectives_finalize(void);

// A benchmark's stand-in for either: copies piece p from in + p * in_stride.
typedef struct {
    double seconds;  // for which it holds the stream, at least
    int sms;         // that it holds meanwhile, as NCCL's kernels do; 0 stands for the copy engines
} EmulatedLink;
void collective_emulate(void *out, const void *in, size_t in_stride, size_t bytes, int pieces, EmulatedLink link);
void collectives_emulate_sms(int sms);  // that the products leave free

END_C_LINKAGE
