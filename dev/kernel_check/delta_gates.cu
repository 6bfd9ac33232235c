#include "dev/kernel_check/harness.cuh"

static void check_delta_gates(int rows, int heads) {
    auto ba = normal("ba", rows, 2 * heads, 3), d_ba = poisoned("d_ba", rows, 2 * heads);
    fill_uniform(ba.rows(0, 4), -120, 120);  // exp() overflows
    auto a_log = normal<float>("a_log", 1, heads, 2), dt_bias = normal<float>("dt_bias", 1, heads, 2, -2);
    auto d_a_log = normal<float>("d_a_log", 1, heads), d_dt_bias = normal<float>("d_dt_bias", 1, heads);
    auto beta = poisoned<float>("beta", rows, heads), g = poisoned<float>("g", rows, heads);
    auto d_b = normal<float>("d_b", rows, heads), d_g = normal<float>("d_g", rows, heads);
    Action forward = [&] { OP(delta_gates_forward)(beta, g, ba, a_log, dt_bias, rows, heads); };
    Action backward = [&] {
        OP(delta_gates_backward)(d_ba.operand(), d_a_log, d_dt_bias, d_b, d_g, ba, a_log, dt_bias, rows, heads);
    };
    run_both([&] { forward(), backward(); });
    constexpr Limits EVERY_ROW = {1e-6, 2e-6, 1e-6};  // a decay near 1 needs its tiny g right as well
    expect_close(beta, EVERY_ROW);
    expect_close(g, EVERY_ROW);
    expect_twin_bits(d_ba.columns(0, heads, "d_b"));
    expect_close(d_ba.columns(heads, heads, "d_a"), {ROUNDED_ONCE.overall, 0x1p-7});  // one element can be a row's norm
    expect_close(d_a_log, FP32_SUM);
    expect_close(d_dt_bias, FP32_SUM);

    auto frozen = poisoned("d_ba with frozen weights", rows, 2 * heads);
    run_gpu(
        [&] { delta_gates_backward(frozen.operand(), nullptr, nullptr, d_b, d_g, ba, a_log, dt_bias, rows, heads); });
    expect_same_bits(frozen, d_ba);
    time_gpu("forward", forward);
    time_gpu("backward", backward);
}

CASES {
    add_case(SMALL, "delta_gates 4501 x 3", [] { check_delta_gates(4501, 3); });
    add_case(SMALL, "delta_gates 37 x 35", [] { check_delta_gates(37, 35); });
    add_case(LARGE, "delta_gates 8192 x 48", [] { check_delta_gates(8192, 48); });
}
