// Starts NCCL: chooses the path that collectives take, tests it, and says what it found.
//
// From 2.28 NCCL can move an all-gather or an all-to-all with the copy engines alone, within one node and between
// registered windows. Where it cannot, it runs kernels and does not say so. So we first look for each known cause,
// which gives the user a reason, and then measure. All ranks take every decision together.
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "kernels/collective_sms.h"
#include "kernels/cuda/collectives/nccl_calls.cuh"
#include "kernels/cuda/collectives/sm_probe.cuh"

static constexpr double CONNECT_SECONDS = 55, TEST_SECONDS = 30;
static constexpr size_t LARGE_PIECE_BYTES = 64 << 20;
static constexpr char COPY_ENGINES_VARIABLE[] = "TRAIN_QWEN_COPY_ENGINES";  // 1 tries across nodes too, for tests

// Why the copy engines cannot be used; empty if nothing is known against them.
using Obstacle = std::string;

// ---------------------------------------------------------------------------------------------------------------
// Agreeing with the other ranks

using Line = std::array<char, 256>;

static std::vector<Line> gather_lines(const std::string &text, Group group) {
    Line own = {};
    snprintf(own.data(), own.size(), "%s", text.c_str());
    std::vector<Line> all(group_size(group));
    ranks_all_gather(all.data(), &own, sizeof own, group);
    return all;
}

// That of the lowest rank that has one.
static Obstacle on_any_rank(const Obstacle &own) {
    for (const Line &line : gather_lines(own, GROUP_WORLD)) {
        if (line[0]) return line.data();
    }
    return "";
}

static Obstacle on_any_rank(ncclResult_t result, const char *call) {
    return on_any_rank(result == ncclSuccess ? "" : std::string(call) + " failed: " + ncclGetErrorString(result));
}

static std::string variable(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

// The most ranks of this group that NCCL finds on one node. It goes by the host's name, or by NCCL_HOSTID.
static int most_neighbours(Group group) {
    char host[128] = "";
    gethostname(host, sizeof host - 1);
    const std::vector<Line> all = gather_lines(getenv("NCCL_HOSTID") ? variable("NCCL_HOSTID") : host, group);
    long most = 1;
    for (const Line &line : all) most = std::max(most, (long)std::count(all.begin(), all.end(), line));
    return (int)most;
}

// ---------------------------------------------------------------------------------------------------------------
// NCCL's settings. It adds those of nccl.conf to the environment at a rank's first id or communicator.

static int number_in(const char *name, int otherwise = 0) {
    const long value = strtol(variable(name).c_str(), nullptr, 0);
    return value > 0 ? (int)std::min(value, 64L) : otherwise;  // NCCL has at most 64 channels, each a block
}

static bool variable_is(const char *name, std::initializer_list<const char *> values) {
    auto matches = [&](const char *value) { return strcasecmp(variable(name).c_str(), value) == 0; };
    return std::any_of(values.begin(), values.end(), matches);
}

// The SMs that NCCL will take if we ask for `asked`. These variables win over a communicator's own setting.
static int sms_after_settings(int asked) {
    int channels = std::min(number_in("NCCL_MAX_CTAS", asked), number_in("NCCL_MAX_NCHANNELS", 64));
    for (const char *least : {"NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_P2P_NCHANNELS"}) {
        channels = std::max(channels, number_in(least));
    }
    int sms = 1;
    while (sms < channels) sms *= 2;
    return sms;
}

static void check_settings() {
    if (!variable_is(COPY_ENGINES_VARIABLE, {"", "0", "1"})) {
        fail_input("%s: expected 0 or 1, found %s.", COPY_ENGINES_VARIABLE, getenv(COPY_ENGINES_VARIABLE));
    }
    // Each rank applies these by itself, and ranks with different counts of channels wait for each other for ever.
    for (const char *name : {"NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_P2P_NCHANNELS",
                             "NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_P2P_NCHANNELS"}) {
        const std::vector<Line> all = gather_lines(variable(name).empty() ? "not set" : variable(name), GROUP_WORLD);
        for (size_t rank = 1; rank < all.size(); rank++) {
            if (all[rank] == all[0]) continue;
            fail_input("%s is %s on rank 0, and %s on rank %zu. Give all ranks the same, as with mpirun -x %s.", name,
                       all[0].data(), all[rank].data(), rank, name);
        }
    }
}

static bool p2p_is_off() { return number_in("NCCL_P2P_DISABLE") || variable_is("NCCL_P2P_LEVEL", {"LOC", "0"}); }

static const char *advice_for(Group group, int neighbours) {
    if (!variable_is("NCCL_NVLS_ENABLE", {"0"})) return "Try NCCL_NVLS_ENABLE=0.";
    if (neighbours < group_size(group)) {
        return "Set NCCL_SOCKET_IFNAME to the interface that joins the nodes, or try NCCL_IB_DISABLE=1.";
    }
    return p2p_is_off() ? "Give /dev/shm 1 GiB or more, or try NCCL_SHM_DISABLE=1." : "Try NCCL_P2P_DISABLE=1.";
}

static std::string version_text(int code) {
    return std::to_string(code / 10000) + "." + std::to_string(code / 100 % 100) + "." + std::to_string(code % 100);
}

// The header chose which calls this program makes. Patch releases add none.
static std::string loaded_name() {
    int version = 0;
    ncclGetVersion(&version);
    if (version / 100 < NCCL_VERSION_CODE / 100) {
        fail_input(
            "this program was built for NCCL %s, and has loaded the older %s. Take that one's folder out of "
            "LD_LIBRARY_PATH, or build for it with `make NCCL_HOME=FOLDER`.",
            version_text(NCCL_VERSION_CODE).c_str(), version_text(version).c_str());
    }
    return "NCCL " + version_text(version);
}

// With the version, which a run that fails here has not printed yet.
static void advise(Group group, const char *what_to_try) {
    snprintf(communicators[group].advice, sizeof communicators[group].advice,
             "%s This is %s, and NCCL_DEBUG=INFO tells more.", what_to_try, loaded_name().c_str());
}

// ---------------------------------------------------------------------------------------------------------------
// Connecting and testing

static ncclResult_t connect(Group group, int sms, [[maybe_unused]] bool copy_engines) {
    ncclUniqueId id;
    if (group_rank(group) == 0 && ncclGetUniqueId(&id) != ncclSuccess) {
        fail_run("%s cannot open its socket (%s). Set NCCL_SOCKET_IFNAME to an interface that this node has.",
                 loaded_name().c_str(), ncclGetLastError(nullptr));
    }
    ranks_broadcast(&id, sizeof id, 0, group);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = std::max(sms, number_in("NCCL_MIN_CTAS"));
    ranks_broadcast(&config.maxCTAs, sizeof config.maxCTAs, 0, group);  // the others may not have read nccl.conf yet
    config.cgaClusterSize = 2;  // the products' blocks come in pairs, so the SMs that they leave free do too
#if HAS_COPY_ENGINE_PATH
    if (copy_engines) config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
#endif
    Communicator &own = communicators[group];
    watch_link("the start of NCCL", CONNECT_SECONDS, own.advice);
    ncclResult_t result = ncclCommInitRankConfig(&own.nccl, group_size(group), id, group_rank(group), &config);
    if (result != ncclSuccess) own.nccl = nullptr;
    return result;
}

static size_t test_piece_bytes(Group group) { return std::min(1 << 20, (32 << 20) / group_size(group) / 256 * 256); }
static size_t test_bytes(Group group) { return 2 * test_piece_bytes(group) * group_size(group); }

// Runs both collectives and compares with what MPI makes of the same bytes. NCCL takes its buffers at first use, and
// may choose another algorithm for large pieces, so such follow. Leaves `memory` zeroed.
static Obstacle test_collectives(char *memory, size_t bytes, Group group) {
    watch_link("NCCL's start-up test", TEST_SECONDS, communicators[group].advice);
    const size_t piece = test_piece_bytes(group), half = test_bytes(group) / 2;
    const size_t large = std::min(bytes / 2 / group_size(group) / 256 * 256, LARGE_PIECE_BYTES);
    std::vector<uint32_t> sent(half / 4), expected(half / 4), received(half / 4);
    for (bool gather : {true, false}) {
        const auto collective = gather ? nccl_all_gather : nccl_all_to_all;
        const char *name = gather ? "the all-gather" : "the all-to-all";
        for (size_t i = 0; i < sent.size(); i++) sent[i] = random_bits(2 * group_rank(GROUP_WORLD) + gather, i);
        device_upload(memory, sent.data(), half);
        device_synchronize();
        (gather ? ranks_all_gather : ranks_all_to_all)(expected.data(), sent.data(), piece, group);
        Obstacle fault = on_any_rank(collective(memory + half, memory, piece, group), name);
        if (!fault.empty()) return fault;
        stream_synchronize(STREAM_COLLECTIVE);
        device_download(received.data(), memory + half, half);
        fault = on_any_rank(received == expected ? "" : std::string(name) + " delivered wrong bytes");
        if (!fault.empty()) return fault;
        if (large <= piece) continue;
        fault = on_any_rank(collective(memory + large * group_size(group), memory, large, group), name);
        if (!fault.empty()) return fault;
        stream_synchronize(STREAM_COLLECTIVE);
    }
    device_zero(memory, bytes, STREAM_COMPUTE);
    device_synchronize();
    return "";
}

// Returns the SMs that the group's kernels will take.
static int start_kernels(char *memory, size_t bytes, Group group, int neighbours, bool heavy) {
    const int sms = sms_for_group(group, neighbours, heavy);
    advise(group, advice_for(group, neighbours));
    require_success(connect(group, sms, false), group);
    const Obstacle fault = test_collectives(memory, bytes, group);
    if (!fault.empty()) fail_run("in NCCL's start-up test, %s. %s", fault.c_str(), communicators[group].advice);
    return sms_after_settings(sms);
}

// ---------------------------------------------------------------------------------------------------------------
// The copy engines

#if HAS_COPY_ENGINE_PATH
static Obstacle known_obstacle(int neighbours) {
    if (variable_is(COPY_ENGINES_VARIABLE, {"0"})) return "TRAIN_QWEN_COPY_ENGINES is 0";
    if (neighbours < group_size(GROUP_SHARD) && !variable_is(COPY_ENGINES_VARIABLE, {"1"})) {
        return getenv("NCCL_HOSTID") ? "NCCL_HOSTID puts its ranks on several nodes" : "its ranks are on several nodes";
    }
    int driver = 0;
    CUDA_CHECK(cudaDriverGetVersion(&driver));
    if (driver < 12050) return "the copy engines need a driver for CUDA 12.5 or later";
    // Windows would go on using the direct links, which may be off because they hang.
    if (p2p_is_off()) return "NCCL_P2P_DISABLE or NCCL_P2P_LEVEL turns the direct links off";
    if (!variable_is("NCCL_CTA_POLICY", {"", "2", "ZERO"})) return "NCCL_CTA_POLICY is set";
    return "";
}

// Without symmetric memory, registering succeeds all the same. NCCL 2.28 then gives a host's handle, and 2.29 null.
static bool is_symmetric(ncclWindow_t window) {
    cudaPointerAttributes attributes = {};
    return window && cudaPointerGetAttributes(&attributes, window) == cudaSuccess &&
           attributes.type == cudaMemoryTypeDevice;
}

// The gather is in place, since the driver makes a copy within one GPU on its SMs.
static bool gathers_without_sms(char *memory) {
    const size_t piece = test_piece_bytes(GROUP_SHARD);
    return ends_without_sms([=] {
        require_success(nccl_all_gather(memory, memory + group_rank(GROUP_SHARD) * piece, piece, GROUP_SHARD),
                        GROUP_SHARD);
    });
}

static Obstacle try_copy_engines(void **memory, size_t bytes, int neighbours) {
    Communicator &own = communicators[GROUP_SHARD];
    advise(GROUP_SHARD, "Try TRAIN_QWEN_COPY_ENGINES=0, and then NCCL_P2P_DISABLE=1.");
    Obstacle found;
    auto stops = [&](const Obstacle &obstacle) { return !(found = obstacle).empty(); };
    if (stops(on_any_rank(known_obstacle(neighbours))) ||
        stops(on_any_rank(connect(GROUP_SHARD, SMS_FOR_NVLINK, true), "connecting for the copy engines")) ||
        stops(on_any_rank(known_obstacle(neighbours))) ||  // now with nccl.conf
        stops(on_any_rank(ncclMemAlloc(memory, bytes), "ncclMemAlloc"))) {
        return found;
    }
    watch_link("registering NCCL's window", TEST_SECONDS, own.advice);
    ncclResult_t registered = ncclCommWindowRegister(own.nccl, *memory, bytes, &own.window, NCCL_WIN_COLL_SYMMETRIC);
    if (registered != ncclSuccess) own.window = nullptr;
    if (stops(on_any_rank(registered, "ncclCommWindowRegister")) ||
        stops(on_any_rank(is_symmetric(own.window) ? "" : "NCCL has no symmetric memory between these GPUs")) ||
        stops(test_collectives((char *)*memory, bytes, GROUP_SHARD))) {
        return found;
    }
    on_any_rank("");  // so that no rank is late for the measurement
    return on_any_rank(gathers_without_sms((char *)*memory) ? "" : "a test gather waited for a free SM");
}

// Gives registered memory, or else an obstacle with everything undone.
static Obstacle start_copy_engines(void **memory, size_t bytes, int neighbours) {
    const Obstacle obstacle = try_copy_engines(memory, ROUND_UP(bytes, NCCL_WIN_REQUIRED_ALIGNMENT), neighbours);
    if (obstacle.empty()) return "";
    disconnect(GROUP_SHARD, true);
    if (*memory) ncclMemFree(*memory);
    *memory = nullptr;
    cudaGetLastError();  // the failure was expected, and must not be blamed on the next launch
    return obstacle;
}
#else
static Obstacle start_copy_engines(void **, size_t, int) { return "the copy engines need a build with NCCL 2.28"; }
#endif

const char *collectives_init(void **memory, size_t bytes, bool heavy) {
    static std::string description = loaded_name();
    check_settings();
    // Multicast through the NVSwitch serves reductions, which we do ourselves. Where it is broken, NCCL fails or hangs.
    setenv("NCCL_NVLS_ENABLE", "0", 0);

    *memory = nullptr;
    const int neighbours[N_GROUPS] = {0, most_neighbours(GROUP_SHARD), most_neighbours(GROUP_REPLICA)};
    bytes = std::max({bytes, test_bytes(GROUP_SHARD), test_bytes(GROUP_REPLICA)});
    const bool is_sharded = group_size(GROUP_SHARD) > 1;
    const Obstacle obstacle = is_sharded ? start_copy_engines(memory, bytes, neighbours[GROUP_SHARD]) : "";
    if (*memory) description += " | in a shard group: the copy engines, seen to gather while every SM was held";
    if (!*memory) *memory = device_allocate(bytes);

    int most_sms = 0;
    for (Group group : {GROUP_SHARD, GROUP_REPLICA}) {
        if (group_size(group) == 1 || communicators[group].nccl) continue;
        const int sms = start_kernels((char *)*memory, bytes, group, neighbours[group], heavy);
        most_sms = std::max(most_sms, sms);
        description += group == GROUP_SHARD ? " | in a shard group" : " | between groups";
        description += ": kernels on up to " + std::to_string(sms) + " SMs";
        if (group == GROUP_SHARD) description += ", not the copy engines, since " + obstacle;
    }
    watch_link(nullptr, 0, nullptr);
    if (heavy) leave_sms_to_collectives(most_sms);
    description += " | " + std::to_string(sms_left_to_collectives()) + " SMs set aside";
    return description.c_str();
}
