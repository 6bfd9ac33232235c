#include <cblas.h>

#include "kernels/cpu/common.h"
#include "kernels/product.h"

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

// This many products of bytes add up to less than 2^24, so fp32 sums them exactly, in any order.
#define EXACT_TERMS 1024

// `count` columns of `rows` rows of bytes, in fp32. To be freed.
static float *bytes_as_floats(const int8_t *bytes, size_t stride, int rows, int count) {
    float *floats = allocate((size_t)rows * count, sizeof *floats);
    for (size_t i = 0; i < (size_t)rows; i++) {
        for (int j = 0; j < count; j++) floats[i * count + j] = bytes[i * stride + j];
    }
    return floats;
}

// (m, n) sums of k terms. To be freed.
static int32_t *integer_sums(const int8_t *a, const int8_t *b, int m, int n, int k) {
    int32_t *sums = allocate((size_t)m * n, sizeof *sums);
    float *part = allocate((size_t)m * n, sizeof *part);
    for (int first = 0; first < k; first += EXACT_TERMS) {
        const int terms = MIN(EXACT_TERMS, k - first);
        float *left = bytes_as_floats(a + first, k, m, terms), *right = bytes_as_floats(b + first, k, n, terms);
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, terms, 1, left, terms, right, terms, 0, part, n);
        for (size_t i = 0; i < (size_t)m * n; i++) sums[i] += (int32_t)part[i];
        free(left), free(right);
    }
    free(part);
    return sums;
}

static void int8_product(floatX *out, Operand a, Operand b, int m, int n, int k, bool accumulate) {
    const int8_t *left = a.data, *right = b.data;
    READS(left, (size_t)m * k);
    READS(right, (size_t)n * k);
    READS(a.scales, m);
    READS(b.scales, n);
    WRITES(out, (size_t)m * n);
    const int block_rows = block_size(m), block_columns = n <= BLOCK_LIMIT ? n : block_size(n);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int top = 0; top < m; top += block_rows) {
        for (int first = 0; first < n; first += block_columns) {
            const int rows = MIN(block_rows, m - top), columns = MIN(block_columns, n - first);
            int32_t *sums = integer_sums(left + (size_t)top * k, right + (size_t)first * k, rows, columns, k);
            for (int i = 0; i < rows; i++) {
                floatX *row = out + (size_t)(top + i) * n + first;
                for (int j = 0; j < columns; j++) {
                    // Through memory, so that the compiler cannot fuse the last multiplication with the addition.
                    volatile float scaled = (float)sums[i * columns + j] * a.scales[top + i] * b.scales[first + j];
                    const floatX rounded = to_floatX(scaled);
                    row[j] = accumulate ? to_floatX(to_float(row[j]) + to_float(rounded)) : rounded;
                }
            }
            free(sums);
        }
    }
}

bool matmul_fused(const Product *product) {
    (void)product;
    return false;
}

void multiply(floatX *out, Operand a, Operand b, int m, int n, int k, Direction direction, bool accumulate) {
    static const char *const names[] = {"matmul", "matmul_e4m3", "matmul_int8"};
    CPU_OP_ON(STREAM_COMPUTE, names[a.format], 2.0 * m * n * k);
    if (a.format == FORMAT_INT8) {
        int8_product(out, a, b, m, n, k, accumulate);
        return;
    }
    if (a.format == FORMAT_FLOATX) {
        product(out, 1, a, direction == PRODUCT_D_WEIGHT, b, direction == PRODUCT_FORWARD, m, n, k, accumulate);
        return;
    }
    if (((uintptr_t)a.scales | (uintptr_t)b.scales) % 16 != 0) fail_run("a GPU would refuse this unaligned FP8 scale");
    READS(a.scales, 1);
    READS(b.scales, 1);
    product(out, *a.scales * *b.scales, a, false, b, true, m, n, k, accumulate);
}

// x from its row `first` on, where a row has `width` elements and, in INT8, a scale.
static Operand from_row(Operand x, size_t first, int width) {
    x.data = (char *)x.data + first * width * (x.format == FORMAT_INT8 ? 1 : sizeof(floatX));
    if (x.format == FORMAT_INT8) x.scales += first;
    return x;
}

void multiply_grouped(floatX *out, Operand a, Operand b, int m, int n, int k, Direction direction, bool accumulate,
                      Experts experts) {
    const double rows_of_all = experts.first_row[experts.count];
    CPU_OP_ON(STREAM_COMPUTE, "experts_matmul", 2 * rows_of_all * n * (direction == PRODUCT_D_WEIGHT ? m : k));
    if (a.format != FORMAT_FLOATX && (a.format != FORMAT_INT8 || direction == PRODUCT_D_WEIGHT)) {
        fail_run("the experts have no such product in 8 bits. This is a bug in train_qwen.");
    }
    READS(experts.first_row, experts.count + 1);
    for (size_t e = 0; e < (size_t)experts.count; e++) {
        const size_t first = experts.first_row[e];
        const int rows = experts.first_row[e + 1] - experts.first_row[e];
        if (direction == PRODUCT_D_WEIGHT) {
            floatX *matrix = out + e * m * n;
            WRITES(matrix, (size_t)m * n);
            if (rows == 0 && !accumulate) memset(matrix, 0, (size_t)m * n * sizeof *matrix);
            if (rows > 0)
                product(matrix, 1, from_row(a, first, m), true, from_row(b, first, n), false, m, n, rows, accumulate);
        } else if (rows > 0 && a.format == FORMAT_INT8) {
            int8_product(out + first * n, from_row(a, first, k), from_row(b, e * n, k), rows, n, k, accumulate);
        } else if (rows > 0) {
            product(out + first * n, 1, from_row(a, first, k), false, from_row(b, e * n, k),
                    direction == PRODUCT_FORWARD, rows, n, k, accumulate);
        }
    }
}
