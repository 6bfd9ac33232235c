#include "lib/base/crc32.h"

#define POLYNOMIAL 0xedb88320u  // reflected: bit 31 is the coefficient of x^0
#define SLICES 16

// table[k][b] is the remainder of byte b followed by k zero bytes, so 16 look-ups need not wait for one another.
static uint32_t table[SLICES][256];

static uint32_t times_x(uint32_t a) { return (a >> 1) ^ (a & 1 ? POLYNOMIAL : 0); }

__attribute__((constructor)) static void fill_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int slice = 0; slice < SLICES; slice++) {
            for (int bit = 0; bit < 8; bit++) remainder = times_x(remainder);
            table[slice][byte] = remainder;
        }
    }
}

uint32_t crc32_update(uint32_t crc, const void *data, size_t bytes) {
    const uint8_t *at = data;
    crc = ~crc;
    for (; bytes >= SLICES; bytes -= SLICES, at += SLICES) {
        uint32_t next = 0;
#pragma GCC unroll 16
        for (int i = SLICES - 1; i >= 0; i--) {
            next ^= table[SLICES - 1 - i][at[i] ^ (i < 4 ? (crc >> (8 * i)) & 0xff : 0)];
        }
        crc = next;
    }
    for (; bytes > 0; bytes--, at++) crc = (crc >> 8) ^ table[0][(crc ^ *at) & 0xff];
    return ~crc;
}

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = times_x(b)) {
        if (a >> 31) product ^= b;
    }
    return product;
}

// Each byte that follows a block multiplies the block's remainder by x^8.
uint32_t crc32_of_block(const void *block, size_t bytes, uint64_t bytes_after) {
    uint32_t crc = crc32_update(0, block, bytes);
    for (uint32_t power = 1u << (31 - 8); bytes_after > 0; bytes_after >>= 1, power = multiply(power, power)) {
        if (bytes_after & 1) crc = multiply(crc, power);
    }
    return crc;
}
