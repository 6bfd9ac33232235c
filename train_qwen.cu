// Fine-tunes Qwen3.5, 3.6 and 3.8, and their attention-only relatives: the model and its training loop.
//
// It reads from top to bottom: the parameters, the memory, the blocks, a pass over one pack, a step, the run. The ops
// are those of kernels/kernels.h, and the linker picks their CUDA or their CPU form. So this file is both C11 and
// C++17, and a machine with no GPU tests the very code that eight of them run.
//
// T is a pack's rows, C the channels of the residual stream, F the MLP's hidden units, V the vocabulary.
#include <math.h>

#include "kernels/linear.h"
#include "kernels/scratch.h"
#include "lib/base/signals.h"
#include "lib/hf/config.h"
#include "lib/hf/peft.h"
#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"
#include "lib/report/health.h"
#include "lib/report/profile_table.h"
#include "lib/run/bench.h"
#include "lib/run/outputs.h"
#include "lib/run/plan.h"
#include "lib/run/run.h"
#include "lib/run/run_data.h"
#include "lib/run/self_check.h"

// Fewer rows would be slow, as each chunk rewrites the head's whole gradient.
#define HEAD_CHUNK_ROWS 4096

// ---------------------------------------------------------------------------------------------------------------------
// The model

// What a layer's parameters are for. The first ones are products: the matrices that share an input are stacked into
// one.
// clang-format off
typedef enum {
    BA, PROJECT, OUT, GATE_UP, DOWN, N_PRODUCTS,
    MIXER_NORM = N_PRODUCTS, MLP_NORM, QUERY_NORM, KEY_NORM, CONVOLUTION, A_LOG, DT_BIAS, GATED_NORM, N_ROLES
} Role;
// clang-format on

// What a layer's forward pass leaves for its backward pass. A buffer that the layer does not keep is shared with the
// other layers, and is filled again when its turn comes.
typedef struct {
    floatX *input;          // (T, C) the residual stream before the mixer
    floatX *middle;         // (T, C) and before the MLP
    floatX *projected;      // the mixer's input after its large product: q, k, v and z, or q, gate, k and v
    floatX *prepared;       // what the mixing reads: q, k and v after the convolution, or q and k after RoPE
    Operand mixed;          // the output of the delta rule or of attention
    Operand gate_up;        // (T, 2F), and later its gradient
    Operand gate_up_saved;  // the same buffer, or with --fp8 a copy of half the size
    floatX *ba;             // the delta rule's gates, before
    float *beta, *g;        // and after their activations
    void *delta_saved;
    Operand gated;                       // `mixed` after its norm. It lies in Scratch, and only its maximum is kept
    float *log_sums;                     // of attention's softmax
    floatX *adapter_hidden[N_PRODUCTS];  // see Adapter
} Activations;

typedef struct {
    bool is_attention;
    int unit;
    int first[N_ROLES], count[N_ROLES];  // its parameters in the table
    Keep keep;
    Activations saved;
} Layer;

// Buffers that no layer needs once it has run.
typedef struct {
    Operand normed;      // (T, C) the input of a block's first product
    floatX *branch;      // (T, C) a block's output, not yet added to the stream; backward, the gradient of `normed`
    Operand d_residual;  // (T, C)

    Operand hidden;  // (T, F)
    floatX *gated;   // the delta rule's output after its norm
    Operand d_projected;
    floatX *d_mixed, *d_prepared, *d_ba;
    float *d_b, *d_g, *attention_scratch;
    void *delta_scratch;
    floatX *adapter_d_hidden[N_PRODUCTS];
    LinearScratch linear;

    floatX *final_sum;  // (T, C) the stream after the last layer
    floatX *selected;   // (T, C) its supervised rows, normed
    Operand logits;     // (HEAD_CHUNK_ROWS, V)
} Scratch;

// The pack that is being run, on the device. dataloader.h describes the arrays.
typedef struct {
    PackLayout layout;
    void *layout_memory;
    int *tokens, *rows_by_token, *row_of_target, *head_targets, *target_of_row;
    int head_rows;
} DevicePack;

typedef struct {
    Config config;
    bool fp8;
    ParameterTable table;
    Layer layers[MAX_LAYERS];
    int embedding, final_norm, head;  // in the table; a tied head is the embedding
    Adapters adapters;

    Arena arena;
    Shards shards, adapter_shards;
    Shards *trained;  // one of those two
    Scratch scratch;
    float *rope;
    double *loss_sum;
    Pack host_pack;
    DevicePack pack;
} Model;

// ---------------------------------------------------------------------------------------------------------------------
// Parameters

static void declare_layer(Model *model, int l) {
    const Config *c = &model->config;
    const int C = c->channels, F = c->ffn, head_size = c->attention.head_size;
    const int qkv = delta_qkv_width(c->delta), values = delta_value_width(c->delta), gates = c->delta.value_heads;
    const int queries = attention_key_column(c->attention), keys = c->attention.kv_heads * head_size;
    const bool attention = c->is_attention[l], delta = !attention;
    const struct {
        Role role;
        bool present;
        const char *name;
        int shape[MAX_PARAMETER_DIMS];
    } rows[] = {
        {MIXER_NORM, true, "input_layernorm.weight", {C}},
        {BA, delta, "linear_attn.in_proj_b.weight", {gates, C}},
        {BA, delta, "linear_attn.in_proj_a.weight", {gates, C}},
        {PROJECT, delta, "linear_attn.in_proj_qkv.weight", {qkv, C}},
        {PROJECT, delta, "linear_attn.in_proj_z.weight", {values, C}},
        {CONVOLUTION, delta, "linear_attn.conv1d.weight", {qkv, 1, CONVOLUTION_WIDTH}},
        {A_LOG, delta, "linear_attn.A_log", {gates}},
        {DT_BIAS, delta, "linear_attn.dt_bias", {gates}},
        {GATED_NORM, delta, "linear_attn.norm.weight", {c->delta.head_size}},
        {OUT, delta, "linear_attn.out_proj.weight", {C, values}},
        {PROJECT, attention, "self_attn.q_proj.weight", {queries, C}},
        {PROJECT, attention, "self_attn.k_proj.weight", {keys, C}},
        {PROJECT, attention, "self_attn.v_proj.weight", {keys, C}},
        {QUERY_NORM, attention && c->has_qk_norms, "self_attn.q_norm.weight", {head_size}},
        {KEY_NORM, attention && c->has_qk_norms, "self_attn.k_norm.weight", {head_size}},
        {OUT, attention, "self_attn.o_proj.weight", {C, attention_out_width(c->attention)}},
        {MLP_NORM, true, "post_attention_layernorm.weight", {C}},
        {GATE_UP, true, "mlp.gate_proj.weight", {F, C}},
        {GATE_UP, true, "mlp.up_proj.weight", {F, C}},
        {DOWN, true, "mlp.down_proj.weight", {C, F}},
    };

    char name[32], prefix[32];
    snprintf(name, sizeof name, "layer %d", l);
    snprintf(prefix, sizeof prefix, "layers.%d.", l);
    ParameterTable *table = &model->table;
    Layer *layer = &model->layers[l];
    layer->is_attention = attention;
    layer->unit = table_add_unit(table, name, (c->n_layers - l) % 2);  // the last layer's slot is not the head's
    for (int i = 0; i < COUNT_OF(rows); i++) {
        if (!rows[i].present) continue;
        Role role = rows[i].role;
        int p = table_add_parameter(table, prefix, rows[i].name, rows[i].shape);
        if (layer->count[role]++ == 0) layer->first[role] = p;
        table->parameters[p].is_adaptable = role < N_PRODUCTS;
        // The gates are too sensitive for FP8, and their product is too small to gain from it.
        if (model->fp8 && role < N_PRODUCTS && role != BA) table_use_fp8(table, layer->count[role] > 1);
    }
}

// The embedding and the head are the largest units. They share slot 0, so that slot 1 need only hold a layer.
static void model_declare(Model *model, Config config, bool fp8) {
    if (fp8) config_check_fp8(&config);
    model->config = config;
    model->fp8 = fp8;
    ParameterTable *table = &model->table;
    const int vocabulary_shape[MAX_PARAMETER_DIMS] = {config.vocabulary, config.channels};
    const int norm_shape[MAX_PARAMETER_DIMS] = {config.channels};

    int embedding_unit = table_add_unit(table, "the embedding", 0);
    model->embedding = table_add_parameter(table, "", "embed_tokens.weight", vocabulary_shape);
    for (int l = 0; l < config.n_layers; l++) declare_layer(model, l);
    model->final_norm = table_add_parameter(table, "", "norm.weight", norm_shape);
    if (config.tied) {
        model->head = model->embedding;
        table->parameters[model->embedding].alias = "lm_head.weight";
        table->units[embedding_unit].uses = 2;
    } else {
        table_add_unit(table, "the head", 0);
        model->head = table_add_parameter(table, "", "lm_head.weight", vocabulary_shape);
    }
}

// Either every weight is trained, or the adapters alone.
static void model_choose_trained(Model *model, const Options *options) {
    adapters_declare(&model->adapters, &model->table, options);
    model->trained = model->table.frozen ? &model->adapter_shards : &model->shards;
}

static int unit_of(const Model *model, int parameter) { return model->table.parameters[parameter].unit; }

// A unit while it is gathered. Gradients are NULL in the forward pass, and for what is frozen.
typedef struct {
    UnitWeights weights;
    floatX *gradient;
    floatX *adapters, *adapter_gradient;
} UnitView;

// `count` matrices from `first` on, stacked.
static Linear linear_of(const Model *model, UnitView view, int first, int count) {
    const Parameter *matrix = &model->table.parameters[first];
    Adapter adapter = adapters_join(&model->adapters, first, count, view.adapters, view.adapter_gradient);
    Linear linear = {shard_operand(&model->shards, view.weights, matrix),
                     NULL,
                     adapter,
                     0,
                     (int)matrix->shape[1],
                     &model->scratch.linear};
    if (view.gradient) linear.gradient = view.gradient + matrix->offset;
    for (int i = 0; i < count; i++) linear.out += (int)matrix[i].shape[0];
    return linear;
}

// A small fp32 tensor with its gradient. Norms use all of the struct.
static Norm vector_of(const Model *model, int parameter) {
    const Vectors *vectors = &model->shards.state.vectors;
    size_t offset = model->table.parameters[parameter].offset;
    Norm vector = {vectors->weight + offset, vectors->gradient ? vectors->gradient + offset : NULL,
                   model->config.norm_offset, model->config.norm_eps};
    return vector;
}

// By role. What the layer lacks is zeros.
typedef struct {
    Linear linear[N_PRODUCTS];
    Norm vector[N_ROLES];
} LayerWeights;

static LayerWeights layer_weights(const Model *model, const Layer *layer, UnitView view) {
    LayerWeights w;
    memset(&w, 0, sizeof w);
    for (int role = 0; role < N_PRODUCTS; role++) {
        if (layer->count[role] > 0) w.linear[role] = linear_of(model, view, layer->first[role], layer->count[role]);
        w.linear[role].adapter.hidden = layer->saved.adapter_hidden[role];
        w.linear[role].adapter.d_hidden = model->scratch.adapter_d_hidden[role];
    }
    for (int role = N_PRODUCTS; role < N_ROLES; role++) {
        if (layer->count[role] > 0) w.vector[role] = vector_of(model, layer->first[role]);
    }
    w.vector[GATED_NORM].offset = 0;  // the one norm whose scale is w in every family
    return w;
}

// ---------------------------------------------------------------------------------------------------------------------
// Memory. The planner calls lay_out_model() with a counting arena until it has found how much the layers can keep.

// The input of a large product. If that runs in FP8, the op that fills it has to leave its maximum too.
static Operand take_maximum(const Model *model, Arena *arena, Part part, floatX *data) {
    Operand taken = operand(data);
    if (model->fp8) taken.maximum = arena_take_floats(arena, part, 1);
    return taken;
}

static Operand take_operand(const Model *model, Arena *arena, Part part, size_t elements) {
    return take_maximum(model, arena, part, arena_take_floatx(arena, part, elements));
}

// The buffers that one level keeps beyond the level below it.
static void take_activations(const Model *model, Layer *layer, Arena *arena, const Sizing *sizing, Keep level) {
    const Config *c = &model->config;
    const size_t T = sizing->rows;
    const Part part = level <= layer->keep ? PART_KEPT : PART_SCRATCH;
    Activations *a = &layer->saved;
    if (level == KEEP_MIXER && layer->is_attention) {
        a->projected = arena_take_floatx(arena, part, T * attention_projected_width(c->attention));
        a->mixed = take_operand(model, arena, part, T * attention_out_width(c->attention));
        a->log_sums = arena_take_floats(arena, part, T * c->attention.heads);
    } else if (level == KEEP_MIXER) {
        a->projected = arena_take_floatx(arena, part, T * delta_qkvz_width(c->delta));
        a->ba = arena_take_floatx(arena, part, T * 2 * c->delta.value_heads);
    } else if (level == KEEP_PRODUCTS && model->fp8) {
        a->gate_up_saved = operand((floatX *)arena_take(arena, part, T * 2 * c->ffn));
        a->gate_up_saved.format = FORMAT_E4M3_BLOCKS;
        a->gate_up_saved.scale = arena_take_floats(arena, part, T * 2 * CEIL_DIV(c->ffn, E4M3_BLOCK));
    } else if (level == KEEP_PRODUCTS) {
        a->gate_up = a->gate_up_saved = operand(arena_take_floatx(arena, part, T * 2 * c->ffn));
    } else if (layer->is_attention) {
        a->prepared = arena_take_floatx(arena, part, T * attention_qk_width(c->attention));
    } else {
        a->prepared = arena_take_floatx(arena, part, T * delta_qkv_width(c->delta));
        a->mixed = operand(arena_take_floatx(arena, part, T * delta_value_width(c->delta)));
        a->beta = arena_take_floats(arena, part, T * c->delta.value_heads);
        a->g = arena_take_floats(arena, part, T * c->delta.value_heads);
        a->delta_saved = arena_take(arena, part, delta_rule_saved_bytes(c->delta, sizing->tiles));
    }
}

// Scratch that either the MLP or the mixer uses, and then what their products use.
static void take_layer_scratch(Model *model, Arena *arena, const Sizing *sizing, Operand *gate_up) {
    const Config *c = &model->config;
    const size_t T = sizing->rows, gates = T * c->delta.value_heads;
    const size_t projected = MAX(delta_qkvz_width(c->delta), attention_projected_width(c->attention));
    const size_t prepared = MAX(delta_qkv_width(c->delta), attention_qk_width(c->attention));
    const size_t mixed = MAX(delta_value_width(c->delta), attention_out_width(c->attention));
    Scratch *s = &model->scratch;

    size_t mlp_or_mixer = arena_mark(arena, PART_SCRATCH);
    s->hidden = take_operand(model, arena, PART_SCRATCH, T * c->ffn);
    if (model->fp8) *gate_up = take_operand(model, arena, PART_SCRATCH, T * 2 * c->ffn);
    size_t end_of_mlp = arena_mark(arena, PART_SCRATCH);
    arena_move_to(arena, PART_SCRATCH, mlp_or_mixer);
    s->gated = arena_take_floatx(arena, PART_SCRATCH, T * delta_value_width(c->delta));
    s->d_projected = take_operand(model, arena, PART_SCRATCH, T * projected);
    s->d_prepared = arena_take_floatx(arena, PART_SCRATCH, T * prepared);
    s->d_mixed = arena_take_floatx(arena, PART_SCRATCH, T * mixed);
    s->d_ba = arena_take_floatx(arena, PART_SCRATCH, 2 * gates);
    s->d_b = arena_take_floats(arena, PART_SCRATCH, gates);
    s->d_g = arena_take_floats(arena, PART_SCRATCH, gates);
    s->attention_scratch = arena_take_floats(arena, PART_SCRATCH, T * c->attention.heads);
    s->delta_scratch = arena_take(arena, PART_SCRATCH, delta_rule_scratch_bytes(c->delta, sizing->tiles));
    arena_move_to(arena, PART_SCRATCH, MAX(end_of_mlp, arena_mark(arena, PART_SCRATCH)));

    // Every product has C on one side.
    const size_t widest_in = MAX(MAX((size_t)c->ffn, mixed), (size_t)c->channels);
    const size_t widest = MAX(MAX(2 * (size_t)c->ffn, projected), widest_in);
    const size_t adapter_width = (size_t)MAX_ADAPTER_BLOCKS * model->adapters.rank;
    for (int role = 0; role < N_PRODUCTS; role++) {
        s->adapter_d_hidden[role] = arena_take_floatx(arena, PART_SCRATCH, T * adapter_width);
    }
    s->linear.block_diagonal = arena_take_floatx(arena, PART_SCRATCH, widest * adapter_width);
    if (!model->fp8) return;
    const bool frozen = model->table.frozen;  // if not, the gradient of gate and up is cast where it lies
    const size_t widest_cast = frozen ? widest : MAX(projected, widest_in);
    s->linear.by_rows = (uint8_t *)arena_take(arena, PART_SCRATCH, T * widest_cast);
    s->linear.by_columns = (uint8_t *)arena_take(arena, PART_SCRATCH, frozen ? 0 : T * widest_cast);
    s->linear.other_by_columns = (uint8_t *)arena_take(arena, PART_SCRATCH, MAX(widest * c->channels, T * widest_in));
    s->linear.scales = (Scale *)arena_take(arena, PART_SCRATCH, 3 * sizeof(Scale));
}

static void lay_out_model(void *context, Arena *arena, const Sizing *sizing) {
    Model *model = (Model *)context;
    const Config *c = &model->config;
    const size_t T = sizing->rows, stream = T * c->channels;
    const bool accumulates = sizing->batch > topology_ranks(&sizing->topology);
    shard_lay_out(&model->shards, arena, &model->table, sizing->topology, accumulates);
    shard_lay_out(&model->adapter_shards, arena, &model->adapters.table, sizing->topology, accumulates);

    DevicePack *pack = &model->pack;
    int **indices[] = {&pack->tokens, &pack->rows_by_token, &pack->row_of_target, &pack->head_targets,
                       &pack->target_of_row};
    for (int i = 0; i < COUNT_OF(indices); i++) *indices[i] = arena_take_ints(arena, PART_SMALL, T);
    pack->layout_memory = arena_take(arena, PART_SMALL, pack_layout_bytes(sizing->rows, sizing->tiles));
    model->rope = arena_take_floats(arena, PART_SMALL, T * c->attention.rotary_size);
    model->loss_sum = (double *)arena_take(arena, PART_SMALL, sizeof(double));
    backend_set_workspace(arena_take(arena, PART_SMALL, WORKSPACE_BYTES));

    Scratch *s = &model->scratch;
    s->normed = take_operand(model, arena, PART_SCRATCH, stream);
    s->branch = arena_take_floatx(arena, PART_SCRATCH, stream);
    s->d_residual = take_operand(model, arena, PART_SCRATCH, stream);
    floatX *shared_middle = arena_take_floatx(arena, PART_SCRATCH, stream);

    // The head runs while no layer does, so the two use the same memory from here on.
    size_t head_or_layer = arena_mark(arena, PART_SCRATCH);
    s->final_sum = arena_take_floatx(arena, PART_SCRATCH, stream);
    s->selected = arena_take_floatx(arena, PART_SCRATCH, stream);
    s->logits = operand(arena_take_floatx(arena, PART_SCRATCH, MIN(T, HEAD_CHUNK_ROWS) * c->vocabulary));
    arena_move_to(arena, PART_SCRATCH, head_or_layer);
    Operand shared_gate_up = operand(NULL);
    take_layer_scratch(model, arena, sizing, &shared_gate_up);

    // Each layer has memory of its own for what it keeps, and takes the rest from where all the others do.
    size_t shared = arena_mark(arena, PART_SCRATCH);
    for (int l = 0; l < c->n_layers; l++) {
        Layer *layer = &model->layers[l];
        Activations *a = &layer->saved;
        layer->keep = layer_keeps(sizing, l);
        if (!shard_lend_gradient(&model->shards, layer->unit, stream, &a->input)) {
            a->input = arena_take_floatx(arena, PART_KEPT, stream);
        }
        a->middle = layer->keep >= KEEP_MIXER ? arena_take_floatx(arena, PART_KEPT, stream) : shared_middle;
        a->gate_up = shared_gate_up;
        a->gated = take_maximum(model, arena, PART_KEPT, s->gated);
        arena_move_to(arena, PART_SCRATCH, shared);
        for (int level = KEEP_MIXER; level <= KEEP_ALL; level++)
            take_activations(model, layer, arena, sizing, (Keep)level);
        for (int role = 0; role < N_PRODUCTS; role++) {
            int width = adapters_joined_width(&model->adapters, layer->first[role], layer->count[role]);
            a->adapter_hidden[role] = arena_take_floatx(arena, PART_KEPT, T * width);
        }
    }
}

static void model_allocate(Model *model, const Plan *plan) {
    model->arena = plan_allocate(plan, model->table.frozen);
    lay_out_model(model, &model->arena, &plan->sizing);
    shard_start(&model->shards);
    shard_start(&model->adapter_shards);
    model->host_pack = pack_create(plan->sizing.rows);

    float *rope = config_rope_table(&model->config, plan->sizing.rows);
    device_upload(model->rope, rope, (size_t)plan->sizing.rows * model->config.attention.rotary_size * sizeof *rope);
    free(rope);
}

// ---------------------------------------------------------------------------------------------------------------------
// Units come and go. Each one's weights arrive while the unit before it computes, and its gradient leaves during the
// next. A layer's adapters travel with it.

static void prefetch_unit(Model *model, int unit) {
    shard_prefetch(&model->shards, unit);
    if (model->adapters.unit[unit] >= 0) shard_prefetch(&model->adapter_shards, model->adapters.unit[unit]);
}

static UnitView begin_unit(Model *model, int unit, bool backward) {
    UnitView view = {shard_acquire(&model->shards, unit), NULL, NULL, NULL};
    if (backward && !model->table.frozen) view.gradient = shard_gradient(&model->shards, unit);
    int adapters = model->adapters.unit[unit];
    if (adapters >= 0) view.adapters = shard_acquire(&model->adapter_shards, adapters).plain;
    if (adapters >= 0 && backward) view.adapter_gradient = shard_gradient(&model->adapter_shards, adapters);
    return view;
}

static void end_unit(Model *model, int unit, bool backward) {
    shard_release(&model->shards, unit);
    if (backward && !model->table.frozen) shard_reduce(&model->shards, unit);
    int adapters = model->adapters.unit[unit];
    if (adapters >= 0) shard_release(&model->adapter_shards, adapters);
    if (adapters >= 0 && backward) shard_reduce(&model->adapter_shards, adapters);
}

// ---------------------------------------------------------------------------------------------------------------------
// Blocks. Forward, each reads s->normed and leaves its output in s->branch. Backward, each reads s->d_residual and adds
// its input's gradient to it.
//
// The input of a product is seldom kept. The backward op before it writes it again in passing, so each weight gradient
// is taken just after that op. Where such an op can also cast to FP8, the product says in which form it wants it.

typedef struct {
    Model *model;
    const Config *config;
    const Linear *linear;  // by role
    const Norm *vector;
    const Activations *a;
    const Scratch *s;
    const PackLayout *pack;
    int T;
    int next_unit;  // to prefetch just ahead of a long product, which leaves the memory's bandwidth to the transfer
} Block;

// sum = x + s->branch, and s->normed is its norm. Without a `sum`, x alone is normed.
static void add_and_norm(const Block *b, floatX *sum, const floatX *x, Role norm) {
    add_norm_forward(&b->s->normed, sum, x, sum ? b->s->branch : NULL, &b->vector[norm], b->T, b->config->channels);
}

static void add_and_norm_backward(const Block *b, const floatX *sum, Role norm, bool normed_is_there) {
    const Scratch *s = b->s;
    add_norm_backward(&s->d_residual, normed_is_there ? NULL : &s->normed, s->branch, sum, &b->vector[norm], b->T,
                      b->config->channels, true);
}

// SwiGLU feed-forward.
static void mlp_forward(const Block *b) {
    const Activations *a = b->a;
    const Scratch *s = b->s;
    linear_forward(a->gate_up.data, &s->normed, &b->linear[GATE_UP], b->T);                // (T, C) -> (T, 2F)
    swiglu_forward(&s->hidden, &a->gate_up_saved, a->gate_up.data, b->T, b->config->ffn);  // (T, F)
    linear_forward(s->branch, &s->hidden, &b->linear[DOWN], b->T);                         // (T, C)
}

// If `recompute`, s->normed holds the block's input.
static void mlp_backward(const Block *b, bool recompute) {
    const Activations *a = b->a;
    const Scratch *s = b->s;
    if (recompute) {
        linear_forward(a->gate_up.data, &s->normed, &b->linear[GATE_UP], b->T);
        swiglu_forward(NULL, &a->gate_up_saved, a->gate_up.data, b->T, b->config->ffn);
    }
    Operand d_gate_up = linear_gradient_to_write(&b->linear[GATE_UP], &a->gate_up, b->T);
    Operand hidden = linear_input_to_write(&b->linear[DOWN], &s->hidden);
    linear_backward_input(s->hidden.data, &s->d_residual, &b->linear[DOWN], b->T, false);
    swiglu_backward(&d_gate_up, &hidden, s->hidden.data, &a->gate_up_saved, b->T, b->config->ffn);
    prefetch_unit(b->model, b->next_unit);  // until about now the link was busy with the gradient of the layer above
    linear_backward_weight(&b->linear[DOWN], &s->d_residual, &hidden, b->T, false);
    linear_backward_input(s->branch, &d_gate_up, &b->linear[GATE_UP], b->T, false);
    add_and_norm_backward(b, a->middle, MLP_NORM, recompute);
    linear_backward_weight(&b->linear[GATE_UP], &d_gate_up, &s->normed, b->T, false);
}

static DeltaGates gates_of(const Block *b) {
    const Norm *a_log = &b->vector[A_LOG], *dt_bias = &b->vector[DT_BIAS];
    DeltaGates gates = {b->a->ba,  a_log->weight, dt_bias->weight, b->a->beta,      b->a->g,
                        b->s->d_b, b->s->d_g,     b->s->d_ba,      a_log->gradient, dt_bias->gradient};
    return gates;
}

// Gated DeltaNet: a short convolution, then a recurrent state for each head that learns to map keys to values.
static void delta_mix(const Block *b, bool for_backward) {
    const Activations *a = b->a;
    DeltaShape shape = b->config->delta;
    DeltaGates gates = gates_of(b);
    convolution_and_gates_forward(a->prepared, &gates, a->projected, b->vector[CONVOLUTION].weight, shape, b->pack);
    delta_rule_forward(a->mixed.data, for_backward ? a->delta_saved : NULL, b->s->delta_scratch, a->prepared, a->beta,
                       a->g, shape, b->pack);
}

static void delta_forward(const Block *b, bool for_backward) {
    const Activations *a = b->a;
    const Scratch *s = b->s;
    linear_forward(a->projected, &s->normed, &b->linear[PROJECT], b->T);
    linear_forward(a->ba, &s->normed, &b->linear[BA], b->T);
    delta_mix(b, for_backward);
    gated_norm_forward(&a->gated, a->mixed.data, a->projected, &b->vector[GATED_NORM], b->config->delta, b->T);
    linear_forward(s->branch, &a->gated, &b->linear[OUT], b->T);
}

static void delta_backward(const Block *b, bool recompute) {
    const Activations *a = b->a;
    const Scratch *s = b->s;
    const Norm *convolution = &b->vector[CONVOLUTION];
    DeltaShape shape = b->config->delta;
    DeltaGates gates = gates_of(b);
    Operand d_ba = operand(s->d_ba), gated = linear_input_to_write(&b->linear[OUT], &a->gated);
    if (recompute) delta_mix(b, true);
    linear_backward_input(s->d_mixed, &s->d_residual, &b->linear[OUT], b->T, false);
    gated_norm_backward(s->d_mixed, &s->d_projected, &gated, s->d_mixed, a->mixed.data, a->projected,
                        &b->vector[GATED_NORM], shape, b->T);
    linear_backward_weight(&b->linear[OUT], &s->d_residual, &gated, b->T, false);
    delta_rule_backward(s->d_prepared, s->d_b, s->d_g, s->delta_scratch, s->d_mixed, a->delta_saved, a->prepared,
                        a->beta, a->g, shape, b->pack);
    convolution_and_gates_backward(&s->d_projected, convolution->gradient, &gates, s->d_prepared, a->projected,
                                   convolution->weight, shape, b->pack);
    linear_backward_input(s->branch, &d_ba, &b->linear[BA], b->T, false);
    linear_backward_input(s->branch, &s->d_projected, &b->linear[PROJECT], b->T, true);
    add_and_norm_backward(b, a->input, MIXER_NORM, false);
    linear_backward_weight(&b->linear[BA], &d_ba, &s->normed, b->T, false);
    linear_backward_weight(&b->linear[PROJECT], &s->d_projected, &s->normed, b->T, false);
}

// Softmax attention. The relatives lack the gate, and perhaps the norms of q and k.
static void prepare_queries_and_keys(const Block *b) {
    qk_norm_rope_forward(b->a->prepared, b->a->projected, &b->vector[QUERY_NORM], &b->vector[KEY_NORM], b->model->rope,
                         b->config->attention, b->pack);
}

static void self_attention_forward(const Block *b) {
    const Activations *a = b->a;
    linear_forward(a->projected, &b->s->normed, &b->linear[PROJECT], b->T);
    prepare_queries_and_keys(b);
    attention_forward(&a->mixed, a->log_sums, a->prepared, a->projected, b->config->attention, b->pack);
    linear_forward(b->s->branch, &a->mixed, &b->linear[OUT], b->T);
}

static void self_attention_backward(const Block *b, bool recompute) {
    const Activations *a = b->a;
    const Scratch *s = b->s;
    AttentionShape shape = b->config->attention;
    linear_backward_input(s->d_mixed, &s->d_residual, &b->linear[OUT], b->T, false);
    linear_backward_weight(&b->linear[OUT], &s->d_residual, &a->mixed, b->T, false);
    if (recompute) prepare_queries_and_keys(b);
    attention_backward(s->d_prepared, &s->d_projected, s->d_mixed, s->attention_scratch, a->mixed.data, a->log_sums,
                       a->prepared, a->projected, shape, b->pack);
    qk_norm_rope_backward(&s->d_projected, s->d_prepared, a->projected, &b->vector[QUERY_NORM], &b->vector[KEY_NORM],
                          b->model->rope, shape, b->pack);
    linear_backward_input(s->branch, &s->d_projected, &b->linear[PROJECT], b->T, false);
    add_and_norm_backward(b, a->input, MIXER_NORM, false);
    linear_backward_weight(&b->linear[PROJECT], &s->d_projected, &s->normed, b->T, false);
}

// A layer: x += mixer(norm(x)); x += mlp(norm(x)). Each addition is made by the norm that follows it.
static void mixer_forward(const Block *b, const Layer *layer, bool for_backward) {
    if (layer->is_attention) {
        self_attention_forward(b);
    } else {
        delta_forward(b, for_backward);
    }
    add_and_norm(b, b->a->middle, b->a->input, MLP_NORM);
}

// `below` is the layer before, whose MLP's output is still in s->branch; NULL if the input is there already.
static void layer_forward(const Block *b, const Layer *layer, const Layer *below, bool training) {
    add_and_norm(b, below ? b->a->input : NULL, below ? below->saved.middle : b->a->input, MIXER_NORM);
    prefetch_unit(b->model, b->next_unit);
    mixer_forward(b, layer, training && layer->keep == KEEP_ALL);
    mlp_forward(b);
}

static void layer_backward(const Block *b, const Layer *layer) {
    if (layer->keep == KEEP_INPUT) {
        add_and_norm(b, NULL, b->a->input, MIXER_NORM);
        mixer_forward(b, layer, true);
    } else if (layer->keep == KEEP_MIXER) {
        add_and_norm(b, NULL, b->a->middle, MLP_NORM);
    }
    mlp_backward(b, layer->keep < KEEP_PRODUCTS);
    bool recompute_mixing = layer->keep == KEEP_MIXER || layer->keep == KEEP_PRODUCTS;
    if (layer->is_attention) {
        self_attention_backward(b, recompute_mixing);
    } else {
        delta_backward(b, recompute_mixing);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// One pack

static void upload_pack(Model *model) {
    const Pack *host = &model->host_pack;
    DevicePack *pack = &model->pack;
    pack->layout = pack_layout_upload(pack->layout_memory, host->lengths, host->n_examples);
    pack->head_rows = host->head_rows;
    device_upload(pack->tokens, host->tokens, host->rows * sizeof(int));
    device_upload(pack->rows_by_token, host->rows_by_token, host->rows * sizeof(int));
    device_upload(pack->target_of_row, host->target_of_row, host->rows * sizeof(int));
    device_upload(pack->row_of_target, host->row_of_target, host->head_rows * sizeof(int));
    device_upload(pack->head_targets, host->head_targets, host->head_rows * sizeof(int));
}

static Block block_of(Model *model, const Layer *layer, const LayerWeights *w, int next_unit) {
    const PackLayout *pack = &model->pack.layout;
    Block block = {model,           &model->config, w->linear,  w->vector, &layer->saved,
                   &model->scratch, pack,           pack->rows, next_unit};
    return block;
}

static void layers_forward(Model *model, bool training) {
    const int n_layers = model->config.n_layers, embedding = unit_of(model, model->embedding);
    UnitView view = begin_unit(model, embedding, false);
    prefetch_unit(model, model->layers[0].unit);
    select_rows(model->layers[0].saved.input, view.weights.plain, model->pack.tokens, model->pack.layout.rows,
                model->config.channels);
    end_unit(model, embedding, false);

    for (int l = 0; l < n_layers; l++) {
        const Layer *layer = &model->layers[l];
        LayerWeights w = layer_weights(model, layer, begin_unit(model, layer->unit, false));
        Block b = block_of(model, layer, &w, l + 1 < n_layers ? layer[1].unit : unit_of(model, model->head));
        layer_forward(&b, layer, l > 0 ? layer - 1 : NULL, training);
        end_unit(model, layer->unit, false);
    }
}

// Adds the pack's losses to model->loss_sum. The logits exist only for supervised rows, a chunk at a time, so in
// training the head's backward pass happens right here, and leaves s->d_residual.
static void head_and_loss(Model *model, bool training, float gradient_scale) {
    const Scratch *s = &model->scratch;
    const DevicePack *pack = &model->pack;
    const Layer *last = &model->layers[model->config.n_layers - 1];
    const int T = pack->layout.rows, C = model->config.channels, unit = unit_of(model, model->head);
    Norm norm = vector_of(model, model->final_norm);
    add_norm_forward(&s->normed, s->final_sum, last->saved.middle, s->branch, &norm, T, C);
    select_rows(s->selected, s->normed.data, pack->row_of_target, pack->head_rows, C);
    floatX *d_selected = s->normed.data;

    Linear head = linear_of(model, begin_unit(model, unit, training), model->head, 1);
    for (int first = 0; first < pack->head_rows; first += HEAD_CHUNK_ROWS) {
        int rows = MIN(HEAD_CHUNK_ROWS, pack->head_rows - first);
        Operand chunk = operand(s->selected + (size_t)first * C);
        linear_forward(s->logits.data, &chunk, &head, rows);  // (rows, C) -> (rows, V)
        cross_entropy(model->loss_sum, &s->logits, pack->head_targets + first, rows, head.out, gradient_scale,
                      training);
        if (!training) continue;
        linear_backward_input(d_selected + (size_t)first * C, &s->logits, &head, rows, false);
        linear_backward_weight(&head, &s->logits, &chunk, rows, first > 0);
    }
    if (training) {
        select_rows(s->branch, d_selected, pack->target_of_row, T, C);
        add_norm_backward(&s->d_residual, NULL, s->branch, s->final_sum, &norm, T, C, false);
    }
    end_unit(model, unit, training);
}

// The last layer's weights are still in their slot from the forward pass.
static void layers_backward(Model *model) {
    for (int l = model->config.n_layers - 1; l >= 0; l--) {
        const Layer *layer = &model->layers[l];
        LayerWeights w = layer_weights(model, layer, begin_unit(model, layer->unit, true));
        Block b = block_of(model, layer, &w, l > 0 ? layer[-1].unit : layer->unit);  // the embedding needs no weights
        layer_backward(&b, layer);
        end_unit(model, layer->unit, true);
    }
    if (model->table.frozen) return;

    const Config *c = &model->config;
    const DevicePack *pack = &model->pack;
    const int embedding = unit_of(model, model->embedding);
    floatX *d_table = shard_gradient(&model->shards, embedding);
    embedding_backward(d_table, model->scratch.d_residual.data, pack->tokens, pack->rows_by_token, pack->layout.rows,
                       c->vocabulary, c->channels);
    if (c->pad_token >= 0) {
        device_zero(d_table + (size_t)c->pad_token * c->channels, c->channels * sizeof(floatX), STREAM_COMPUTE);
    }
    shard_reduce(&model->shards, embedding);
}

// What the maths needs for the loaded pack, without padding, recomputation or adapters: the numerator of MFU.
static double pack_flops(const Model *model) {
    const Config *c = &model->config;
    const Pack *pack = &model->host_pack;
    double with_weights = (double)pack->n_supervised * c->vocabulary * c->channels, mixing = 0;
    for (int l = 0; l < c->n_layers; l++) {
        with_weights += (double)pack->n_tokens * (double)model->table.units[model->layers[l].unit].elements;
        mixing += c->is_attention[l] ? 2.0 * model->pack.layout.causal_pairs * attention_out_width(c->attention)
                                     : 3.0 * pack->n_tokens * delta_value_width(c->delta) * c->delta.head_size;
    }
    return 2 * ((model->table.frozen ? 2 : 3) * with_weights + 3 * mixing);  // a multiply and an add, each direction
}

// ---------------------------------------------------------------------------------------------------------------------
// One step

// The gradient of the step's mean loss. Its supervised tokens are counted first, so every pack's gradient has its final
// scale at once, and neither the rank count nor the accumulation can change it. `step` counts from 0.
static StepReport compute_gradient(Model *model, DataLoader *loader, int step, int64_t *own_tokens) {
    const Topology *topology = &model->shards.state.topology;
    StepData data = dataloader_step(loader, step);
    int ranks = topology_ranks(topology), rounds = CEIL_DIV(data.n_packs, ranks);
    double supervised = (double)MAX(data.supervised, 1), sums[2] = {0, 0};  // of losses and of flops

    watch_activity("step %d", step + 1);
    shard_begin_step(model->trained, loader->options.seed, step, rounds);
    device_zero(model->loss_sum, sizeof(double), STREAM_COMPUTE);
    for (int round = 0; round < rounds; round++) {
        dataloader_fill(&model->host_pack, loader, step, round * ranks + topology_rank(topology));  // perhaps empty
        upload_pack(model);
        layers_forward(model, true);
        head_and_loss(model, true, (float)(1 / supervised));
        layers_backward(model);
        sums[1] += pack_flops(model);
        if (own_tokens) *own_tokens += model->host_pack.n_tokens;
    }
    double norm = shard_finish_step(model->trained);
    device_download(&sums[0], model->loss_sum, sizeof(double));
    shard_sum(model->trained, sums, COUNT_OF(sums));

    StepReport report;
    memset(&report, 0, sizeof report);
    report.step = step + 1, report.n_steps = loader->n_steps, report.epoch = data.epoch + 1;
    report.tokens = data.tokens, report.supervised_tokens = data.supervised;
    report.loss = sums[0] / supervised, report.gradient_norm = norm, report.flops = sums[1];
    return report;
}

static void forward_only(Model *model) {
    upload_pack(model);
    layers_forward(model, false);
    head_and_loss(model, false, 0);
}

// The mean loss over every supervised token. The loader's steps have one pack a rank.
static double evaluate(Model *model, DataLoader *loader) {
    watch_activity("validation");
    progress_begin("evaluating", loader->n_steps);
    double supervised = 0, loss = 0;
    device_zero(model->loss_sum, sizeof(double), STREAM_COMPUTE);
    for (int step = 0; step < loader->n_steps; step++) {
        supervised += (double)dataloader_step(loader, step).supervised;
        dataloader_fill(&model->host_pack, loader, step, this_rank());
        forward_only(model);
        progress_add(1);
    }
    device_download(&loss, model->loss_sum, sizeof loss);
    shard_sum(model->trained, &loss, 1);
    progress_end();
    return loss / supervised;
}

// Greedy answers to the sampler's prompts, a token a pass.
static void sample(Model *model, Sampler *sampler) {
    sampler_begin(sampler);
    while (sampler_next_pack(sampler, &model->host_pack)) {
        forward_only(model);
        sampler_take_logits(sampler, model->scratch.logits.data, model->config.vocabulary);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The run

static Plan plan_model(Model *model, const Options *options, const Device *device, const RunData *data) {
    const Config *c = &model->config;
    say("model: %s, %d layers of %d channels, %s parameters", c->model_type, c->n_layers, c->channels,
        with_commas(model->table.total_elements).text);
    if (!options->plan) config_check_kernels(c);
    model_choose_trained(model, options);
    Sizing needs;
    memset(&needs, 0, sizeof needs);
    needs.rows = data->max_rows, needs.tiles = data->max_tiles;
    needs.batch = options->batch, needs.n_layers = c->n_layers;
    Rehearsal rehearsal = {lay_out_model, model};
    Plan plan = plan_memory(options, device, needs, rehearsal);
    plan_print(&plan, options->plan);
    return plan;
}

static void train_step(Model *model, Run *run, const Outputs *outputs, DataLoader *loader, bool is_first) {
    const Options *options = run->options;
    double start = seconds_now();
    StepReport report = compute_gradient(model, loader, run->progress.step, NULL);
    if (is_first && options->dump_grads) outputs_dump_gradients(outputs, state_as_source(&model->trained->state));
    report.lr = learning_rate(&options->optimizer, report.step, report.n_steps);
    if (run_accepts_step(run, &report)) {
        optimizer_update(model->trained, &options->optimizer, report.lr, report.gradient_norm, run->progress.updates);
    }
    report.seconds = seconds_now() - start;  // a GPU is still updating: that counts towards the next step
    metrics_step(&run->metrics, &report);
}

static void fine_tune(Model *model, Options *options, const Device *device, RunData *data) {
    // Everything is checked before anything is loaded or written.
    run_data_open(data, options, model->config.vocabulary);
    ModelFiles source = model_files_open(options->model, &model->table);
    PeftFiles peft = peft_open(options, &model->table);
    Run run = run_open(options, &source, data->train_set.fingerprint);
    run_data_lay_out(data, options, options->steps);
    run_data_print(data);
    const int first_step = run.progress.step, n_steps = data->train.n_steps;
    Plan plan = plan_model(model, options, device, data);
    State *state = &model->trained->state;
    Outputs outputs = {options, &source, &model->adapters};
    run_check(&run, n_steps, state->table, outputs_bytes(&outputs));

    model_allocate(model, &plan);
    Source start = model_files_as_source(&source);
    if (model->table.frozen) {
        state_load(&model->shards.state, ARRAY_WEIGHT, start);
        start = options->lora_from ? peft_as_source(&peft) : adapters_fresh(&model->adapters);
    }
    run_start(&run, state, start, device->peak_flops * rank_count() / device->sharers);
    health_start(device->bus_id);

    for (int step = first_step;; step++) {
        bool validates = step == n_steps || (step > 0 && options->eval_every > 0 && step % options->eval_every == 0);
        if (validates && data->validation.n_steps > 0) {
            metrics_validation(&run.metrics, step, evaluate(model, &data->validation));
        }
        if (sampler_is_due(&data->sampler, step, n_steps)) {
            sample(model, &data->sampler);
            sampler_report(&data->sampler, &run.metrics, step);
        }
        if (step == n_steps) break;
        bool profiled = options->profile && step == MIN(first_step + 1, n_steps - 1);  // the first one warms up
        if (profiled) profile_start();
        train_step(model, &run, &outputs, &data->train, step == first_step);
        if (profiled) profile_print(profile_stop(), device, &model->arena);
        if (!run_goes_on(&run, state)) return;
    }
    outputs_write(&outputs, state_as_source(state));
}

// ---------------------------------------------------------------------------------------------------------------------
// Instead of training: --export-from, --plan, --bench and --self-check

static void export_checkpoint(Model *model, Options *options) {
    ModelFiles source = model_files_open(options->model, &model->table);
    Checkpoint checkpoint = open_checkpoint_to_export(options, &source);
    model_choose_trained(model, options);
    Outputs outputs = {options, &source, &model->adapters};
    outputs_write(&outputs, checkpoint_as_source(&checkpoint));
}

static void print_plan(Model *model, Options *options, const Device *device, RunData *data) {
    peft_open(options, &model->table);
    bool has_data = option_given(options, "data") || dataset_exists(options->data, "train");
    if (has_data) {
        run_data_open(data, options, model->config.vocabulary);
        run_data_lay_out(data, options, options->steps);
        run_data_print(data);
    } else {
        run_data_make_up(data, options, model->config.vocabulary, 8);
    }
    Plan plan = plan_model(model, options, device, data);
    plan_print_json(&plan, has_data ? data->train.packs_per_epoch : 0, data->train.fill);
}

static void fill_with_random_weights(Model *model, const Plan *plan, uint32_t seed) {
    model_allocate(model, plan);
    state_fill_random(&model->shards.state, seed);
    state_fill_random(&model->adapter_shards.state, seed);
}

static double bench_step(Model *model, const Options *options, RunData *data, int step, int64_t *own_tokens) {
    StepReport report = compute_gradient(model, &data->train, step, own_tokens);
    if (!isfinite(report.loss + report.gradient_norm)) fail_run("the benchmark's loss or gradient is not finite.");
    optimizer_update(model->trained, &options->optimizer, options->optimizer.lr, report.gradient_norm, step + 1);
    return report.flops;
}

static void bench(Model *model, Options *options, const Device *device, RunData *data) {
    const int warmup = 2, timed = options->steps > 0 ? options->steps : 5;
    peft_open(options, &model->table);
    run_data_make_up(data, options, model->config.vocabulary, warmup + timed + 1);
    Plan plan = plan_model(model, options, device, data);
    fill_with_random_weights(model, &plan, options->seed);
    for (int step = 0; step < warmup; step++) bench_step(model, options, data, step, NULL);

    device_synchronize();
    BenchResult result = {timed, 0, 0, -seconds_now(), -launches_so_far(), -shard_link_bytes()};
    for (int step = warmup; step < warmup + timed; step++) {
        result.flops += bench_step(model, options, data, step, &result.tokens);
    }
    device_synchronize();
    result.seconds += seconds_now();
    result.launches += launches_so_far();
    result.link_bytes += shard_link_bytes();

    if (options->profile) {
        profile_start();
        bench_step(model, options, data, warmup + timed, NULL);
        profile_print(profile_stop(), device, &model->arena);
    }
    bench_print(&result, &plan, device);
}

// All ranks take a step together. Then each takes the same step alone, and the gradients must agree.
static void self_check(Model *model, Options *options, RunData *data) {
    static Model alone;
    Device device = device_start(options);
    model_declare(model, self_check_config(options, &device), options->fp8);
    run_data_make_up(data, options, model->config.vocabulary, 2);
    Plan plan = plan_model(model, options, &device, data);
    fill_with_random_weights(model, &plan, options->seed);
    self_check_collectives(&model->arena);
    compute_gradient(model, &data->train, 0, NULL);
    profile_start();
    compute_gradient(model, &data->train, 1, NULL);
    Profile profile = profile_stop();

    model_declare(&alone, model->config, options->fp8);
    model_choose_trained(&alone, options);
    Rehearsal rehearsal = {lay_out_model, &alone};
    Plan plan_alone = plan_for_one_rank(&plan, rehearsal);
    fill_with_random_weights(&alone, &plan_alone, options->seed);
    compute_gradient(&alone, &data->train, 1, NULL);
    self_check_gradients(&model->shards.state, &alone.shards.state);
    self_check_print_waits(&profile, &device);
}

static void do_as_asked(Model *model, Options *options, RunData *data) {
    if (options->self_check) {
        self_check(model, options, data);
        return;
    }
    model_declare(model, config_read(options->model), options->fp8);
    if (options->show_pack) {
        run_data_show_pack(data, options, model->config.vocabulary);
    } else if (options->export_from) {
        export_checkpoint(model, options);
    } else {
        Device device = device_start(options);
        (options->plan ? print_plan : options->bench ? bench : fine_tune)(model, options, &device, data);
    }
}

int main(int argc, char **argv) {
    static Options options;
    static Model model;
    static RunData data;
    signals_start();
    ranks_start();
    if (options_parse(&options, argc, argv)) {
        watchdog_start(options.collective_timeout, this_rank(), rank_count());
        do_as_asked(&model, &options, &data);
        ranks_barrier();  // rank 0 ends the export alone
        watch_on_host("the end of the collectives");
        collectives_finalize();
        watch_on_host(NULL);
    }
    ranks_finish();
    return 0;
}
