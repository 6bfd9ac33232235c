#include "kernels/cpu/common.h"

static size_t b_elements(AdapterBlocks blocks) {
    size_t rows = 0;
    for (int block = 0; block < blocks.n_blocks; block++) rows += blocks.rows[block];
    return rows * blocks.rank;
}

// Where element i of the B matrices stands in the block-diagonal matrix.
static size_t spread_index(AdapterBlocks blocks, size_t i) {
    size_t row = i / blocks.rank, block = 0;
    while (row >= (size_t)blocks.rows[block]) row -= blocks.rows[block++];
    return ((blocks.first_row[block] + row) * blocks.n_blocks + block) * blocks.rank + i % blocks.rank;
}

void adapter_spread(floatX *block_diagonal, const floatX *b, AdapterBlocks blocks) {
    CPU_OP("adapter_spread");
    size_t n = b_elements(blocks), spread = (size_t)blocks.out * blocks.n_blocks * blocks.rank;
    READS(b, n);
    WRITES(block_diagonal, spread);
    memset(block_diagonal, 0, spread * sizeof(floatX));
    for (size_t i = 0; i < n; i++) block_diagonal[spread_index(blocks, i)] = to_floatX(blocks.scale * to_float(b[i]));
}

void adapter_collect(floatX *d_b, const floatX *d_block_diagonal, AdapterBlocks blocks) {
    CPU_OP("adapter_collect");
    size_t n = b_elements(blocks);
    READS(d_block_diagonal, (size_t)blocks.out * blocks.n_blocks * blocks.rank);
    WRITES(d_b, n);
    for (size_t i = 0; i < n; i++)
        d_b[i] = to_floatX(blocks.scale * to_float(d_block_diagonal[spread_index(blocks, i)]));
}
