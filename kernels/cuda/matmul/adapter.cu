// Between the adapters' B matrices and their block-diagonal matrix, one thread for each element of the latter.
#include "kernels/cuda/common/vectors.cuh"

static constexpr int THREADS = 256;

HOST_DEVICE int diagonal_elements(const AdapterBlocks &blocks) { return blocks.out * blocks.n_blocks * blocks.rank; }

// y is the expert.
static dim3 grid_of(const AdapterBlocks &blocks) {
    return dim3(CEIL_DIV(diagonal_elements(blocks), THREADS), blocks.experts);
}

// Where element i stands among the B matrices, or -1 outside the blocks.
static __device__ int index_in_b(const AdapterBlocks &blocks, int i) {
    int line = i / blocks.rank, row = line / blocks.n_blocks, index = -1, rows_before = 0;
    UNROLLED for (int block = 0; block < MAX_ADAPTER_BLOCKS; block++) {
        int own_row = row - blocks.first_row[block];
        if (block == line % blocks.n_blocks && own_row >= 0 && own_row < blocks.rows[block]) {
            index = (rows_before + own_row) * blocks.rank + i % blocks.rank;
        }
        rows_before += blocks.rows[block];
    }
    return index;
}

template <bool SPREAD>
static __global__ void adapter_kernel(bf16 *out, const bf16 *in, AdapterBlocks blocks) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= diagonal_elements(blocks)) return;
    int in_b = index_in_b(blocks, i);
    size_t spread = (size_t)blockIdx.y * diagonal_elements(blocks) + i,
           packed = (size_t)in_b * blocks.experts + blockIdx.y;
    if (SPREAD) out[spread] = to_floatX(in_b < 0 ? 0 : blocks.scale * to_float(in[packed]));
    if (!SPREAD && in_b >= 0) out[packed] = to_floatX(blocks.scale * to_float(in[spread]));
}

void adapter_spread(floatX *block_diagonal, const floatX *b, AdapterBlocks blocks) {
    OpScope scope("adapter_spread", 0,
                  (1 + 1.0 / blocks.n_blocks) * blocks.experts * diagonal_elements(blocks) * sizeof(bf16));
    launch(adapter_kernel<true>, grid_of(blocks), THREADS, 0, block_diagonal, b, blocks);
}

void adapter_collect(floatX *d_b, const floatX *d_block_diagonal, AdapterBlocks blocks) {
    OpScope scope("adapter_collect", 0, 2.0 * blocks.experts * blocks.out * blocks.rank * sizeof(bf16));
    launch(adapter_kernel<false>, grid_of(blocks), THREADS, 0, d_b, d_block_diagonal, blocks);
}
