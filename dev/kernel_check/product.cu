// Our own product kernels: INT8 against the twin's bits, and each fused form against the passes that it replaces.
#include "dev/kernel_check/harness.cuh"
#include "kernels/cuda/common/runtime.cuh"
#include "kernels/cuda/matmul/own_products.cuh"

static const char *const FORMATS[] = {"bf16", "fp8", "int8"}, *const DIRECTIONS[] = {"forward", "d_input", "d_weight"};

// An operand of `rows` rows and a sum of k, in a format. STRIDED, it is stored the other way round.
struct RandomOperand {
    Format format;
    Array<floatX> plain;
    Array<uint8_t> bytes;
    Array<float> scales;

    RandomOperand(Format format, int rows, int k, bool strided, float deviation)
        : format(format),
          plain(strided ? normal("operand", k, rows, deviation) : normal("operand", rows, k, deviation)),
          bytes(poisoned<uint8_t>("its bytes", rows, k)),
          scales(poisoned<float>("its scales", MAX(rows, 8), 1)) {
        if (format == FORMAT_INT8)
            cast_int8_rows((int8_t *)(uint8_t *)bytes, scales, plain, {0, (size_t)rows * k, k}, false);
        if (format != FORMAT_E4M3) return;
        measure_maximum(scales + 4, plain, (size_t)rows * k);
        cast_e4m3(bytes, nullptr, scales, plain, scales + 4, rows, k);
    }
    operator Operand() const {
        return format == FORMAT_FLOATX ? plain_operand(plain) : operand_in(format, (uint8_t *)bytes, scales);
    }
};

struct Factors {
    Format format;
    Direction direction;
    int m, n, k, lora_width;
    RandomOperand a{format, m, k, format == FORMAT_FLOATX &&direction == PRODUCT_D_WEIGHT, 1};
    RandomOperand b{format, n, k, format == FORMAT_FLOATX &&direction != PRODUCT_FORWARD, 2 / sqrtf(k)};
    RandomOperand addend_a{FORMAT_FLOATX, m, MAX(lora_width, 8), false, 1};
    RandomOperand addend_b{FORMAT_FLOATX, n, MAX(lora_width, 8), direction == PRODUCT_D_INPUT, 0.3f};

    Product with(Result result) const {
        return {a, b, m, n, k, direction, {addend_a.plain, addend_b.plain, lora_width}, result, {}};
    }
};

static bool skips_without_hopper(const Factors &f, Array<floatX> out) {
    const bool takes = hopper_takes(f.with(store_into(out.tensor())));
    if (!takes) note("skipped: this build or GPU has no Hopper kernel");
    return !takes;
}

static void check_int8(int m, int n, int k, int sms_left) {
    const Factors f = {FORMAT_INT8, PRODUCT_FORWARD, m, n, k, 0};
    auto out = poisoned("out", m, n), sum = normal("sum", m, n);
    const int before = sms_left_to_collectives();
    leave_sms_to_collectives(sms_left);
    Action store = [&] { OP(multiply)(out, f.a, f.b, m, n, k, f.direction, false); };
    run_both([&] { store(), OP(multiply)(sum, f.a, f.b, m, n, k, f.direction, true); });
    expect_twin_bits(out);
    expect_twin_bits(sum);
    time_gpu("", store);
    leave_sms_to_collectives(before);
}

static void check_longest_sum() {
    auto bytes = from_values("bytes", 64, INT8_LONGEST_SUM, std::vector<int8_t>(64 * INT8_LONGEST_SUM, -127));
    auto scales = normal<float>("scales", 64, 1, 0, 1.0f / 127);
    auto out = poisoned("out", 64, 64);
    const Operand both = operand_in(FORMAT_INT8, (int8_t *)bytes, scales);
    run_gpu([&] { multiply(out, both, both, 64, 64, INT8_LONGEST_SUM, PRODUCT_D_WEIGHT, false); });
    expect_same_bits(out, normal("expected", 64, 64, 0, INT8_LONGEST_SUM));
}

// The twin rounds the addend before it adds the product, and the kernel does not. That is two roundings to bf16
// against one, and each has an error of 1.7e-3.
static void check_against_twin(const Factors &f) {
    auto out = poisoned("out", f.m, f.n);
    if (skips_without_hopper(f, out)) return;
    run_both([&] {
        const Product product = f.with(store_into(out.tensor()));
        OP(matmul) == matmul ? hopper_product(product, 6) : OP(matmul)(&product);
    });
    expect_close(out, f.lora_width || f.format == FORMAT_E4M3 ? Limits{5e-3, 0x1p-7} : Limits{1e-3, 0x1p-7});
}

// f.n is twice the width of `hidden`. The same kernel, storing its product for the ops, gives what is expected.
static void check_swiglu(Format format, Format kept_as, int rows, int width, int k, int lora_width) {
    const Factors forward = {format, PRODUCT_FORWARD, rows, 2 * width, k, lora_width};
    const Factors backward = {format, PRODUCT_D_INPUT, rows, width, k, lora_width};
    struct Side {
        KeptGateUp gate_up;
        Array<floatX> hidden, again, d_gate_up;
    };
    auto new_side = [&] {
        Side side = {{poisoned("gate_up", rows, 2 * width), kept_as},
                     poisoned("hidden", rows, width),
                     poisoned("hidden again", rows, width),
                     poisoned("d_gate_up", rows, 2 * width)};
        for (const View &out : {side.hidden, side.again, side.d_gate_up}) {
            if (format == FORMAT_E4M3) add_maximum(out);
        }
        return side;
    };
    const Side fused = new_side(), apart = new_side();
    if (skips_without_hopper(backward, fused.hidden)) return;
    const int sms = gpu_properties().multiProcessorCount;
    Tensor kept = fused.gate_up.tensor(), kept_apart = apart.gate_up.tensor();
    auto run = [&](const Factors &f, Result result) {
        OpScope scope("product", 2.0 * f.m * f.n * f.k, 0);
        hopper_product(f.with(result), sms);
    };
    Action fused_forward = [&] { run(forward, swiglu_into(fused.hidden.tensor(), &kept)); };
    Action fused_backward = [&] {
        run(backward, d_swiglu_into(fused.d_gate_up.tensor(), fused.again.tensor(), &kept));
    };
    run_gpu([&] {
        fused_forward(), fused_backward();
        run(forward, store_into(&kept_apart));
        swiglu_forward(apart.hidden.tensor(), &kept_apart);
        run(backward, store_into(apart.again.tensor()));
        swiglu_backward(apart.d_gate_up.tensor(), apart.again.tensor(), apart.again, &kept_apart);
    });
    if (kept_as == FORMAT_FLOATX) expect_same_bits(fused.gate_up.plain, apart.gate_up.plain);
    expect_same_bits(fused.gate_up.bytes, apart.gate_up.bytes);
    expect_same_bits(fused.gate_up.scales, apart.gate_up.scales);
    expect_same_bits(fused.hidden, apart.hidden);
    expect_same_bits(fused.again, apart.again);
    expect_same_bits(fused.d_gate_up, apart.d_gate_up);
    for (const View &out : {fused.hidden, fused.again, fused.d_gate_up}) {
        if (format == FORMAT_E4M3) expect_maximum(out);
    }
    time_gpu("plain", [&] { run(forward, store_into(&kept_apart)); });
    time_gpu("swiglu", fused_forward);
    time_gpu("d_swiglu", fused_backward);
}

static void add_swiglu(Size size, Format format, Format kept_as, int rows, int width, int k, int lora_width) {
    add_case(size,
             text("product %s with swiglu%s %d x %d x %d + %d", FORMATS[format], kept_as ? ", rounded" : "", rows,
                  width, k, lora_width),
             [=] { check_swiglu(format, kept_as, rows, width, k, lora_width); });
}

CASES {
    const struct {
        Size size;
        int m, n, k, sms_left;
    } int8_shapes[] = {{SMALL, 64, 64, 64, 0},
                       {SMALL, 144, 576, 1600, 0},
                       {SMALL, 4736, 1344, 192, 100},
                       {LARGE, 2048, 4096, 17408, 0}};
    for (auto s : int8_shapes) {
        add_case(s.size, text("product int8 %d x %d x %d", s.m, s.n, s.k),
                 [=] { check_int8(s.m, s.n, s.k, s.sms_left); });
    }
    add_case(SMALL, "product int8, the longest sum of the largest bytes", check_longest_sum);
    for (Direction direction : {PRODUCT_FORWARD, PRODUCT_D_INPUT, PRODUCT_D_WEIGHT}) {
        add_case(SMALL, text("product bf16 %s", DIRECTIONS[direction]), [=] {
            check_against_twin({FORMAT_FLOATX, direction, 648, 776, 424, 0});
        });
        for (Format format : {FORMAT_FLOATX, FORMAT_E4M3, FORMAT_INT8}) {
            if (direction == PRODUCT_D_WEIGHT) continue;
            add_case(SMALL, text("product %s %s with an addend", FORMATS[format], DIRECTIONS[direction]), [=] {
                check_against_twin({format, direction, 656, 784, 448, format == FORMAT_FLOATX ? 136 : 24});
            });
        }
    }
    add_swiglu(SMALL, FORMAT_FLOATX, FORMAT_FLOATX, 37, 136, 96, 0);
    add_swiglu(SMALL, FORMAT_FLOATX, FORMAT_INT8_BLOCKS, 640, 328, 576, 32);
    add_swiglu(SMALL, FORMAT_E4M3, FORMAT_E4M3_BLOCKS, 384, 272, 144, 16);
    add_swiglu(SMALL, FORMAT_INT8, FORMAT_INT8_BLOCKS, 384, 320, 192, 0);
    add_swiglu(LARGE, FORMAT_FLOATX, FORMAT_FLOATX, 8192, 9216, 2560, 0);
    add_swiglu(LARGE, FORMAT_INT8, FORMAT_INT8_BLOCKS, 8192, 17408, 5120, 0);
}
