// A matrix, and the forms in which products read it.
//
// Ops write floatX. A product in 8 bits reads a cast copy instead, and needs it contiguous along the sum. So one matrix
// can have three forms at once: plain, cast by rows, and cast by columns (which is stored transposed).
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "kernels/numbers.h"

typedef enum {
    FORMAT_FLOATX,
    FORMAT_E4M3,  // FP8 bytes, with one scale for all
    FORMAT_INT8,  // rotated, with a scale for each row: see cast_int8_rows()
    // Only for keeping gate and up, so no product reads these: see swiglu_forward().
    FORMAT_E4M3_BLOCKS,
    FORMAT_INT8_BLOCKS,
} Format;

// One form of a matrix, ready for one product. A value is its byte's times its scale.
typedef struct {
    Format format;
    void *data;
    float *scales;
} Operand;

enum { FORM_PLAIN = 1, FORM_BY_ROWS = 2, FORM_BY_COLUMNS = 4 };

// Also in Tensor.ready: the tensor now stands for other rows than its writer measured, so a cast measures again.
enum { MAXIMUM_IS_STALE = 8 };

// An activation, a gradient or a weight. A form that it never takes has no memory.
//
// The op that writes `plain` also stores in *maximum, unless that is NULL, the largest magnitude_bits() of the rounded
// values: a cast to FP8 needs it. Where two ops fill one tensor, the second one only raises it.
typedef struct {
    int rows, columns;
    floatX *plain;
    float *maximum;
    Operand by_rows;     // (rows, columns) for sums along a row
    Operand by_columns;  // (columns, rows) for sums down a column
    unsigned ready;      // the forms that are current. Each op that writes the tensor sets it anew
    bool dithers;        // as it is cast to INT8: see cast_int8()
    unsigned unread;     // forms that its next writer may leave out: see read_by()
} Tensor;

static inline Operand operand_in(Format format, void *data, float *scales) {
    Operand made = {format, data, scales};
    return made;
}

static inline Operand plain_operand(floatX *data) { return operand_in(FORMAT_FLOATX, data, NULL); }

static inline Tensor plain_tensor(floatX *plain, int rows, int columns) {
    Tensor made = {rows, columns, plain, NULL, plain_operand(NULL), plain_operand(NULL), FORM_PLAIN, false, 0};
    return made;
}

HOST_DEVICE size_t elements_of(const Tensor *x) { return (size_t)x->rows * x->columns; }

static inline bool casts_by_columns_to(const Tensor *x, Format format) {
    return x && x->by_columns.data && x->by_columns.format == format;
}

// The forms that an op writes, if it can make x's INT8 copy in the form `casts` itself. Any other copy that is read
// will be made from the plain form.
static inline unsigned forms_to_write(const Tensor *x, unsigned casts) {
    if (!x) return 0;
    const Operand copy = casts == FORM_BY_ROWS ? x->by_rows : x->by_columns;
    const unsigned read = (FORM_PLAIN | FORM_BY_ROWS | FORM_BY_COLUMNS) & ~x->unread;
    casts &= copy.data && copy.format == FORMAT_INT8 ? read : 0;
    return read == casts ? casts : casts | FORM_PLAIN;
}
