// Matrix products through cuBLASLt. It is column-major, so it computes out^T = B^T A^T: our B is its A.
// A shape's algorithm comes from the table or from the heuristic, never from timing, so every run gives the same bits.
#include "kernels/cuda/matmul/library.cuh"

#include <map>
#include <tuple>

#include "kernels/collective_sms.h"
#include "kernels/cuda/matmul/matmul_table.cuh"

#define CUBLAS_CHECK(call)                                                               \
    do {                                                                                 \
        cublasStatus_t status_ = (call);                                                 \
        if (status_ != CUBLAS_STATUS_SUCCESS)                                            \
            fail_run("%s:%d: %s", __FILE__, __LINE__, cublasLtGetStatusString(status_)); \
    } while (0)

static constexpr size_t LIBRARY_WORKSPACE_BYTES = 32 << 20;  // what cuBLAS asks for on Hopper
static constexpr int FULL_ALIGNMENT = 16;

static cublasLtHandle_t library() {
    static cublasLtHandle_t handle;
    if (!handle) CUBLAS_CHECK(cublasLtCreate(&handle));
    return handle;
}

static int alignment_of(size_t bytes) { return 1 << __builtin_ctzl(bytes | FULL_ALIGNMENT); }

static cudaDataType_t input_type(ProductShape s) { return s.inputs == IN_BF16 ? CUDA_R_16BF : CUDA_R_8F_E4M3; }

static cublasLtMatrixLayout_t layout(cudaDataType_t type, int rows, int columns, bool transposed) {
    if (transposed) std::swap(rows, columns);
    cublasLtMatrixLayout_t result;
    CUBLAS_CHECK(cublasLtMatrixLayoutCreate(&result, type, columns, rows, columns));
    return result;
}

template <typename T>
static void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, T value) {
    CUBLAS_CHECK(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof value));
}

LibraryProduct::LibraryProduct(ProductShape shape, int alignment)
    : shape(shape),
      alignment(alignment),
      a_layout(layout(input_type(shape), shape.m, shape.k, shape.a_transposed)),
      b_layout(layout(input_type(shape), shape.k, shape.n, shape.b_transposed)),
      out_layout(layout(CUDA_R_16BF, shape.m, shape.n, false)) {
    CUBLAS_CHECK(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(operation, CUBLASLT_MATMUL_DESC_TRANSA, shape.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(operation, CUBLASLT_MATMUL_DESC_TRANSB, shape.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (shape.inputs == IN_E4M3_FAST) set(operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, (int8_t)1);
    if (sms_left_to_collectives() > 0)
        set(operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
            gpu_properties().multiProcessorCount - sms_left_to_collectives());
}

std::vector<cublasLtMatmulAlgo_t> LibraryProduct::suggestions(int most) const {
    cublasLtMatmulPreference_t preference;
    CUBLAS_CHECK(cublasLtMatmulPreferenceCreate(&preference));
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
        CUBLAS_CHECK(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
    };
    auto aligned = [&](int row_length) { return (uint32_t)alignment_of(alignment | row_length * sizeof(floatX)); };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, (uint64_t)LIBRARY_WORKSPACE_BYTES);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, aligned(shape.b_transposed ? shape.k : shape.n));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, aligned(shape.a_transposed ? shape.m : shape.k));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, aligned(shape.n));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, aligned(shape.n));

    std::vector<cublasLtMatmulHeuristicResult_t> results(most);
    int found = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(library(), operation, b_layout, a_layout, out_layout,
                                                           out_layout, preference, most, results.data(), &found);
    CUBLAS_CHECK(cublasLtMatmulPreferenceDestroy(preference));
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) {
        fail_run("cuBLASLt has no algorithm for a product of %d x %d by %d x %d (%s)", shape.m, shape.k, shape.k,
                 shape.n, cublasLtGetStatusString(status));
    }
    std::vector<cublasLtMatmulAlgo_t> algorithms;
    for (int i = 0; i < found; i++) algorithms.push_back(results[i].algo);
    return algorithms;
}

// cuBLASLt's integers are little-endian, so one of 2 bytes is the start of ours.
using Field = int Algorithm::*;
static const struct {
    cublasLtMatmulAlgoConfigAttributes_t attribute;
    Field field;
    size_t bytes;
} SETTINGS[] = {{CUBLASLT_ALGO_CONFIG_ID, &Algorithm::id, 4},
                {CUBLASLT_ALGO_CONFIG_TILE_ID, &Algorithm::tile, 4},
                {CUBLASLT_ALGO_CONFIG_STAGES_ID, &Algorithm::stages, 4},
                {CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, &Algorithm::cluster, 2},
                {CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, &Algorithm::custom_option, 4},
                {CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, &Algorithm::swizzle, 4},
                {CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, &Algorithm::inner_shape, 2},
                {CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &Algorithm::splits, 4}};

Algorithm settings_of(const cublasLtMatmulAlgo_t &algorithm) {
    Algorithm settings = {};
    for (auto [attribute, field, bytes] : SETTINGS) {
        CUBLAS_CHECK(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &(settings.*field), bytes, nullptr));
    }
    return settings;
}

std::optional<cublasLtMatmulAlgo_t> LibraryProduct::configure(const Algorithm &settings) const {
    cublasLtMatmulAlgo_t algorithm;
    CUBLAS_CHECK(cublasLtMatmulAlgoInit(library(), CUBLAS_COMPUTE_32F, CUDA_R_32F, input_type(shape), input_type(shape),
                                        CUDA_R_16BF, CUDA_R_16BF, settings.id, &algorithm));
    for (auto [attribute, field, bytes] : SETTINGS) {
        if (attribute == CUBLASLT_ALGO_CONFIG_ID) continue;
        CUBLAS_CHECK(cublasLtMatmulAlgoConfigSetAttribute(&algorithm, attribute, &(settings.*field), bytes));
    }
    uint32_t reduction = settings.splits > 1 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE;
    CUBLAS_CHECK(cublasLtMatmulAlgoConfigSetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, &reduction,
                                                      sizeof reduction));
    cublasLtMatmulHeuristicResult_t result;
    cublasStatus_t status =
        cublasLtMatmulAlgoCheck(library(), operation, b_layout, a_layout, out_layout, out_layout, &algorithm, &result);
    if (status != CUBLAS_STATUS_SUCCESS || result.workspaceSize > LIBRARY_WORKSPACE_BYTES) return std::nullopt;
    return algorithm;
}

void LibraryProduct::run(floatX *out, const Operand &a, const Operand &b, const cublasLtMatmulAlgo_t &algorithm) const {
    if (shape.inputs != IN_BF16) {
        set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b.scales);
        set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a.scales);
    }
    float alpha = 1, beta = shape.accumulate;
    CUBLAS_CHECK(cublasLtMatmul(library(), operation, &alpha, b.data, b_layout, a.data, a_layout, &beta, out,
                                out_layout, out, out_layout, &algorithm, workspace(LIBRARY_WORKSPACE_BYTES),
                                LIBRARY_WORKSPACE_BYTES, cuda_stream(STREAM_COMPUTE)));
    count_launch();
}

static auto fields(ProductShape s) {
    return std::tuple(s.m, s.n, s.k, s.a_transposed, s.b_transposed, s.accumulate, s.inputs);
}

static cublasLtMatmulAlgo_t choose_algorithm(const LibraryProduct &product) {
    bool as_tuned = product.alignment == FULL_ALIGNMENT && sms_left_to_collectives() <= SMS_FOR_NETWORK;
    for (const TunedProducts &table : TUNED_PRODUCTS) {
        if (!as_tuned || !table.applies()) continue;
        for (const auto &[shape, settings] : table.rows) {
            if (fields(shape) != fields(product.shape)) continue;
            if (auto algorithm = product.configure(settings)) return *algorithm;
            if (sms_left_to_collectives() > 0) break;  // it was tuned for all SMs
            fail_run("cuBLASLt refuses the tuned algorithm for m %d, n %d, k %d. Delete its row in %s.", shape.m,
                     shape.n, shape.k, "kernels/cuda/matmul/matmul_table.cuh");
        }
    }
    return product.suggestions(1)[0];
}

void run_in_library(floatX *out, Operand a, Operand b, ProductShape shape) {
    int alignment = alignment_of((size_t)out | (size_t)a.data | (size_t)b.data);

    auto key = std::tuple(fields(shape), alignment, sms_left_to_collectives());
    static std::map<decltype(key), std::pair<LibraryProduct, cublasLtMatmulAlgo_t>> plans;
    auto plan = plans.find(key);
    if (plan == plans.end()) {
        LibraryProduct product(shape, alignment);
        plan = plans.try_emplace(key, product, choose_algorithm(product)).first;
    }
    const auto &[product, algorithm] = plan->second;
    product.run(out, a, b, algorithm);
}
