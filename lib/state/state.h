// One rank's share of the weights, gradients and optimizer state, and access to it by tensor and element.
#pragma once

#include "kernels/kernels.h"
#include "lib/state/arena.h"
#include "lib/state/parameters.h"

BEGIN_C_LINKAGE

typedef struct {
    int node_ranks;
    double link_rate, network_rate;  // emulated, in bytes a second into one rank: within a node and between; 0 for any
    int sms[N_GROUPS];               // that a group's emulated collectives hold
} Links;

typedef struct {
    int shard_ranks, replicas;  // their product is the number of ranks
    int shard_rank, replica;
    bool emulated;  // this process stands for all of them: collectives become local copies
    Links links;
} Topology;

static inline int topology_ranks(const Topology *t) { return t->shard_ranks * t->replicas; }
static inline int topology_rank(const Topology *t) { return t->replica * t->shard_ranks + t->shard_rank; }
static inline int topology_group_size(const Topology *t, Group group) {
    return group == GROUP_SHARD ? t->shard_ranks : t->replicas;
}
static inline bool topology_communicates(const Topology *t) { return topology_ranks(t) > 1 && !t->emulated; }

// What a rank keeps of a unit's weights from their first use until they are updated, smallest first.
typedef enum {
    WEIGHTS_NOT_KEPT,
    WEIGHTS_KEPT_CAST,      // its own share, cast to 8 bits
    WEIGHTS_KEPT_GATHERED,  // the whole unit, if it comes from other ranks; else as above
} KeptWeights;

// Shard rank r holds elements [r * size, r * size + count) of a unit.
typedef struct {
    size_t size, count;  // the last ranks' shares end in padding
    uint64_t first_index;
    floatX *weight, *gradient, *m, *v;
    int8_t *low_bits;  // of the master weights; NULL in fp32

    // What the products read. Gathering the first plain_size elements of every share gives the unit's floatX matrices.
    floatX *plain;
    size_t plain_size;
    uint8_t
        *frozen_bytes;  // (size) frozen 8-bit weights are held in no other form: `weight` lasts only while they load
    void *kept;         // see KeptWeights

    // In the host's pinned memory, then: `plain` and `frozen_bytes` of a frozen unit; m, v and low_bits of one that
    // trains.
    bool weights_on_host, optimizer_on_host;
} Share;

typedef struct {
    size_t size;  // padded, to split evenly over the ranks
    float *weight, *gradient, *m, *v;
} Vectors;

typedef struct {
    float value, padding[3];  // cuBLASLt wants each at a multiple of 16 bytes
} Scale;

typedef struct {
    const ParameterTable *table;
    Topology topology;
    Share *shares;  // (units)
    Vectors vectors;
    float *fp8_maxima;  // (cast groups) over all ranks
    Scale *fp8_scales;
    float *int8_scales;                     // (n_int8_scales) of each cast row, over all ranks
    float *column_scales;                   // (n_column_scales) likewise of each cast column
    size_t n_int8_scales, n_column_scales;  // padded, to split evenly over the ranks
} State;

// The optimizer's state for `count` elements, which is a multiple of 16.
typedef struct {
    floatX *m, *v;
    int8_t *low_bits;
} Moments;
Moments moments_take(Arena *arena, size_t count, bool on_host);

// `state` starts as zeros, and may be laid out again.
void state_lay_out(State *state, Arena *arena, const ParameterTable *table, Topology topology);

typedef enum { ARRAY_WEIGHT, ARRAY_LOW_BITS, ARRAY_FIRST_MOMENT, ARRAY_SECOND_MOMENT, ARRAY_GRADIENT } Array;

typedef struct {
    size_t first, count;
} Range;

// The elements of a tensor that a shard rank answers for. Every rank holds the vectors; the first answers for them.
Range state_range(const State *state, const Parameter *parameter, int shard_rank);

// Where this rank holds a tensor's element, and how large that is. NULL and 0 if it has no such array.
void *state_address(const State *state, const Parameter *parameter, Array array, size_t element);
size_t state_element_bytes(const Parameter *parameter, Array array);

// The replicas of a share each take a part of it: over all ranks, these ranges cover a tensor once.
Range state_own_part(const State *state, const Parameter *parameter);

// Between the device and fp32 on the host, from any thread, while no op runs. ARRAY_WEIGHT stands for the master
// weights, low bits included.
void state_read(float *out, const State *state, const Parameter *parameter, Array array, Range range);
void state_write(State *state, const Parameter *parameter, Array array, Range range, const float *in);

END_C_LINKAGE
