// Maxima, casts to FP8 and transposes.
#include "kernels/cpu/common.h"

#define SPAN 65536  // elements that a thread takes at a time
#define TILE 16     // rows and columns that are transposed at a time

void record_maximum(const Operand *out, int rows, int stride, int column, int width, bool only_raise) {
    if (!out || !out->maximum) return;
    WRITES(out->maximum, 1);
    uint32_t largest = only_raise ? bits_of_float(*out->maximum) : 0;
    for (size_t t = 0; t < (size_t)rows; t++) {
        uint32_t of_row = largest_magnitude_bits(out->data + t * stride + column, width);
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

floatX *begin_values(const Operand *out, size_t n) {
    if (!out) return NULL;
    WRITES(out->data, n);
    return out->data ? out->data : allocate(n, sizeof(floatX));
}

void finish_values(const Operand *out, floatX *values, int rows, int width, bool known_maximum) {
    if (!out) return;
    Operand whole = {.data = values, .maximum = out->maximum};
    if (!out->by_columns || !known_maximum) record_whole_maximum(&whole, rows, width);
    if (out->by_columns) cast(out->by_rows, out->by_columns, out->scale, values, out->maximum, rows, width);
    if (!out->data) free(values);
}

void transpose_bytes(uint8_t *out, const uint8_t *x, int rows, int columns) {
    CPU_OP("transpose_bytes");
    READS(x, (size_t)rows * columns);
    WRITES(out, (size_t)rows * columns);
    transpose(out, x, rows, columns);
}
