// Chooses who computes a product: one of our kernels, or cuBLASLt. The choice never depends on timing.
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/cuda/matmul/library.cuh"
#include "kernels/cuda/matmul/own_products.cuh"

static ProductShape shape_of(Format format, int m, int n, int k, Direction direction, bool accumulate) {
    if (format == FORMAT_FLOATX)
        return {m, n, k, direction == PRODUCT_D_WEIGHT, direction == PRODUCT_FORWARD, accumulate};
    return {m, n, k, false, true, accumulate, direction == PRODUCT_D_WEIGHT ? IN_E4M3 : IN_E4M3_FAST};
}

static const char *name_of(Format format, Direction direction, Epilogue epilogue = EPILOGUE_STORE) {
    static const char *const names[][5] = {
        {"matmul_forward", "matmul_d_input", "matmul_d_weight", "matmul_swiglu", "matmul_d_swiglu"},
        {"matmul_fp8_forward", "matmul_fp8_d_input", "matmul_fp8_d_weight", "matmul_fp8_swiglu", "matmul_fp8_d_swiglu"},
        {"matmul_int8_forward", "matmul_int8_d_input", "matmul_int8_d_weight", "matmul_int8_swiglu",
         "matmul_int8_d_swiglu"}};
    return names[format][epilogue == EPILOGUE_SWIGLU ? 3 : epilogue == EPILOGUE_D_SWIGLU ? 4 : (int)direction];
}

void multiply(floatX *out, Operand a, Operand b, int m, int n, int k, Direction direction, bool accumulate) {
    const ProductShape shape = shape_of(a.format, m, n, k, direction, accumulate);
    OpScope scope = shape.is_narrow() ? OpScope("matmul_narrow", 0, shape.bytes())
                                      : OpScope(name_of(a.format, direction), shape.flops(), 0);
    if (a.format != FORMAT_INT8) return run_in_library(out, a, b, shape);
    Tensor result = plain_tensor(out, m, n);
    const Product product = {a, b, m, n, k, direction, {}, accumulate ? add_into(&result) : store_into(&result), {}};
    if (hopper_takes(product)) return hopper_product(product, usable_sms());
    portable_int8_product(out, a, b, m, n, k, accumulate);
}

// Hopper's tiles would be mostly empty in an adapter's products.
static bool is_narrow_for_experts(const Product &p) {
    return MIN(MIN(p.m, p.n), p.k) <= 64 && p.a.format == FORMAT_FLOATX;
}

// The operations are those of the tokens' choices, without the rows that pad them.
static OpScope grouped_scope(const Product &p) {
    static const char *const names[][5] = {
        {"experts_forward", "experts_d_input", "experts_d_weight", "experts_swiglu", "experts_d_swiglu"},
        {"experts_int8_forward", "experts_int8_d_input", "", "experts_int8_swiglu", "experts_int8_d_swiglu"}};
    const Epilogue kind = p.result.kind;
    const int which = kind == EPILOGUE_SWIGLU ? 3 : kind == EPILOGUE_D_SWIGLU ? 4 : (int)p.direction;
    const bool over_rows = p.direction == PRODUCT_D_WEIGHT;
    const double rows = (over_rows ? p.k : p.m) - p.experts.count * (EXPERT_ROW_MULTIPLE - 1);
    return {is_narrow_for_experts(p) ? "experts_narrow" : names[p.a.format == FORMAT_INT8][which],
            2 * rows * p.n * (over_rows ? p.m : p.k), 0};
}

static bool grouped_fused(const Product &p) {
    if (p.a.format != FORMAT_FLOATX && (p.a.format != FORMAT_INT8 || p.direction == PRODUCT_D_WEIGHT)) {
        fail_run("the experts have no such product in 8 bits. This is a bug in train_qwen.");
    }
    const bool has_swiglu = p.result.kind == EPILOGUE_SWIGLU || p.result.kind == EPILOGUE_D_SWIGLU;
    if (has_swiglu != (p.result.weights.values != nullptr) || is_narrow_for_experts(p) || !hopper_takes(p))
        return false;
    const OpScope scope = grouped_scope(p);
    hopper_product(p, usable_sms());
    return true;
}

void multiply_grouped(floatX *out, Operand a, Operand b, int m, int n, int k, Direction direction, bool accumulate,
                      Experts experts) {
    Tensor result = plain_tensor(out, m, n);
    const Product product = {a,      b, m, n, k, direction, {}, accumulate ? add_into(&result) : store_into(&result),
                             experts};
    if (grouped_fused(product)) return;
    const OpScope scope = grouped_scope(product);
    portable_grouped_product(out, a, b, m, n, k, direction, accumulate, experts);
}

// On a plain product in bf16 or FP8, cuBLASLt is as fast or faster: it has tiles of many sizes.
bool matmul_fused(const Product *product) {
    const Product &p = *product;
    if (p.experts.count > 0) return grouped_fused(p);
    if (p.result.weights.values) return false;
    const Epilogue kind = p.result.kind;
    const ProductShape shape = shape_of(p.a.format, p.m, p.n, p.k, p.direction, kind == EPILOGUE_ADD);
    // A cast by columns needs maxima that no tile knows, so that backward op stays a pass of its own.
    if (kind == EPILOGUE_D_SWIGLU && p.result.out->by_columns.data) return false;
    const bool saves_a_pass = kind == EPILOGUE_SWIGLU || kind == EPILOGUE_D_SWIGLU || p.addend.k > 0;
    if (!saves_a_pass || shape.is_narrow() || !hopper_takes(p)) return false;
    OpScope scope(name_of(p.a.format, p.direction, kind), shape.flops(), 0);
    hopper_product(p, usable_sms());
    return true;
}
