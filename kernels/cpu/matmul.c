#include <cblas.h>

#include "kernels/cpu/common.h"

#define BLOCK_LIMIT 768  // rows and columns of one thread's piece of the result, whatever the thread count

// The same values in fp32: the array itself in an fp32 build, else a copy that release() frees.
static float *as_floats(floatX *x, size_t n) {
    if (sizeof(floatX) == sizeof(float)) return (float *)x;
    float *copy = allocate(n, sizeof *copy);
    load_floats(copy, x, n);
    return copy;
}

static void release(float *floats) {
    if (sizeof(floatX) != sizeof(float)) free(floats);
}

// Cuts `size` into an even number of nearly equal blocks.
static int block_size(int size) { return ROUND_UP(CEIL_DIV(size, ROUND_UP(CEIL_DIV(size, BLOCK_LIMIT), 2)), 16); }

void matmul(floatX *out, const Operand *a, bool a_transposed, const Operand *b, bool b_transposed, int m, int n, int k,
            bool accumulate) {
    CPU_OP_ON(STREAM_COMPUTE, "matmul", 2.0 * m * n * k);
    READS(a->data, (size_t)m * k);
    READS(b->data, (size_t)k * n);
    WRITES(out, (size_t)m * n);
    float *left = as_floats(a->data, (size_t)m * k), *right = as_floats(b->data, (size_t)k * n);
    float *result = as_floats(out, (size_t)m * n);
    int block_rows = block_size(m), block_columns = n <= BLOCK_LIMIT ? n : block_size(n);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int i = 0; i < m; i += block_rows) {
        for (int j = 0; j < n; j += block_columns) {
            cblas_sgemm(CblasRowMajor, a_transposed ? CblasTrans : CblasNoTrans,
                        b_transposed ? CblasTrans : CblasNoTrans, MIN(block_rows, m - i), MIN(block_columns, n - j), k,
                        1, left + (size_t)i * (a_transposed ? 1 : k), a_transposed ? m : k,
                        right + (size_t)j * (b_transposed ? k : 1), b_transposed ? k : n, accumulate ? 1 : 0,
                        result + (size_t)i * n + j, n);
        }
    }
    if ((void *)result != (void *)out) store_floats(out, result, (size_t)m * n);
    release(left);
    release(right);
    release(result);
}
