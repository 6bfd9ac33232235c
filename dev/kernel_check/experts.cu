// The experts' products, their SwiGLU and their weights' cast.
#include "dev/kernel_check/harness.cuh"
#include "kernels/cuda/common/runtime.cuh"
#include "kernels/cuda/matmul/own_products.cuh"

static const char *const DIRECTIONS[] = {"forward", "d_input", "d_weight"};

// So that a persistent kernel's blocks each take many tiles of a small problem.
static void on_few_sms(const Action &check) {
    const int before = sms_left_to_collectives();
    leave_sms_to_collectives(gpu_properties().multiProcessorCount - 6);
    check();
    leave_sms_to_collectives(before);
}

// Sorted rows, given each expert's count of tokens. They lie in an array with room for more, as in a model.
struct SortedRows {
    int count, used = 0, all;
    Array<int> first_row;

    explicit SortedRows(const std::vector<int> &tokens) : count((int)tokens.size()) {
        std::vector<int> offsets = {0};
        int choices = 0;
        for (int of_expert : tokens)
            choices += of_expert, offsets.push_back(used += ROUND_UP(of_expert, EXPERT_ROW_MULTIPLE));
        all = sorted_rows({count, 1, true}, choices);
        first_row = from_values("first rows", 1, count + 1, offsets);
    }
    Experts experts() const { return {count, first_row}; }

    // The unused rows are NaN, which must reach no result.
    Array<floatX> random(const char *name, int columns) const {
        Array<floatX> x = poisoned(name, all, columns);
        fill_normal(x.rows(0, used), 1, 0);
        return x;
    }
};

// An operand as multiply_grouped() takes it. In INT8 its values have the deviation of the plain ones.
struct GroupedOperand {
    Format format;
    Array<floatX> plain;
    Array<int8_t> bytes = poisoned<int8_t>("bytes", format == FORMAT_INT8 ? plain.n_rows : 1, plain.n_columns);
    Array<float> scales = poisoned<float>("scales", plain.n_rows, 1);

    GroupedOperand(Format format, Array<floatX> plain) : format(format), plain(plain) {
        const Stretch whole = {0, plain.n_rows * plain.n_columns, (int)plain.n_columns};
        if (format == FORMAT_INT8) cast_int8_rows(bytes, scales, plain, whole, false);
    }
    operator Operand() const {
        return format == FORMAT_INT8 ? operand_in(format, (int8_t *)bytes, scales) : plain_operand(plain);
    }
};

static Array<floatX> random_weights(int count, int n, int k, bool strided) {
    return normal("weights", (size_t)count * (strided ? k : n), strided ? n : k, 1 / sqrtf(k));
}

// PRODUCT_FORWARD or PRODUCT_D_INPUT.
struct RowsProduct {
    const SortedRows &rows;
    Format format;
    Direction direction;
    int n, k, lora_rank;
    GroupedOperand a{format, rows.random("a", k)};
    GroupedOperand b{format, random_weights(rows.count, n, k, format == FORMAT_FLOATX && direction == PRODUCT_D_INPUT)};
    Array<floatX> addend_a = rows.random("addend", MAX(lora_rank, 1));
    Array<floatX> addend_b = random_weights(rows.count, n, MAX(lora_rank, 1), direction == PRODUCT_D_INPUT);

    void run(Result result) const {
        const Product product = {
            a, b, rows.all, n, k, direction, {addend_a, addend_b, lora_rank}, result, rows.experts()};
        OP(matmul)(&product);
    }
};

// One rounding to bf16 more on one side than on the other, whose error is 1.7e-3.
constexpr Limits ROUNDED_TWICE = {5e-3, 0x1p-6}, SUMMED_OTHERWISE = {1e-3, 0x1p-7};

// multiply_grouped() as on a GPU without Hopper's kernel.
static auto portable() { return OP(matmul) == matmul ? portable_grouped_product : OP(multiply_grouped); }

static void check_rows(const SortedRows &rows, Format format, Direction direction, int n, int k, int lora_rank) {
    const RowsProduct product = {rows, format, direction, n, k, lora_rank};
    auto out = poisoned("out", rows.all, n), sum = rows.random("sum", n);
    auto small_tiles = poisoned("in small tiles", rows.all, n);
    run_both([&] {
        product.run(store_into(out.tensor())), product.run(add_into(sum.tensor()));
        portable()(small_tiles, product.a, product.b, rows.all, n, k, direction, false, rows.experts());
    });
    if (format == FORMAT_INT8) expect_twin_bits(small_tiles);
    if (format == FORMAT_INT8 && lora_rank == 0) return expect_twin_bits(out), expect_twin_bits(sum);
    expect_close(small_tiles.rows(0, rows.used), SUMMED_OTHERWISE);
    expect_close(out.rows(0, rows.used), lora_rank ? ROUNDED_TWICE : SUMMED_OTHERWISE);
    expect_close(sum.rows(0, rows.used), ROUNDED_TWICE);
    expect_poisoned(out.rows(rows.used, rows.all - rows.used));
}

static void check_d_weight(const std::vector<int> &tokens, int m, int n) {
    const SortedRows rows(tokens);
    auto a = rows.random("a", m), b = rows.random("b", n);
    auto out = poisoned("out", (size_t)rows.count * m, n), sum = normal("sum", (size_t)rows.count * m, n, 10);
    auto small_tiles = poisoned("in small tiles", (size_t)rows.count * m, n), zeros = normal("zeros", m, n, 0);
    auto run = [&](auto multiply, floatX *to, bool adds) {
        multiply(to, plain_operand(a), plain_operand(b), m, n, rows.all, PRODUCT_D_WEIGHT, adds, rows.experts());
    };
    run_both([&] {
        run(OP(multiply_grouped), out, false), run(OP(multiply_grouped), sum, true),
            run(portable(), small_tiles, false);
    });
    expect_close(sum, ROUNDED_TWICE);
    for (const View &result : {out, small_tiles}) {
        expect_close(result, SUMMED_OTHERWISE);
        for (size_t e = 0; e < tokens.size(); e++) {
            if (tokens[e] == 0) expect_close(result.rows(e * m, m), zeros, {0, 0});
        }
    }
}

// What SwiGLU writes in both directions.
struct SwigluResults {
    int rows, width;
    Format kept_as;
    KeptGateUp gate_up{poisoned("gate_up", rows, 2 * width), kept_as};
    Array<floatX> hidden = poisoned("hidden", rows, width), again = poisoned("hidden again", rows, width);
    Array<floatX> d_gate_up = poisoned("d_gate_up", rows, 2 * width);
    Array<float> d_weights = poisoned<float>("d_weights", rows, row_weight_parts(width));

    // From the products in gate_up.plain and `again`.
    void run_ops(Array<float> weights) const {
        Tensor kept = gate_up.tensor();
        OP(weighted_swiglu_forward)(hidden.tensor(), &kept, weights);
        OP(weighted_swiglu_backward)(d_gate_up.tensor(), again.tensor(), {weights, d_weights}, again, &kept);
    }
    void run_forward(const RowsProduct &product, Array<float> weights) const {
        Tensor kept = gate_up.tensor();
        product.run(weighted(swiglu_into(hidden.tensor(), &kept), weights, nullptr));
    }
    void run_backward(const RowsProduct &product, Array<float> weights) const {
        const Tensor kept = gate_up.tensor();
        product.run(weighted(d_swiglu_into(d_gate_up.tensor(), again.tensor(), &kept), weights, d_weights));
    }
    std::vector<View> all() const { return {hidden, again, d_gate_up, d_weights}; }
};

static void check_swiglu_ops(int rows, int width, Format kept_as) {
    const SwigluResults results = {rows, width, kept_as};
    auto weights = normal<float>("weights", rows, 1);
    fill_normal(results.gate_up.plain, 1, 0), fill_normal(results.again, 1, 0);
    run_both([&] { results.run_ops(weights); });
    for (const View &result : {results.hidden, results.again, results.d_gate_up})
        expect_close(result, {ROUNDED_ONCE.overall, 0x1p-7});
    expect_close(results.d_weights, FP32_SUM);
    if (kept_as != FORMAT_FLOATX) expect_twin_bits(results.gate_up.bytes);
}

// The epilogues have the bits of the plain product and the ops.
static void check_fused(const SortedRows &rows, Format format, Format kept_as, int width, int k, int lora_rank) {
    const RowsProduct forward = {rows, format, PRODUCT_FORWARD, 2 * width, k, lora_rank};
    const RowsProduct backward = {rows, format, PRODUCT_D_INPUT, width, k, lora_rank};
    const SwigluResults fused = {rows.all, width, kept_as}, apart = {rows.all, width, kept_as};
    auto weights = normal<float>("weights", rows.all, 1);
    run_gpu([&] {
        fused.run_forward(forward, weights), fused.run_backward(backward, weights);
        forward.run(store_into(apart.gate_up.plain.tensor())), backward.run(store_into(apart.again.tensor()));
        apart.run_ops(weights);
    });
    for (size_t i = 0; i < fused.all().size(); i++)
        expect_same_bits(fused.all()[i].rows(0, rows.used), apart.all()[i].rows(0, rows.used));
    time_gpu("swiglu", [&] { fused.run_forward(forward, weights); });
    time_gpu("d_swiglu", [&] { fused.run_backward(backward, weights); });
}

// Each expert's copy has the bits of cast_weight_columns() on its matrix alone.
static void check_cast(int count, int rows, int columns) {
    const Int8Copies stack(normal("weights", (size_t)count * rows, columns)), one(poisoned("one", rows, columns));
    auto bytes = poisoned<int8_t>("by columns", (size_t)count * columns, rows);
    auto scales = poisoned<float>("scales", (size_t)count * columns, 1);
    cast_int8_rows(stack.by_rows, stack.row_scales, stack.plain, {0, (size_t)count * rows * columns, columns}, false);
    Action cast = [&] {
        Tensor weight = stack.tensor();
        weight.by_columns = operand_in(FORMAT_INT8, (int8_t *)bytes, scales);
        cast_experts_by_columns(&weight, count);
    };
    run_gpu(cast);
    for (size_t e : {0, count / 2, count - 1}) {
        Tensor matrix = one.tensor();
        matrix.by_rows = operand_in(FORMAT_INT8, stack.by_rows + e * rows * columns, stack.row_scales + e * rows);
        matrix.ready = FORM_BY_ROWS;
        device_zero(matrix.by_columns.scales, columns * sizeof(float), STREAM_COMPUTE);
        measure_weight_columns(&matrix, 1), cast_weight_columns(&matrix);
        expect_same_bits(bytes.rows(e * columns, columns), one.by_columns);
        expect_same_bits(scales.rows(e * columns, columns), one.column_scales);
    }
    time_gpu("", cast);
}

// Rows past element 2^31 give what the same rows give at the start of an array.
static void check_far_rows() {
    constexpr int WIDTH = 8192, NARROW = 128, FAR = 262144, ROWS = 192;
    const SortedRows rows({FAR, ROWS});
    auto wide = poisoned("wide", rows.all, WIDTH), narrow = rows.random("narrow", NARROW);
    auto back = poisoned("back", rows.all, NARROW), weights = normal("weights", 2 * WIDTH, NARROW);
    auto d_weights = poisoned("d_weights", 2 * WIDTH, NARROW);
    auto run = [&](floatX *x, floatX *y, floatX *d_x, floatX *w, floatX *d_w, int m, Experts experts) {
        multiply_grouped(y, plain_operand(x), plain_operand(w), m, WIDTH, NARROW, PRODUCT_FORWARD, false, experts);
        multiply_grouped(d_x, plain_operand(y), plain_operand(w), m, NARROW, WIDTH, PRODUCT_D_INPUT, false, experts);
        multiply_grouped(d_w, plain_operand(y), plain_operand(x), WIDTH, NARROW, m, PRODUCT_D_WEIGHT, false, experts);
    };
    const SortedRows near({ROWS});
    auto near_wide = poisoned("near", ROWS, WIDTH), near_back = poisoned("near", ROWS, NARROW),
         near_d = poisoned("near", WIDTH, NARROW);
    run_gpu([&] {
        run(narrow, wide, back, weights, d_weights, rows.all, rows.experts());
        run(narrow + FAR * NARROW, near_wide, near_back, weights + WIDTH * NARROW, near_d, ROWS, near.experts());
    });
    expect_same_bits(wide.rows(FAR, ROWS), near_wide);
    expect_same_bits(back.rows(FAR, ROWS), near_back);
    expect_same_bits(d_weights.rows(WIDTH, WIDTH), near_d);
}

// The other products of one layer. Their bits are checked at small sizes.
static void time_layer(const SortedRows &rows, Format format, int C, int F) {
    auto out = poisoned("out", rows.all, C);
    const RowsProduct down = {rows, format, PRODUCT_FORWARD, C, F, 0},
                      d_input = {rows, format, PRODUCT_D_INPUT, C, 2 * F, 0};
    time_gpu("down", [&] { down.run(store_into(out.tensor())); });
    time_gpu("d_input", [&] { d_input.run(store_into(out.tensor())); });
    if (format != FORMAT_FLOATX) return;
    auto time = [&](const char *label, floatX *to, floatX *a, floatX *b, int m, int n, int k, Direction direction) {
        time_gpu(label, [&] {
            multiply_grouped(to, plain_operand(a), plain_operand(b), m, n, k, direction, false, rows.experts());
        });
    };
    time("d_gate_up", d_input.b.plain, d_input.a.plain, out, 2 * F, C, rows.all, PRODUCT_D_WEIGHT);
    time("d_down", down.b.plain, out, down.a.plain, C, F, rows.all, PRODUCT_D_WEIGHT);
    time("rank 16", down.a.plain, out, d_input.b.plain, rows.all, 16, C, PRODUCT_FORWARD);
    time("its d_weight", down.b.plain, out, down.a.plain, C, 16, rows.all, PRODUCT_D_WEIGHT);
}

// 131,072 choices on average. `skewed`, a tenth of the experts get half of them.
static std::vector<int> typical_tokens(bool skewed) {
    std::vector<int> tokens(256);
    for (int e = 0; e < 256; e++)
        tokens[e] = (int)((!skewed ? 512 : e % 10 ? 285 : 2520) * (1 + 0.25f * random_signed_unit(0, e)));
    return tokens;
}

CASES {
    static const std::vector<int> uneven = {0, 1, 64, 0, 0, 129, 700, 191, 0}, one_gets_all = {0, 0, 1500, 0};
    static const std::vector<int> many = [] {
        std::vector<int> tokens(MAX_EXPERTS);
        for (int e = 70; e < MAX_EXPERTS; e += e % 7 * 9 + 1) tokens[e] = e % 300;
        return tokens;
    }();
    add_case(SMALL, "experts' swiglu 37 x 328", [] { check_swiglu_ops(37, 328, FORMAT_FLOATX); });
    add_case(SMALL, "experts' swiglu, rounded 130 x 512", [] { check_swiglu_ops(130, 512, FORMAT_INT8_BLOCKS); });
    add_case(SMALL, "experts' cast 3 x 128 x 192", [] { check_cast(3, 128, 192); });
    add_case(SMALL, "experts' cast 5 x 2112 x 320", [] { on_few_sms([] { check_cast(5, 2112, 320); }); });
    add_case(LARGE, "experts' cast 256 x 1024 x 2048", [] { check_cast(256, 1024, 2048); });
    add_case(LARGE, "experts' cast 256 x 2048 x 512", [] { check_cast(256, 2048, 512); });

    const struct {
        const char *name;
        const std::vector<int> &tokens;
        int n, k, lora_rank;
    } shapes[] = {{"narrow", uneven, 16, 200, 0},
                  {"narrow", uneven, 5, 72, 0},
                  {"narrow", uneven, 136, 3, 0},
                  {"uneven", uneven, 776, 448, 0},
                  {"one gets all", one_gets_all, 256, 192, 0},
                  {"many", many, 72, 128, 0},
                  {"uneven", uneven, 328, 136, 24},
                  {"uneven", uneven, 192, 128, 16}};
    for (const auto &s : shapes) {
        const std::string shape = text("%s %d x %d + %d", s.name, s.n, s.k, s.lora_rank);
        for (Format format : {FORMAT_FLOATX, FORMAT_INT8}) {
            for (Direction direction : {PRODUCT_FORWARD, PRODUCT_D_INPUT}) {
                if (format == FORMAT_INT8 && s.k % ROTATION != 0) continue;
                add_case(
                    SMALL, text("grouped %s %s, %s", format ? "int8" : "bf16", DIRECTIONS[direction], shape.c_str()),
                    [=] {
                        on_few_sms([&] { check_rows(SortedRows(s.tokens), format, direction, s.n, s.k, s.lora_rank); });
                    });
            }
        }
        if (s.lora_rank == 0)
            add_case(SMALL, "grouped bf16 d_weight, " + shape, [=] { check_d_weight(s.tokens, s.k, s.n); });
    }
    add_case(SMALL, "grouped bf16 with swiglu",
             [] { check_fused(SortedRows(uneven), FORMAT_FLOATX, FORMAT_FLOATX, 328, 136, 0); });
    add_case(SMALL, "grouped bf16 with swiglu, rounded + 8",
             [] { check_fused(SortedRows(one_gets_all), FORMAT_FLOATX, FORMAT_INT8_BLOCKS, 96, 128, 8); });
    add_case(SMALL, "grouped int8 with swiglu, rounded",
             [] { check_fused(SortedRows(uneven), FORMAT_INT8, FORMAT_INT8_BLOCKS, 768, 192, 0); });
    add_case(LARGE, "grouped products past 2^31 elements", check_far_rows);
    for (Format format : {FORMAT_FLOATX, FORMAT_INT8}) {
        for (bool skewed : {false, true}) {
            add_case(LARGE,
                     text("grouped %s, a layer of the 35B%s", format ? "int8" : "bf16", skewed ? ", skewed" : ""), [=] {
                         const SortedRows rows(typical_tokens(skewed));
                         check_fused(rows, format, format == FORMAT_INT8 ? FORMAT_INT8_BLOCKS : FORMAT_FLOATX, 512,
                                     2048, 0);
                         time_layer(rows, format, 2048, 512);
                     });
        }
    }
}
