// CRC-32 as zlib computes it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

// Start from 0; pass the result back in to continue over more bytes.
uint32_t crc32_update(uint32_t crc, const void *data, size_t bytes);

// The checksum of A followed by B, from theirs: lets ranks check or write the parts of one file.
uint32_t crc32_concatenate(uint32_t crc_a, uint32_t crc_b, uint64_t bytes_b);

END_C_LINKAGE
