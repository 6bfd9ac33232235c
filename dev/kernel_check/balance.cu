#include "dev/kernel_check/harness.cuh"

static void check_balance(int experts) {
    auto counts = normal<float>("counts", 1, experts, 50, 500), sums = normal<float>("sums", 1, experts, 5, 60);
    auto d_probability = poisoned<float>("d_probability", 1, experts);
    auto loss = from_values<double>("loss", 1, 1, {0.25});
    run_both([&] { OP(balance_experts)(d_probability, loss, counts, sums, experts, 1e-6, 0.01); });
    expect_close(loss, FP32_SUM);
    expect_twin_bits(d_probability);
    expect_twin_bits(counts);
    expect_twin_bits(sums);
}

CASES {
    for (int experts : {5, MAX_EXPERTS})
        add_case(SMALL, text("balance %d experts", experts), [=] { check_balance(experts); });
}
