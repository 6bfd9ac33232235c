// All device memory, and what is offloaded to the host, planned and then allocated once. The same code lays it out
// twice: first to count, then for real.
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

// What may live in the host's pinned memory instead, cheapest first.
typedef enum { OFFLOAD_INPUTS, OFFLOAD_WEIGHTS, OFFLOAD_OPTIMIZER, N_OFFLOADS } Offload;

// It goes there in pieces: a layer's input, or a unit's weights or optimizer state.
typedef struct {
    int quota;  // of the pieces, the first so many go
    int offered, taken;
    size_t bytes;
} HostPart;

typedef struct {
    char *memory;
    size_t bytes;
} HostBlock;

typedef struct {
    size_t floatx_bytes;  // of the build that is planned for, which need not be this one
    char *base[N_PARTS];  // NULL while counting
    size_t used[N_PARTS], size[N_PARTS];
    HostPart host[N_OFFLOADS];
    HostBlock *blocks;  // one for each piece that went; none while counting
    int n_blocks;
} Arena;

Arena arena_for_counting(size_t floatx_bytes);
size_t arena_bytes(const Arena *arena);  // on the device
size_t arena_host_bytes(const Arena *arena);

size_t arena_collective_bytes(const Arena *arena);

// Zeroed memory of the sizes counted. `collective_memory` is that of collectives_init(), or NULL where nothing travels.
Arena arena_allocate(const Arena *counted, void *collective_memory);

void *arena_take(Arena *arena, Part part, size_t bytes);  // NULL while counting
floatX *arena_take_floatx(Arena *arena, Part part, size_t count);
float *arena_take_floats(Arena *arena, Part part, size_t count);
int *arena_take_ints(Arena *arena, Part part, size_t count);

// For a part whose buffers share memory. The caller sees to it that those which overlap are never live together.
void *arena_take_at(Arena *arena, Part part, size_t offset, size_t bytes);

// Offers a piece, and returns whether it goes to the host. If so, arena_take_host() gives it zeroed memory there.
bool arena_offloads(Arena *arena, Offload kind);
void *arena_take_host(Arena *arena, Offload kind, size_t bytes);  // NULL while counting
void arena_pin(const Arena *arena);                               // once all is taken, and before any is used

END_C_LINKAGE
