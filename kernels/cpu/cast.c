// Maxima, casts to FP8 and transposes.
#include "kernels/cpu/common.h"

#define SPAN 65536  // elements that a thread takes at a time
#define TILE 16     // rows and columns that are transposed at a time

void finish_columns(Tensor *out, int column, int width, bool only_raise) {
    out->ready = FORM_PLAIN;
    if (!out->maximum) return;
    WRITES(out->maximum, 1);
    uint32_t largest = only_raise ? bits_of_float(*out->maximum) : 0;
    for (size_t t = 0; t < (size_t)out->rows; t++) {
        uint32_t of_row = largest_magnitude_bits(out->plain + t * out->columns + column, width);
        largest = MAX(largest, of_row);
    }
    *out->maximum = float_of_bits(largest);
}

void measure_maximum(float *maximum, const floatX *x, size_t n) {
    CPU_OP("measure_maximum");
    READS(x, n);
    WRITES(maximum, 1);
    *maximum = float_of_bits(largest_magnitude_bits(x, n));
}

static void transpose(uint8_t *out, const uint8_t *x, size_t rows, size_t columns) {
#pragma omp parallel for
    for (size_t first_column = 0; first_column < columns; first_column += TILE) {
        for (size_t first_row = 0; first_row < rows; first_row += TILE) {
            for (size_t j = first_column; j < first_column + TILE; j++) {
                for (size_t i = first_row; i < first_row + TILE; i++) out[j * rows + i] = x[i * columns + j];
            }
        }
    }
}

static void cast(uint8_t *out, uint8_t *out_transposed, float *scale, const floatX *x, const float *maximum, int rows,
                 int columns) {
    size_t n = (size_t)rows * columns;
    READS(maximum, 1);
    WRITES(out, n);
    WRITES(out_transposed, n);
    WRITES(scale, 1);
    if (scale) *scale = e4m3_scale(*maximum);
    uint8_t *bytes = out ? out : allocate(n, 1);
#pragma omp parallel for
    for (size_t first = 0; first < n; first += SPAN)
        store_e4m3(bytes + first, x + first, MIN(SPAN, n - first), *maximum);
    if (out_transposed) transpose(out_transposed, bytes, rows, columns);
    if (!out) free(bytes);
}

void cast_e4m3(uint8_t *out, uint8_t *out_transposed, float *scale, const floatX *x, const float *maximum, int rows,
               int columns) {
    CPU_OP("cast_e4m3");
    READS(x, (size_t)rows * columns);
    cast(out, out_transposed, scale, x, maximum, rows, columns);
}

floatX *begin_values(const Tensor *out, unsigned forms) {
    if (!out) return NULL;
    if (forms != FORM_PLAIN) return allocate(elements_of(out), sizeof(floatX));
    WRITES(out->plain, elements_of(out));
    return out->plain;
}

void finish_values(Tensor *out, floatX *values, unsigned forms, bool known_maximum) {
    if (!out) return;
    Tensor whole = *out;
    whole.plain = values;
    if (forms == FORM_PLAIN || !known_maximum) finish_plain(&whole);
    out->ready = forms;
    if (forms == FORM_PLAIN) return;
    if (out->by_columns.format == FORMAT_INT8) {
        store_int8_copies(out, values, forms);
    } else {
        cast(forms & FORM_BY_ROWS ? out->by_rows.data : NULL, out->by_columns.data, out->by_columns.scales, values,
             out->maximum, out->rows, out->columns);
    }
    free(values);
}

void transpose_bytes(uint8_t *out, const uint8_t *x, int rows, int columns) {
    CPU_OP("transpose_bytes");
    READS(x, (size_t)rows * columns);
    WRITES(out, (size_t)rows * columns);
    transpose(out, x, rows, columns);
}
