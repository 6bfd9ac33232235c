// Collectives on GPUs are NCCL's.
//
// cuBLAS's Hopper kernels expect every SM, and slow down badly beside a NCCL kernel. From 2.28 NCCL can move an
// all-gather or an all-to-all with the copy engines alone, within one node and between registered windows. Where that
// fails its self-test, NCCL gets a few SMs and the matrix products are told to do without them.
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include <vector>

#include "kernels/cuda/common/runtime.cuh"

#define HAS_COPY_ENGINE_PATH (NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0))

#define NCCL_CHECK(call)                                                                               \
    do {                                                                                               \
        ncclResult_t result_ = (call);                                                                 \
        if (result_ != ncclSuccess) {                                                                  \
            fail_run("NCCL failed: %s (%s). NCCL_DEBUG=INFO tells more.", ncclGetErrorString(result_), \
                     ncclGetLastError(nullptr));                                                       \
        }                                                                                              \
    } while (0)

static constexpr int NCCL_SMS = 12;
static constexpr size_t TEST_PIECE_BYTES = 1 << 20;

static ncclComm_t communicators[N_GROUPS];

static ncclComm_t connect(Group group, bool copy_engines) {
    ncclUniqueId id;
    if (group_rank(group) == 0) NCCL_CHECK(ncclGetUniqueId(&id));
    ranks_broadcast(&id, sizeof id, 0, group);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = NCCL_SMS;
#if HAS_COPY_ENGINE_PATH
    if (copy_engines) config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
#else
    (void)copy_engines;
#endif
    ncclComm_t communicator;
    NCCL_CHECK(ncclCommInitRankConfig(&communicator, group_size(group), id, group_rank(group), &config));
    return communicator;
}

static ncclResult_t all_gather(void *out, const void *in, size_t bytes, Group group) {
    return ncclAllGather(in, out, bytes, ncclUint8, communicators[group], cuda_stream(STREAM_COLLECTIVE));
}

static ncclResult_t all_to_all(void *out, const void *in, size_t bytes, Group group) {
    cudaStream_t stream = cuda_stream(STREAM_COLLECTIVE);
#if HAS_COPY_ENGINE_PATH
    return ncclAlltoAll(in, out, bytes, ncclUint8, communicators[group], stream);
#else
    NCCL_CHECK(ncclGroupStart());
    for (int peer = 0; peer < group_size(group); peer++) {
        NCCL_CHECK(ncclSend((const char *)in + peer * bytes, bytes, ncclUint8, peer, communicators[group], stream));
        NCCL_CHECK(ncclRecv((char *)out + peer * bytes, bytes, ncclUint8, peer, communicators[group], stream));
    }
    return ncclGroupEnd();
#endif
}

void collective_all_gather(void *out, const void *in, size_t bytes, Group group) {
    OpScope scope("all_gather", 0, (double)bytes * (group_size(group) - 1), STREAM_COLLECTIVE);
    NCCL_CHECK(all_gather(out, in, bytes, group));
    count_launch();
}

void collective_all_to_all(void *out, const void *in, size_t bytes, Group group) {
    OpScope scope("all_to_all", 0, (double)bytes * (group_size(group) - 1), STREAM_COLLECTIVE);
    NCCL_CHECK(all_to_all(out, in, bytes, group));
    count_launch();
}

// ---------------------------------------------------------------------------------------------------------------
// Choosing the path

static bool on_every_rank(bool holds) {
    std::vector<char> all(group_size(GROUP_WORLD));
    char own = holds;
    ranks_all_gather(all.data(), &own, 1, GROUP_WORLD);
    return memchr(all.data(), 0, all.size()) == nullptr;
}

#if HAS_COPY_ENGINE_PATH
// What NCCL takes for one node: the same host name, and the same NCCL_HOSTID if that is set.
static bool shard_group_is_one_node() {
    char own[512] = "", first[sizeof own];
    gethostname(own, sizeof own / 2);
    const char *host_id = getenv("NCCL_HOSTID");
    if (host_id) snprintf(own + sizeof own / 2, sizeof own / 2, "%s", host_id);
    memcpy(first, own, sizeof own);
    ranks_broadcast(first, sizeof first, 0, GROUP_SHARD);
    return memcmp(first, own, sizeof own) == 0;
}

// Runs both collectives on `memory`, which has two pieces a rank, and compares with what MPI makes of the same bytes.
static bool collectives_work(char *memory) {
    size_t bytes = TEST_PIECE_BYTES * group_size(GROUP_SHARD);
    std::vector<uint32_t> sent(bytes / 4), expected(bytes / 4), received(bytes / 4);
    bool works = true;
    for (bool gather : {true, false}) {
        for (size_t i = 0; i < sent.size(); i++) sent[i] = random_bits(2 * group_rank(GROUP_WORLD) + gather, i);
        device_upload(memory, sent.data(), bytes);
        device_synchronize();
        (gather ? ranks_all_gather : ranks_all_to_all)(expected.data(), sent.data(), TEST_PIECE_BYTES, GROUP_SHARD);
        ncclResult_t result = (gather ? all_gather : all_to_all)(memory + bytes, memory, TEST_PIECE_BYTES, GROUP_SHARD);
        if (!on_every_rank(result == ncclSuccess)) return false;
        stream_synchronize(STREAM_COLLECTIVE);
        device_download(received.data(), memory + bytes, bytes);
        works = works && received == expected;
    }
    return on_every_rank(works);
}

// Returns the registered memory, or NULL with everything undone.
static void *try_copy_engines(size_t bytes) {
    const char *setting = getenv("TRAIN_QWEN_COPY_ENGINES");  // 0 never tries; 1 tries across nodes too, for tests
    if (!on_every_rank(setting ? strcmp(setting, "0") != 0 : shard_group_is_one_node())) return nullptr;
    bytes = ROUND_UP(MAX(bytes, 2 * TEST_PIECE_BYTES * group_size(GROUP_SHARD)), NCCL_WIN_REQUIRED_ALIGNMENT);
    ncclComm_t communicator = communicators[GROUP_SHARD] = connect(GROUP_SHARD, true);
    void *memory = nullptr;
    ncclWindow_t window = nullptr;
    if (on_every_rank(ncclMemAlloc(&memory, bytes) == ncclSuccess)) {
        ncclResult_t result = ncclCommWindowRegister(communicator, memory, bytes, &window, NCCL_WIN_COLL_SYMMETRIC);
        // Without support for symmetric memory the call succeeds and gives no window.
        if (on_every_rank(result == ncclSuccess && window) && collectives_work((char *)memory)) {
            device_zero(memory, bytes, STREAM_COMPUTE);
            device_synchronize();
            return memory;
        }
    }
    ncclCommAbort(communicator);
    if (memory) ncclMemFree(memory);
    cudaGetLastError();  // the failure was expected, and must not be blamed on the next launch
    return nullptr;
}
#else
static void *try_copy_engines(size_t) { return nullptr; }
#endif

const char *collectives_init(void **memory, size_t bytes, bool heavy) {
    bool sharded = group_size(GROUP_SHARD) > 1, replicated = group_size(GROUP_REPLICA) > 1;
    *memory = sharded ? try_copy_engines(bytes) : nullptr;
    bool copy_engines = *memory != nullptr;
    if (!copy_engines) {
        if (sharded) communicators[GROUP_SHARD] = connect(GROUP_SHARD, false);
        *memory = device_allocate(bytes);
    }
    if (replicated) communicators[GROUP_REPLICA] = connect(GROUP_REPLICA, false);
    if (heavy && (replicated || !copy_engines)) leave_sms_to_collectives(NCCL_SMS);

    static char description[128];
    int version = 0;
    NCCL_CHECK(ncclGetVersion(&version));
    snprintf(description, sizeof description, "NCCL %d.%d.%d%s, with %d SMs set aside", version / 10000,
             version / 100 % 100, version % 100, copy_engines ? ", set up for the copy engines" : "",
             sms_left_to_collectives());
    return description;
}

void collectives_finalize(void) {
    for (ncclComm_t communicator : communicators) {
        if (!communicator) continue;
        device_synchronize();
        NCCL_CHECK(ncclCommDestroy(communicator));
    }
}

// ---------------------------------------------------------------------------------------------------------------
// Emulation. The driver copies within a GPU on its SMs, so compute pays for these copies in full. Asking for the copy
// engines is no remedy: CUDA 13.0 ignores that, and later ones are reported to manage a quarter of NVLink's rate.
// The link's time is held from the host.

static timespec link_free_at;

static void CUDART_CB start_transfer(void *nanoseconds) {
    clock_gettime(CLOCK_MONOTONIC, &link_free_at);
    long total = link_free_at.tv_nsec + (long)(intptr_t)nanoseconds;
    link_free_at = {link_free_at.tv_sec + total / 1000000000, total % 1000000000};
}

static void CUDART_CB finish_transfer(void *) {
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &link_free_at, nullptr);
}

void collectives_emulate_sms(int sms) { leave_sms_to_collectives(sms); }

void collective_emulate(void *out, const void *in, size_t in_stride, size_t bytes, int pieces, double seconds) {
    OpScope scope("emulated_collective", 0, (double)bytes * (pieces - 1), STREAM_COLLECTIVE);
    cudaStream_t stream = cuda_stream(STREAM_COLLECTIVE);
    std::vector<void *> targets;
    std::vector<const void *> sources;
    for (int p = 0; p < pieces; p++) {
        char *target = (char *)out + p * bytes;
        const char *source = (const char *)in + p * in_stride;
        if (target != source) targets.push_back(target), sources.push_back(source);
    }
    if (seconds > 0) CUDA_CHECK(cudaLaunchHostFunc(stream, start_transfer, (void *)(intptr_t)(seconds * 1e9)));
#if CUDART_VERSION >= 13000
    std::vector<size_t> sizes(targets.size(), bytes);
    cudaMemcpyAttributes attributes = {};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    size_t first = 0;
    CUDA_CHECK(cudaMemcpyBatchAsync(targets.data(), sources.data(), sizes.data(), sizes.size(), &attributes, &first, 1,
                                    stream));
    count_launch();
#else
    for (size_t p = 0; p < targets.size(); p++) device_copy(targets[p], sources[p], bytes, STREAM_COLLECTIVE);
#endif
    if (seconds > 0) CUDA_CHECK(cudaLaunchHostFunc(stream, finish_transfer, nullptr));
}
