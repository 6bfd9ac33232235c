// The table of parameters. Loading, sharding, the optimizer, checkpoints and the export all walk it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/tensor.h"

BEGIN_C_LINKAGE

#define MAX_PARAMETER_DIMS 3
#define N_SLOTS 4  // two for the units as they were declared, and two for their frozen parts

typedef enum {
    STORED_IN_UNIT,    // in floatX, back to back with its unit's other matrices, and split over the ranks. It decays
    STORED_AS_VECTOR,  // in fp32, in one buffer that every rank holds whole. It never decays
} Storage;

typedef struct {
    char *name;         // without the checkpoint's prefix
    const char *alias;  // a second name that a checkpoint may store it under, or NULL
    int n_dims;
    int64_t shape[MAX_PARAMETER_DIMS];
    size_t elements;
    Storage storage;
    bool trains;
    bool is_adaptable;  // by LoRA
    int unit;           // of a matrix
    size_t offset;      // in elements, within its unit or within the vectors
    int cast_group;     // -1 if the products read it in floatX

    // Matrices that one product reads are a stack, and lie back to back. If only some of them train they cannot, and
    // are copied together for each use.
    int stack;              // its first matrix
    int64_t joined_offset;  // in that copy, or -1
} Parameter;

static inline bool is_in_unit(const Parameter *parameter) { return parameter->storage == STORED_IN_UNIT; }

// A matrix is (out, in). A layer's experts are one such parameter too: (experts, out, in).
static inline bool is_of_experts(const Parameter *parameter) { return is_in_unit(parameter) && parameter->n_dims == 3; }
static inline int matrix_count(const Parameter *matrix) { return is_of_experts(matrix) ? (int)matrix->shape[0] : 1; }
static inline int matrix_out(const Parameter *matrix) { return (int)matrix->shape[matrix->n_dims - 2]; }
static inline int matrix_in(const Parameter *matrix) { return (int)matrix->shape[matrix->n_dims - 1]; }

// Matrices that one product reads stacked, in 8 bits.
typedef struct {
    size_t offset, elements;  // within their unit
    int columns;
    size_t first_row;     // among the rows of all groups
    size_t first_column;  // among the columns of those that are one matrix, and not experts
    bool is_of_experts;
} CastGroup;

// What is gathered and reduced as a whole: the embedding, a layer, the head.
typedef struct {
    char *name;
    size_t elements;
    uint64_t first_index;  // of its elements among all units'
    int slot;              // 0 or 1: units that follow one another take turns
    int uses;              // gradients that one pack gives it: 2 for a tied embedding
    bool is_looked_up;     // a pass reads only a few of its rows: an embedding that is not the head too
    int n_trained;         // of its matrices. With none it has no gradient and no optimizer state
    int frozen_part;       // the unit that has its frozen matrices, or -1: see frozen_parts.h
    int first_cast_group, n_cast_groups;
} UnitShape;

typedef struct {
    Parameter *parameters;
    UnitShape *units;
    CastGroup *cast_groups;
    Format format;                   // of those groups
    size_t cast_rows, cast_columns;  // of all of them
    int n_parameters, n_units, n_cast_groups;
    size_t vector_elements;  // with padding between the vectors
    size_t joined_elements;  // the most that one layer copies together
    uint64_t total_elements;
    int n_trained_vectors;  // with none the vectors have no gradient and no optimizer state
} ParameterTable;

// Both return the new entry's index. A matrix joins the newest unit; a shape ends at its first 0.
int table_add_unit(ParameterTable *table, const char *name, int slot);
int table_add_parameter(ParameterTable *table, const char *prefix, const char *name, Storage storage,
                        const int shape[MAX_PARAMETER_DIMS]);

// A parameter trains until this is called for it.
void table_freeze(ParameterTable *table, int parameter);

// Has products read the newest matrix in the table's format, in a group of its own or in that of the one before it. A
// unit's floatX matrices come before its cast ones.
void table_cast_matrix(ParameterTable *table, bool joins_group);

// The elements at a unit's start that stay in floatX.
size_t table_plain_elements(const ParameterTable *table, int unit);

END_C_LINKAGE
