// Gives memory to a table of activations, by their lifetimes.
//
// What a layer keeps for its backward pass has memory of its own. All else lies in one pool, where two buffers share
// bytes if their lives never meet. The model has one table of what all layers use, and each layer has its own.
//
// The MLP takes a long pack in bands: see bands.h. So what lives in its phases alone has one band's rows, unless it is
// kept.
#pragma once

#include "kernels/experts.h"
#include "lib/state/arena.h"

BEGIN_C_LINKAGE

// A layer's five phases follow one another in this order. The head has a phase to itself.
typedef int Phases;
enum {
    IN_MIXER = 1,
    IN_MLP = 2,
    IN_MLP_BACKWARD = 4,
    IN_MIXER_BACKWARD = 8,
    IN_PROJECT_BACKWARD = 16,  // the mixer's first product, whose gradient's casts are among the largest buffers
    IN_HEAD = 32,
    IN_FORWARD = IN_MIXER | IN_MLP,
    IN_BACKWARD = IN_MLP_BACKWARD | IN_MIXER_BACKWARD | IN_PROJECT_BACKWARD,
    IN_BOTH_MIXER = IN_MIXER | IN_MIXER_BACKWARD,
    IN_BOTH_MLP = IN_MLP | IN_MLP_BACKWARD,
    IN_LAYER = IN_FORWARD | IN_BACKWARD,
    ALWAYS = IN_LAYER | IN_HEAD,  // and from one layer to the next
};

// What a layer keeps from its forward pass, as a set. The rest is computed again.
typedef int Keep;
enum {
    NEVER_KEPT = 0,
    KEEP_NOTHING = 0,   // the layer has no backward pass
    KEEP_INPUT = 1,     // the residual at the layer's start. Every other layer keeps that
    KEEP_MIXER = 2,     // the outputs of the mixer's products, and attention's
    KEEP_GATE_UP = 4,   // the MLP's first product
    KEEP_MIXING = 8,    // the outputs of the convolution, the delta rule and RoPE
    ROUND_GATE_UP = 16  // to 8 bits, even where the products are in floatX
};

// A tensor with a row for each of the pack's, and the lifetime of each of its forms: 0 if it never takes that form.
typedef struct {
    Tensor *tensor;
    int columns;
    Phases plain, by_rows, by_columns;
    Keep kept_by;
} TensorRow;

// Any other buffer. One that lives in the MLP's phases alone gives the bytes of one band.
typedef struct {
    void **address;
    size_t bytes;
    Phases life;
    Keep kept_by;
} BufferRow;

#define MAX_BUFFERS 64
#define BAND_ROWS 32768

typedef struct {
    size_t offset, bytes;  // in the pool
    Phases life;
    Tensor *tensor;  // of which it is a form, or NULL
    unsigned form;
} Pooled;

// The pack's rows that a table stands for at present.
typedef struct {
    int first, rows;                  // no rows: the whole pack
    unsigned ready[3 * MAX_BUFFERS];  // of its tensors and those of the tables that it extends, before the first band
} Band;

typedef struct ActivationTable {
    Arena *arena;                          // that it was filled from
    const struct ActivationTable *common;  // whose buffers this one's must avoid; NULL for the model's
    int max_rows;                          // of a pack
    Keep keep;
    Format format;      // of the products. In floatX no tensor has copies
    bool trains;        // the products' weights. If not, no tensor has a copy by columns
    RouterShape sorts;  // zeros, unless its tensors are sorted by expert

    Band band;

    Tensor *tensors[MAX_BUFFERS];
    bool is_of_mlp[MAX_BUFFERS];
    BufferRow kept_by_band[MAX_BUFFERS];  // the MLP's kept buffers, which have `bytes` for each band
    Pooled pooled[MAX_BUFFERS];
    int n_tensors, n_kept_by_band, n_pooled;
} ActivationTable;

// Those that its tensors have for so many of a band's.
static inline int rows_in_table(const ActivationTable *table, int rows) {
    return table->sorts.experts ? sorted_rows(table->sorts, rows) : rows;
}

static inline int largest_band(const ActivationTable *table) { return MIN(table->max_rows, BAND_ROWS); }

void activations_begin_common(ActivationTable *table, Arena *arena, int max_rows, Format format, bool trains);
void activations_begin_layer(ActivationTable *table, const ActivationTable *common, Keep keep);

// For a layer's tensors that are sorted by expert, once its own table is whole. They have sorted_rows() for each band,
// and no copy by columns. Entering this table enters the layer's too.
void activations_begin_sorted(ActivationTable *table, const ActivationTable *layer, RouterShape shape);

void activations_add_tensors(ActivationTable *table, const TensorRow *rows, int count);
void activations_add_buffers(ActivationTable *table, const BufferRow *rows, int count);

static inline size_t kept_scales_a_row(const Tensor *tensor, Format format) {
    return 2 * (size_t)CEIL_DIV(tensor->columns / 2, kept_block(format));
}

// Gives a tensor a small copy in `format`, which its writer makes for the backward pass: see swiglu_forward().
void activations_add_rounded(ActivationTable *table, Tensor *tensor, Format format, Phases life, Keep kept_by);

// Starts a phase for a pack of `rows` rows, or for the present band, in a table and in its common one. Forms whose life
// begins are not ready, and the CPU fills them with NaN: so a wrong lifetime in a table fails the tests.
void activations_enter(const ActivationTable *table, Phases phase, int rows);

END_C_LINKAGE
