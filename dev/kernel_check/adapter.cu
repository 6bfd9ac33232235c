#include "dev/kernel_check/harness.cuh"

static void check_adapter(AdapterBlocks blocks) {
    int b_rows = blocks.rows[0] + blocks.rows[1] + blocks.rows[2], width = blocks.n_blocks * blocks.rank;
    int b_columns = blocks.rank * blocks.experts, rows = blocks.experts * blocks.out;
    auto b = normal("b", b_rows, b_columns), d_b = poisoned("d_b", b_rows, b_columns);
    auto diagonal = poisoned("diagonal", rows, width), d_diagonal = normal("d_diagonal", rows, width);
    Action spread = [&] { OP(adapter_spread)(diagonal, b, blocks); };
    Action collect = [&] { OP(adapter_collect)(d_b, d_diagonal, blocks); };
    run_both([&] { spread(), collect(); });
    expect_twin_bits(diagonal);
    expect_twin_bits(d_b);
    time_gpu("spread", spread);
    time_gpu("collect", collect);
}

CASES {
    add_case(SMALL, "adapter rank 3, one block", [] { check_adapter({7, 3, 1, {0}, {7}, 2, 1}); });
    add_case(SMALL, "adapter rank 5, a gap", [] { check_adapter({301, 5, 2, {0, 250}, {199, 51}, 0.3f, 1}); });
    add_case(SMALL, "adapter rank 8, three blocks", [] { check_adapter({96, 8, 3, {0, 64, 80}, {64, 16, 16}, 2, 1}); });
    add_case(SMALL, "adapter rank 3, 5 experts", [] { check_adapter({104, 3, 1, {0}, {104}, 2, 5}); });
    add_case(LARGE, "adapter rank 16, gate and up", [] {
        check_adapter({34816, 16, 2, {0, 17408}, {17408, 17408}, 2, 1});
    });
}
