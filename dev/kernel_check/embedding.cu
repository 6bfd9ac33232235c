#include <algorithm>
#include <cmath>
#include <numeric>

#include "dev/kernel_check/harness.cuh"

// Zipf's law: a few tokens are frequent, the vocabulary's last most of all, and most appear once or never.
static std::vector<int> skewed_tokens(int rows, int vocabulary) {
    std::vector<int> tokens(rows);
    for (int row = 0; row < rows; row++)
        tokens[row] = vocabulary - (int)pow(vocabulary, fabs(random_signed_unit(1, row)));
    return tokens;
}

static void check_embedding(int rows, int vocabulary, int width) {
    std::vector<int> tokens = skewed_tokens(rows, vocabulary), index = tokens, order(rows);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return tokens[a] < tokens[b]; });
    for (int row = 3; row < rows; row += 100) index[row] = -1;
    auto token_array = from_values("tokens", 1, rows, tokens), index_array = from_values("index", 1, rows, index);
    auto rows_by_token = from_values("rows_by_token", 1, rows, order);
    auto table = normal("table", vocabulary, width), out = poisoned("out", rows, width);
    auto d_out = normal("d_out", rows, width);
    Action forward = [&] { OP(select_rows)(out, table, index_array, rows, width); };
    const int frozen_token = rows > 1 ? tokens[rows / 2] : -1;
    auto backward_into = [&](floatX *to, bool adds) {
        const TableGradient d_table = {to, adds, {7, 1ull << 33}};
        OP(embedding_backward)(d_table, d_out, token_array, rows_by_token, frozen_token, rows, vocabulary, width);
    };
    Action backward = [&] { backward_into(table, false); };
    run_both([&] { forward(), backward_into(table, true); });
    expect_twin_bits(out);
    expect_twin_bits(table);
    run_both(backward);
    expect_twin_bits(table);
    time_gpu("select", forward);
    time_gpu("backward", backward);
}

CASES {
    add_case(SMALL, "embedding 1 of 3 x 8", [] { check_embedding(1, 3, 8); });
    add_case(SMALL, "embedding 300 of 1001 x 1096", [] { check_embedding(300, 1001, 1096); });
    add_case(LARGE, "embedding 8192 of 248320 x 5120", [] { check_embedding(8192, 248320, 5120); });
}
