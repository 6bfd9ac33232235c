#include "lib/state/arena.h"

#include "lib/base/host_memory.h"
#include "lib/base/threads.h"
#include "lib/ranks/progress.h"

Arena arena_for_counting(size_t floatx_bytes) { return (Arena){.floatx_bytes = floatx_bytes}; }

size_t arena_bytes(const Arena *arena) {
    size_t bytes = 0;
    for (int part = 0; part < N_PARTS; part++) bytes += arena->size[part];
    return bytes;
}

size_t arena_host_bytes(const Arena *arena) {
    size_t bytes = 0;
    for (int kind = 0; kind < N_OFFLOADS; kind++) bytes += arena->host[kind].bytes;
    return bytes;
}

size_t arena_collective_bytes(const Arena *arena) { return arena->size[PART_WEIGHTS] + arena->size[PART_SLOTS]; }

Arena arena_allocate(const Arena *counted, void *collective_memory) {
    Arena arena = arena_for_counting(counted->floatx_bytes);
    char *local_memory =
        device_allocate(arena_bytes(counted) - (collective_memory ? arena_collective_bytes(counted) : 0));
    char *next = collective_memory ? collective_memory : local_memory;
    for (int part = 0; part < N_PARTS; part++) {
        if (collective_memory && part == PART_GRADIENTS) next = local_memory;
        arena.base[part] = next;
        arena.size[part] = counted->size[part];
        next += counted->size[part];
    }
    for (int kind = 0; kind < N_OFFLOADS; kind++) arena.host[kind].quota = counted->host[kind].quota;
    return arena;
}

void *arena_take_at(Arena *arena, Part part, size_t offset, size_t bytes) {
    arena->used[part] = MAX(arena->used[part], offset + ROUND_UP(bytes, ARENA_ALIGNMENT));
    if (!arena->base[part]) {
        arena->size[part] = MAX(arena->size[part], arena->used[part]);
        return NULL;
    }
    if (arena->used[part] > arena->size[part]) fail_run("memory outgrew its plan. This is a bug in train_qwen.");
    return arena->base[part] + offset;
}

void *arena_take(Arena *arena, Part part, size_t bytes) { return arena_take_at(arena, part, arena->used[part], bytes); }

floatX *arena_take_floatx(Arena *arena, Part part, size_t count) {
    return arena_take(arena, part, count * arena->floatx_bytes);
}

float *arena_take_floats(Arena *arena, Part part, size_t count) {
    return arena_take(arena, part, count * sizeof(float));
}

int *arena_take_ints(Arena *arena, Part part, size_t count) { return arena_take(arena, part, count * sizeof(int)); }

// ---------------------------------------------------------------------------------------------------------------
// The host

bool arena_offloads(Arena *arena, Offload kind) {
    HostPart *part = &arena->host[kind];
    const bool goes = part->offered++ < part->quota;
    part->taken += goes;
    return goes;
}

// A piece is mapped and pinned on its own: no copy may span two pinned ranges, and threads can share the work.
void *arena_take_host(Arena *arena, Offload kind, size_t bytes) {
    bytes = ROUND_UP(bytes, SMALLEST_PAGE_BYTES);
    arena->host[kind].bytes += bytes;
    if (!arena->base[PART_SMALL]) return NULL;
    char *memory = host_map(bytes);
    if (!memory) {
        fail_run("the host refuses %.2f GiB for offloading. Check `ulimit -v`.",
                 (double)arena_host_bytes(arena) / 0x1p30);
    }
    arena->blocks = reallocate(arena->blocks, arena->n_blocks + 1, sizeof(HostBlock));
    arena->blocks[arena->n_blocks++] = (HostBlock){memory, bytes};
    return memory;
}

static void pin_block(void *context, size_t index, int worker) {
    (void)worker;
    const Arena *arena = context;
    const HostBlock block = arena->blocks[index];
    if (host_pin_fresh(block.memory, block.bytes)) return;
    fail_run(
        "the driver cannot pin the %.2f GiB of the host's memory that this rank offloads. Raise `ulimit -l`, or "
        "pass --host-gib with what it can pin, to learn what would fit.",
        (double)arena_host_bytes(arena) / 0x1p30);
}

void arena_pin(const Arena *arena) {
    progress_begin("pinning the host's memory", arena->n_blocks);
    work_in_parallel(pin_block, (void *)arena, arena->n_blocks, progress_add);
    progress_end();
}
