// The MLP's tensors are the widest, and it works on each row alone. So it takes a long pack in bands of rows, each as
// if it were the whole pack, and those tensors need memory for one band only:
//
//     while (next_band(table, rows)) { the block, from its norm on; its weights' gradients go by band_epilogue() }
//
// So a mixture sorts each band's rows on their own, and FP8 gives each band its own scales.
// Where the bands end depends on the pack alone, so neither recomputing nor offloading changes the bits.
#pragma once

#include "kernels/product.h"
#include "lib/state/activations.h"

BEGIN_C_LINKAGE

// Makes the tensors and buffers of a layer's table, and of those that it extends, stand for the next band of a pack of
// `rows` rows. After the last, it makes them whole again and returns false.
bool next_band(ActivationTable *table, int rows);

static inline Epilogue band_epilogue(const ActivationTable *table) {
    return table->band.first == 0 ? EPILOGUE_STORE : EPILOGUE_ADD;
}

END_C_LINKAGE
