#include "dev/kernel_check/harness.cuh"

static constexpr unsigned BOTH = FORM_BY_ROWS | FORM_BY_COLUMNS;
static constexpr int TOO_TALL_FOR_STRIPS = 131072;  // rows, on a GPU of up to 170 SMs

Int8Copies::Int8Copies(Array<floatX> plain)
    : plain(plain),
      by_rows(poisoned<int8_t>("INT8 by rows", plain.n_rows, plain.n_columns)),
      by_columns(poisoned<int8_t>("INT8 by columns", plain.n_columns, plain.n_rows)),
      row_scales(poisoned<float>("scales of rows", plain.n_rows, 1)),
      column_scales(poisoned<float>("scales of columns", plain.n_columns, 1)) {}

Tensor Int8Copies::tensor() const {
    Tensor x = plain_tensor(plain, plain.n_rows, plain.n_columns);
    x.by_rows = operand_in(FORMAT_INT8, (int8_t *)by_rows, row_scales);
    x.by_columns = operand_in(FORMAT_INT8, (int8_t *)by_columns, column_scales);
    return x;
}

void Int8Copies::expect_same_as(const Int8Copies &other, unsigned forms) const {
    if (forms & FORM_BY_ROWS) expect_same_bits(by_rows, other.by_rows), expect_same_bits(row_scales, other.row_scales);
    if (!(forms & FORM_BY_COLUMNS)) return;
    expect_same_bits(by_columns, other.by_columns);
    expect_same_bits(column_scales, other.column_scales);
}

// A sum that differs in fp32's last place crosses a tie once in some ten thousand values.
static void expect_twin_bytes(Array<int8_t> bytes, Array<float> scales) {
    expect_close(scales, {1e-6, 1e-6});
    const std::vector<int8_t> found = bytes.read(), expected = bytes.read(true);
    size_t different = 0, far = 0;
    for (size_t i = 0; i < found.size(); i++)
        different += found[i] != expected[i], far += abs(found[i] - expected[i]) > 1;
    expect(far == 0 && different <= 1 + found.size() / 2000,
           text("%s: %zu bytes differ, %zu of them by more than 1", bytes.name.c_str(), different, far));
}

void Int8Copies::expect_twins(unsigned forms) const {
    if (forms & FORM_BY_ROWS) expect_twin_bytes(by_rows, row_scales);
    if (forms & FORM_BY_COLUMNS) expect_twin_bytes(by_columns, column_scales);
}

static void check_casts(int rows, int columns) {
    auto x = normal("x", rows, columns);
    fill_normal(x.rows(3, 1), 0, 0);
    fill_normal(x.rows(rows - 1, 1).columns(columns - 1, 1), 0, -1e4f);
    Int8Copies both(x), alone(x), weight(x);
    auto cast = [&](const Int8Copies &copies, unsigned forms) {
        Tensor tensor = copies.tensor();
        OP(cast_int8)(&tensor, forms);
    };
    Action cast_rows = [&] {
        OP(cast_int8_rows)(weight.by_rows, weight.row_scales, x, {0, (size_t)rows * columns, columns}, false);
    };
    Action dither = [&] {
        Tensor tensor = alone.tensor();
        tensor.dithers = true;
        OP(cast_int8)(&tensor, BOTH);
    };
    run_both([&] { cast(both, BOTH), dither(); });
    both.expect_twins(BOTH);
    alone.expect_twins(BOTH);
    Int8Copies by_columns(x);
    run_gpu([&] {
        Tensor tensor = by_columns.tensor();
        tensor.dithers = true;
        cast_int8(&tensor, FORM_BY_COLUMNS);
    });
    by_columns.expect_same_as(alone, FORM_BY_COLUMNS);
    run_gpu([&] { cast(alone, FORM_BY_ROWS), cast(alone, FORM_BY_COLUMNS); });
    alone.expect_same_as(both, BOTH);
    if (columns <= INT8_WIDEST_ROW) {
        // In parts of different heights, as far as it has rows for them.
        Action measure_weight = [&] {
            Tensor parts[MAX_MEASURED_WEIGHTS];
            int count = 0;
            for (int top = 0; top < rows; top += parts[count++].rows) {
                Tensor &part = parts[count] = weight.tensor();
                part.rows = count + 1 < MAX_MEASURED_WEIGHTS ? MIN((count + 1) * ROTATION, rows - top) : rows - top;
                part.by_rows.data = (int8_t *)part.by_rows.data + (size_t)top * columns, part.by_rows.scales += top;
            }
            OP(measure_weight_columns)(parts, count);
        };
        Action cast_weight = [&] {
            const Tensor tensor = weight.tensor();
            OP(cast_weight_columns)(&tensor);
        };
        fill_normal(weight.column_scales, 0, 0);
        run_both([&] { cast_rows(), measure_weight(), cast_weight(); });
        expect_twin_bits(weight.by_rows);
        expect_twin_bits(weight.row_scales);
        weight.expect_twins(FORM_BY_COLUMNS);
        time_gpu("rows", cast_rows);
        time_gpu("weight's scales", measure_weight);
        time_gpu("weight", cast_weight);
    }
    time_gpu("columns", [&] { cast(both, FORM_BY_COLUMNS); });
    time_gpu("dithered", dither);
    time_gpu("both", [&] { cast(both, BOTH); });
}

// As two ranks do: each measures its part, they take the larger scales, and each casts its part.
static void check_split_row() {
    constexpr int ROWS = 64, COLUMNS = 576;
    constexpr size_t CUT = 5 * COLUMNS + 128;
    auto x = normal("x", ROWS, COLUMNS);
    auto pieces = normal<float>("pieces", 2, ROWS, 0);
    Int8Copies whole(x), split(x);
    const Stretch parts[] = {{0, CUT, COLUMNS}, {CUT, ROWS * COLUMNS - CUT, COLUMNS}};
    run_gpu([&] {
        cast_int8_rows(whole.by_rows, whole.row_scales, x, {0, ROWS * COLUMNS, COLUMNS}, false);
        for (int p = 0; p < 2; p++) cast_int8_rows(nullptr, pieces + p * ROWS, x + parts[p].first, parts[p], false);
        largest_of_pieces(split.row_scales, pieces, 2, ROWS, STREAM_COMPUTE);
        for (Stretch part : parts)
            cast_int8_rows(split.by_rows + part.first, split.row_scales, x + part.first, part, true);
    });
    split.expect_same_as(whole, FORM_BY_ROWS);
}

static void check_nan_reaches_the_scales() {
    auto x = normal("x", 128, 128);
    fill_normal(x.rows(70, 1).columns(9, 1), 0, NAN);
    Int8Copies tiled(x), rowwise(x);
    run_gpu([&] {
        Tensor tensor = tiled.tensor();
        cast_int8(&tensor, BOTH);
        cast_int8_rows(rowwise.by_rows, rowwise.row_scales, x, {0, 128 * 128, 128}, false);
    });
    expect(std::isnan(tiled.row_scales.read()[70]) && std::isnan(tiled.column_scales.read()[9]) &&
               std::isnan(rowwise.row_scales.read()[70]),
           "a NaN should reach the scales of its row and its column");
}

// An op that casts its own result in `form` must give the bits of prepare(), and write no plain form that nobody reads.
static void check_op_casts(const char *label, int rows, int width, unsigned form, std::function<void(Tensor *)> op) {
    Int8Copies apart(poisoned("result", rows, width)), fused(poisoned("result beside its cast", rows, width));
    Int8Copies alone(poisoned("result that is not read", rows, width));
    unsigned ready = 0;
    auto run = [&](const Int8Copies &copies, unsigned unread) {
        Tensor out = copies.tensor();
        out.unread = unread;
        op(&out);
        ready = out.ready;
        prepare(&out, form);  // if the op could not cast
    };
    run_gpu([&] {
        op(apart.plain.tensor());
        Tensor plain = apart.tensor();
        prepare(&plain, form);
        run(fused, 0);
        run(alone, ~form);
    });
    expect_same_bits(fused.plain, apart.plain);
    fused.expect_same_as(apart, form);
    alone.expect_same_as(apart, form);
    if (rows < TOO_TALL_FOR_STRIPS) expect(ready & form, text("%s did not cast", label));
    if (!(ready & FORM_PLAIN)) expect_poisoned(alone.plain);
    time_gpu(label, [&] { run(alone, ~form); });
}

static void check_norm_casts(int rows, int width) {
    auto x = normal("x", rows, width), branch = normal("branch", rows, width), sum = poisoned("sum", rows, width);
    auto weight = normal<float>("weight", 1, width, 0.3f);
    const Norm norm = {weight, nullptr, 1, 1e-6f};
    check_op_casts("forward", rows, width, FORM_BY_ROWS,
                   [&](Tensor *out) { add_norm_forward(out, sum, x, branch, &norm); });
    check_op_casts("d_sum", rows, width, FORM_BY_ROWS,
                   [&](Tensor *out) { add_norm_backward(out, nullptr, branch, x, &norm, false); });
    if (rows % ROTATION) return;
    check_op_casts("again", rows, width, FORM_BY_COLUMNS,
                   [&](Tensor *out) { add_norm_backward(sum.tensor(), out, branch, x, &norm, false); });
}

static void check_gated_norm_casts(int rows, DeltaShape shape) {
    const int width = delta_value_width(shape), z_column = delta_qkv_width(shape);
    auto x = normal("x", rows, width), qkvz = normal("qkvz", rows, z_column + width),
         d_out = normal("d_out", rows, width);
    auto weight = normal<float>("weight", 1, shape.head_size, 0.3f, 1);
    const Norm frozen = {weight, nullptr, 0, 1e-6f};
    check_op_casts("forward", rows, width, FORM_BY_ROWS,
                   [&](Tensor *out) { gated_norm_forward(out, x, qkvz, &frozen, shape); });

    struct Gradients {
        Array<floatX> d_x, d_qkvz;
        Array<float> d_weight;
    };
    auto gradients = [&] {
        return Gradients{poisoned("d_x", rows, width), normal("d_qkvz", rows, z_column + width, 0),
                         normal<float>("d_weight", 1, shape.head_size, 0)};
    };
    const Gradients plain = gradients(), casting = gradients();
    check_op_casts("again", rows, width, FORM_BY_COLUMNS, [&](Tensor *again) {
        Gradients to = again->by_columns.data ? casting : plain;
        const Norm norm = {weight, again->unread ? nullptr : (float *)to.d_weight, 0, 1e-6f};
        gated_norm_backward(to.d_x, to.d_qkvz.tensor(), again, d_out, x, qkvz, &norm, shape);
    });
    expect_same_bits(casting.d_x, plain.d_x);
    expect_same_bits(casting.d_qkvz.columns(z_column, width), plain.d_qkvz.columns(z_column, width));
    expect_close(casting.d_weight, plain.d_weight, FP32_SUM);
}

CASES {
    for (auto [rows, columns] : {std::pair(64, 64), {192, 576}, {1152, 1088}, {64, 32768}, {TOO_TALL_FOR_STRIPS, 64}}) {
        add_case(SMALL, text("cast int8 %d x %d", rows, columns), [r = rows, c = columns] { check_casts(r, c); });
    }
    add_case(SMALL, "cast int8, a row in two shares", check_split_row);
    add_case(SMALL, "cast int8, a NaN", check_nan_reaches_the_scales);
    add_case(SMALL, "add_norm casting to int8 131 x 576", [] { check_norm_casts(131, 576); });
    add_case(SMALL, "add_norm casting to int8 832 x 576", [] { check_norm_casts(832, 576); });
    add_case(SMALL, "add_norm casting to int8, too tall", [] { check_norm_casts(TOO_TALL_FOR_STRIPS, 64); });
    add_case(SMALL, "gated_norm casting to int8 832 x 3 heads", [] { check_gated_norm_casts(832, {1, 3, 128}); });
    add_case(LARGE, "gated_norm casting to int8 8192 x 48 heads", [] { check_gated_norm_casts(8192, {16, 48, 128}); });
    add_case(LARGE, "add_norm casting to int8 8192 x 5120", [] { check_norm_casts(8192, 5120); });
    for (int columns : {5120, 17408})
        add_case(LARGE, text("cast int8 8192 x %d", columns), [=] { check_casts(8192, columns); });
}
