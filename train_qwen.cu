// Fine-tunes Qwen3.5, 3.6 and 3.8, and their attention-only relatives: the model and its training loop.
//
// THE MODEL has GPT-2's shape, with no biases and no table of positions:
//
//     x = embedding[token]
//     for each layer:   x += mixer(norm(x))         moves information between tokens
//                       x += mlp(norm(x))           works on each token alone
//     log_p = log softmax(norm(x) head^T)[next token]
//
//     norm(x) = x / sqrt(mean(x^2) + eps) * scale
//
// Every fourth mixer is attention. The others are Gated DeltaNet, a recurrent network whose cost for a token does not
// grow with the text. In some models the MLP is a mixture of experts. Each block's formulas stand above its code.
//
// A PACK takes the place of a padded batch. Whole examples lie end to end in T rows, and positions count within each:
//
//     tokens          Hi   !    Yo   .  | Why  ?    So   .  | pad  pad
//     position_ids    0    1    2    3  | 0    1    2    3  | 0    1
//     targets         -    Yo   .    -  | -    So   .    -  | -    -       only the answers are taught
//
// Most ops work row by row, and need not know of this. Four look along the rows, and start afresh where the position is
// 0: RoPE, attention, the convolution and the delta rule. So an example gets the result that it would get alone.
//
// WORDS, each with one meaning:
//
//     example    one conversation               pack       the rows of one pass: examples, end to end
//     step       one update of the weights      pass       one trip of a pack through the model
//     residual   x, above                       block      a mixer or an MLP, with the norm before it
//     mixer      attention or Gated DeltaNet    the head   the matrix that makes logits. A mixer's heads are its parts
//     product    a matrix multiplication        vector     a small fp32 parameter, such as a norm's scale
//     rank       a process, with one GPU        unit       what is gathered whole: the embedding, a layer, the head
//     share      one rank's slice of a unit     slot       the buffer that receives a unit
//     shard      a file of tokens               d_x        the gradient of the loss with respect to x
//
// SHAPES, with the 27B's sizes: T rows in a pack (8,192), C channels in the residual (5,120), F in the MLP (17,408),
// and V tokens in the vocabulary (248,320). A weight is (out, in), so a linear layer is y = x W^T.
//
// The file reads from top to bottom: parameters, activations, the blocks, a layer, the head, a pass, a step, the run.
// The ops are those of kernels/kernels.h, and the linker picks their CUDA or their CPU form. So this file is both C11
// and C++17, and a machine with no GPU tests the very code that eight of them run.
#include <math.h>

#include "kernels/bias.h"
#include "kernels/scratch.h"
#include "lib/base/signals.h"
#include "lib/hf/adapter_servers.h"
#include "lib/hf/config.h"
#include "lib/hf/peft.h"
#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"
#include "lib/report/health.h"
#include "lib/report/profile_table.h"
#include "lib/run/bench.h"
#include "lib/run/disk_space.h"
#include "lib/run/eval_only.h"
#include "lib/run/freeze.h"
#include "lib/run/offload.h"
#include "lib/run/pairs.h"
#include "lib/run/reference.h"
#include "lib/run/routers.h"
#include "lib/run/run.h"
#include "lib/run/run_data.h"
#include "lib/run/self_check.h"
#include "lib/run/traffic.h"
#include "lib/state/bands.h"
#include "lib/state/load.h"
#include "lib/state/saved_inputs.h"

// ---------------------------------------------------------------------------------------------------------------------
// What a model holds

// What a layer's parameters are for. Matrices that read the same input are stacked, so that one product serves them
// all.
// clang-format off
typedef enum {
    ROUTER, SHARED_GATE, BA, PROJECT, OUT, GATE_UP, DOWN, EXPERT_GATE_UP, EXPERT_DOWN, N_PRODUCTS,
    MIXER_NORM = N_PRODUCTS, MLP_NORM, QUERY_NORM, KEY_NORM, GATED_NORM, CONVOLUTION, A_LOG, DT_BIAS,
    QUERY_BIAS, KEY_BIAS, VALUE_BIAS, N_ROLES
} Role;
// clang-format on

typedef struct {
    Tensor gate_up, d_gate_up;  // the first product
    Tensor hidden;              // silu(gate) * up
    float *d_weights;           // in a mixture: the gradient of each row's weight
} Mlp;

// What one layer computes. lay_out_layer() gives each its width and its lifetime.
typedef struct {
    Tensor input, middle;           // the residual before the mixer, and before the MLP
    Tensor projected, d_projected;  // the mixer's first product: q, k, v and z, or q, gate, k and v
    Tensor prepared, d_prepared;    // q, k and v after the convolution, or q and k after RoPE
    Tensor mixed, d_mixed;          // the output of the delta rule or of attention
    Mlp mlp;                        // in a mixture, the shared expert

    Tensor ba, d_ba;      // Gated DeltaNet: the logits of its two gates,
    float *beta, *g;      // the gates,
    float *d_b, *d_g;     // their gradients,
    Tensor gated;         // `mixed` after its norm,
    void *states;         // and the state S at every 64th row, from which the backward op works
    float *log_sums;      // attention: the logarithm of each softmax's denominator
    void *mixer_scratch;  // within one op

    Routing routing;  // a mixture: which rows go to which experts,
    void *routing_memory;
    float *probabilities, *shared_weights;  // p and s,
    Tensor d_logits, d_shared_logit;        // the gradients of their logits,
    Mlp experts;                            // and, with a row for each choice, the experts' MLPs
    Tensor sorted;                          // and their input or output, or the gradient of either

    Tensor adapter_hidden[N_PRODUCTS], adapter_d_hidden[N_PRODUCTS];  // see Adapter
} Activations;

// What the layers hand to one another, and what the head computes.
typedef struct {
    Tensor normed;      // a block's input
    Tensor branch;      // a block's output, not yet added to the residual. Backward, the gradient of `normed`
    Tensor d_residual;  // each block adds to it on the way down
    Tensor middle;      // for the layers that do not keep their own

    Tensor last_residual;    // after the last layer
    floatX *selected;        // its rows that have a target, normed
    Tensor chunk, logits;    // some of those rows, and their logits
    Operand head_by_rows;    // the head's weight, cast
    bool head_borrows_slot;  // for that copy: see lay_out_head()
} Common;

typedef struct {
    bool is_attention, has_experts;
    int unit;
    int first[N_ROLES], count[N_ROLES];  // its parameters in the table
    Activations activations;
    ActivationTable memory, sorted_memory;
} Layer;

// The pack that is being run, on the device. dataloader.h describes the indices.
typedef struct {
    PackLayout layout;
    void *layout_memory;
    int *tokens, *rows_by_token, *row_of_target, *head_targets, *target_of_row;
    int head_rows;
    float *log_p, *target_weights;  // (head_rows) of each target, and what it counts for in the loss
    float *hits;                    // (head_rows) 1 where the target was the model's first choice
} DevicePack;

typedef struct {
    Config config;
    const Objective *objective;
    Weights weights;
    Routers routers;
    SavedInputs inputs;  // those that wait on the host
    Layer layers[MAX_LAYERS];
    int embedding, final_norm, head;  // in the table of parameters; a tied head is the embedding
    int lowest_trained;               // the layer where the backward pass ends; n_layers if it ends at the head

    Arena arena;  // all device memory
    Common common;
    ActivationTable common_memory;
    float *rope;                  // (T, rotary size) cosines and sines, by position
    double *log_p_sum, *hit_sum;  // over this rank's packs
    Pack host_pack;
    DevicePack pack;
} Model;

// ---------------------------------------------------------------------------------------------------------------------
// Parameters. One table names them all, as the checkpoint does. Loading, sharding, the optimizer and the export walk
// that table, and know nothing else about the model.

static void declare_layer(Model *model, int l) {
    const Config *c = &model->config;
    const bool sparse = c->has_experts[l], shared = sparse && c->experts.shared_ffn > 0;
    const int C = c->channels, F = sparse ? c->experts.shared_ffn : c->ffn, head_size = c->attention.head_size;
    const int E = c->experts.count, expert_F = c->experts.ffn;
    const int qkv = delta_qkv_width(c->delta), values = delta_value_width(c->delta), gates = c->delta.value_heads;
    const int queries = attention_key_column(c->attention), keys = c->attention.kv_heads * head_size;
    const bool attention = c->is_attention[l], delta = !attention;
    const Storage matrix = STORED_IN_UNIT, vector = STORED_AS_VECTOR;
    const struct {
        Role role;
        bool present;
        Storage storage;
        const char *name;
        int shape[MAX_PARAMETER_DIMS];
    } rows[] = {
        {MIXER_NORM, true, vector, "input_layernorm.weight", {C}},
        {ROUTER, sparse, matrix, "mlp.gate.weight", {E, C}},
        {SHARED_GATE, shared, matrix, "mlp.shared_expert_gate.weight", {1, C}},
        {BA, delta, matrix, "linear_attn.in_proj_b.weight", {gates, C}},
        {BA, delta, matrix, "linear_attn.in_proj_a.weight", {gates, C}},
        {PROJECT, delta, matrix, "linear_attn.in_proj_qkv.weight", {qkv, C}},
        {PROJECT, delta, matrix, "linear_attn.in_proj_z.weight", {values, C}},
        {CONVOLUTION, delta, vector, "linear_attn.conv1d.weight", {qkv, 1, CONVOLUTION_WIDTH}},
        {A_LOG, delta, vector, "linear_attn.A_log", {gates}},
        {DT_BIAS, delta, vector, "linear_attn.dt_bias", {gates}},
        {GATED_NORM, delta, vector, "linear_attn.norm.weight", {c->delta.head_size}},
        {OUT, delta, matrix, "linear_attn.out_proj.weight", {C, values}},
        {PROJECT, attention, matrix, "self_attn.q_proj.weight", {queries, C}},
        {PROJECT, attention, matrix, "self_attn.k_proj.weight", {keys, C}},
        {PROJECT, attention, matrix, "self_attn.v_proj.weight", {keys, C}},
        {QUERY_BIAS, c->has_qkv_biases, vector, "self_attn.q_proj.bias", {queries}},
        {KEY_BIAS, c->has_qkv_biases, vector, "self_attn.k_proj.bias", {keys}},
        {VALUE_BIAS, c->has_qkv_biases, vector, "self_attn.v_proj.bias", {keys}},
        {QUERY_NORM, attention && c->has_qk_norms, vector, "self_attn.q_norm.weight", {head_size}},
        {KEY_NORM, attention && c->has_qk_norms, vector, "self_attn.k_norm.weight", {head_size}},
        {OUT, attention, matrix, "self_attn.o_proj.weight", {C, attention_out_width(c->attention)}},
        {MLP_NORM, true, vector, "post_attention_layernorm.weight", {C}},
        {EXPERT_GATE_UP, sparse, matrix, "mlp.experts.gate_up_proj", {E, 2 * expert_F, C}},
        {EXPERT_DOWN, sparse, matrix, "mlp.experts.down_proj", {E, C, expert_F}},
        {GATE_UP, F > 0, matrix, sparse ? "mlp.shared_expert.gate_proj.weight" : "mlp.gate_proj.weight", {F, C}},
        {GATE_UP, F > 0, matrix, sparse ? "mlp.shared_expert.up_proj.weight" : "mlp.up_proj.weight", {F, C}},
        {DOWN, F > 0, matrix, sparse ? "mlp.shared_expert.down_proj.weight" : "mlp.down_proj.weight", {C, F}},
    };

    char name[32], prefix[32];
    snprintf(name, sizeof name, "layer %d", l);
    snprintf(prefix, sizeof prefix, "layers.%d.", l);
    ParameterTable *table = &model->weights.table;
    Layer *layer = &model->layers[l];
    layer->is_attention = attention, layer->has_experts = sparse;
    // Neighbours take turns in the two slots, so that one arrives while the other computes. The head has slot 0.
    layer->unit = table_add_unit(table, name, (c->n_layers - l) % 2);
    for (int i = 0; i < COUNT_OF(rows); i++) {
        if (!rows[i].present) continue;
        Role role = rows[i].role;
        int p = table_add_parameter(table, prefix, rows[i].name, rows[i].storage, rows[i].shape);
        if (layer->count[role]++ == 0) layer->first[role] = p;
        table->parameters[p].stack = layer->first[role];
        table->parameters[p].is_adaptable = role >= BA && role < N_PRODUCTS;
        // The router and the gates are too sensitive for 8 bits, and their products are too small to gain from it.
        if (table->format != FORMAT_FLOATX && role > BA && role < N_PRODUCTS) {
            table_cast_matrix(table, layer->count[role] > 1);
        }
    }
}

// The embedding and the head are the largest units. They share slot 0, so that slot 1 need only hold a layer.
static void model_declare(Model *model, Config config, const Options *options) {
    model->config = config, model->objective = &options->objective;
    ParameterTable *table = &model->weights.table;
    table->format = options_format(options);
    config_check_format(&config, table->format);
    const int vocabulary_shape[MAX_PARAMETER_DIMS] = {config.vocabulary, config.channels};
    const int norm_shape[MAX_PARAMETER_DIMS] = {config.channels};

    int embedding_unit = table_add_unit(table, "the embedding", 0);
    model->embedding = table_add_parameter(table, "", "embed_tokens.weight", STORED_IN_UNIT, vocabulary_shape);
    for (int l = 0; l < config.n_layers; l++) declare_layer(model, l);
    model->final_norm = table_add_parameter(table, "", "norm.weight", STORED_AS_VECTOR, norm_shape);
    if (config.tied) {
        model->head = model->embedding;
        table->parameters[model->embedding].alias = "lm_head.weight";
        table->units[embedding_unit].uses = 2;
    } else {
        table->units[embedding_unit].is_looked_up = true;
        table_add_unit(table, "the head", 0);
        model->head = table_add_parameter(table, "", "lm_head.weight", STORED_IN_UNIT, vocabulary_shape);
    }
}

// No gradient is needed below the lowest thing that trains.
static void model_choose_trained(Model *model, const Options *options) {
    model->routers = routers_for(&model->config, options);
    bool *frozen = freeze_choose(options, &model->weights.table);
    weights_choose_trained(&model->weights, frozen, &options->lora, options->seed);
    free(frozen);
    if (options->eval_only) weights_freeze_all(&model->weights);
    int first = 0, l = 0;
    while (first < model->final_norm && !weights_train(&model->weights, first)) first++;
    const Layer *layers = model->layers;  // each ends in one of these two
    while (l < model->config.n_layers && MAX(layers[l].first[DOWN], layers[l].first[EXPERT_DOWN]) < first) l++;
    model->lowest_trained = l;
}

static int top_unit(const Model *model) { return model->layers[model->config.n_layers - 1].unit; }
static int unit_of(const Model *model, int parameter) { return model->weights.table.parameters[parameter].unit; }

// ---------------------------------------------------------------------------------------------------------------------
// Activations. The backward pass needs much of what the forward pass computed, and all of it would not fit: a layer of
// the 27B makes 1.7 GB. So each layer keeps some, and computes the rest again just before its backward pass. It always
// keeps its input, from which all else follows. The rest of the memory goes to what saves the most time a byte:
//
//     KEEP_GATE_UP   the MLP's first product      570 MB, or 300 in 8 bits      saves the layer's largest product
//     KEEP_MIXER     the mixer's products         350 MB                        saves two smaller ones
//     KEEP_MIXING    what lies between those      700 MB                        saves a few cheap ops
//
// The tables below give each tensor's width and, for each of its forms, the phases in which it is live. The copies by
// rows and by columns exist only for products in 8 bits: see Tensor. The planner runs these functions with an arena
// that only counts, until it has found how much the layers can keep.

static void lay_out_common(Model *model, Arena *arena, size_t T) {
    const int C = model->config.channels;
    Common *s = &model->common;
    // clang-format off
    const TensorRow tensors[] = {
        // tensor           width  plain    by rows      by columns   kept by
        {&s->normed,        C,     ALWAYS,  IN_FORWARD,  IN_BACKWARD, NEVER_KEPT},
        {&s->branch,        C,     ALWAYS,  0,           0,           NEVER_KEPT},
        {&s->d_residual,    C,     ALWAYS,  ALWAYS,      IN_BACKWARD, NEVER_KEPT},
        {&s->middle,        C,     ALWAYS,  0,           0,           NEVER_KEPT},
        {&s->last_residual, C,     IN_HEAD, 0,           0,           NEVER_KEPT},
    };
    // clang-format on

    const Format format = model->weights.table.format;
    activations_begin_common(&model->common_memory, arena, (int)T, format, !weights_are_frozen(&model->weights));
    activations_add_tensors(&model->common_memory, tensors, COUNT_OF(tensors));
    weights_add_scratch(&model->weights, &model->common_memory);
    s->selected = s->d_residual.plain;  // free until the head has finished with `selected`
}

// Logits are V wide, so the head makes them for this many rows at a time. Fewer would be slow: each chunk rewrites the
// head's whole gradient.
#define HEAD_CHUNK_ROWS 4096

// With one scale, FP8 would lose all unlikely tokens from the head's gradient. INT8 keeps them, by dithering.
static void lay_out_head(Model *model, size_t T, bool keeps_cast) {
    const int C = model->config.channels, V = model->config.vocabulary;
    const bool casts = model->weights.table.format == FORMAT_INT8 && V % ROTATION == 0;
    Common *s = &model->common;
    ActivationTable memory;
    activations_begin_layer(&memory, &model->common_memory, KEEP_NOTHING);
    memory.max_rows = (int)MIN(T, HEAD_CHUNK_ROWS);
    memory.format = s->head_by_rows.format = casts ? FORMAT_INT8 : FORMAT_FLOATX;
    const TensorRow tensors[] = {
        {&s->chunk, C, 0, IN_HEAD, IN_HEAD, NEVER_KEPT},
        {&s->logits, V, IN_HEAD, 0, keeps_cast ? IN_HEAD : 0, NEVER_KEPT},
    };
    activations_add_tensors(&memory, tensors, COUNT_OF(tensors));
    if (!casts) return;
    // The weight's copy is read before the logits' is written. So where memory is short the two take turns in one
    // buffer, and the weight is cast again for each chunk. The top layer's slot is idle, and may be large enough.
    const size_t bytes = (size_t)(keeps_cast ? C : MAX(C, memory.max_rows)) * V;
    floatX **slot = keeps_cast ? NULL : fsdp_slot_to_borrow(&model->weights.of_model, top_unit(model), bytes);
    const BufferRow buffers[] = {
        {&s->head_by_rows.data, slot ? 0 : bytes, IN_HEAD, NEVER_KEPT},
        {(void **)&s->head_by_rows.scales, V * sizeof(float), IN_HEAD, NEVER_KEPT},
    };
    activations_add_buffers(&memory, buffers, COUNT_OF(buffers));
    s->head_borrows_slot = slot;
    if (slot) s->head_by_rows.data = *slot;
    if (!keeps_cast) s->logits.by_columns = s->head_by_rows;
    s->logits.dithers = true;
}

static void lay_out_delta_net(Layer *layer, DeltaShape shape, const Sizing *sizing) {
    const int qkvz = delta_qkvz_width(shape), qkv = delta_qkv_width(shape), values = delta_value_width(shape);
    const int ba = 2 * shape.value_heads;
    const size_t gate_bytes = (size_t)sizing->rows * shape.value_heads * sizeof(float);
    const Phases backward = IN_MIXER_BACKWARD, last = IN_PROJECT_BACKWARD;
    Activations *a = &layer->activations;
    // clang-format off
    const TensorRow tensors[] = {
        // tensor         width   plain            by rows   by columns  kept by
        {&a->projected,   qkvz,   IN_LAYER,        0,        0,          KEEP_MIXER},
        {&a->ba,          ba,     IN_LAYER,        0,        0,          KEEP_MIXER},
        {&a->prepared,    qkv,    IN_LAYER,        0,        0,          KEEP_MIXING},
        {&a->mixed,       values, IN_LAYER,        0,        0,          KEEP_MIXING},
        {&a->gated,       values, IN_BOTH_MIXER,   IN_MIXER, backward,   NEVER_KEPT},
        {&a->d_mixed,     values, backward,        0,        0,          NEVER_KEPT},
        {&a->d_prepared,  qkv,    backward,        0,        0,          NEVER_KEPT},
        {&a->d_projected, qkvz,   backward | last, last,     last,       NEVER_KEPT},
        {&a->d_ba,        ba,     backward | last, 0,        0,          NEVER_KEPT},
    };
    const BufferRow buffers[] = {
        {(void **)&a->beta, gate_bytes,                                     IN_LAYER,      KEEP_MIXING},
        {(void **)&a->g,    gate_bytes,                                     IN_LAYER,      KEEP_MIXING},
        {(void **)&a->d_b,  gate_bytes,                                     backward,      NEVER_KEPT},
        {(void **)&a->d_g,  gate_bytes,                                     backward,      NEVER_KEPT},
        {&a->states,        delta_rule_saved_bytes(shape, sizing->tiles),   IN_LAYER,      KEEP_MIXING},
        {&a->mixer_scratch, delta_rule_scratch_bytes(shape, sizing->tiles), IN_BOTH_MIXER, NEVER_KEPT},
    };
    // clang-format on
    activations_add_buffers(&layer->memory, buffers, COUNT_OF(buffers));
    activations_add_tensors(&layer->memory, tensors, COUNT_OF(tensors));
}

// Attention costs more than the delta rule to compute again, so its output is kept with the mixer's products.
static void lay_out_attention(Layer *layer, AttentionShape shape, const Sizing *sizing) {
    const int projected = attention_projected_width(shape), qk = attention_qk_width(shape);
    const int values = attention_out_width(shape);
    const size_t sum_bytes = (size_t)sizing->rows * shape.heads * sizeof(float);
    const Phases backward = IN_MIXER_BACKWARD, last = IN_PROJECT_BACKWARD;
    Activations *a = &layer->activations;
    // clang-format off
    const TensorRow tensors[] = {
        // tensor         width      plain            by rows   by columns  kept by
        {&a->projected,   projected, IN_LAYER,        0,        0,          KEEP_MIXER},
        {&a->prepared,    qk,        IN_LAYER,        0,        0,          KEEP_MIXING},
        {&a->mixed,       values,    IN_LAYER,        IN_MIXER, backward,   KEEP_MIXER},
        {&a->d_mixed,     values,    backward,        0,        0,          NEVER_KEPT},
        {&a->d_prepared,  qk,        backward,        0,        0,          NEVER_KEPT},
        {&a->d_projected, projected, backward | last, last,     last,       NEVER_KEPT},
    };
    const BufferRow buffers[] = {
        {(void **)&a->log_sums, sum_bytes, IN_LAYER, KEEP_MIXER},
        {&a->mixer_scratch,     sum_bytes, backward, NEVER_KEPT},
    };
    // clang-format on
    activations_add_buffers(&layer->memory, buffers, COUNT_OF(buffers));
    activations_add_tensors(&layer->memory, tensors, COUNT_OF(tensors));
}

// gate_up is the largest activation by far. Where the products are in 8 bits, or memory is short, the backward pass
// reads it rounded to 8 bits.
static void lay_out_mlp(Mlp *a, ActivationTable *memory, int F, bool is_weighted) {
    const bool casts = memory->format != FORMAT_FLOATX, rounded = casts || (memory->keep & ROUND_GATE_UP);
    const Format kept_as = memory->format == FORMAT_E4M3 ? FORMAT_E4M3_BLOCKS : FORMAT_INT8_BLOCKS;
    const Phases backward = IN_MLP_BACKWARD;
    // The gradient is cast as it is written, and has no plain form, except for adapters and in a mixture.
    const Phases gate_up_life = casts && memory->trains && !is_weighted ? IN_MLP : IN_BOTH_MLP;
    // clang-format off
    const TensorRow tensors[] = {
        // tensor       width  plain         by rows   by columns  kept by
        {&a->gate_up,   2 * F, gate_up_life, 0,        0,          rounded ? NEVER_KEPT : KEEP_GATE_UP},
        {&a->hidden,    F,     IN_BOTH_MLP,  IN_MLP,   backward,   NEVER_KEPT},
        {&a->d_gate_up, 2 * F, 0,            backward, backward,   NEVER_KEPT},
    };
    // clang-format on
    activations_add_tensors(memory, tensors, COUNT_OF(tensors));
    if (rounded) activations_add_rounded(memory, &a->gate_up, kept_as, IN_BOTH_MLP, KEEP_GATE_UP);
    if (gate_up_life & backward) a->d_gate_up.plain = a->gate_up.plain;  // each gradient overwrites its own value
    const size_t weight_bytes = is_weighted ? (size_t)a->hidden.rows * row_weight_parts(F) * sizeof(float) : 0;
    const BufferRow d_weights = {(void **)&a->d_weights, weight_bytes, backward, NEVER_KEPT};
    activations_add_buffers(memory, &d_weights, 1);
}

// gate_up means nothing without the choices that sorted its rows, so those are kept with it.
static void lay_out_router(Layer *layer, const Routers *routers) {
    const int T = largest_band(&layer->memory);
    const size_t E = routers->shape.experts, shared_bytes = layer->count[SHARED_GATE] * sizeof(float) * T;
    const Keep keep_p = routers_keep_probabilities(routers) ? KEEP_GATE_UP : NEVER_KEPT;
    Activations *a = &layer->activations;
    const TensorRow tensors[] = {{&a->d_logits, (int)E, IN_MLP_BACKWARD, 0, 0, NEVER_KEPT},
                                 {&a->d_shared_logit, 1, IN_MLP_BACKWARD, 0, 0, NEVER_KEPT}};
    const BufferRow buffers[] = {
        {&a->routing_memory, routing_bytes(routers->shape, T), IN_BOTH_MLP, KEEP_GATE_UP},
        {(void **)&a->probabilities, T * E * sizeof(float), IN_BOTH_MLP, keep_p},
        {(void **)&a->shared_weights, shared_bytes, IN_BOTH_MLP, KEEP_GATE_UP},
    };
    activations_add_tensors(&layer->memory, tensors, COUNT_OF(tensors));
    activations_add_buffers(&layer->memory, buffers, COUNT_OF(buffers));
}

static void lay_out_adapters(const Model *model, Layer *layer, ActivationTable *memory, int first_role, int end_role) {
    Activations *a = &layer->activations;
    for (int role = first_role; role < end_role; role++) {
        const int width = adapters_joined_width(&model->weights.adapters, layer->first[role], layer->count[role]);
        const TensorRow adapter[] = {
            {&a->adapter_hidden[role], width, IN_LAYER, 0, 0, KEEP_INPUT},
            {&a->adapter_d_hidden[role], width, IN_BACKWARD, 0, 0, NEVER_KEPT},
        };
        activations_add_tensors(memory, adapter, COUNT_OF(adapter));
    }
}

static void lay_out_layer(Model *model, Layer *layer, const Sizing *sizing, Keep keep) {
    const Config *c = &model->config;
    Activations *a = &layer->activations;
    activations_begin_layer(&layer->memory, &model->common_memory, keep);

    // A layer's gradient is written only after its backward pass. Until then, that memory can hold the layer's input.
    floatX **idle = fsdp_idle_gradient(&model->weights.of_model, layer->unit, (size_t)sizing->rows * c->channels);
    if (keep == KEEP_NOTHING) idle = &model->common.d_residual.plain;  // which the forward pass leaves alone
    if (!idle) idle = saved_inputs_place(&model->inputs, layer->memory.arena, (int)(layer - model->layers));
    const TensorRow residuals[] = {
        {&a->input, c->channels, idle ? 0 : IN_LAYER, 0, 0, KEEP_INPUT},
        {&a->middle, c->channels, keep & KEEP_MIXER ? IN_LAYER : 0, 0, 0, KEEP_MIXER},
    };
    activations_add_tensors(&layer->memory, residuals, COUNT_OF(residuals));
    if (idle) a->input.plain = *idle;
    if (!(keep & KEEP_MIXER)) a->middle.plain = model->common.middle.plain;  // the next layer reads it

    lay_out_mlp(&a->mlp, &layer->memory, layer->has_experts ? c->experts.shared_ffn : c->ffn, layer->has_experts);
    if (layer->is_attention) {
        lay_out_attention(layer, c->attention, sizing);
    } else {
        lay_out_delta_net(layer, c->delta, sizing);
    }
    lay_out_adapters(model, layer, &layer->memory, BA, EXPERT_GATE_UP);
    if (!layer->has_experts) return;

    lay_out_router(layer, &model->routers);
    activations_begin_sorted(&layer->sorted_memory, &layer->memory, model->routers.shape);
    const TensorRow sorted = {&a->sorted, c->channels, IN_BOTH_MLP, IN_BOTH_MLP, 0, NEVER_KEPT};
    activations_add_tensors(&layer->sorted_memory, &sorted, 1);
    lay_out_mlp(&a->experts, &layer->sorted_memory, c->experts.ffn, true);
    lay_out_adapters(model, layer, &layer->sorted_memory, EXPERT_GATE_UP, N_PRODUCTS);
}

static void lay_out_model(void *context, Arena *arena, const Sizing *sizing) {
    Model *model = (Model *)context;
    const size_t T = sizing->rows;
    model->weights.of_model.keeps = sizing->kept_weights;
    weights_lay_out(&model->weights, arena, sizing->topology, sizing->batch > topology_ranks(&sizing->topology));
    lay_out_common(model, arena, T);
    lay_out_head(model, T, sizing->kept_weights != WEIGHTS_NOT_KEPT);
    saved_inputs_begin(&model->inputs, model->config.n_layers, sizing->rows, model->config.channels);
    for (int l = 0; l < model->config.n_layers; l++) {
        lay_out_layer(model, &model->layers[l], sizing, layer_keeps(sizing, l));
    }

    DevicePack *pack = &model->pack;
    int **indices[] = {&pack->tokens, &pack->rows_by_token, &pack->row_of_target, &pack->head_targets,
                       &pack->target_of_row};
    for (int i = 0; i < COUNT_OF(indices); i++) *indices[i] = arena_take_ints(arena, PART_SMALL, T);
    pack->log_p = arena_take_floats(arena, PART_SMALL, T);
    pack->target_weights = arena_take_floats(arena, PART_SMALL, T);
    pack->hits = arena_take_floats(arena, PART_SMALL, T);
    pack->layout_memory = arena_take(arena, PART_SMALL, pack_layout_bytes(sizing->rows, sizing->tiles));
    routers_lay_out(&model->routers, arena, sizing->rows);
    model->rope = arena_take_floats(arena, PART_SMALL, T * model->config.attention.rotary_size);
    model->log_p_sum = (double *)arena_take(arena, PART_SMALL, sizeof(double));
    model->hit_sum = (double *)arena_take(arena, PART_SMALL, sizeof(double));
    backend_set_workspace(arena_take(arena, PART_SMALL, WORKSPACE_BYTES));
}

static void model_allocate(Model *model, const Plan *plan) {
    model->arena = plan_allocate(plan);
    lay_out_model(model, &model->arena, &plan->sizing);
    weights_start(&model->weights);
    saved_inputs_start(&model->inputs);
    offload_start(plan, &model->arena, &model->weights, model->config.experts.chosen);
    routers_start(&model->routers);
    model->host_pack = pack_create(plan->sizing.rows);
    model->host_pack.last_id = model->config.vocabulary - 1;

    float *rope = config_rope_table(&model->config, plan->sizing.rows);
    device_upload(model->rope, rope, (size_t)plan->sizing.rows * model->config.attention.rotary_size * sizeof *rope);
    free(rope);
}

// ---------------------------------------------------------------------------------------------------------------------
// Blocks. Forward, a block reads s->normed and leaves its output in s->branch. Backward, it reads s->d_residual, which
// is the gradient of that output, and adds its input's gradient to it.
//
// y = x W^T has two gradients: d_x = d_y W, and dW = d_y^T x. Only dW needs x, and we seldom keep x. It is the output
// of some small op, whose backward op has that op's inputs in hand, and computes x again in passing. Hence the order
// that all blocks follow: d_x, then the small op's backward op, then dW.

typedef enum { PASS_EVALUATE, PASS_TRAIN, PASS_RECOMPUTE } Pass;

// All that a layer's blocks work with, while its unit is here.
typedef struct {
    Model *model;
    const Config *config;
    const PackLayout *pack;
    Pass pass;  // in the backward pass, whatever runs forward is computed again
    Layer *layer;
    ActivationTable *memory;  // the last of the layer's tables, which extends the others
    Activations *a;
    Common *s;
    Linear linear[N_PRODUCTS];  // by role; zeros for what the layer lacks
    Vector vector[N_ROLES];
} Block;

static Norm norm_with(const Config *config, Vector scale) {
    Norm norm = {scale.weight, scale.gradient, config->norm_offset, config->norm_eps};
    return norm;
}

static void enter(const Block *b, Phases phase) { activations_enter(b->memory, phase, b->pack->rows); }

// s->normed, for the norm to write only in the forms that the block's products read. Experts may read any.
static Tensor *normed_for(const Block *b, Role norm, Direction direction) {
    const Linear *linear = b->linear;
    if (norm == MIXER_NORM) return read_by(&b->s->normed, direction, &linear[PROJECT], &linear[BA]);
    b->s->normed.unread = 0;
    return b->layer->has_experts ? &b->s->normed : read_by(&b->s->normed, direction, &linear[GATE_UP], NULL);
}

// s->normed = norm(residual)
static void norm_forward(const Block *b, const Tensor *residual, Role role) {
    Norm norm = norm_with(b->config, b->vector[role]);
    add_norm_forward(normed_for(b, role, PRODUCT_FORWARD), NULL, residual->plain, NULL, &norm);
}

// residual = before + s->branch, and s->normed = norm(residual). The norm reads the residual anyway, so it is the one
// to add the last block's output.
static void add_and_norm_forward(const Block *b, Tensor *residual, const Tensor *before, Role role) {
    Norm norm = norm_with(b->config, b->vector[role]);
    add_norm_forward(normed_for(b, role, PRODUCT_FORWARD), residual->plain, before->plain, b->s->branch.plain, &norm);
}

// The residual reaches the loss by two ways: straight on, and through the block. d_residual holds the first, and this
// adds the second, from s->branch through the norm. It also computes s->normed again, for the dW that follows.
static void norm_backward(const Block *b, const Tensor *residual, Role role) {
    Norm norm = norm_with(b->config, b->vector[role]);
    Tensor *normed = normed_for(b, role, PRODUCT_D_WEIGHT);
    add_norm_backward(&b->s->d_residual, normed, b->s->branch.plain, residual->plain, &norm, true);
}

// THE MLP is GPT-2's with a gate: half of its first product decides how much of the other half gets through.
//
//     gate, up = normed W_gate_up^T         (T, F) each
//     hidden   = silu(gate) * up            (T, F)       silu(x) = x sigmoid(x)
//     branch   = hidden W_down^T            (T, C)
//
// Only in a mixture do the rows of `hidden` have weights. The backward pass has no need of the last product.
static void mlp_forward(const Block *b) {
    Mlp *m = &b->a->mlp;
    Tensor *hidden = b->pass == PASS_RECOMPUTE ? NULL : &m->hidden;
    Result swiglu = weighted(swiglu_into(hidden, &m->gate_up), b->a->shared_weights, NULL);
    linear_forward(swiglu, &b->s->normed, &b->linear[GATE_UP]);
    if (hidden) linear_forward(store_into(&b->s->branch), hidden, &b->linear[DOWN]);
}

// d_gate = d_hidden * up * silu'(gate), and d_up = d_hidden * silu(gate). Both need gate and up, so those are what a
// layer keeps; `hidden` follows from them.
static void mlp_backward_to_normed(const Block *b, int next_unit) {
    Mlp *m = &b->a->mlp;
    Common *s = b->s;
    Result d_swiglu = d_swiglu_into(&m->d_gate_up, &m->hidden, &m->gate_up);
    linear_backward_input(weighted(d_swiglu, b->a->shared_weights, m->d_weights), &s->d_residual, &b->linear[DOWN]);
    // Until about now, the link between the GPUs was busy with the gradient of the layer above.
    unit_prefetch(&b->model->weights, next_unit);
    linear_backward_weight(&b->linear[DOWN], band_epilogue(b->memory), &s->d_residual, &m->hidden);
    linear_backward_input(store_into(&s->branch), &m->d_gate_up, &b->linear[GATE_UP]);
}

static void mlp_backward(const Block *b, int next_unit) {
    mlp_backward_to_normed(b, next_unit);
    norm_backward(b, &b->a->middle, MLP_NORM);
    linear_backward_weight(&b->linear[GATE_UP], band_epilogue(b->memory), &b->a->mlp.d_gate_up, &b->s->normed);
}

// A MIXTURE has E small MLPs, the experts, and a router sends each row to k of them. Qwen3.5 adds one that all share:
//
//     p      = softmax(normed W_router^T)                (T, E), in fp32
//     w      = the k largest of p, over their sum        (T, k)       Qwen3 may leave out the division
//     s      = sigmoid(normed . u)                       (T)
//     branch = sum of w mlp_chosen(normed)  +  s mlp_shared(normed)
//
// The T k choices are sorted by expert, so that one product serves all experts: see kernels/experts.h. The last product
// is linear, so w and s can scale `hidden` in place of the output. Their gradients then need no output either.
static void mixture_forward(const Block *b) {
    Activations *a = b->a;
    Common *s = b->s;
    const Routers *routers = &b->model->routers;
    const floatX *u = b->linear[SHARED_GATE].weight.plain, *router = b->linear[ROUTER].weight.plain;
    if (u) shared_gate_forward(a->shared_weights, s->normed.plain, u, s->normed.rows, s->normed.columns);
    if (u) mlp_forward(b);
    const int *marks = routers->marks + b->memory->band.first;
    route(&a->routing, a->probabilities, s->normed.plain, router, routers->bias, marks, s->normed.columns);
    if (b->pass == PASS_TRAIN)
        routers_count(routers, (int)(b->layer - b->model->layers), &a->routing, a->probabilities);
    sort_for(&b->linear[EXPERT_GATE_UP], PRODUCT_FORWARD, &a->sorted, &s->normed, &a->routing);
    Tensor *hidden = b->pass == PASS_RECOMPUTE ? NULL : &a->experts.hidden;
    Result swiglu = weighted(swiglu_into(hidden, &a->experts.gate_up), a->routing.row_weights, NULL);
    linear_forward(swiglu, &a->sorted, &b->linear[EXPERT_GATE_UP]);
    if (!hidden) return;
    linear_forward(store_into(&a->sorted), hidden, &b->linear[EXPERT_DOWN]);
    sum_from_experts(&s->branch, a->sorted.plain, &a->routing, u != NULL);
}

// The choice has no gradient, but the weights have. Up to four products read `normed`, so its gradient sums four.
static void mixture_backward(const Block *b, int next_unit) {
    Activations *a = b->a;
    Common *s = b->s;
    Mlp *m = &a->experts;
    const Linear *gate_up = &b->linear[EXPERT_GATE_UP], *down = &b->linear[EXPERT_DOWN];
    const RowWeights shared = {a->shared_weights, a->mlp.d_weights};
    const Epilogue store_or_add = band_epilogue(b->memory);
    if (shared.values) {
        mlp_backward_to_normed(b, next_unit);
        shared_gate_backward(a->d_shared_logit.plain, shared, row_weight_parts(a->mlp.hidden.columns), s->normed.rows);
        linear_backward_input(add_into(&s->branch), &a->d_shared_logit, &b->linear[SHARED_GATE]);
    }
    sort_for(down, PRODUCT_D_INPUT, &a->sorted, &s->d_residual, &a->routing);
    Result d_swiglu = d_swiglu_into(&m->d_gate_up, &m->hidden, &m->gate_up);
    linear_backward_input(weighted(d_swiglu, a->routing.row_weights, m->d_weights), &a->sorted, down);
    unit_prefetch(&b->model->weights, next_unit);
    linear_backward_weight(down, store_or_add, &a->sorted, &m->hidden);
    linear_backward_input(store_into(&a->sorted), &m->d_gate_up, gate_up);
    sum_from_experts(&s->branch, a->sorted.plain, &a->routing, shared.values != NULL);
    route_backward(a->d_logits.plain, m->d_weights, row_weight_parts(m->hidden.columns),
                   b->model->routers.d_probability, a->probabilities, &a->routing);
    linear_backward_input(add_into(&s->branch), &a->d_logits, &b->linear[ROUTER]);

    norm_backward(b, &a->middle, MLP_NORM);
    sort_for(gate_up, PRODUCT_D_WEIGHT, &a->sorted, &s->normed, &a->routing);
    linear_backward_weight(gate_up, store_or_add, &m->d_gate_up, &a->sorted);
    linear_backward_weight(&b->linear[ROUTER], store_or_add, &a->d_logits, &s->normed);
    linear_backward_weight(&b->linear[GATE_UP], store_or_add, &a->mlp.d_gate_up, &s->normed);
    linear_backward_weight(&b->linear[SHARED_GATE], store_or_add, &a->d_shared_logit, &s->normed);
}

// ATTENTION differs from GPT-2's in four ways. Several query heads share one head of keys and values. q and k are
// normed. Positions come in by RoPE, which turns pairs of q's and k's dimensions by an angle that grows with the
// position, so that q . k depends on the distance alone. And a gate scales the output. For each head, of D dimensions:
//
//     q, gate, k, v = normed W_project^T                                  (T, D) each
//     q, k   = rope(norm(q)), rope(norm(k))                               by position_ids
//     mixed  = softmax(q k^T / sqrt(D)) v * sigmoid(gate)                 over the example's own rows, up to this one
//     branch = mixed W_out^T                                              (T, C), from all heads
//
// The relatives lack the gate, and some lack the norms of q and k. Qwen2 adds a bias to each of q, k and v.
static Biases biases_of(const Block *b) {
    const Vector q = b->vector[QUERY_BIAS], k = b->vector[KEY_BIAS], v = b->vector[VALUE_BIAS];
    Biases biases = {{q.weight, k.weight, v.weight}, {q.gradient, k.gradient, v.gradient}};
    return biases;
}

static void prepare_queries_and_keys(const Block *b) {
    Norm q_norm = norm_with(b->config, b->vector[QUERY_NORM]), k_norm = norm_with(b->config, b->vector[KEY_NORM]);
    qk_norm_rope_forward(b->a->prepared.plain, b->a->projected.plain, &q_norm, &k_norm, b->model->rope,
                         b->config->attention, b->pack);
}

static void self_attention_forward(const Block *b) {
    Activations *a = b->a;
    linear_forward(store_into(&a->projected), &b->s->normed, &b->linear[PROJECT]);
    if (b->config->has_qkv_biases) bias_forward(a->projected.plain, biases_of(b), b->config->attention, b->pack->rows);
    prepare_queries_and_keys(b);
    attention_forward(&a->mixed, a->log_sums, a->prepared.plain, a->projected.plain, b->config->attention, b->pack);
    linear_forward(store_into(&b->s->branch), &a->mixed, &b->linear[OUT]);
}

// The softmax's (T, T) probabilities are never stored. The backward op computes them again, tile by tile, as
// exp(q . k / sqrt(D) - log_sum). It needs `mixed` too, which is therefore the one input of a product that is kept.
static void self_attention_backward(const Block *b) {
    Activations *a = b->a;
    Common *s = b->s;
    AttentionShape shape = b->config->attention;
    Norm q_norm = norm_with(b->config, b->vector[QUERY_NORM]), k_norm = norm_with(b->config, b->vector[KEY_NORM]);
    linear_backward_input(store_into(&a->d_mixed), &s->d_residual, &b->linear[OUT]);
    linear_backward_weight(&b->linear[OUT], EPILOGUE_STORE, &s->d_residual, &a->mixed);
    // The first op writes the gradients of the gate and of v, and the second those of q and k.
    attention_backward(a->d_prepared.plain, &a->d_projected, a->d_mixed.plain, (float *)a->mixer_scratch,
                       a->mixed.plain, a->log_sums, a->prepared.plain, a->projected.plain, shape, b->pack);
    qk_norm_rope_backward(&a->d_projected, a->d_prepared.plain, a->projected.plain, &q_norm, &k_norm, b->model->rope,
                          shape, b->pack);
    if (b->config->has_qkv_biases) bias_backward(biases_of(b), a->d_projected.plain, shape, b->pack->rows);
    enter(b, IN_PROJECT_BACKWARD);
    linear_backward_input(store_into(&s->branch), &a->d_projected, &b->linear[PROJECT]);
    norm_backward(b, &a->input, MIXER_NORM);
    linear_backward_weight(&b->linear[PROJECT], EPILOGUE_STORE, &a->d_projected, &s->normed);
}

// GATED DELTANET. Attention stores every key and value, and searches them all for each query. Here each head has one
// matrix S, (D, D), in place of that store: a linear map from keys to values, which it learns as it reads.
//
//     q, k, v, z = normed W_project^T              (T, D) each, for each head
//     b, a       = normed W_ba^T                   (T) each
//     q, k, v    = silu(convolution(q, k, v))      each channel mixes its last 4 rows; then q and k get length 1
//     beta       = sigmoid(b)                      how firmly to write, from 0 to 1
//     g          = -exp(A_log) softplus(a + dt_bias)      how much to forget: exp(g) is from 0 to 1
//
// Then, row by row, with S = 0 at each example's start:
//
//     S     = exp(g) S                             forget a little of everything
//     S    += beta k (v - S^T k)^T                 S^T k is what S holds for this key. Move that towards v
//     mixed = S^T q / sqrt(D)                      look the query up
//
// The middle line is the delta rule: one step of gradient descent on |S^T k - v|^2 / 2, at the rate beta. It replaces
// what the key held, where plain linear attention would only add to it. Last:
//
//     gated  = norm(mixed) * silu(z)               for each head
//     branch = gated W_out^T                       (T, C), from all heads
//
// kernels/cpu/delta_rule.c is that loop as written. The GPU takes 64 rows at a time, which turns it into products.
static DeltaGates gates_of(const Block *b) {
    const Activations *a = b->a;
    const Vector a_log = b->vector[A_LOG], dt_bias = b->vector[DT_BIAS];
    DeltaGates gates = {a->ba.plain, a_log.weight, dt_bias.weight, a->beta,        a->g,
                        a->d_b,      a->d_g,       a->d_ba.plain,  a_log.gradient, dt_bias.gradient};
    return gates;
}

// The family's other norms scale by 1 + w, and this one by w.
static Norm gated_norm_of(const Block *b) {
    Norm norm = norm_with(b->config, b->vector[GATED_NORM]);
    norm.offset = 0;
    return norm;
}

// From `projected` and `ba` to `mixed`. The states are written only if this very result goes to the backward pass.
static void convolve_and_mix(const Block *b) {
    Activations *a = b->a;
    DeltaShape shape = b->config->delta;
    DeltaGates gates = gates_of(b);
    bool for_backward = b->pass == PASS_RECOMPUTE || (b->pass == PASS_TRAIN && (b->layer->memory.keep & KEEP_MIXING));
    convolution_and_gates_forward(a->prepared.plain, &gates, a->projected.plain, b->vector[CONVOLUTION].weight, shape,
                                  b->pack);
    delta_rule_forward(a->mixed.plain, for_backward ? a->states : NULL, a->mixer_scratch, a->prepared.plain, a->beta,
                       a->g, shape, b->pack);
}

static void delta_net_forward(const Block *b) {
    Activations *a = b->a;
    Norm norm = gated_norm_of(b);
    linear_forward(store_into(&a->projected), &b->s->normed, &b->linear[PROJECT]);
    linear_forward(store_into(&a->ba), &b->s->normed, &b->linear[BA]);
    convolve_and_mix(b);
    read_by(&a->gated, PRODUCT_FORWARD, &b->linear[OUT], NULL);
    gated_norm_forward(&a->gated, a->mixed.plain, a->projected.plain, &norm, b->config->delta);
    linear_forward(store_into(&b->s->branch), &a->gated, &b->linear[OUT]);
}

// The delta rule's backward op walks each example from its end, and carries d_S as the forward op carried S. With
// u = beta (v - S^T k), the value that a row writes, each row undoes its three lines in reverse:
//
//     d_S += q d_mixed^T / sqrt(D)                 d_q = S d_mixed / sqrt(D)
//     d_u  = d_S^T k                               d_v = beta d_u, and d_k and d_beta likewise from d_u, d_S and S
//     d_S  = exp(g) (d_S - beta k d_u^T)
//
// That needs S at every row, which would be 26 GB a layer. So the forward op saves it at every 64th, in `states`.
static void delta_net_backward(const Block *b) {
    Activations *a = b->a;
    Common *s = b->s;
    const Vector convolution = b->vector[CONVOLUTION];
    DeltaShape shape = b->config->delta;
    DeltaGates gates = gates_of(b);
    Norm norm = gated_norm_of(b);
    // d_mixed first holds the gradient of `gated`. The norm's op turns it into its own, and writes z's gradient.
    linear_backward_input(store_into(&a->d_mixed), &s->d_residual, &b->linear[OUT]);
    read_by(&a->gated, PRODUCT_D_WEIGHT, &b->linear[OUT], NULL);
    gated_norm_backward(a->d_mixed.plain, &a->d_projected, &a->gated, a->d_mixed.plain, a->mixed.plain,
                        a->projected.plain, &norm, shape);
    linear_backward_weight(&b->linear[OUT], EPILOGUE_STORE, &s->d_residual, &a->gated);
    delta_rule_backward(a->d_prepared.plain, a->d_b, a->d_g, a->mixer_scratch, a->d_mixed.plain, a->states,
                        a->prepared.plain, a->beta, a->g, shape, b->pack);
    convolution_and_gates_backward(&a->d_projected, convolution.gradient, &gates, a->d_prepared.plain,
                                   a->projected.plain, convolution.weight, shape, b->pack);
    enter(b, IN_PROJECT_BACKWARD);
    // Two products read `normed`, so its gradient is the sum of two.
    linear_backward_shared_input(&s->branch, &a->d_projected, &b->linear[PROJECT], &a->d_ba, &b->linear[BA]);
    norm_backward(b, &a->input, MIXER_NORM);
    linear_backward_weight(&b->linear[BA], EPILOGUE_STORE, &a->d_ba, &s->normed);
    linear_backward_weight(&b->linear[PROJECT], EPILOGUE_STORE, &a->d_projected, &s->normed);
}

// ---------------------------------------------------------------------------------------------------------------------
// A layer:  middle = input + mixer(norm(input));  the next layer's input = middle + mlp(norm(middle)).
//
// No rank holds a layer's weights whole. They are gathered from all ranks while the layer before computes, and the
// layer's gradient is summed over the ranks while the layer after it does. `next_unit` is the one to ask for meanwhile.
// In the backward pass, with time running to the right:
//
//     compute    | layer 9              | layer 8              | layer 7              |
//     the link   | sum d10 | gather 8   | sum d9  | gather 7   | sum d8  | gather 6   |

static Block block_of(Model *model, Layer *layer, const Unit *unit, Pass pass) {
    Block b;
    memset(&b, 0, sizeof b);
    b.model = model, b.config = &model->config, b.pack = &model->pack.layout;
    b.pass = pass, b.layer = layer, b.a = &layer->activations, b.s = &model->common;
    b.memory = layer->has_experts ? &layer->sorted_memory : &layer->memory;
    for (int role = 0; role < N_PRODUCTS; role++) {
        if (layer->count[role] == 0) continue;
        b.linear[role] = unit_linear(&model->weights, unit, layer->first[role], layer->count[role]);
        // An expert is so narrow that casting its rows by columns would take longer than 8 bits save.
        if (layer->has_experts && role >= GATE_UP) b.linear[role].format[PRODUCT_D_WEIGHT] = FORMAT_FLOATX;
        b.linear[role].adapter.hidden = &b.a->adapter_hidden[role];
        b.linear[role].adapter.hidden_is_kept = pass == PASS_RECOMPUTE;
        b.linear[role].adapter.d_hidden = &b.a->adapter_d_hidden[role];
    }
    for (int role = N_PRODUCTS; role < N_ROLES; role++) {
        if (layer->count[role] > 0) b.vector[role] = weights_vector(&model->weights, layer->first[role]);
    }
    return b;
}

// The MLP takes a very long pack in bands of rows, and any other as one band. Each has a routing of its own.
static bool next_mlp_band(Block *b) {
    if (!next_band(b->memory, b->pack->rows)) return false;
    if (!b->layer->has_experts) return true;
    b->a->routing = routing_in(b->a->routing_memory, b->model->routers.shape, b->memory->band.rows);
    b->linear[EXPERT_GATE_UP].experts = b->linear[EXPERT_DOWN].experts = experts_of(&b->a->routing);
    return true;
}

static void mixer_forward(const Block *b) {
    if (b->layer->is_attention) {
        self_attention_forward(b);
    } else {
        delta_net_forward(b);
    }
}

// `below` is the layer before, whose MLP's output still waits in s->branch. The first layer has none.
static void layer_forward(Block *b, const Layer *below, int next_unit) {
    enter(b, IN_MIXER);
    if (below) {
        add_and_norm_forward(b, &b->a->input, &below->activations.middle, MIXER_NORM);
    } else {
        norm_forward(b, &b->a->input, MIXER_NORM);
    }
    // A long product comes next, which leaves the memory's bandwidth to the transfer.
    unit_prefetch(&b->model->weights, next_unit);
    mixer_forward(b);
    while (next_mlp_band(b)) {
        enter(b, IN_MLP);
        add_and_norm_forward(b, &b->a->middle, &b->a->input, MLP_NORM);
        (b->layer->has_experts ? mixture_forward : mlp_forward)(b);
    }
}

// These two repeat as much of the forward pass as the layer did not keep.
static void mixer_recompute(const Block *b, Keep keep) {
    enter(b, IN_MIXER);
    if (!(keep & KEEP_MIXER)) {
        norm_forward(b, &b->a->input, MIXER_NORM);
        mixer_forward(b);
    } else if (!(keep & KEEP_MIXING) && b->layer->is_attention) {
        prepare_queries_and_keys(b);
    } else if (!(keep & KEEP_MIXING)) {
        convolve_and_mix(b);
    }
}

static void mlp_recompute(const Block *b, Keep keep) {
    enter(b, IN_MLP);
    if (!(keep & KEEP_MIXER)) {
        add_and_norm_forward(b, &b->a->middle, &b->a->input, MLP_NORM);
    } else if (!(keep & KEEP_GATE_UP)) {
        norm_forward(b, &b->a->middle, MLP_NORM);
    }
    if (!(keep & KEEP_GATE_UP)) (b->layer->has_experts ? mixture_forward : mlp_forward)(b);
}

static void layer_backward(Block *b, int next_unit) {
    mixer_recompute(b, b->layer->memory.keep);
    while (next_mlp_band(b)) {
        mlp_recompute(b, b->layer->memory.keep);
        enter(b, IN_MLP_BACKWARD);
        (b->layer->has_experts ? mixture_backward : mlp_backward)(b, next_unit);
    }
    enter(b, IN_MIXER_BACKWARD);
    (b->layer->is_attention ? self_attention_backward : delta_net_backward)(b);
}

// ---------------------------------------------------------------------------------------------------------------------
// THE HEAD turns the last residual into the log-probability of each target. It knows nothing of the loss:
//
//     logits = norm(residual) W_head^T         (rows, V), for the rows that have a target only
//     log_p  = log softmax(logits)[target]     (rows)
//
// The gradient of -log_p with respect to the logits is softmax(logits), less 1 at the target: every token is pushed
// down by its probability, and the right one up.
//
// A pack's logits would take 4 GB, so they exist one chunk at a time. The gradient of a chunk's logits overwrites them,
// and is used up before the next chunk. That is why the backward function computes log_p as well.

typedef struct {
    Unit unit;
    Linear linear;
    Norm norm;
} Head;

static Head head_begin(Model *model, Pass pass) {
    Common *s = &model->common;
    const DevicePack *pack = &model->pack;
    const Layer *last = &model->layers[model->config.n_layers - 1];
    Head head;
    head.norm = norm_with(&model->config, weights_vector(&model->weights, model->final_norm));
    activations_enter(&model->common_memory, IN_HEAD, pack->layout.rows);
    Tensor normed = plain_tensor(s->normed.plain, s->normed.rows, s->normed.columns);  // its copies are not live
    add_norm_forward(&normed, s->last_residual.plain, last->activations.middle.plain, s->branch.plain, &head.norm);
    select_rows(s->selected, s->normed.plain, pack->row_of_target, pack->head_rows, s->normed.columns);
    head.unit = unit_acquire(&model->weights, unit_of(model, model->head), pass == PASS_TRAIN);
    head.linear = unit_linear(&model->weights, &head.unit, model->head, 1);
    // The gradient of the input stays in floatX. A row of it sums one large term and V tiny ones: 8 bits would lose
    // the tiny ones, and every layer would inherit that error. So the weight arrives plain, and is cast here.
    head.linear.format[PRODUCT_FORWARD] = head.linear.format[PRODUCT_D_WEIGHT] = s->head_by_rows.format;
    head.linear.weight.by_rows = s->head_by_rows;
    if (s->head_borrows_slot) fsdp_borrow_slot(&model->weights.of_model, top_unit(model));
    const bool takes_turns = head.linear.gradient.plain && s->head_by_rows.data == s->logits.by_columns.data;
    if (s->head_by_rows.data && !takes_turns) prepare(&head.linear.weight, FORM_BY_ROWS);
    return head;
}

// The top layer's weights are needed next, so they go ahead of the head's gradient.
static void head_end(Model *model, const Head *head) {
    if (model->common.head_borrows_slot) fsdp_release(&model->weights.of_model, top_unit(model));
    if (head->unit.gradient && model->lowest_trained < model->config.n_layers)
        unit_prefetch(&model->weights, top_unit(model));
    unit_release(&model->weights, &head->unit);
}

// The chunk of s->selected that starts at row `first`.
static Tensor chunk_at(const Model *model, int first) {
    Tensor chunk = model->common.chunk;
    chunk.rows = MIN(chunk.rows, model->pack.head_rows - first);
    chunk.plain = model->common.selected + (size_t)first * chunk.columns;
    chunk.ready = FORM_PLAIN;
    return chunk;
}

static Tensor head_logits(Model *model, const Head *head, Tensor *chunk) {
    Tensor logits = model->common.logits;
    logits.rows = chunk->rows;
    linear_forward(store_into(&logits), chunk, &head->linear);
    return logits;
}

// Fills pack.log_p and pack.hits.
static void head_forward(Model *model) {
    const DevicePack *pack = &model->pack;
    Head head = head_begin(model, PASS_EVALUATE);
    for (int first = 0; first < pack->head_rows; first += HEAD_CHUNK_ROWS) {
        Tensor chunk = chunk_at(model, first), logits = head_logits(model, &head, &chunk);
        cross_entropy(pack->log_p + first, logits.plain, pack->head_targets + first, NULL, logits.rows, logits.columns);
        mark_hits(pack->hits + first, logits.plain, pack->head_targets + first, logits.rows, logits.columns);
    }
    head_end(model, &head);
}

// Fills pack.log_p, and starts the backward pass of -sum(target_weights * log_p): leaves s->d_residual.
static void head_backward(Model *model) {
    Common *s = &model->common;
    const DevicePack *pack = &model->pack;
    Head head = head_begin(model, PASS_TRAIN);
    floatX *d_selected = s->normed.plain;  // which has been read, and is free
    for (int first = 0; first < pack->head_rows; first += HEAD_CHUNK_ROWS) {
        Tensor chunk = chunk_at(model, first), logits = head_logits(model, &head, &chunk);
        Tensor d_chunk = plain_tensor(d_selected + (size_t)first * chunk.columns, chunk.rows, chunk.columns);
        // The logits become their gradient, (softmax - onehot) * weight.
        cross_entropy(pack->log_p + first, logits.plain, pack->head_targets + first, pack->target_weights + first,
                      logits.rows, logits.columns);
        linear_backward_input(store_into(&d_chunk), &logits, &head.linear);
        linear_backward_weight(&head.linear, first == 0 ? EPILOGUE_STORE : EPILOGUE_ADD, &logits, &chunk);
    }
    // Each gradient goes back to its row of the pack. A row without a target gets zeros.
    select_rows(s->branch.plain, d_selected, pack->target_of_row, s->branch.rows, s->branch.columns);
    add_norm_backward(&s->d_residual, NULL, s->branch.plain, s->last_residual.plain, &head.norm, false);
    head_end(model, &head);
}

// ---------------------------------------------------------------------------------------------------------------------
// A pass over one pack

static void upload_pack(Model *model) {
    const Pack *host = &model->host_pack;
    DevicePack *pack = &model->pack;
    pack->layout = pack_layout_upload(pack->layout_memory, host->position_ids, host->rows);
    pack->head_rows = host->head_rows;
    device_upload(pack->tokens, host->tokens, host->rows * sizeof(int));
    device_upload(pack->rows_by_token, host->rows_by_token, host->rows * sizeof(int));
    device_upload(pack->target_of_row, host->target_of_row, host->rows * sizeof(int));
    device_upload(pack->row_of_target, host->row_of_target, host->head_rows * sizeof(int));
    device_upload(pack->head_targets, host->head_targets, host->head_rows * sizeof(int));
    routers_begin_pack(&model->routers, host);
}

// From the host's pack up to the head. The lookup copies each token's row of the embedding into the first residual.
static void layers_forward(Model *model, Pass pass) {
    Weights *weights = &model->weights;
    const int n_layers = model->config.n_layers;
    upload_pack(model);
    Unit embedding = unit_acquire(weights, unit_of(model, model->embedding), false);
    unit_prefetch(weights, model->layers[0].unit);
    fsdp_await_update(&weights->of_model, model->layers[0].unit);  // the first residual may lie in that gradient
    select_rows(model->layers[0].activations.input.plain, embedding.weights.plain, model->pack.tokens,
                model->pack.layout.rows, model->config.channels);
    unit_release(weights, &embedding);

    for (int l = 0; l < n_layers; l++) {
        Layer *layer = &model->layers[l];
        Unit unit = unit_acquire(weights, layer->unit, false);
        saved_input_await(&model->inputs, l);
        Block b = block_of(model, layer, &unit, pass);
        layer_forward(&b, l > 0 ? layer - 1 : NULL, l + 1 < n_layers ? layer[1].unit : unit_of(model, model->head));
        unit_release(weights, &unit);
        if (pass == PASS_TRAIN) saved_input_send(&model->inputs, l, b.pack->rows);
    }
    if (pass == PASS_TRAIN) routers_end_forward(&model->routers, &model->host_pack);
}

// A token's row of the embedding gets the sum of d_residual over the rows that hold that token. This needs no weights,
// so nothing is gathered.
static void lookup_backward(Model *model) {
    const Config *c = &model->config;
    const DevicePack *pack = &model->pack;
    const int unit = unit_of(model, model->embedding);
    embedding_backward(fsdp_table_gradient(&model->weights.of_model, unit), model->common.d_residual.plain,
                       pack->tokens, pack->rows_by_token, c->pad_token, pack->layout.rows, c->vocabulary, c->channels);
    fsdp_reduce(&model->weights.of_model, unit);
}

// From the head down. The last layer's weights are still in their slot from the forward pass.
static void layers_backward(Model *model) {
    for (int l = model->config.n_layers - 1; l >= model->lowest_trained; l--) {
        Layer *layer = &model->layers[l];
        Unit unit = unit_acquire(&model->weights, layer->unit, true);
        Block b = block_of(model, layer, &unit, PASS_RECOMPUTE);
        const int next_unit = l > model->lowest_trained ? layer[-1].unit : layer->unit;
        unit_prefetch_from_host(&model->weights, next_unit);  // the bus is slow, and nothing else is using it
        saved_input_fetch(&model->inputs, l - 1, b.pack->rows);
        saved_input_await(&model->inputs, l);
        layer_backward(&b, next_unit);
        unit_release(&model->weights, &unit);
    }
    if (model->weights.table.parameters[model->embedding].trains) lookup_backward(model);
}

// What the maths needs for the loaded pack, without padding, recomputation or adapters: the numerator of MFU. A weight
// meets each row three times: forward, for d_x and, if it trains, for dW.
static double pack_flops(const Model *model) {
    const Config *c = &model->config;
    const Pack *pack = &model->host_pack;
    const UnitElements head = unit_elements(&model->weights, unit_of(model, model->head), 0);
    double products = pack->n_supervised * (2 * head.all + head.trained);
    for (int l = 0; l < c->n_layers; l++) {
        const UnitElements layer = unit_elements(&model->weights, model->layers[l].unit, c->experts.chosen);
        double mixing = c->is_attention[l] ? 2.0 * model->pack.layout.causal_pairs * attention_out_width(c->attention)
                                           : 3.0 * pack->n_tokens * delta_value_width(c->delta) * c->delta.head_size;
        products += pack->n_tokens * layer.all + mixing;
        if (l >= model->lowest_trained) products += pack->n_tokens * (layer.all + layer.trained) + 2 * mixing;
    }
    return 2 * products;  // a multiplication and an addition
}

// ---------------------------------------------------------------------------------------------------------------------
// THE OBJECTIVE says what each target's log_p counts for. Fine-tuning counts all of a step's targets alike:
//
//     loss = -sum(log_p) / (the step's targets, in all packs of all ranks)
//
// The targets are counted before any pack runs. So each pack's gradient has its final scale at once, and the step's is
// their plain sum, however the packs are spread over the ranks.
// A preference objective weighs an answer by how it fares against the other of its pair: see lib/run/objective.c. That
// takes log_p first, so the head runs forward once more. DPO also needs the reference's log_p, from score_pack().

static void weigh_targets_alike(Model *model, double targets_in_step) {
    const int count = model->host_pack.head_rows;
    float *weights = (float *)allocate(count, sizeof *weights);
    for (int i = 0; i < count; i++) weights[i] = (float)(1 / targets_in_step);
    device_upload(model->pack.target_weights, weights, count * sizeof *weights);
    free(weights);
}

static void score_pack(void *model) {
    layers_forward((Model *)model, PASS_EVALUATE);
    head_forward((Model *)model);
}

static Scorer scorer_of(Model *model) {
    Scorer scorer = {score_pack, model, &model->weights, &model->host_pack, model->pack.log_p};
    return scorer;
}

static void loss_begin(Model *model) { device_zero(model->log_p_sum, sizeof(double), STREAM_COMPUTE); }
static void loss_add_pack(Model *model) { add_up(model->log_p_sum, model->pack.log_p, model->pack.head_rows); }

// Over all ranks. It waits for the device.
static double mean_loss(Model *model, double targets) {
    double log_p = 0;
    device_download(&log_p, model->log_p_sum, sizeof log_p);
    fsdp_sum(model->weights.trained, &log_p, 1);
    return (0 - log_p) / fmax(targets, 1);  // not -log_p, which is -0 without targets
}

// ---------------------------------------------------------------------------------------------------------------------
// A step

// Leaves each rank with its share of the gradient of the step's loss. `step` counts from 0. The ranks take the step's
// packs in turns. All must join in every gather, so one that is left without a pack runs an empty one.
static StepReport compute_gradient(Model *model, DataLoader *loader, int step, int64_t *own_tokens) {
    Fsdp *trained = model->weights.trained;
    const Topology *topology = &trained->state.topology;
    const StepData data = dataloader_step(loader, step);
    const int ranks = topology_ranks(topology), rounds = CEIL_DIV(data.n_packs, ranks);
    const double targets = (double)MAX(data.supervised, 1);
    StepReport report;
    memset(&report, 0, sizeof report);
    report.step = step + 1, report.n_steps = loader->n_steps, report.epoch = data.epoch + 1;
    report.tokens = data.tokens, report.supervised_tokens = data.supervised;

    watch_activity("step %d", step + 1);
    fsdp_begin_step(trained, loader->options.seed, step, rounds);
    routers_begin_step(&model->routers, data.tokens);
    loss_begin(model);
    for (int round = 0; round < rounds; round++) {
        dataloader_fill(&model->host_pack, loader, step, round * ranks + topology_rank(topology));
        if (data.pairs == 0) weigh_targets_alike(model, targets);
        layers_forward(model, PASS_TRAIN);
        if (data.pairs > 0) {
            head_forward(model);
            pairs_judge(&report.pairs, model->objective, &model->host_pack, model->pack.log_p,
                        model->pack.target_weights, data.pairs);
        }
        head_backward(model);
        loss_add_pack(model);
        layers_backward(model);
        report.flops += pack_flops(model);
        if (own_tokens) *own_tokens += model->host_pack.n_tokens;
    }
    report.gradient_norm = fsdp_finish_step(trained);
    report.loss = data.pairs > 0 ? pairs_mean_loss(&report.pairs, trained) : mean_loss(model, targets);
    report.load = routers_finish_step(&model->routers, trained);
    fsdp_sum(trained, &report.flops, 1);
    return report;
}

// The mean loss over every target from `first_step` on, and the share of them that the model would have chosen. The
// loader's steps must have one pack a rank.
static Evaluation evaluate(Model *model, DataLoader *loader, int first_step) {
    wall_time_goes_to(TIME_EVALUATING);
    watch_activity("validation");
    progress_begin("evaluating", loader->n_steps);
    double targets = 0, hits = 0;
    const bool has_pairs = dataset_has_pairs(loader->data);
    Evaluation result = {{0, 0, 0}, {0, 0, 0, 0, 0, 0}};
    loss_begin(model);
    device_zero(model->hit_sum, sizeof(double), STREAM_COMPUTE);
    for (int step = first_step; step < loader->n_steps; step++) {
        targets += (double)dataloader_step(loader, step).supervised;
        dataloader_fill(&model->host_pack, loader, step, this_rank());
        score_pack(model);
        if (has_pairs) pairs_judge(&result.pairs, model->objective, &model->host_pack, model->pack.log_p, NULL, 0);
        loss_add_pack(model);
        add_up(model->hit_sum, model->pack.hits, model->pack.head_rows);
        progress_add(1);
    }
    device_download(&hits, model->hit_sum, sizeof hits);
    fsdp_sum(model->weights.trained, &hits, 1);
    result.score.loss = has_pairs ? pairs_mean_loss(&result.pairs, model->weights.trained) : mean_loss(model, targets);
    result.score.accuracy = hits / fmax(targets, 1);
    progress_end();
    return result;
}

// Greedy answers to the sampler's prompts, a token a pass. Only each prompt's last row needs logits: one chunk.
static void sample(Model *model, Sampler *sampler) {
    wall_time_goes_to(TIME_EVALUATING);
    sampler_begin(sampler);
    while (sampler_next_pack(sampler, &model->host_pack)) {
        layers_forward(model, PASS_EVALUATE);
        Head head = head_begin(model, PASS_EVALUATE);
        Tensor last_rows = chunk_at(model, 0), logits = head_logits(model, &head, &last_rows);
        head_end(model, &head);
        sampler_take_logits(sampler, logits.plain, logits.columns);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The run

// The adapter of --lora-from decides LoRA's flags. Without that flag this does nothing.
static PeftFiles open_adapter(const Model *model, Options *options) {
    PeftFiles peft;
    memset(&peft, 0, sizeof peft);
    if (!options->lora_from) return peft;
    peft = peft_open(options->lora_from, &model->weights.table);
    options_take_lora(options, &peft.lora);
    return peft;
}

// Decides how many ranks split the state and how much each layer keeps, before anything is allocated.
static Plan plan_model(Model *model, const Options *options, const Device *device, const RunData *data) {
    const Config *c = &model->config;
    say("model: %s, %d layers of %d channels, %s parameters", c->model_type, c->n_layers, c->channels,
        with_commas(model->weights.table.total_elements).text);
    if (c->rope.warning) warn("config.json: %s", c->rope.warning);
    if (!options->plan) config_check_kernels(c);
    model_choose_trained(model, options);
    adapter_servers_print(&model->weights.adapters, c);
    Sizing needs;
    memset(&needs, 0, sizeof needs);
    needs.rows = data->max_rows, needs.tiles = data->max_tiles;
    needs.batch = options->batch;
    needs.first_layer = model->lowest_trained, needs.n_layers = c->n_layers - model->lowest_trained;
    Rehearsal rehearsal = {lay_out_model, model};
    Plan plan = plan_memory(options, device, needs, rehearsal);
    plan_print(&plan, options->plan), offload_print(&plan, options->plan);
    return plan;
}

// AdamW updates each rank's share alone, so it needs nothing from the others but the gradient's norm, for clipping.
static void train_step(Model *model, Run *run, const Outputs *outputs, DataLoader *loader, bool is_first) {
    const Options *options = run->options;
    wall_time_goes_to(TIME_STEPS);
    double start = seconds_now();
    StepReport report = compute_gradient(model, loader, run->progress.step, NULL);
    if (is_first && options->dump_grads)
        outputs_dump_gradients(outputs, state_as_source(&model->weights.trained->state));
    report.lr = learning_rate(&options->optimizer, report.step, report.n_steps);
    if (run_accepts_step(run, &report)) {
        optimizer_update(model->weights.trained, &options->optimizer, report.lr, report.gradient_norm,
                         run->progress.updates);
    }
    report.seconds = seconds_now() - start;  // a GPU is still updating: that counts towards the next step
    metrics_step(&run->metrics, &report);
}

static void fine_tune(Model *model, Options *options, const Device *device, RunData *data) {
    // Everything is checked before anything is loaded or written.
    run_data_open(data, options, model->config.vocabulary);
    ModelFiles source = model_files_open(options->model, &model->weights.table);
    PeftFiles peft = open_adapter(model, options);
    Run run = run_open(options, &source, &data->train_set, &data->validation_set);
    if (run.is_finished) return;
    run_data_lay_out(data, options, options->steps);
    run_data_print(data);
    const int first_step = run.progress.step, n_steps = data->train.n_steps;
    Plan plan = plan_model(model, options, device, data);
    State *state = &model->weights.trained->state;
    Outputs outputs = {options, &source, &model->weights.adapters};
    run_check(&run, n_steps, &outputs);
    Reference reference = reference_open(options, data, &run, &source, &peft);

    model_allocate(model, &plan);
    // What trains starts from `start`, unless run_start() finds a checkpoint to resume.
    Source start = model_files_as_source(&source);
    if (weights_are_frozen(&model->weights)) {
        start = options->lora_from ? peft_as_source(&peft) : adapters_fresh(&model->weights.adapters);
    }
    run_start(&run, &model->weights.of_model.state, state, start, device->peak_flops * rank_count() / device->sharers);
    health_start(device->bus_id);
    if (!reference_complete(&reference, scorer_of(model))) return;

    double last_loss = 0;
    for (int step = first_step;; step++) {
        bool is_last = step == n_steps;
        if (run_evaluates(&run)) {
            Evaluation evaluation = evaluate(model, &data->validation, 0);
            last_loss = evaluation.score.loss;
            if (!run_takes_evaluation(&run, evaluation)) is_last = true;  // --patience has run out
        } else if (is_last && step > 0) {
            last_loss =
                evaluate(model, &data->train, step - 1).score.loss;  // no later step would show a ruinous update
        }
        if (sampler_is_due(&data->sampler, step, is_last ? step : n_steps)) {
            sample(model, &data->sampler);
            sampler_report(&data->sampler, &run.metrics, step);
        }
        if (is_last) break;
        bool profiled = options->profile && step == MIN(first_step + 1, n_steps - 1);  // the first one warms up
        if (profiled) profile_start();
        train_step(model, &run, &outputs, &data->train, step == first_step);
        if (profiled) profile_print(profile_stop(), device, &model->arena);
        if (!run_goes_on(&run)) return;  // it saves when that is due, and stops at a signal or the time limit
    }
    run_finish(&run, &outputs, state_as_source(state), last_loss);
}

// ---------------------------------------------------------------------------------------------------------------------
// Instead of training: --eval-only, --export-from, --plan, --bench and --self-check

// Nothing trains, so there is no gradient, no optimizer state and no kept activation.
static void evaluate_only(Model *model, Options *options, const Device *device, RunData *data) {
    run_data_open(data, options, model->config.vocabulary);
    ModelFiles source = model_files_open(options->model, &model->weights.table);
    PeftFiles peft = open_adapter(model, options);
    run_data_lay_out(data, options, 0);
    run_data_print(data);
    Plan plan = plan_model(model, options, device, data);
    Reference reference = reference_open(options, data, NULL, &source, &peft);
    eval_only_check(options);
    model_allocate(model, &plan);
    watch_expect_disk_waits();
    state_load(&model->weights.of_model.state, ARRAY_WEIGHT, model_files_as_source(&source), LOAD_ALL);
    if (options->lora_from)
        state_load(&model->weights.of_adapters.state, ARRAY_WEIGHT, peft_as_source(&peft), LOAD_ALL);
    ranks_barrier();

    Metrics metrics = eval_only_start(options);
    reference_complete(&reference, scorer_of(model));
    Evaluation evaluation = evaluate(model, &data->validation, 0);
    metrics_validation(&metrics, 0, evaluation.score.loss, evaluation.score.accuracy, &evaluation.pairs);
    if (sampler_is_due(&data->sampler, 0, 0)) {
        sample(model, &data->sampler);
        sampler_report(&data->sampler, &metrics, 0);
    }
    eval_only_finish(evaluation, &data->validation_set);
}

static void export_checkpoint(Model *model, Options *options) {
    ModelFiles source = model_files_open(options->model, &model->weights.table);
    Checkpoint checkpoint = open_checkpoint_to_export(options, &source);
    model_choose_trained(model, options);
    Outputs outputs = {options, &source, &model->weights.adapters};
    export_opened_checkpoint(&checkpoint, &outputs);
}

static void print_plan(Model *model, Options *options, const Device *device, RunData *data) {
    open_adapter(model, options);
    bool has_data = option_given(options, "data") || dataset_exists(options->data, "train");
    if (has_data) {
        run_data_open(data, options, model->config.vocabulary);
        run_data_lay_out(data, options, options->steps);
        run_data_print(data);
    } else {
        run_data_make_up(data, options, model->config.vocabulary, 8);
    }
    reference_check_config(options);
    Plan plan = plan_model(model, options, device, data);
    Outputs outputs = {options, NULL, &model->weights.adapters};
    int ranks = topology_ranks(&plan.sizing.topology), n_steps = has_data ? data->train.n_steps : 0;
    uint64_t disk_bytes = disk_print_plan(&outputs, plan.counted.floatx_bytes, ranks, n_steps);
    char *traffic = traffic_print(&model->weights, &plan);
    plan_print_json(&plan, disk_bytes, has_data ? data->train.packs_per_epoch : 0, data->train.fill, traffic);
}

static void fill_with_random_weights(Model *model, const Plan *plan, uint32_t seed) {
    model_allocate(model, plan);
    state_fill_random(&model->weights.of_model.state, seed);
    state_fill_random(&model->weights.of_adapters.state, seed);
}

static StepReport bench_step(Model *model, const Options *options, RunData *data, int step, int64_t *own_tokens) {
    StepReport report = compute_gradient(model, &data->train, step, own_tokens);
    if (!isfinite(report.loss + report.gradient_norm)) fail_run("the benchmark's loss or gradient is not finite.");
    optimizer_update(model->weights.trained, &options->optimizer, options->optimizer.lr, report.gradient_norm,
                     step + 1);
    return report;
}

static void bench(Model *model, Options *options, const Device *device, RunData *data) {
    const bool once = options->bench_once;
    const int warmup = once ? 0 : 2, timed = once ? 1 : options->steps > 0 ? options->steps : 5;
    open_adapter(model, options);
    run_data_make_up(data, options, model->config.vocabulary, warmup + timed + 1);
    Plan plan = plan_model(model, options, device, data);
    fill_with_random_weights(model, &plan, options->seed);
    const double reference_rate = reference_bench(options, data, scorer_of(model), warmup);
    for (int step = 0; step < warmup; step++) bench_step(model, options, data, step, NULL);

    BenchResult result = bench_begin(timed);
    result.reference_rate = reference_rate;
    if (once) profile_start();
    for (int step = warmup; step < warmup + timed; step++) {
        const StepReport report = bench_step(model, options, data, step, &result.tokens);
        result.flops += report.flops, result.load = report.load;
    }
    bench_end(&result);

    static Profile profile;
    if (bench_profiles(options) && !once) profile_start(), bench_step(model, options, data, warmup + timed, NULL);
    if (bench_profiles(options)) profile = profile_stop();
    if (options->profile || once) profile_print(profile, device, &model->arena);
    bench_print(&result, bench_profiles(options) ? &profile : NULL, &plan, device);
}

// All ranks take a step together. Then each takes the same step alone, and the gradients must agree.
static void self_check(Model *model, Options *options, RunData *data) {
    static Model alone;
    Device device = self_check_start(options);
    model_declare(model, self_check_config(options, &device), options);
    run_data_make_up(data, options, model->config.vocabulary, 2);
    Plan plan = plan_model(model, options, &device, data);
    fill_with_random_weights(model, &plan, options->seed);
    self_check_collectives(&model->arena);
    compute_gradient(model, &data->train, 0, NULL);
    profile_start();
    compute_gradient(model, &data->train, 1, NULL);
    Profile profile = profile_stop();

    model_declare(&alone, model->config, options);
    model_choose_trained(&alone, options);
    Rehearsal rehearsal = {lay_out_model, &alone};
    Plan plan_alone = plan_for_one_rank(&plan, rehearsal);
    fill_with_random_weights(&alone, &plan_alone, options->seed);
    compute_gradient(&alone, &data->train, 1, NULL);
    self_check_gradients(&model->weights.of_model.state, &alone.weights.of_model.state);
    self_check_finish(&profile, &device);
}

static void do_as_asked(Model *model, Options *options, RunData *data) {
    if (options->self_check) {
        self_check(model, options, data);
        return;
    }
    model_declare(model, config_read(options->model), options);
    if (options->show_pack) {
        run_data_show_pack(data, options, model->config.vocabulary);
    } else if (options->export_from) {
        export_checkpoint(model, options);
    } else {
        Device device = device_start(options);
        (options->plan        ? print_plan
         : options->bench     ? bench
         : options->eval_only ? evaluate_only
                              : fine_tune)(model, options, &device, data);
    }
}

int main(int argc, char **argv) {
    static Options options;
    static Model model;
    static RunData data;
    signals_start();
    ranks_start();
    if (options_parse(&options, argc, argv)) {
        watchdog_set_timeout(options.collective_timeout);
        do_as_asked(&model, &options, &data);
        ranks_barrier();  // rank 0 ends the export alone
        watch_on_host("the end of the collectives");
        collectives_finalize();
        watch_on_host(NULL);
    }
    ranks_finish();
    return 0;
}
