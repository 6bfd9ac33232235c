// Random inputs for the tests of ops. free_arrays() frees all that have been made.
#pragma once

#include "kernels/kernels.h"
#include "test/check.h"

static void *arrays[256];
static int n_arrays;

static inline void *zeros(size_t count, size_t size) {
    if (n_arrays == COUNT_OF(arrays)) fail_run("too many arrays");
    return arrays[n_arrays++] = allocate(count, size);
}

static inline void free_arrays(void) {
    while (n_arrays > 0) free(arrays[--n_arrays]);
}

// Uniform within `spread` of `centre`.
static inline float *random_floats(size_t count, float centre, float spread, uint32_t key) {
    float *values = zeros(count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = centre + spread * random_signed_unit(key, i);
    return values;
}

static inline floatX *random_floatx(size_t count, float spread, uint32_t key) {
    floatX *values = zeros(count, sizeof *values);
    fill_random(values, count, spread, (Noise){key, 0});
    return values;
}

// The lengths add up to a multiple of ROW_MULTIPLE.
static inline PackLayout pack_of(const int *lengths, int n_examples) {
    int rows = 0;
    for (int i = 0; i < n_examples; i++) rows += lengths[i];
    int *position_ids = zeros(rows, sizeof(int));
    for (int i = 0, row = 0; i < n_examples; i++) {
        for (int position = 0; position < lengths[i]; position++) position_ids[row++] = position;
    }
    return pack_layout_upload(zeros(pack_layout_bytes(rows, rows), 1), position_ids, rows);
}
