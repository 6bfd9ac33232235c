#include "kernels/cpu/common.h"

static size_t b_elements(AdapterBlocks blocks) {
    size_t rows = 0;
    for (int block = 0; block < blocks.n_blocks; block++) rows += blocks.rows[block];
    return rows * blocks.rank * blocks.experts;
}

static size_t one_diagonal(AdapterBlocks blocks) { return (size_t)blocks.out * blocks.n_blocks * blocks.rank; }

// Where element i of the B matrices stands in the block-diagonal matrix.
static size_t spread_index(AdapterBlocks blocks, size_t i) {
    const size_t expert = i % blocks.experts;
    i /= blocks.experts;
    size_t row = i / blocks.rank, block = 0;
    while (row >= (size_t)blocks.rows[block]) row -= blocks.rows[block++];
    return expert * one_diagonal(blocks) + ((blocks.first_row[block] + row) * blocks.n_blocks + block) * blocks.rank +
           i % blocks.rank;
}

void adapter_spread(floatX *block_diagonal, const floatX *b, AdapterBlocks blocks) {
    CPU_OP("adapter_spread");
    size_t n = b_elements(blocks), spread = blocks.experts * one_diagonal(blocks);
    READS(b, n);
    WRITES(block_diagonal, spread);
    memset(block_diagonal, 0, spread * sizeof(floatX));
    for (size_t i = 0; i < n; i++) block_diagonal[spread_index(blocks, i)] = to_floatX(blocks.scale * to_float(b[i]));
}

void adapter_collect(floatX *d_b, const floatX *d_block_diagonal, AdapterBlocks blocks) {
    CPU_OP("adapter_collect");
    size_t n = b_elements(blocks);
    READS(d_block_diagonal, blocks.experts * one_diagonal(blocks));
    WRITES(d_b, n);
    for (size_t i = 0; i < n; i++)
        d_b[i] = to_floatX(blocks.scale * to_float(d_block_diagonal[spread_index(blocks, i)]));
}
