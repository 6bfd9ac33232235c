// Fully sharded data parallelism: moves units between the ranks while the model computes. Every wait between streams is
// in fsdp.c.
//
// A unit's weights are gathered into one of two slots, one unit ahead; its gradient is written into the same slot
// and reduced one unit behind. With one rank the model reads and writes the state itself, and nothing moves.
// Where memory is left, each unit is gathered into a buffer of its own instead, and stays there until it is updated.
//
// What is offloaded to the host travels in the same way. A frozen unit's gather begins with a copy of this rank's share
// into the slot, and optimizer state passes through a few small stages.
#pragma once

#include "lib/state/state.h"

BEGIN_C_LINKAGE

typedef struct {
    floatX *weights, *gradient;
    uint8_t *own_bytes;  // this rank's share, cast for the journey
    int unit;            // whose current weights it holds or is being sent, or -1
    size_t bytes;        // of `weights` and of `gradient`, which follows it
    bool in_use;
    bool is_on_link;  // a gather or a reduction that compute has not waited for
    Event *gathered, *released, *written, *reduced;
} Slot;

typedef struct {
    Event *updated;          // by the optimizer
    bool is_kept;            // Share.kept is current, or on its way
    bool has_column_scales;  // this rank has measured its part of them
    bool adds_in_place;      // the next gradient: see fsdp_table_gradient()
    int reductions;          // so far in this step
} UnitProgress;

// Holds one piece of the optimizer state that lives on the host. While one arrives, one is updated and one leaves.
#define N_STAGES 4
typedef struct {
    Moments moments;
    Event *arrived, *updated, *left;
} MomentStage;

typedef struct {
    State state;
    Slot slots[N_SLOTS];
    MomentStage stages[N_STAGES];
    size_t stage_size;  // 0 if all optimizer state is on the device
    int next_stage;
    UnitProgress *progress;  // (units)
    float *vector_pieces;    // receives the other ranks' gradients of the vectors
    float *scale_pieces;     // and their scales of INT8 weights
    double *sum_squares;     // (units + 1) of this rank's shares, then of the vectors
    Event *vectors_written, *step_finished, *scales_measured, *scales_agreed, *update_begun;
    uint32_t step_key;  // of stochastic rounding
    bool accumulates, scales_are_current, column_scales_differ, has_been_updated;
    KeptWeights keeps;  // set it before fsdp_lay_out()
    int packs;          // that each rank runs in this step
} Fsdp;

// `accumulates`: a rank may run several packs in a step. Lay out as often as needed, then start once.
void fsdp_lay_out(Fsdp *fsdp, Arena *arena, const ParameterTable *table, Topology topology, bool accumulates);
void fsdp_start(Fsdp *fsdp);
bool fsdp_keeps_gathered(const Fsdp *fsdp, int unit);

// A sharded gradient that is written once a step, after the unit's backward pass, is idle until then. If that holds
// and it has room for `elements`, this returns where its address is; else NULL.
floatX **fsdp_idle_gradient(const Fsdp *fsdp, int unit, size_t elements);

// A unit's slot can serve as scratch memory, from fsdp_borrow_slot() to fsdp_release(). Its weights are then gathered
// again. Borrow it just after the unit's forward pass, when no collective is using it. fsdp_slot_to_borrow() returns
// where the slot's address is, or NULL if the slot is too small.
floatX **fsdp_slot_to_borrow(Fsdp *fsdp, int unit, size_t bytes);
void fsdp_borrow_slot(Fsdp *fsdp, int unit);

// A matrix is at its offset in `plain` or, if it has a cast group, in `bytes`.
typedef struct {
    floatX *plain;
    uint8_t *bytes;
} UnitWeights;

// The gather starts when the compute stream gets to this point. It does nothing while the unit's slot is in use.
void fsdp_prefetch(Fsdp *fsdp, int unit);
void fsdp_prefetch_from_host(Fsdp *fsdp, int unit);  // likewise, but only if its weights live there
UnitWeights fsdp_acquire(Fsdp *fsdp, int unit);
void fsdp_release(Fsdp *fsdp, int unit);

// After a unit is acquired for its backward pass. All ranks then have the same scales of the columns of INT8 weights.
void fsdp_ready_for_backward(Fsdp *fsdp);

// A step's gradients: for each pack and unit, overwrite the buffer that fsdp_gradient() gives, release, and reduce.
void fsdp_begin_step(Fsdp *fsdp, uint32_t seed, int step, int packs);
floatX *fsdp_gradient(Fsdp *fsdp, int unit);
TableGradient fsdp_table_gradient(Fsdp *fsdp, int unit);  // the same, for embedding_backward()
void fsdp_reduce(Fsdp *fsdp, int unit);
double fsdp_finish_step(Fsdp *fsdp);  // waits for it all, and returns the norm of the whole gradient

// An update: for each unit, take its share piece by piece, and then say that it is whole. It may still be updated
// beside the next forward pass, which waits for it in fsdp_acquire().
typedef struct {
    size_t first, count;  // within the share
    Moments moments;      // of those elements, on the device
    Stream stream;        // for the update
} Piece;

void fsdp_begin_update(Fsdp *fsdp);
Piece fsdp_acquire_piece(Fsdp *fsdp, int unit, size_t first, size_t most);
void fsdp_release_piece(Fsdp *fsdp, int unit, const Piece *piece);
void fsdp_weights_updated(Fsdp *fsdp, int unit);
void fsdp_await_update(Fsdp *fsdp, int unit);  // before compute touches its weights or its gradient
void fsdp_weights_loaded(Fsdp *fsdp);          // after a state_load() that follows a pass: no gather or cast holds

// A copy of a layer's input to or from the host. It starts when the compute stream gets to this point.
typedef struct {
    Event *due, *done;
} Transfer;

void fsdp_start_transfer(const Transfer *transfer, void *out, const void *in, size_t bytes);
void fsdp_await_transfer(const Transfer *transfer);

// Sums host values over the ranks of the topology, unless they are emulated.
void fsdp_sum(const Fsdp *fsdp, double *values, int count);

END_C_LINKAGE
