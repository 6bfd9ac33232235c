// FP8 checkpoints. A quantised tensor X is F8_E4M3, and X_scale_inv has a factor for each block of 128 x 128 of it. We
// take it for the BF16 tensor nearest to those products, which is what transformers makes of it too.
#pragma once

#include "lib/formats/safetensors.h"

BEGIN_C_LINKAGE

#define SCALED_BLOCK 128
#define SCALES_SUFFIX "_scale_inv"

// NULL unless the tensor is F8_E4M3. Then its scales must be there, in their shape.
const StoredTensor *find_block_scales(const Safetensors *files, const StoredTensor *tensor);

// Elements [first, first + count), in BF16.
void read_block_scaled(void *out, const Safetensors *files, const StoredTensor *tensor, const StoredTensor *scales,
                       uint64_t first, size_t count);

END_C_LINKAGE
