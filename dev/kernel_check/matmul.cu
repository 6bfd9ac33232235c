#include "dev/kernel_check/harness.cuh"
#include "kernels/cuda/matmul/matmul_table.cuh"

// The twin and the tensor cores add in different orders, so one result in some dozens rounds the other way; adding
// partial sums in bf16 would give 2e-3 overall. FP8 tensor cores keep about 14 bits of a sum, over 128 terms or, when
// fast, over all of them. Rounding the inputs to FP8 costs 4e-2.
static Limits limits_for(ProductShape s) {
    double growth = s.inputs == IN_E4M3_FAST ? fmax(1, sqrt(s.k / 17408.0)) : 1;  // as that of a random walk
    return {growth * (s.inputs == IN_BF16 ? 1e-3 : s.inputs == IN_E4M3 ? 2e-3 : 5e-3), growth * 0x1p-7};
}

struct Matrices {
    ProductShape s;
    Array<floatX> a = s.a_transposed ? normal("a", s.k, s.m) : normal("a", s.m, s.k);
    Array<floatX> b = s.b_transposed ? normal("b", s.n, s.k, 0.05f) : normal("b", s.k, s.n, 0.05f);
    Array<floatX> out = s.accumulate ? normal("out", s.m, s.n) : poisoned("out", s.m, s.n);
    Array<float> maximum = poisoned<float>("maximum", 1, 1);
    Array<float> a_scale = poisoned<float>("a's scale", 1, 1), b_scale = poisoned<float>("b's scale", 1, 1);

    // Leaves the bytes at the start of each array.
    void cast_to_e4m3() {
        for (Array<floatX> *x : {&a, &b}) {
            Array<floatX> values = copy_of(*x);
            measure_maximum(maximum, values, x->n_rows * x->n_columns);
            cast_e4m3((uint8_t *)(floatX *)*x, nullptr, x == &a ? a_scale : b_scale, values, maximum, x->n_rows,
                      x->n_columns);
        }
    }

    Operand left() const { return operand_in(s.inputs == IN_BF16 ? FORMAT_FLOATX : FORMAT_E4M3, (floatX *)a, a_scale); }
    Operand right() const { return operand_in(left().format, (floatX *)b, b_scale); }

    void run() {
        Direction direction = s.a_transposed || s.inputs == IN_E4M3 ? PRODUCT_D_WEIGHT
                              : s.b_transposed                      ? PRODUCT_FORWARD
                                                                    : PRODUCT_D_INPUT;
        OP(multiply)(out, left(), right(), s.m, s.n, s.k, direction, s.accumulate);
    }
};

// Hopper's fastest kernels round the product to bf16 before they add it to `out`, and the others do not. Each element
// is held to the nearer of those two results.
static void check_accumulation(Matrices &matrices) {
    std::vector<floatX> before = matrices.out.read();
    Matrices alone = matrices;
    alone.s.accumulate = false;
    alone.out = copy_of(matrices.out);
    run_both([&] { matrices.run(), alone.run(); });
    std::vector<floatX> found = matrices.out.read(), expected = matrices.out.read(true), product = alone.out.read(true);
    for (size_t i = 0; i < found.size(); i++) {
        auto distance = [&](floatX x) { return fabsf(to_float(x) - to_float(found[i])); };
        floatX rounded_twice = to_floatX(to_float(before[i]) + to_float(product[i]));
        if (distance(rounded_twice) < distance(expected[i])) expected[i] = rounded_twice;
    }
    expect_close(matrices.out, from_values("expected", matrices.s.m, matrices.s.n, expected), limits_for(matrices.s));
}

static void check_matmul(ProductShape shape, int sms_left, size_t zero_rows) {
    if (shape.inputs != IN_BF16 && gpu_properties().major * 10 + gpu_properties().minor < 89)
        return note("skipped: this GPU has no FP8");
    Matrices matrices = {shape};
    if (zero_rows > 0) fill_normal(matrices.a.rows(0, zero_rows), 0, 0);
    if (shape.inputs != IN_BF16) matrices.cast_to_e4m3();
    int before = sms_left_to_collectives();
    leave_sms_to_collectives(sms_left);
    if (shape.accumulate) {
        check_accumulation(matrices);
    } else {
        run_both([&] { matrices.run(); });
        expect_close(matrices.out, limits_for(shape));
    }
    time_gpu("", [&] { matrices.run(); });
    leave_sms_to_collectives(before);
}

// The table's shapes are too large for the twin, so each of its algorithms is held to the first suggestion.
static void check_tuned(ProductShape shape) {
    Matrices matrices = {shape};
    if (shape.inputs != IN_BF16) matrices.cast_to_e4m3();
    if (shape.accumulate) fill_normal(matrices.out, 0, 0);  // whichever way they round
    Array<floatX> suggested = copy_of(matrices.out);
    LibraryProduct product(shape, 16);
    run_gpu([&] {
        matrices.run();
        product.run(suggested, matrices.left(), matrices.right(), product.suggestions(1)[0]);
    });
    expect_close(matrices.out, suggested, limits_for(shape));
}

static void add(Size size, ProductShape s, int sms_left = 0, size_t zero_rows = 0) {
    const char *kinds[] = {"", "fp8 ", "fp8 fast "};
    add_case(size,
             text("matmul %s%d x %d x %d %c%c%s%s%s", kinds[s.inputs], s.m, s.n, s.k, "NT"[s.a_transposed],
                  "NT"[s.b_transposed], s.accumulate ? " +=" : "", sms_left ? ", fewer SMs" : "",
                  zero_rows ? ", zero rows" : ""),
             [=] { check_matmul(s, sms_left, zero_rows); });
}

// A linear layer's three products.
static void add_linear(Size size, int rows, int out, int in, int sms_left = 0) {
    add(size, {rows, out, in, false, true, false}, sms_left);
    add(size, {rows, in, out, false, false, size == SMALL}, sms_left);
    add(size, {out, in, rows, true, false, false}, sms_left);
    if (size == SMALL) add(size, {out, in, rows, true, false, true}, sms_left);
}

CASES {
    add_linear(SMALL, 128, 6, 576);
    add_linear(SMALL, 37, 1001, 64);
    add_linear(SMALL, 384, 1536, 576, 16);
    add_linear(LARGE, 8192, 96, 5120);  // the weight's gradient splits k
    add(LARGE, {96, 5120, 8192, true, false, true});
    add_linear(LARGE, 8192, 16, 5120);  // an adapter's A, and its B
    add_linear(LARGE, 8192, 5120, 16);
    add_linear(LARGE, 8192, 1024, 2048);
    for (Inputs inputs : {IN_E4M3, IN_E4M3_FAST}) {
        add(SMALL, {16, 48, 16, false, true, false, inputs}, 0, 16);
        add(SMALL, {144, 576, 1552, false, true, false, inputs}, 0, 5);
        add(SMALL, {384, 1536, 576, false, true, true, inputs}, 16);
        add(LARGE, {1024, 2048, 17408, false, true, false, inputs});
    }
    add(LARGE, {1024, 2048, 34816, false, true, false, IN_E4M3_FAST});  // the 27B's longest sum
    add_case(LARGE, "matmul tuned algorithms", [] {
        int checked = 0;
        for (const TunedProducts &table : TUNED_PRODUCTS) {
            for (size_t i = 0; table.applies() && i < table.rows.size(); i++, checked++)
                check_tuned(table.rows[i].first), free_arrays();
        }
        note(checked ? text("%d of them", checked) : "skipped: the table has none for this GPU and cuBLAS");
    });
}
