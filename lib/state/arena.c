#include "lib/state/arena.h"

Arena arena_for_counting(size_t floatx_bytes) { return (Arena){.floatx_bytes = floatx_bytes}; }

size_t arena_bytes(const Arena *arena) {
    size_t bytes = 0;
    for (int part = 0; part < N_PARTS; part++) bytes += arena->size[part];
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
