#include <cblas.h>

#include "kernels/cpu/common.h"

#define BLOCK_LIMIT 768  // rows and columns of one thread's piece of the result, whatever the thread count

// The same values in fp32, unscaled: the array itself where it is fp32, else a copy that release() frees.
static float *as_floats(Operand x, size_t n) {
    declare_access(x.data, x.format == FORMAT_E4M3 ? n : n * sizeof(floatX), false);
    if (x.format == FORMAT_FLOATX && sizeof(floatX) == sizeof(float)) return (float *)x.data;
    float *copy = allocate(n, sizeof *copy);
    if (x.format == FORMAT_FLOATX) load_floats(copy, x.data, n);
    const uint8_t *bytes = (const uint8_t *)x.data;
    size_t n_bytes = x.format == FORMAT_E4M3 ? n : 0;
#pragma omp parallel for simd
    for (size_t i = 0; i < n_bytes; i++) copy[i] = e4m3_to_float(bytes[i]);
    return copy;
}

static void release(float *floats, Operand x) {
    if ((void *)floats != (void *)x.data) free(floats);
}

// Cuts `size` into an even number of nearly equal blocks.
static int block_size(int size) { return ROUND_UP(CEIL_DIV(size, ROUND_UP(CEIL_DIV(size, BLOCK_LIMIT), 2)), 16); }

static void product(floatX *out, float scale, Operand a, bool a_transposed, Operand b, bool b_transposed, int m, int n,
                    int k, bool accumulate) {
    Operand c = plain_operand(out);
    float *left = as_floats(a, (size_t)m * k), *right = as_floats(b, (size_t)k * n);
    float *result = as_floats(c, (size_t)m * n);
    WRITES(out, (size_t)m * n);
    int block_rows = block_size(m), block_columns = n <= BLOCK_LIMIT ? n : block_size(n);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int i = 0; i < m; i += block_rows) {
        for (int j = 0; j < n; j += block_columns) {
            cblas_sgemm(CblasRowMajor, a_transposed ? CblasTrans : CblasNoTrans,
                        b_transposed ? CblasTrans : CblasNoTrans, MIN(block_rows, m - i), MIN(block_columns, n - j), k,
                        scale, left + (size_t)i * (a_transposed ? 1 : k), a_transposed ? m : k,
                        right + (size_t)j * (b_transposed ? k : 1), b_transposed ? k : n, accumulate ? 1 : 0,
                        result + (size_t)i * n + j, n);
        }
    }
    if ((void *)result != (void *)out) store_floats(out, result, (size_t)m * n);
    release(left, a);
    release(right, b);
    release(result, c);
}

void multiply(floatX *out, Operand a, Operand b, int m, int n, int k, Direction direction, bool accumulate) {
    CPU_OP_ON(STREAM_COMPUTE, a.format == FORMAT_E4M3 ? "matmul_e4m3" : "matmul", 2.0 * m * n * k);
    if (a.format == FORMAT_FLOATX) {
        product(out, 1, a, direction == PRODUCT_D_WEIGHT, b, direction == PRODUCT_FORWARD, m, n, k, accumulate);
        return;
    }
    if (((uintptr_t)a.scales | (uintptr_t)b.scales) % 16 != 0) fail_run("a GPU would refuse this unaligned FP8 scale");
    READS(a.scales, 1);
    READS(b.scales, 1);
    product(out, *a.scales * *b.scales, a, false, b, true, m, n, k, accumulate);
}
