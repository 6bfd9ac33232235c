#include "dev/kernel_check/harness.cuh"

static void check_swiglu(int rows, int width) {
    auto gate_up = normal("gate_up", rows, 2 * width, 3), d_hidden = normal("d_hidden", rows, width);
    fill_uniform(gate_up.rows(0, 1), -200, 200);  // exp() overflows
    auto hidden = poisoned("hidden", rows, width), d_gate_up = poisoned("d_gate_up", rows, 2 * width);
    Action forward = [&] { OP(swiglu_forward)(hidden.operand(), gate_up, rows, width); };
    run_both([&] {
        forward();
        OP(swiglu_backward)(d_gate_up.operand(), nullptr, d_hidden, gate_up, rows, width);
    });
    expect_close(hidden, ROUNDED_ONCE);
    expect_close(d_gate_up.columns(0, width, "d_gate"), ROUNDED_ONCE);
    expect_close(d_gate_up.columns(width, width, "d_up"), ROUNDED_ONCE);

    Action in_place = [&] { swiglu_backward(gate_up.operand(), d_hidden.operand(), d_hidden, gate_up, rows, width); };
    run_gpu(in_place);
    expect_same_bits(gate_up, d_gate_up);
    expect_same_bits(d_hidden, hidden);
    time_gpu("forward", forward);
    time_gpu("backward", in_place);
}

CASES {
    for (int width : {8, 1536, 2056}) add_case(SMALL, text("swiglu 37 x %d", width), [=] { check_swiglu(37, width); });
    for (int width : {3584, 17408})
        add_case(LARGE, text("swiglu 8192 x %d", width), [=] { check_swiglu(8192, width); });
}
