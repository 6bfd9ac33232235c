// The gated delta rule, a tile of C = 64 tokens at a time, so that nearly all of it is matrix products.
//
// For one value head, a tile has the rows Q, K and V and the incoming state S (key, value); Z is the gradient of its
// outgoing state. `*` is elementwise, [x] is diag(x), strict() keeps what lies under the diagonal, and s = 128^-0.5.
//     y_i = g_1 + ... + g_i        a_i = exp(y_i)        r_i = exp(y_C - y_i)
//     D_ij = exp(y_i - y_j) for i >= j, else 0           G = K K^T        H = Q K^T
//     T = (D * (I + strict([beta] G))^-1) [beta]         P = s H * D
// U's rows are the updates beta (v - S^T k) of the token-by-token rule.
//
// Each direction is a scan along the examples, which does only what must be sequential, and a kernel that takes all
// tiles at once: terms, forward scan; backward scan, gradients. Operands are bf16; gates, sums and the scans' running
// states are fp32.
#include "kernels/cuda/common/runtime.cuh"
#include "kernels/cuda/delta_rule/delta_rule_backward_scan.cuh"
#include "kernels/cuda/delta_rule/delta_rule_forward_scan.cuh"
#include "kernels/cuda/delta_rule/delta_rule_gradients.cuh"
#include "kernels/cuda/delta_rule/delta_rule_terms.cuh"
#include "kernels/scratch.h"

using namespace delta;

static_assert(sizeof(Terms) == DELTA_TERMS_BYTES && sizeof(State) == HEAD * HEAD * sizeof(bf16) &&
                  sizeof(Updates) == TILE_ROWS * HEAD * sizeof(bf16),
              "kernels/scratch.h sizes these");

constexpr int MAX_GROUP = 32;  // value heads of a key head; terms_kernel keeps the gates of them all

static_assert(sizeof(GradientShared) + sizeof(GradientStage) <= LEAST_SHARED_BYTES &&
              sizeof(ScanStage) <= LEAST_SHARED_BYTES &&
              sizeof(TermsShared) + MAX_GROUP * sizeof(Gates) <= LEAST_SHARED_BYTES);

struct Saved {
    Terms *terms;
    State *states;
    Updates *updates;
};

static Saved parts_of(const void *saved, DeltaShape shape, const PackLayout *pack) {
    size_t count = (size_t)pack->n_tiles * shape.value_heads;
    Terms *terms = (Terms *)saved;
    State *states = (State *)(terms + count);
    return {terms, states, (Updates *)(states + count)};
}

// BLOCK_THREADS, as it was when the code that this GPU runs was compiled.
static int block_threads() {
    static cudaFuncAttributes attributes;
    if (attributes.maxThreadsPerBlock == 0) CUDA_CHECK(cudaFuncGetAttributes(&attributes, gradients_kernel));
    return attributes.maxThreadsPerBlock;
}

static int stages_that_fit(size_t stage_bytes, size_t other_bytes = 0) {
    const size_t stages = (gpu_properties().sharedMemPerBlockOptin - other_bytes) / stage_bytes;
    // A warpgroup that only loads would wait for ever. No Hopper is that small, but kernel_check can make one seem so.
    if (stages < 2 && block_threads() > WORKERS) {
        fail_input("Hopper's delta rule needs shared memory for two stages. With less, build with PORTABLE=1.");
    }
    return (int)MIN(stages, (size_t)MAX_STAGES);
}

// With few heads or long examples, the longest scans would run on while most SMs idle. Each slice then gets a block of
// its own, which costs a second read of Q, K, T and P from L2 and changes no bit.
template <typename Kernel, typename... Arguments>
static void launch_scan(Kernel kernel, DeltaShape shape, const PackLayout *pack, Arguments... arguments) {
    double typical_length = 2 * pack->causal_pairs / pack->rows;  // of the example that a row is in
    bool few_scans = pack->rows / typical_length * shape.value_heads < gpu_properties().multiProcessorCount;
    bool split = few_scans && block_threads() > WORKERS;
    int stages = stages_that_fit(sizeof(ScanStage));
    launch(kernel, pack->n_examples * shape.value_heads * (split ? SLICES : 1), block_threads() - split * WARPGROUP,
           stages * sizeof(ScanStage), arguments..., pack->examples, shape, stages);
}

// The token-by-token rule makes three passes over the state, and its gradient twice as many.
static double forward_flops(DeltaShape shape, const PackLayout *pack) {
    return 6.0 * HEAD * HEAD * shape.value_heads * pack->rows;
}

void delta_rule_forward(floatX *out, void *saved, void *scratch, const floatX *qkv, const float *beta, const float *g,
                        DeltaShape shape, const PackLayout *pack) {
    OpScope scope("delta_rule_forward", forward_flops(shape, pack), 0);
    Saved parts = saved ? parts_of(saved, shape, pack) : Saved{(Terms *)scratch, nullptr, nullptr};
    size_t terms_bytes = sizeof(TermsShared) + shape.value_heads / shape.key_heads * sizeof(Gates);
    launch(terms_kernel, pack->n_tiles * shape.key_heads, WARPGROUP, terms_bytes, parts.terms, qkv, beta, g,
           pack->tiles, shape);
    launch_scan(forward_scan_kernel, shape, pack, out, parts.states, parts.updates, qkv, parts.terms);
}

void delta_rule_backward(floatX *d_qkv, float *d_b, float *d_g, void *scratch, const floatX *d_out, const void *saved,
                         const floatX *qkv, const float *, const float *, DeltaShape shape, const PackLayout *pack) {
    OpScope scope("delta_rule_backward", 2 * forward_flops(shape, pack), 0);
    Saved parts = parts_of(saved, shape, pack);
    State *d_states = (State *)scratch;
    launch_scan(backward_scan_kernel, shape, pack, d_qkv, d_states, d_out, qkv, parts.terms);
    int stages = stages_that_fit(sizeof(GradientStage), sizeof(GradientShared));
    launch(gradients_kernel, pack->n_tiles * shape.key_heads, block_threads(),
           sizeof(GradientShared) + stages * sizeof(GradientStage), d_qkv, d_b, d_g, d_out, qkv, parts.terms,
           parts.states, d_states, parts.updates, pack->tiles, shape, stages);
}

const char *delta_rule_requirement(DeltaShape shape) {
    if (shape.head_size != HEAD) return "heads of 128";
    return shape.value_heads > MAX_GROUP * shape.key_heads ? "at most 32 value heads for each key head" : nullptr;
}
