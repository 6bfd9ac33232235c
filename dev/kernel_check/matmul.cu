#include "kernels/cuda/matmul_table.cuh"

#include <cmath>

#include "dev/kernel_check/harness.cuh"

// The twin and the tensor cores add in different orders, so one result in some dozens rounds the other way. Adding
// partial sums in bf16 would give 2e-3 overall.
static constexpr Limits PRODUCT = {1e-3, 0x1p-7};

struct Matrices {
    ProductShape s;
    Array<floatX> a = s.a_transposed ? normal("a", s.k, s.m) : normal("a", s.m, s.k);
    Array<floatX> b = s.b_transposed ? normal("b", s.n, s.k, 0.05f) : normal("b", s.k, s.n, 0.05f);
    Array<floatX> out = s.accumulate ? normal("out", s.m, s.n) : poisoned("out", s.m, s.n);

    void multiply() {
        OP(matmul)(out, a.operand(), s.a_transposed, b.operand(), s.b_transposed, s.m, s.n, s.k, s.accumulate);
    }
};

// Hopper's fastest kernels round the product to bf16 before they add it to `out`, and the others do not. Each element
// is held to the nearer of those two results.
static void check_accumulation(Matrices &matrices) {
    std::vector<floatX> before = matrices.out.read();
    Matrices alone = matrices;
    alone.s.accumulate = false;
    alone.out = copy_of(matrices.out);
    run_both([&] { matrices.multiply(), alone.multiply(); });
    std::vector<floatX> found = matrices.out.read(), expected = matrices.out.read(true), product = alone.out.read(true);
    for (size_t i = 0; i < found.size(); i++) {
        auto distance = [&](floatX x) { return fabsf(to_float(x) - to_float(found[i])); };
        floatX rounded_twice = to_floatX(to_float(before[i]) + to_float(product[i]));
        if (distance(rounded_twice) < distance(expected[i])) expected[i] = rounded_twice;
    }
    expect_close(matrices.out, from_values("expected", matrices.s.m, matrices.s.n, expected), PRODUCT);
}

static void check_matmul(ProductShape shape, int sms_left) {
    Matrices matrices = {shape};
    int before = sms_left_to_collectives();
    leave_sms_to_collectives(sms_left);
    if (shape.accumulate) {
        check_accumulation(matrices);
    } else {
        run_both([&] { matrices.multiply(); });
        expect_close(matrices.out, PRODUCT);
    }
    time_gpu("", [&] { matrices.multiply(); });
    leave_sms_to_collectives(before);
}

// A linear layer's three products, overwriting and accumulating.
static void add_linear(Size size, int rows, int out, int in, int sms_left = 0) {
    for (ProductShape shape : {ProductShape{rows, out, in, false, true, false},
                               {rows, in, out, false, false, size == SMALL},
                               {out, in, rows, true, false, false},
                               {out, in, rows, true, false, true}}) {
        add_case(size,
                 text("matmul %d x %d x %d %c%c%s%s", shape.m, shape.n, shape.k, "NT"[shape.a_transposed],
                      "NT"[shape.b_transposed], shape.accumulate ? " +=" : "", sms_left ? ", fewer SMs" : ""),
                 [=] { check_matmul(shape, sms_left); });
    }
}

CASES {
    add_linear(SMALL, 128, 6, 576);
    add_linear(SMALL, 37, 1001, 64);
    add_linear(SMALL, 384, 1536, 576, 16);
    add_linear(LARGE, 8192, 96, 5120);  // the weight's gradient splits k
    add_linear(LARGE, 8192, 1024, 2048);
}
