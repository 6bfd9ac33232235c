// CRC-32 as zlib computes it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

// Start from 0; pass the result back in to continue over more bytes.
uint32_t crc32_update(uint32_t crc, const void *data, size_t bytes);

// A file's checksum is the exclusive or of this over its blocks, so threads can take them in any order.
uint32_t crc32_of_block(const void *block, size_t bytes, uint64_t bytes_after);

END_C_LINKAGE
