// The MLP's tensors are the widest, and it works on each row alone. So it takes a long pack in bands of rows, each as
// if it were the whole pack, and those tensors need memory for one band only:
//
//     while (next_band(table, rows)) { the block, from its norm on; its weights' gradients go by band_epilogue() }
//
// Where the bands end depends on the pack alone, so neither recomputing nor offloading changes the bits.
#pragma once

#include "kernels/product.h"
#include "lib/state/activations.h"

BEGIN_C_LINKAGE

#define BAND_ROWS 32768

// FP8 has one scale for a whole tensor, and a mixture sorts a whole pack's rows, so those have one band.
static inline int band_rows_for(const ActivationTable *table, bool is_in_mixture) {
    return is_in_mixture || table->format == FORMAT_E4M3 ? table->max_rows : BAND_ROWS;
}

// Makes the tensors of a layer's table and of the common one stand for the next band of a pack of `rows` rows. After
// the last, it makes them whole again and returns false.
bool next_band(ActivationTable *table, int rows);

static inline Epilogue band_epilogue(const ActivationTable *table) {
    return table->band.first == 0 ? EPILOGUE_STORE : EPILOGUE_ADD;
}

END_C_LINKAGE
