#include "dev/kernel_check/harness.cuh"

Copies::Copies(size_t rows, size_t columns, bool with_rows)
    : with_rows(with_rows),
      by_rows(poisoned<uint8_t>("copy by rows", with_rows ? rows : 1, columns)),
      by_columns(poisoned<uint8_t>("copy by columns", columns, rows)),
      scale(poisoned<float>("the copies' scale", 1, 1)),
      maximum(poisoned<float>("the copies' maximum", 1, 1)) {}

Tensor Copies::tensor() const {
    Operand rows = operand_in(FORMAT_E4M3, with_rows ? (uint8_t *)by_rows : nullptr, scale);
    Operand columns = operand_in(FORMAT_E4M3, (uint8_t *)by_columns, scale);
    return {(int)by_columns.n_columns, (int)by_columns.n_rows, nullptr, maximum, rows, columns, 0, false, 0};
}

void Copies::take_maximum_of(Array<floatX> values) const {
    measure_maximum(maximum, values, values.n_rows * values.n_columns);
}

void Copies::expect_cast_of(Array<floatX> values) const {
    Copies expected(values.n_rows, values.n_columns, with_rows);
    expected.take_maximum_of(values);
    Tensor cast = expected.tensor();
    cast.plain = values, cast.ready = FORM_PLAIN;
    prepare(&cast, FORM_BY_COLUMNS | (with_rows ? FORM_BY_ROWS : 0));
    expect_same_bits(by_rows, expected.by_rows);
    expect_same_bits(by_columns, expected.by_columns);
    expect_same_bits(scale, expected.scale);
    expect_same_bits(maximum, expected.maximum);
}

using Fill = std::function<void(Array<floatX>)>;

static void check_cast(int rows, int columns, const Fill &fill) {
    auto x = normal("x", rows, columns);
    fill(x);
    auto maximum = poisoned<float>("maximum", 1, 1), scales = poisoned<float>("scales", 1, 2);
    auto flat = poisoned<uint8_t>("flat", rows, columns), by_rows = poisoned<uint8_t>("by rows", rows, columns);
    auto by_columns = poisoned<uint8_t>("by columns", columns, rows), alone = poisoned<uint8_t>("alone", columns, rows);
    auto transposed = poisoned<uint8_t>("transposed", columns, rows);
    Action measure = [&] { OP(measure_maximum)(maximum, x, (size_t)rows * columns); };
    Action cast_both = [&] { OP(cast_e4m3)(by_rows, by_columns, scales, x, maximum, rows, columns); };
    Action cast_flat = [&] { cast_e4m3(flat, nullptr, scales + 1, x, maximum, 1, rows * columns); };
    Action cast_alone = [&] { cast_e4m3(nullptr, alone, nullptr, x, maximum, rows, columns); };
    Action transpose = [&] { transpose_bytes(transposed, by_rows, rows, columns); };
    run_both([&] { measure(), cast_both(); });
    expect_twin_bits(maximum);
    expect_twin_bits(by_rows);
    expect_twin_bits(by_columns);
    expect_close(scales.columns(0, 1), {0, 0});  // equal and finite

    run_gpu([&] { cast_flat(), cast_alone(), transpose(); });
    expect_same_bits(flat, by_rows);
    expect_same_bits(scales.columns(1, 1), scales.columns(0, 1));
    expect_same_bits(alone, by_columns);
    expect_same_bits(transposed, by_columns);
    time_gpu("maximum", measure);
    time_gpu("rows", cast_flat);
    time_gpu("columns", cast_alone);
    time_gpu("both", cast_both);
    time_gpu("transpose", transpose);
}

// With the largest code as the maximum nothing is scaled, so these are all ties, subnormals, overflows and NaNs.
static void check_every_value() {
    std::vector<floatX> values(1 << 16);
    for (size_t i = 0; i < values.size(); i++) values[i].bits = (uint16_t)i;
    auto x = from_values("x", 256, 256, values);
    auto maximum = from_values<float>("maximum", 1, 1, {E4M3_LARGEST}), measured = poisoned<float>("measured", 1, 1);
    auto out = poisoned<uint8_t>("out", 256, 256);
    run_both([&] {
        OP(cast_e4m3)(out, nullptr, nullptr, x, maximum, 256, 256);
        OP(measure_maximum)(measured, x, values.size());
    });
    expect_twin_bits(out);
    expect(std::isnan(measured.read()[0]), "a NaN should reach the maximum");
}

CASES {
    Fill zero_row = [](Array<floatX> x) { fill_normal(x.rows(3, 1), 0, 0); };
    Fill zeros = [](Array<floatX> x) { fill_normal(x, 0, 0); };
    Fill outlier = [](Array<floatX> x) { fill_normal(x.rows(x.n_rows - 1, 1).columns(x.n_columns - 1, 1), 0, -1e4f); };
    add_case(SMALL, "cast fp8 1168 x 272, a zero row", [=] { check_cast(1168, 272, zero_row); });
    add_case(SMALL, "cast fp8 16 x 16, all zero", [=] { check_cast(16, 16, zeros); });
    add_case(SMALL, "cast fp8 144 x 576, an outlier", [=] { check_cast(144, 576, outlier); });
    add_case(SMALL, "cast fp8 every bf16 value", check_every_value);
    for (int columns : {5120, 16384, 34816}) {
        add_case(LARGE, text("cast fp8 8192 x %d", columns), [=] { check_cast(8192, columns, zero_row); });
    }
}
