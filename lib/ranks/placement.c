#include "lib/ranks/placement.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/ranks/bug_report.h"
#include "lib/ranks/ranks.h"

typedef struct {
    char host[64];
    int cpus, ranks_on_node;
    bool has_one_core;  // of several
    Device device;
} Seat;

// The lowest CPU that is a thread of the same core.
static int core_of(int cpu) {
    char *path = format_text("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu), list[32];
    FILE *file = fopen(path, "r");
    if (file && fgets(list, sizeof list, file)) cpu = (int)strtol(list, NULL, 10);
    if (file) fclose(file);
    free(path);
    return cpu;
}

static bool is_one_core(const cpu_set_t *cpus) {
    int first = -1;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, cpus)) continue;
        if (first >= 0 && core_of(cpu) != first) return false;
        first = core_of(cpu);
    }
    return true;
}

// (ranks), to be freed.
static Seat *gather_seats(const Device *device) {
    Seat own = {.ranks_on_node = ranks_on_node(), .device = *device}, *all = allocate(rank_count(), sizeof *all);
    gethostname(own.host, sizeof own.host - 1);
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) {
        own.cpus = CPU_COUNT(&cpus);
        own.has_one_core = own.cpus < sysconf(_SC_NPROCESSORS_ONLN) && is_one_core(&cpus);
    }
    ranks_all_gather(all, &own, sizeof own, GROUP_WORLD);
    return all;
}

static int ranks_on_gpu(const Seat *seats, const Device *gpu) {
    int count = 0;
    for (const Seat *seat = seats; seat < seats + rank_count(); seat++) {
        count += memcmp(seat->device.uuid, gpu->uuid, sizeof gpu->uuid) == 0 &&
                 strcmp(seat->device.bus_id, gpu->bus_id) == 0;
    }
    return count;
}

static void share_gpus(const Seat *crowded, bool share_gpu) {
    const int gpus = crowded->device.visible_gpus;
    if (!share_gpu) {
        fail_input("%s has %d ranks and %d GPU%s. Start one rank a GPU, or pass --share-gpu for a test.", crowded->host,
                   crowded->ranks_on_node, gpus, gpus == 1 ? "" : "s");
    }
    // NCCL refuses two ranks on one GPU unless it takes them for two hosts, which then talk through sockets.
    char *host_id = format_text("train_qwen-%d", this_rank());
    setenv("NCCL_HOSTID", host_id, 1);
    if (ranks_on_node() == rank_count()) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    free(host_id);
}

static void accept_one_gpu_a_task(bool share_gpu) {
    if (share_gpu) fail_input("--share-gpu: the launcher has given each rank a GPU of its own. Leave the flag out.");
    warn(
        "each rank has a GPU of its own, and cannot see all the others'. NCCL may then fail to use their direct links. "
        "With Slurm, prefer --gpus-per-node to --gpus-per-task, or add --gpu-bind=none.");
}

void placement_check(Device *device, bool share_gpu) {
    if (!device->is_gpu) return;
    Seat *seats = gather_seats(device);
    const Seat *crowded = NULL, *cramped = NULL;
    bool hides_gpus = false;
    device->sharers = 1;  // the most on any GPU, so that all ranks make the same choices
    for (const Seat *seat = seats; seat < seats + rank_count(); seat++) {
        const int sharers = ranks_on_gpu(seats, &seat->device);
        if (sharers > device->sharers) device->sharers = sharers, crowded = seat;
        if (seat->has_one_core && !cramped) cramped = seat;
        hides_gpus |= seat->device.visible_gpus < seat->ranks_on_node;
    }
    if (crowded) share_gpus(crowded, share_gpu);
    if (!crowded && hides_gpus) accept_one_gpu_a_task(share_gpu);
    if (cramped) {
        warn(
            "rank %d is bound to one core, which NCCL's threads and those that move files must share. Give mpirun "
            "--bind-to none, or Slurm --cpus-per-task=8.",
            (int)(cramped - seats));
    }
    free(seats);
}

void placement_report(const Device *device) {
    Seat *seats = gather_seats(device);
    for (int rank = 0; rank < rank_count(); rank++) {
        const Device *its = &seats[rank].device;
        char *gpu = format_text(" at %s, %.1f GiB | %d GPUs visible, %d of them in direct reach", its->bus_id,
                                (double)its->memory_bytes / 0x1p30, its->visible_gpus, its->direct_peers);
        bug_report_add("rank %d: %s | %d CPUs | %s%s", rank, seats[rank].host, seats[rank].cpus, its->name,
                       its->is_gpu ? gpu : "");
        free(gpu);
    }
    free(seats);
}
