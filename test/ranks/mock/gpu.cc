// Dresses the CPU back end up as GPUs with NCCL, so that kernels/cuda/collectives/nccl_*.cu run as they are. MPI moves
// the bytes.
//
// MOCK is a list of words that say what is wrong with the machine, such as "old_driver". With MOCK_RANK, only that rank
// has the faults. Rank 0 prints the calls that matter, each on a line that starts with "nccl: ".
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <string>

#include "kernels/cuda/collectives/nccl_calls.cuh"
#include "kernels/cuda/collectives/sm_probe.cuh"

static long number(const char *name, long otherwise) {
    return getenv(name) ? strtol(getenv(name), nullptr, 10) : otherwise;
}

static int own_rank() { return group_rank(GROUP_WORLD); }

static bool has(const std::string &fault) {
    const std::string faults = std::string(" ") + (getenv("MOCK") ? getenv("MOCK") : "") + " ";
    return number("MOCK_RANK", own_rank()) == own_rank() && faults.find(" " + fault + " ") != std::string::npos;
}

static void record(const std::string &call) {
    if (own_rank() == 0) printf("nccl: %s\n", call.c_str());
}

static void hang_if(const std::string &fault) {
    while (has(fault)) pause();
}

// ---------------------------------------------------------------------------------------------------------------
// The GPU. The linker's --wrap brings these calls here.

static const size_t GPU_BYTES = (size_t)8 << 30;
static size_t used_bytes;
static int sms_left;
static char device_window, host_window;

extern "C" {
Device __real_backend_init(int local_rank, int local_ranks);
void *__real_device_allocate(size_t bytes);

Device __wrap_backend_init(int local_rank, int local_ranks) {
    Device device = __real_backend_init(local_rank, local_ranks);
    device.is_gpu = true, device.sharers = 1;
    device.memory_bytes = device.free_bytes = GPU_BYTES;
    device.visible_gpus = has("one_gpu") || has("gpu_per_task") ? 1 : local_ranks;
    snprintf(device.bus_id, sizeof device.bus_id, "0000:%02d:00.0", has("one_gpu") ? 0 : own_rank());
    if (has("gpus_of_slurm")) {
        const std::string list = getenv("CUDA_VISIBLE_DEVICES");  // of single digits, such as 0,1
        device.visible_gpus = (int)(list.size() + 1) / 2;
        snprintf(device.bus_id, sizeof device.bus_id, "0000:0%c:00.0", list[local_rank % device.visible_gpus * 2]);
        gethostname(device.uuid, sizeof device.uuid);
    }
    if (getenv("MOCK_NODE_RANKS")) {
        setenv("NCCL_HOSTID", std::to_string(own_rank() / number("MOCK_NODE_RANKS", 1)).c_str(), 1);
    }
    return device;
}

size_t __wrap_backend_free_bytes(void) { return GPU_BYTES - used_bytes; }

void *__wrap_device_allocate(size_t bytes) {
    if (bytes > __wrap_backend_free_bytes()) fail_run("the mock GPU is out of memory");
    used_bytes += bytes;
    return __real_device_allocate(bytes);
}
}

int sms_left_to_collectives() { return sms_left; }
void leave_sms_to_collectives(int sms) { sms_left = sms; }

cudaError_t cudaDriverGetVersion(int *version) {
    *version = has("old_driver") ? 12040 : 13000;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
    attributes->type = pointer == &device_window ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    return cudaSuccess;
}

static bool ran_a_kernel;

bool ends_without_sms(const std::function<void()> &queue) {
    ran_a_kernel = true;
    queue();
    return !ran_a_kernel;
}

// ---------------------------------------------------------------------------------------------------------------
// NCCL

struct MockCommunicator {
    Group group;
    bool wants_copy_engines, has_window, has_buffers;
};

ncclResult_t ncclGetVersion(int *version) {
    *version = (int)number("MOCK_VERSION", NCCL_VERSION_CODE);
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t) { return "a system error"; }
const char *ncclGetLastError(ncclComm_t) { return "as asked"; }

static void read_nccl_conf() {
    if (has("conf_turns_p2p_off")) setenv("NCCL_P2P_DISABLE", "1", 0);
    if (has("conf_wants_32_blocks")) setenv("NCCL_MIN_CTAS", "32", 0);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    read_nccl_conf();
    *id = {};
    return has("no_interface") ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int, ncclUniqueId, int, ncclConfig_t *config) {
    const Group group = made == &communicators[GROUP_SHARD].nccl ? GROUP_SHARD : GROUP_REPLICA;
    const bool wants_copy_engines = config->CTAPolicy != 0;
    record(wants_copy_engines ? "connect for the copy engines" : "connect on " + std::to_string(config->maxCTAs));
    read_nccl_conf();
    int first_blocks = config->maxCTAs;
    ranks_broadcast(&first_blocks, sizeof first_blocks, 0, group);
    if (config->maxCTAs != first_blocks) fail_run("the mock NCCL was given different limits on its blocks");
    hang_if("hangs_connecting");
    if (has("broken_multicast") && number("NCCL_NVLS_ENABLE", 1) != 0) return ncclSystemError;
    if (has("refuses_policy") && wants_copy_engines) return ncclSystemError;
    *made = new MockCommunicator{group, wants_copy_engines, false, false};
    return ncclSuccess;
}

static ncclResult_t end(ncclComm_t communicator, const char *call) {
    record(call);
    delete communicator;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) { return end(communicator, "destroy"); }
ncclResult_t ncclCommAbort(ncclComm_t communicator) { return end(communicator, "abort"); }

static char *window_start;
static size_t window_bytes;

// Outside the window NCCL would run kernels, with no SM left for them. Within it, a rank writes to its own offset in
// the others' windows.
static void require_symmetric(const void *in, void *out, size_t out_bytes, Group group) {
    const size_t from = (uintptr_t)in - (uintptr_t)window_start, to = (uintptr_t)out - (uintptr_t)window_start;
    if (from >= window_bytes || to >= window_bytes || to + out_bytes > window_bytes) {
        fail_run("the mock NCCL was given a buffer outside its window");
    }
    size_t first = to;
    ranks_broadcast(&first, sizeof first, 0, group);
    if (to != first) fail_run("the mock NCCL was given different offsets in its window");
}

// Faults are named by their path: "window_spoils", "shard_hangs", "replica_fails".
static ncclResult_t move(decltype(&ranks_all_gather) how, const void *in, void *out, size_t bytes, ncclComm_t c) {
    const std::string path = c->has_window ? "window" : c->group == GROUP_SHARD ? "shard" : "replica";
    if (!c->has_buffers) used_bytes += (size_t)number("MOCK_BUFFERS_MIB", 0) << 20;
    c->has_buffers = true;
    ran_a_kernel = !c->has_window || !c->wants_copy_engines || has("runs_kernels");
    hang_if(path + "_hangs");
    if (c->has_window) require_symmetric(in, out, bytes * group_size(c->group), c->group);
    how(out, in, bytes, c->group);
    static int moves;
    const bool is_late = ++moves > 5;  // the start-up test is over
    if (has(path + "_spoils") || (has("spoils_late") && is_late)) ((char *)out)[bytes - 1] ^= 1;
    return has(path + "_fails") ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t, ncclComm_t communicator, void *) {
    return move(ranks_all_gather, in, out, count, communicator);
}

// A group of calls must be an all-to-all: one piece to and from each peer, back to back.
static struct {
    const char *in;
    char *out;
    size_t bytes;
    int pieces;
    ncclComm_t communicator;
} grouped;

ncclResult_t ncclGroupStart() {
    grouped = {};
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t, int peer, ncclComm_t communicator, void *) {
    if (peer == 0) grouped.in = (const char *)in, grouped.bytes = count, grouped.communicator = communicator;
    grouped.pieces++;
    return in == grouped.in + peer * count ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t, int peer, ncclComm_t, void *) {
    if (peer == 0) grouped.out = (char *)out;
    grouped.pieces++;
    return out == grouped.out + peer * count ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclGroupEnd() {
    if (grouped.pieces != 2 * group_size(grouped.communicator->group)) return ncclSystemError;
    return move(ranks_all_to_all, grouped.in, grouped.out, grouped.bytes, grouped.communicator);
}

#if HAS_COPY_ENGINE_PATH
ncclResult_t ncclAlltoAll(const void *in, void *out, size_t count, ncclDataType_t, ncclComm_t communicator, void *) {
    return move(ranks_all_to_all, in, out, count, communicator);
}

ncclResult_t ncclMemAlloc(void **memory, size_t bytes) {
    if (has("cannot_allocate")) return ncclSystemError;
    *memory = window_start = (char *)memset(__wrap_device_allocate(window_bytes = bytes), 0xff, bytes);
    return ncclSuccess;
}

ncclResult_t ncclMemFree(void *memory) {
    record("free");
    used_bytes -= window_bytes;
    device_free(memory);
    return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t communicator, void *, size_t, ncclWindow_t *window, int) {
    if (has("cannot_register")) return ncclSystemError;
    record("register");
    *window = has("null_window") ? nullptr : has("host_window") ? &host_window : &device_window;
    communicator->has_window = *window == &device_window;
    return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t) {
    record("deregister");
    return ncclSuccess;
}
#endif
