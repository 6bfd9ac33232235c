// All device memory, planned and then allocated once. The same code lays it out twice: first to count, then for real.
#pragma once

#include "kernels/backend.h"
#include "kernels/numbers.h"

BEGIN_C_LINKAGE

#define ARENA_ALIGNMENT 256

typedef enum {
    PART_WEIGHTS,  // collectives read and write the first two
    PART_SLOTS,
    PART_GRADIENTS,
    PART_OPTIMIZER,
    PART_KEPT,
    PART_SCRATCH,
    PART_SMALL,
    N_PARTS
} Part;

typedef struct {
    size_t floatx_bytes;  // of the build that is planned for, which need not be this one
    char *base[N_PARTS];  // NULL while counting
    size_t used[N_PARTS], size[N_PARTS];
} Arena;

Arena arena_for_counting(size_t floatx_bytes);
size_t arena_bytes(const Arena *arena);

size_t arena_collective_bytes(const Arena *arena);

// Zeroed memory of the sizes counted. `collective_memory` is that of collectives_init(), or NULL where nothing travels.
Arena arena_allocate(const Arena *counted, void *collective_memory);

void *arena_take(Arena *arena, Part part, size_t bytes);  // NULL while counting
floatX *arena_take_floatx(Arena *arena, Part part, size_t count);
float *arena_take_floats(Arena *arena, Part part, size_t count);
int *arena_take_ints(Arena *arena, Part part, size_t count);

// For a part whose buffers share memory. The caller sees to it that those which overlap are never live together.
void *arena_take_at(Arena *arena, Part part, size_t offset, size_t bytes);

END_C_LINKAGE
