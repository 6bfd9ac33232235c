#include "kernels/cpu/common.h"

void select_rows(floatX *out, const floatX *table, const int *index, int rows, int width) {
    CPU_OP("select_rows");
    WRITES(out, (size_t)rows * width);
    int table_rows = 0;
    for (int i = 0; i < rows; i++) {
        table_rows = MAX(table_rows, index[i] + 1);
        if (index[i] < 0) {
            memset(out + (size_t)i * width, 0, width * sizeof *out);
        } else {
            memcpy(out + (size_t)i * width, table + (size_t)index[i] * width, width * sizeof *out);
        }
    }
    READS(table, (size_t)table_rows * width);
}

static void store_table_gradient(TableGradient to, size_t at, floatX value) {
    const uint32_t draw = random_bits(to.noise.key, to.noise.first_index + at);
    to.table[at] = to.adds ? to_floatX_stochastic(to_float(to.table[at]) + to_float(value), draw & 0xffff) : value;
}

void embedding_backward(TableGradient d_table, const floatX *d_out, const int *tokens, const int *rows_by_token,
                        int frozen_token, int rows, int vocabulary, int width) {
    CPU_OP("embedding_backward");
    READS(d_out, (size_t)rows * width);
    WRITES(d_table.table, (size_t)vocabulary * width);
    if (!d_table.adds) memset(d_table.table, 0, (size_t)vocabulary * width * sizeof(floatX));
    for (int i = 0; i < rows;) {
        int token = tokens[rows_by_token[i]];
        float sum[width];
        memset(sum, 0, sizeof sum);
        for (; i < rows && tokens[rows_by_token[i]] == token; i++) {
            for (int c = 0; c < width; c++) sum[c] += to_float(d_out[(size_t)rows_by_token[i] * width + c]);
        }
        for (int c = 0; c < width && token != frozen_token; c++) {
            store_table_gradient(d_table, (size_t)token * width + c, to_floatX(sum[c]));
        }
    }
}
