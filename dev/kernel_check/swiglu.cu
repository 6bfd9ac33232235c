#include "dev/kernel_check/harness.cuh"

static void check_swiglu(int rows, int width) {
    auto gate_up = normal("gate_up", rows, 2 * width, 3), d_hidden = normal("d_hidden", rows, width);
    fill_uniform(gate_up.rows(0, 1), -200, 200);  // exp() overflows
    auto hidden = poisoned("hidden", rows, width), d_gate_up = poisoned("d_gate_up", rows, 2 * width);
    Action forward = [&] { OP(swiglu_forward)(hidden.tensor(), gate_up.tensor()); };
    run_both([&] {
        forward();
        OP(swiglu_backward)(d_gate_up.tensor(), nullptr, d_hidden, gate_up.tensor());
    });
    expect_close(hidden, ROUNDED_ONCE);
    expect_close(d_gate_up.columns(0, width, "d_gate"), ROUNDED_ONCE);
    expect_close(d_gate_up.columns(width, width, "d_up"), ROUNDED_ONCE);

    Action in_place = [&] { swiglu_backward(gate_up.tensor(), d_hidden.tensor(), d_hidden, gate_up.tensor()); };
    run_gpu(in_place);
    expect_same_bits(gate_up, d_gate_up);
    expect_same_bits(d_hidden, hidden);
    time_gpu("forward", forward);
    time_gpu("backward", in_place);
}

static void check_casting(Array<floatX> d_gate_up, Array<floatX> hidden, Array<floatX> d_hidden, Tensor saved) {
    int rows = hidden.n_rows, width = hidden.n_columns;
    Copies of_gradient(rows, 2 * width, true), of_hidden(rows, width);
    Tensor gradient = of_gradient.tensor(), again = of_hidden.tensor();
    Action backward = [&] { swiglu_backward(&gradient, &again, d_hidden, &saved); };
    run_gpu(backward);
    of_gradient.expect_cast_of(d_gate_up);
    of_hidden.expect_cast_of(hidden);
    time_gpu("casting", backward);
}

static void check_saving_e4m3(int rows, int width) {
    auto gate_up = normal("gate_up", rows, 2 * width, 3), d_hidden = normal("d_hidden", rows, width);
    fill_normal(gate_up.rows(1, 1), 0, 0);
    fill_normal(gate_up.rows(2, 1).columns(0, MIN(width, E4M3_BLOCK)), 0, 0);
    fill_normal(gate_up.rows(rows - 1, 1).columns(2 * width - 1, 1), 0, -1e4f);
    auto bytes = poisoned<uint8_t>("saved", rows, 2 * width), bytes_alone = copy_of(bytes);
    auto scales = poisoned<float>("scales", rows, 2 * CEIL_DIV(width, E4M3_BLOCK));
    auto hidden = poisoned("hidden", rows, width), d_gate_up = poisoned("d_gate_up", rows, 2 * width);
    for (const View &out : {hidden, d_gate_up, d_hidden}) add_maximum(out);
    auto saved_in = [&](uint8_t *data) {
        Tensor saved = *gate_up.tensor();
        saved.by_rows = operand_in(FORMAT_E4M3_BLOCKS, data, scales);
        return saved;
    };
    auto forward = [&](Tensor *out, Tensor saved) { OP(swiglu_forward)(out, &saved); };
    Action backward = [&] {
        Tensor saved = saved_in(bytes);
        OP(swiglu_backward)(d_gate_up.tensor(), d_hidden.tensor(), d_hidden, &saved);
    };
    Array<floatX> d_hidden_before = copy_of(d_hidden);
    run_both([&] { forward(hidden.tensor(), saved_in(bytes)), backward(); });
    expect_twin_bits(bytes);
    expect_twin_bits(scales);
    for (const View &out : {hidden, d_gate_up, d_hidden}) expect_close(out, ROUNDED_ONCE), expect_maximum(out);
    run_gpu([&] { forward(nullptr, saved_in(bytes_alone)); });
    expect_same_bits(bytes_alone, bytes);
    if (rows % 16 == 0) check_casting(d_gate_up, d_hidden, d_hidden_before, saved_in(bytes));
    time_gpu("forward", [&] { forward(hidden.tensor(), saved_in(bytes)); });
    time_gpu("backward", backward);
}

KeptGateUp::KeptGateUp(Array<floatX> plain, Format format)
    : plain(plain),
      format(format),
      bytes(poisoned<uint8_t>("kept bytes", plain.n_rows, plain.n_columns)),
      scales(poisoned<uint8_t>("kept scales", plain.n_rows,
                               2 * CEIL_DIV(plain.n_columns / 2, kept_block(format)) * kept_scale_bytes(format))) {}

Tensor KeptGateUp::tensor() const {
    Tensor gate_up = *plain.tensor();
    if (format != FORMAT_FLOATX) gate_up.by_rows = operand_in(format, (uint8_t *)bytes, (float *)(uint8_t *)scales);
    return gate_up;
}

static void check_keeping_int8(int rows, int width) {
    KeptGateUp kept(normal("gate_up", rows, 2 * width, 3), FORMAT_INT8_BLOCKS);
    fill_normal(kept.plain.rows(1, 1), 0, 0);
    fill_normal(kept.plain.rows(rows - 1, 1).columns(2 * width - 1, 1), 0, -1e4f);
    auto d_hidden = normal("d_hidden", rows, width), hidden = poisoned("hidden", rows, width);
    auto d_gate_up = poisoned("d_gate_up", rows, 2 * width), again = poisoned("hidden again", rows, width);
    run_both([&] {
        Tensor gate_up = kept.tensor();
        OP(swiglu_forward)(hidden.tensor(), &gate_up);
        OP(swiglu_backward)(d_gate_up.tensor(), again.tensor(), d_hidden, &gate_up);
    });
    expect_twin_bits(kept.bytes);
    expect_twin_bits(kept.scales);
    for (const View &out : {hidden, d_gate_up, again}) expect_close(out, ROUNDED_ONCE);
    if (rows % ROTATION || width % ROTATION) return;

    Int8Copies fused[] = {Int8Copies(d_gate_up), Int8Copies(again)},
               apart[] = {Int8Copies(d_gate_up), Int8Copies(again)};
    const unsigned forms[] = {FORM_BY_ROWS | FORM_BY_COLUMNS, FORM_BY_COLUMNS};
    Action casting = [&] {
        Tensor gradient = fused[0].tensor(), hidden_again = fused[1].tensor(), gate_up = kept.tensor();
        gradient.plain = hidden_again.plain = nullptr;
        swiglu_backward(&gradient, &hidden_again, d_hidden, &gate_up);
    };
    run_gpu([&] {
        casting();
        for (int i = 0; i < 2; i++) {
            Tensor plain = apart[i].tensor();
            prepare(&plain, forms[i]);
        }
    });
    for (int i = 0; i < 2; i++) fused[i].expect_same_as(apart[i], forms[i]);
    time_gpu("casting", casting);
}

CASES {
    for (auto [rows, width] : {std::pair(37, 136), {64, 64}, {1216, 320}}) {
        add_case(SMALL, text("swiglu int8 %d x %d", rows, width), [r = rows, w = width] { check_keeping_int8(r, w); });
    }
    add_case(LARGE, "swiglu int8 8192 x 17408", [] { check_keeping_int8(8192, 17408); });
    for (int width : {8, 1536, 2056}) add_case(SMALL, text("swiglu 37 x %d", width), [=] { check_swiglu(37, width); });
    for (int width : {16, 1168})
        add_case(SMALL, text("swiglu fp8 37 x %d", width), [=] { check_saving_e4m3(37, width); });
    add_case(SMALL, "swiglu fp8 16 x 16", [] { check_saving_e4m3(16, 16); });
    add_case(SMALL, "swiglu fp8 1168 x 272", [] { check_saving_e4m3(1168, 272); });
    add_case(LARGE, "swiglu 8192 x 17408", [] { check_swiglu(8192, 17408); });
    add_case(LARGE, "swiglu fp8 8192 x 17408", [] { check_saving_e4m3(8192, 17408); });
}
