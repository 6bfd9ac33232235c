// Rotations and casts to INT8.
#include "kernels/cpu/common.h"
#include "kernels/experts.h"

// Multiplies each ROTATION values by H: six rounds of sums and differences.
static void rotate(float *x, size_t n) {
    for (float *block = x; block < x + n; block += ROTATION) {
#pragma GCC unroll 6
        for (int distance = 1; distance < ROTATION; distance *= 2) {
            for (float *low = block; low < block + ROTATION; low += 2 * (size_t)distance) {
                for (int i = 0; i < distance; i++) {
                    const float first = low[i], second = low[i + distance];
                    low[i] = first + second, low[i + distance] = first - second;
                }
            }
        }
        for (int i = 0; i < ROTATION; i++) block[i] *= 0.125f;
    }
}

// `values` are overwritten.
static void cast_line(int8_t *out, float *scale, float *values, size_t n, bool scale_is_known) {
    rotate(values, n);
    uint32_t largest = 0;
    for (size_t i = 0; i < n; i++) largest = MAX(largest, magnitude_bits(values[i]));
    if (!scale_is_known) *scale = int8_scale(float_of_bits(largest));
    const float multiplier = 1 / *scale;
    for (size_t i = 0; out && i < n; i++) out[i] = int8_nearest(values[i], multiplier);
}

void store_int8_rows(int8_t *out, float *scales, const floatX *x, Stretch stretch, bool scales_are_known) {
    const size_t columns = stretch.columns, end = stretch.first + stretch.count;
    const size_t first_row = stretch.first / columns, end_row = CEIL_DIV(end, columns);
    WRITES(out, stretch.count);
    declare_access(scales + first_row, (end_row - first_row) * sizeof *scales, !scales_are_known);
#pragma omp parallel
    {
        float *values = allocate(columns, sizeof *values);
#pragma omp for
        for (size_t row = first_row; row < end_row; row++) {
            const size_t begin = MAX(row * columns, stretch.first), n = MIN((row + 1) * columns, end) - begin;
            load_floats(values, x + (begin - stretch.first), n);
            cast_line(out ? out + (begin - stretch.first) : NULL, &scales[row], values, n, scales_are_known);
        }
        free(values);
    }
}

void cast_int8_rows(int8_t *out, float *scales, const floatX *x, Stretch stretch, bool scales_are_known) {
    CPU_OP("cast_int8_rows");
    READS(x, stretch.count);
    store_int8_rows(out, scales, x, stretch, scales_are_known);
}

enum { SETS_SCALES = 1, RAISES_SCALES = 2, CASTS = 4 };

static float scale_by_bound(const float *values, size_t n) {
    uint32_t largest = 0;
    for (const float *block = values; block < values + n; block += ROTATION) {
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < ROTATION; i++) sum += fabsf(block[i]);
        largest = MAX(largest, magnitude_bits((float)sum));
    }
    return int8_scale(float_of_bits(largest) * 0.125f);
}

// Line `line` of the copy in `form`, as cast_int8() describes it. `values` are overwritten.
static void cast_line_by_bound(const Tensor *x, unsigned form, size_t line, float *values, size_t n, int work) {
    const Operand to = form == FORM_BY_ROWS ? x->by_rows : x->by_columns;
    if (work & SETS_SCALES) to.scales[line] = scale_by_bound(values, n);
    if (work & RAISES_SCALES) {
        const uint32_t own = magnitude_bits(scale_by_bound(values, n));
        to.scales[line] = float_of_bits(MAX(own, magnitude_bits(to.scales[line])));
    }
    if (!(work & CASTS)) return;
    uint32_t draw = 0;
    rotate(values, n);
    const float multiplier = 1 / to.scales[line];
    int8_t *out = (int8_t *)to.data + line * n;
    for (size_t i = 0; !x->dithers && i < n; i++) out[i] = int8_nearest(values[i], multiplier);
    for (size_t i = 0; x->dithers && i < n; i++) {
        if (i % 16 == 0) draw = random_bits(form, (line * n + i) / 16);
        out[i] = int8_nearest(fmaf(values[i], multiplier, next_dither(&draw)), 1);
    }
}

// ROTATION lines at a time, so that reading columns uses whole cache lines.
static void store_copy(const Tensor *out, const floatX *values, unsigned form, int work) {
    const bool by_rows = form == FORM_BY_ROWS;
    const size_t n_lines = by_rows ? out->rows : out->columns, length = by_rows ? out->columns : out->rows;
    const Operand copy = by_rows ? out->by_rows : out->by_columns;
    if (work & CASTS) WRITES((int8_t *)copy.data, n_lines * length);
    declare_access(copy.scales, n_lines * sizeof *copy.scales, work != CASTS);
#pragma omp parallel for
    for (size_t first = 0; first < n_lines; first += ROTATION) {
        float *lines = allocate(ROTATION * length, sizeof *lines);
        if (by_rows) load_floats(lines, values + first * length, ROTATION * length);
        for (size_t t = 0; !by_rows && t < length; t++) {
            for (size_t j = 0; j < ROTATION; j++) lines[j * length + t] = to_float(values[t * n_lines + first + j]);
        }
        for (size_t j = 0; j < ROTATION; j++)
            cast_line_by_bound(out, form, first + j, lines + j * length, length, work);
        free(lines);
    }
}

void store_int8_copies(const Tensor *out, const floatX *values, unsigned forms) {
    if (forms & FORM_BY_ROWS) store_copy(out, values, FORM_BY_ROWS, SETS_SCALES | CASTS);
    if (forms & FORM_BY_COLUMNS) store_copy(out, values, FORM_BY_COLUMNS, SETS_SCALES | CASTS);
}

void finish_and_cast(Tensor *out, unsigned casts) {
    if (!out) return;
    finish_plain(out);
    out->ready = forms_to_write(out, casts);
    const Stretch whole = {0, elements_of(out), out->columns};
    if (out->ready & FORM_BY_ROWS) store_int8_rows(out->by_rows.data, out->by_rows.scales, out->plain, whole, false);
    store_int8_copies(out, out->plain, out->ready & FORM_BY_COLUMNS);
    if (!(out->ready & FORM_PLAIN)) device_forget(out->plain, elements_of(out) * sizeof(floatX));
}

// To be freed.
static floatX *turned_back(const Tensor *x) {
    const int8_t *bytes = x->by_rows.data;
    READS(bytes, elements_of(x));
    READS(x->by_rows.scales, x->rows);
    floatX *values = allocate(elements_of(x), sizeof *values);
#pragma omp parallel for
    for (size_t first = 0; first < elements_of(x); first += ROTATION) {
        float block[ROTATION];
        for (int i = 0; i < ROTATION; i++) block[i] = bytes[first + i];
        rotate(block, ROTATION);
        const float scale = x->by_rows.scales[first / x->columns];
        for (int i = 0; i < ROTATION; i++) values[first + i] = to_floatX(block[i] * scale);
    }
    return values;
}

void cast_int8(const Tensor *x, unsigned forms) {
    CPU_OP("cast_int8");
    READS(x->plain, elements_of(x));
    store_int8_copies(x, x->plain, forms);
}

static void sweep_weight(const Tensor *x, int work) {
    floatX *values = turned_back(x);
    store_copy(x, values, FORM_BY_COLUMNS, work);
    free(values);
}

void measure_weight_columns(const Tensor *weights, int count) {
    CPU_OP("measure_weight_columns");
    for (int i = 0; i < count; i++) sweep_weight(&weights[i], RAISES_SCALES);
}

void cast_weight_columns(const Tensor *x) {
    CPU_OP("cast_weight_columns");
    sweep_weight(x, CASTS);
}

void cast_experts_by_columns(Tensor *weight, int count) {
    CPU_OP("cast_experts_by_columns");
    for (size_t e = 0; e < (size_t)count; e++) {
        Tensor one = *weight;
        one.rows /= count;
        one.by_rows.data = (int8_t *)one.by_rows.data + e * elements_of(&one);
        one.by_columns.data = (int8_t *)one.by_columns.data + e * elements_of(&one);
        one.by_rows.scales += e * one.rows, one.by_columns.scales += e * one.columns;
        sweep_weight(&one, SETS_SCALES | CASTS);
    }
    weight->ready |= FORM_BY_COLUMNS;
}

void largest_of_pieces(float *out, const float *pieces, int n_pieces, size_t n, Stream stream) {
    CPU_OP_ON(stream, "largest_of_pieces", 0);
    READS(pieces, n_pieces * n);
    WRITES(out, n);
    for (size_t i = 0; i < n; i++) {
        uint32_t largest = 0;
        for (int p = 0; p < n_pieces; p++) largest = MAX(largest, magnitude_bits(pieces[p * n + i]));
        out[i] = float_of_bits(largest);
    }
}
