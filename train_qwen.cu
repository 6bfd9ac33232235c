// Fine-tunes Qwen3.5, 3.6 and 3.8, and their attention-only relatives: the model and its training loop.
//
// It reads from top to bottom: the parameters, the memory, the blocks, a pass over one pack, a step, the run. The ops
// are those of kernels/kernels.h, and the linker picks their CUDA or their CPU form. So this file is both C11 and
// C++17, and a machine with no GPU tests the very code that eight of them run.
//
// T is a pack's rows, C the channels of the residual stream, F the MLP's hidden units, V the vocabulary.
#include <math.h>
#include <unistd.h>

#include "dataloader.h"
#include "kernels/linear.h"
#include "kernels/scratch.h"
#include "lib/bench.h"
#include "lib/config.h"
#include "lib/export.h"
#include "lib/plan.h"
#include "lib/profile_table.h"
#include "lib/ranks.h"
#include "lib/run.h"
#include "lib/self_check.h"
#include "lib/signals.h"
#include "lib/watchdog.h"
#include "tokenizer.h"

// Fewer rows would be slow, as each chunk rewrites the head's whole gradient.
#define HEAD_CHUNK_ROWS 4096

// ---------------------------------------------------------------------------------------------------------------------
// The model

// A layer's parameters. Matrices that read the same input follow one another, so that one product serves them all.
// clang-format off
typedef enum {
    MIXER_NORM,
    DELTA_QKV, DELTA_Z, DELTA_B, DELTA_A, DELTA_CONVOLUTION, DELTA_A_LOG, DELTA_DT_BIAS, DELTA_NORM, DELTA_OUT,
    QUERY, KEY, VALUE, QUERY_NORM, KEY_NORM, ATTENTION_OUT,
    MLP_NORM, GATE, UP, DOWN,
    N_ROLES
} Role;
// clang-format on

// What a layer's forward pass leaves for its backward pass. A buffer that the layer does not keep is shared with the
// other layers, and is filled again when its turn comes.
typedef struct {
    floatX *input;      // (T, C) the residual stream before the mixer
    floatX *middle;     // (T, C) and before the MLP
    floatX *projected;  // the mixer's input after its large product: qkvz, or q, gate, k and v
    floatX *prepared;   // what the mixing reads: qkv after the convolution, or q and k after RoPE
    Operand mixed;      // the output of the delta rule or of attention
    floatX *gate_up;    // (T, 2F)
    floatX *ba;         // the delta rule's gates, before
    float *beta, *g;    // and after their activations
    void *delta_saved;
    float *log_sums;  // of attention's softmax
} Activations;

typedef struct {
    bool is_attention;
    int unit;
    int parameter[N_ROLES];  // in the table; -1 for what this layer lacks
    Keep keep;
    Activations saved;
} Layer;

// Buffers that no layer needs once it has run.
typedef struct {
    Operand normed;      // (T, C) the input of a block's first product
    floatX *branch;      // (T, C) a block's output, not yet added to the stream; backward, the gradient of `normed`
    Operand d_residual;  // (T, C)

    Operand hidden;  // (T, F)
    Operand gated;   // the delta rule's output after its norm
    Operand d_projected, d_ba;
    floatX *d_mixed, *d_prepared;
    float *d_b, *d_g, *attention_scratch;
    void *delta_scratch;

    floatX *final_sum;  // (T, C) the stream after the last layer
    floatX *selected;   // (T, C) its supervised rows, normed; then their gradient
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
    ParameterTable table;
    Layer layers[MAX_LAYERS];
    int embedding, final_norm, head;  // in the table; a tied head is the embedding

    Arena arena;
    Shards shards;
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
    } rows[N_ROLES] = {
        {MIXER_NORM, true, "input_layernorm.weight", {C}},
        {DELTA_QKV, delta, "linear_attn.in_proj_qkv.weight", {qkv, C}},
        {DELTA_Z, delta, "linear_attn.in_proj_z.weight", {values, C}},
        {DELTA_B, delta, "linear_attn.in_proj_b.weight", {gates, C}},
        {DELTA_A, delta, "linear_attn.in_proj_a.weight", {gates, C}},
        {DELTA_CONVOLUTION, delta, "linear_attn.conv1d.weight", {qkv, 1, CONVOLUTION_WIDTH}},
        {DELTA_A_LOG, delta, "linear_attn.A_log", {gates}},
        {DELTA_DT_BIAS, delta, "linear_attn.dt_bias", {gates}},
        {DELTA_NORM, delta, "linear_attn.norm.weight", {c->delta.head_size}},
        {DELTA_OUT, delta, "linear_attn.out_proj.weight", {C, values}},
        {QUERY, attention, "self_attn.q_proj.weight", {queries, C}},
        {KEY, attention, "self_attn.k_proj.weight", {keys, C}},
        {VALUE, attention, "self_attn.v_proj.weight", {keys, C}},
        {QUERY_NORM, attention && c->has_qk_norms, "self_attn.q_norm.weight", {head_size}},
        {KEY_NORM, attention && c->has_qk_norms, "self_attn.k_norm.weight", {head_size}},
        {ATTENTION_OUT, attention, "self_attn.o_proj.weight", {C, attention_out_width(c->attention)}},
        {MLP_NORM, true, "post_attention_layernorm.weight", {C}},
        {GATE, true, "mlp.gate_proj.weight", {F, C}},
        {UP, true, "mlp.up_proj.weight", {F, C}},
        {DOWN, true, "mlp.down_proj.weight", {C, F}},
    };

    char name[32], prefix[32];
    snprintf(name, sizeof name, "layer %d", l);
    snprintf(prefix, sizeof prefix, "layers.%d.", l);
    Layer *layer = &model->layers[l];
    layer->is_attention = attention;
    layer->unit = table_add_unit(&model->table, name, (c->n_layers - l) % 2);  // the last layer's is not the head's
    for (int i = 0; i < N_ROLES; i++) {
        layer->parameter[rows[i].role] =
            rows[i].present ? table_add_parameter(&model->table, prefix, rows[i].name, rows[i].shape) : -1;
    }
}

// The embedding and the head are the largest units. They share slot 0, so that slot 1 need only hold a layer.
static Model *model_declare(Config config) {
    Model *model = (Model *)allocate(1, sizeof *model);
    model->config = config;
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
    return model;
}

static int unit_of(const Model *model, int parameter) { return model->table.parameters[parameter].unit; }

// A unit while it is gathered. The forward pass has no gradient.
typedef struct {
    floatX *weights, *gradient;
} UnitView;

// The matrices from `first` to `last`, stacked.
static Linear linear_of(const Model *model, UnitView view, int first, int last) {
    const Parameter *matrix = &model->table.parameters[first];
    floatX *gradient = view.gradient ? view.gradient + matrix->offset : NULL;
    Linear linear;
    memset(&linear, 0, sizeof linear);
    linear.weight = operand(view.weights + matrix->offset), linear.gradient = gradient, linear.in = (int)matrix->shape[1];
    for (int p = first; p <= last; p++) linear.out += (int)model->table.parameters[p].shape[0];
    return linear;
}

typedef struct {
    float *weight, *gradient;
} Vector;

static Vector vector_of(const Model *model, int parameter) {
    Vector vector = {NULL, NULL};
    if (parameter < 0) return vector;
    vector.weight = model->shards.state.vectors.weight + model->table.parameters[parameter].offset;
    vector.gradient = model->shards.state.vectors.gradient + model->table.parameters[parameter].offset;
    return vector;
}

static Norm norm_of(const Model *model, int parameter) {
    Vector vector = vector_of(model, parameter);
    Norm norm = {vector.weight, vector.gradient, model->config.norm_offset, model->config.norm_eps};
    return norm;
}

typedef struct {
    Norm mixer_norm, mlp_norm;
    Linear project, out, gate_up, down;
    Norm query_norm, key_norm;  // attention
    Linear ba;                  // and from here on, Gated DeltaNet
    Vector convolution, a_log, dt_bias;
    Norm gated_norm;
} LayerWeights;

static LayerWeights layer_weights(const Model *model, const Layer *layer, UnitView view) {
    const int *p = layer->parameter;
    LayerWeights w;
    memset(&w, 0, sizeof w);
    w.mixer_norm = norm_of(model, p[MIXER_NORM]);
    w.mlp_norm = norm_of(model, p[MLP_NORM]);
    w.gate_up = linear_of(model, view, p[GATE], p[UP]);
    w.down = linear_of(model, view, p[DOWN], p[DOWN]);
    if (layer->is_attention) {
        w.project = linear_of(model, view, p[QUERY], p[VALUE]);
        w.out = linear_of(model, view, p[ATTENTION_OUT], p[ATTENTION_OUT]);
        w.query_norm = norm_of(model, p[QUERY_NORM]);
        w.key_norm = norm_of(model, p[KEY_NORM]);
    } else {
        w.project = linear_of(model, view, p[DELTA_QKV], p[DELTA_Z]);
        w.ba = linear_of(model, view, p[DELTA_B], p[DELTA_A]);
        w.out = linear_of(model, view, p[DELTA_OUT], p[DELTA_OUT]);
        w.convolution = vector_of(model, p[DELTA_CONVOLUTION]);
        w.a_log = vector_of(model, p[DELTA_A_LOG]);
        w.dt_bias = vector_of(model, p[DELTA_DT_BIAS]);
        w.gated_norm = norm_of(model, p[DELTA_NORM]);
        w.gated_norm.offset = 0;  // the one norm whose scale is w in every family
    }
    return w;
}

// ---------------------------------------------------------------------------------------------------------------------
// Memory. The planner calls this with a counting arena until it has found how much the layers can keep.

// The buffers that one level keeps beyond the level below it.
static void take_activations(Activations *a, Arena *arena, Part part, const Config *c, const Sizing *sizing,
                             bool is_attention, Keep level) {
    const size_t T = sizing->rows;
    if (level == KEEP_MIXER && is_attention) {
        a->projected = arena_take_floatx(arena, part, T * attention_projected_width(c->attention));
        a->mixed = operand(arena_take_floatx(arena, part, T * attention_out_width(c->attention)));
        a->log_sums = arena_take_floats(arena, part, T * c->attention.heads);
    } else if (level == KEEP_MIXER) {
        a->projected = arena_take_floatx(arena, part, T * delta_qkvz_width(c->delta));
        a->ba = arena_take_floatx(arena, part, T * 2 * c->delta.value_heads);
    } else if (level == KEEP_PRODUCTS) {
        a->gate_up = arena_take_floatx(arena, part, T * 2 * c->ffn);
    } else if (is_attention) {
        a->prepared = arena_take_floatx(arena, part, T * attention_qk_width(c->attention));
    } else {
        a->prepared = arena_take_floatx(arena, part, T * delta_qkv_width(c->delta));
        a->mixed = operand(arena_take_floatx(arena, part, T * delta_value_width(c->delta)));
        a->beta = arena_take_floats(arena, part, T * c->delta.value_heads);
        a->g = arena_take_floats(arena, part, T * c->delta.value_heads);
        a->delta_saved = arena_take(arena, part, delta_rule_saved_bytes(c->delta, sizing->tiles));
    }
}

static void lay_out_model(void *context, Arena *arena, const Sizing *sizing) {
    Model *model = (Model *)context;
    const Config *c = &model->config;
    const size_t T = sizing->rows, stream = T * c->channels, gates = T * c->delta.value_heads;
    shard_lay_out(&model->shards, arena, &model->table, sizing->topology,
                  sizing->batch > topology_ranks(&sizing->topology));

    DevicePack *pack = &model->pack;
    int **indices[] = {&pack->tokens, &pack->rows_by_token, &pack->row_of_target, &pack->head_targets,
                       &pack->target_of_row};
    for (int i = 0; i < COUNT_OF(indices); i++) *indices[i] = arena_take_ints(arena, PART_SMALL, T);
    pack->layout_memory = arena_take(arena, PART_SMALL, pack_layout_bytes(sizing->rows, sizing->tiles));
    model->rope = arena_take_floats(arena, PART_SMALL, T * c->attention.rotary_size);
    model->loss_sum = (double *)arena_take(arena, PART_SMALL, sizeof(double));
    backend_set_workspace(arena_take(arena, PART_SMALL, WORKSPACE_BYTES));

    Scratch *s = &model->scratch;
    s->normed = operand(arena_take_floatx(arena, PART_SCRATCH, stream));
    s->branch = arena_take_floatx(arena, PART_SCRATCH, stream);
    s->d_residual = operand(arena_take_floatx(arena, PART_SCRATCH, stream));
    floatX *shared_middle = arena_take_floatx(arena, PART_SCRATCH, stream);

    // The head runs while no layer does, so the two use the same memory from here on.
    size_t head_or_layer = arena_mark(arena, PART_SCRATCH);
    s->final_sum = arena_take_floatx(arena, PART_SCRATCH, stream);
    s->selected = arena_take_floatx(arena, PART_SCRATCH, stream);
    s->logits = operand(arena_take_floatx(arena, PART_SCRATCH, MIN(T, HEAD_CHUNK_ROWS) * c->vocabulary));
    arena_rewind(arena, PART_SCRATCH, head_or_layer);

    int projected = MAX(delta_qkvz_width(c->delta), attention_projected_width(c->attention));
    int prepared = MAX(delta_qkv_width(c->delta), attention_qk_width(c->attention));
    int mixed = MAX(delta_value_width(c->delta), attention_out_width(c->attention));
    s->hidden = operand(arena_take_floatx(arena, PART_SCRATCH, T * c->ffn));
    s->gated = operand(arena_take_floatx(arena, PART_SCRATCH, T * delta_value_width(c->delta)));
    s->d_projected = operand(arena_take_floatx(arena, PART_SCRATCH, T * projected));
    s->d_prepared = arena_take_floatx(arena, PART_SCRATCH, T * prepared);
    s->d_mixed = arena_take_floatx(arena, PART_SCRATCH, T * mixed);
    s->d_ba = operand(arena_take_floatx(arena, PART_SCRATCH, 2 * gates));
    s->d_b = arena_take_floats(arena, PART_SCRATCH, gates);
    s->d_g = arena_take_floats(arena, PART_SCRATCH, gates);
    s->attention_scratch = arena_take_floats(arena, PART_SCRATCH, T * c->attention.heads);
    s->delta_scratch = arena_take(arena, PART_SCRATCH, delta_rule_scratch_bytes(c->delta, sizing->tiles));

    // Each layer has memory of its own for what it keeps, and takes the rest from where all the others do.
    size_t shared = arena_mark(arena, PART_SCRATCH);
    for (int l = 0; l < c->n_layers; l++) {
        Layer *layer = &model->layers[l];
        Activations *a = &layer->saved;
        layer->keep = layer_keeps(sizing, l);
        a->input = arena_take_floatx(arena, PART_KEPT, stream);
        a->middle = layer->keep >= KEEP_MIXER ? arena_take_floatx(arena, PART_KEPT, stream) : shared_middle;
        arena_rewind(arena, PART_SCRATCH, shared);
        for (int level = KEEP_MIXER; level <= KEEP_ALL; level++) {
            Part part = level <= (int)layer->keep ? PART_KEPT : PART_SCRATCH;
            take_activations(a, arena, part, c, sizing, layer->is_attention, (Keep)level);
        }
    }
}

static void model_allocate(Model *model, const Plan *plan) {
    const char *path = NULL;
    const Topology *topology = &plan->sizing.topology;
    if (topology_communicates(topology)) ranks_split(topology->shard_ranks);
    model->arena = arena_allocate(&plan->counted, topology_communicates(topology) ? &path : NULL);
    if (path) say("collectives: %s", path);
    lay_out_model(model, &model->arena, &plan->sizing);
    shard_start(&model->shards);
    model->host_pack = pack_create(plan->sizing.rows);

    float *rope = config_rope_table(&model->config, plan->sizing.rows);
    device_upload(model->rope, rope, (size_t)plan->sizing.rows * model->config.attention.rotary_size * sizeof *rope);
    free(rope);
}

// ---------------------------------------------------------------------------------------------------------------------
// Blocks. Forward, each reads s->normed and leaves its output in s->branch. Backward, each reads s->d_residual and adds
// its input's gradient to it.
//
// The input of a product is never kept. The backward op before it writes it again in passing, so each weight gradient
// is taken just after that op.

typedef struct {
    const Config *config;
    const LayerWeights *w;
    const Activations *a;
    const Scratch *s;
    const PackLayout *pack;
    const float *rope;
    int T;
} Block;

// sum = x + s->branch, and s->normed is its norm. Without a `sum`, x alone is normed.
static void add_and_norm(const Block *b, floatX *sum, const floatX *x, const Norm *norm) {
    add_norm_forward(&b->s->normed, sum, x, sum ? b->s->branch : NULL, norm, b->T, b->config->channels);
}

static void add_and_norm_backward(const Block *b, const floatX *sum, const Norm *norm, bool normed_is_there) {
    const Scratch *s = b->s;
    add_norm_backward(&s->d_residual, normed_is_there ? NULL : &s->normed, s->branch, sum, norm, b->T,
                      b->config->channels, true);
}

// SwiGLU feed-forward.
static void mlp_forward(const Block *b) {
    const Scratch *s = b->s;
    linear_forward(b->a->gate_up, &s->normed, &b->w->gate_up, b->T);  // (T, C) -> (T, 2F)
    Operand saved = operand(b->a->gate_up);
    swiglu_forward(&s->hidden, &saved, b->a->gate_up, b->T, b->config->ffn);  // (T, F)
    linear_forward(s->branch, &s->hidden, &b->w->down, b->T);         // (T, C)
}

// If `recompute`, s->normed holds the block's input.
static void mlp_backward(const Block *b, bool recompute) {
    const LayerWeights *w = b->w;
    const Scratch *s = b->s;
    Operand d_gate_up = operand(b->a->gate_up);
    if (recompute) linear_forward(b->a->gate_up, &s->normed, &w->gate_up, b->T);
    linear_backward_input(s->hidden.data, &s->d_residual, &w->down, b->T, false);
    swiglu_backward(&d_gate_up, &s->hidden, s->hidden.data, &d_gate_up, b->T, b->config->ffn);
    linear_backward_weight(&w->down, &s->d_residual, &s->hidden, b->T, false);
    linear_backward_input(s->branch, &d_gate_up, &w->gate_up, b->T, false);
    add_and_norm_backward(b, b->a->middle, &w->mlp_norm, recompute);
    linear_backward_weight(&w->gate_up, &d_gate_up, &s->normed, b->T, false);
}

// Gated DeltaNet: a short convolution, then a recurrent state for each head that learns to map keys to values.
static void delta_mix(const Block *b, bool for_backward) {
    const LayerWeights *w = b->w;
    const Activations *a = b->a;
    DeltaShape shape = b->config->delta;
    convolution_forward(a->prepared, a->projected, w->convolution.weight, shape, b->pack);
    delta_gates_forward(a->beta, a->g, a->ba, w->a_log.weight, w->dt_bias.weight, b->T, shape.value_heads);
    delta_rule_forward(a->mixed.data, for_backward ? a->delta_saved : NULL, b->s->delta_scratch, a->prepared, a->beta,
                       a->g, shape, b->pack);
}

static void delta_forward(const Block *b, bool for_backward) {
    const LayerWeights *w = b->w;
    const Activations *a = b->a;
    const Scratch *s = b->s;
    linear_forward(a->projected, &s->normed, &w->project, b->T);
    linear_forward(a->ba, &s->normed, &w->ba, b->T);
    delta_mix(b, for_backward);
    gated_norm_forward(&s->gated, a->mixed.data, a->projected, &w->gated_norm, b->config->delta, b->T);
    linear_forward(s->branch, &s->gated, &w->out, b->T);
}

static void delta_backward(const Block *b, bool recompute) {
    const LayerWeights *w = b->w;
    const Activations *a = b->a;
    const Scratch *s = b->s;
    DeltaShape shape = b->config->delta;
    if (recompute) delta_mix(b, true);
    linear_backward_input(s->d_mixed, &s->d_residual, &w->out, b->T, false);
    gated_norm_backward(s->d_mixed, &s->d_projected, &s->gated, s->d_mixed, a->mixed.data, a->projected, &w->gated_norm,
                        shape, b->T);
    linear_backward_weight(&w->out, &s->d_residual, &s->gated, b->T, false);
    delta_rule_backward(s->d_prepared, s->d_b, s->d_g, s->delta_scratch, s->d_mixed, a->delta_saved, a->prepared,
                        a->beta, a->g, shape, b->pack);
    delta_gates_backward(&s->d_ba, w->a_log.gradient, w->dt_bias.gradient, s->d_b, s->d_g, a->ba, w->a_log.weight,
                         w->dt_bias.weight, b->T, shape.value_heads);
    convolution_backward(&s->d_projected, w->convolution.gradient, s->d_prepared, a->projected, w->convolution.weight,
                         shape, b->pack);
    linear_backward_input(s->branch, &s->d_ba, &w->ba, b->T, false);
    linear_backward_input(s->branch, &s->d_projected, &w->project, b->T, true);
    add_and_norm_backward(b, a->input, &w->mixer_norm, false);
    linear_backward_weight(&w->ba, &s->d_ba, &s->normed, b->T, false);
    linear_backward_weight(&w->project, &s->d_projected, &s->normed, b->T, false);
}

// Softmax attention. The relatives lack the gate, and perhaps the norms of q and k.
static void prepare_queries_and_keys(const Block *b) {
    qk_norm_rope_forward(b->a->prepared, b->a->projected, &b->w->query_norm, &b->w->key_norm, b->rope,
                         b->config->attention, b->pack);
}

static void self_attention_forward(const Block *b) {
    const Activations *a = b->a;
    linear_forward(a->projected, &b->s->normed, &b->w->project, b->T);
    prepare_queries_and_keys(b);
    attention_forward(&a->mixed, a->log_sums, a->prepared, a->projected, b->config->attention, b->pack);
    linear_forward(b->s->branch, &a->mixed, &b->w->out, b->T);
}

static void self_attention_backward(const Block *b, bool recompute) {
    const LayerWeights *w = b->w;
    const Activations *a = b->a;
    const Scratch *s = b->s;
    AttentionShape shape = b->config->attention;
    linear_backward_weight(&w->out, &s->d_residual, &a->mixed, b->T, false);
    linear_backward_input(s->d_mixed, &s->d_residual, &w->out, b->T, false);
    if (recompute) prepare_queries_and_keys(b);
    attention_backward(s->d_prepared, &s->d_projected, s->d_mixed, s->attention_scratch, a->mixed.data, a->log_sums,
                       a->prepared, a->projected, shape, b->pack);
    qk_norm_rope_backward(&s->d_projected, s->d_prepared, a->projected, &w->query_norm, &w->key_norm, b->rope, shape,
                          b->pack);
    linear_backward_input(s->branch, &s->d_projected, &w->project, b->T, false);
    add_and_norm_backward(b, a->input, &w->mixer_norm, false);
    linear_backward_weight(&w->project, &s->d_projected, &s->normed, b->T, false);
}

// A layer up to the MLP's input. `below` is the stream before the MLP of the layer below, whose output is still in
// s->branch; NULL if the layer's input is there already.
static void mixer_forward(const Block *b, const Layer *layer, const floatX *below, bool for_backward) {
    add_and_norm(b, below ? b->a->input : NULL, below ? below : b->a->input, &b->w->mixer_norm);
    if (layer->is_attention) {
        self_attention_forward(b);
    } else {
        delta_forward(b, for_backward);
    }
    add_and_norm(b, b->a->middle, b->a->input, &b->w->mlp_norm);
}

static void layer_backward(const Block *b, const Layer *layer) {
    if (layer->keep == KEEP_INPUT) mixer_forward(b, layer, NULL, true);
    if (layer->keep == KEEP_MIXER) add_and_norm(b, NULL, b->a->middle, &b->w->mlp_norm);
    mlp_backward(b, layer->keep < KEEP_PRODUCTS);
    bool recompute_mixing = layer->keep == KEEP_MIXER || layer->keep == KEEP_PRODUCTS;
    if (layer->is_attention) {
        self_attention_backward(b, recompute_mixing);
    } else {
        delta_backward(b, recompute_mixing);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// One pack. Each unit's weights arrive while the unit before it computes, and its gradient leaves during the next.

static void load_pack(Model *model, DataLoader *loader, int step, int index) {
    const Pack *host = &model->host_pack;
    DevicePack *pack = &model->pack;
    dataloader_fill(&model->host_pack, loader, step, index);
    pack->layout = pack_layout_upload(pack->layout_memory, host->lengths, host->n_examples);
    pack->head_rows = host->head_rows;
    device_upload(pack->tokens, host->tokens, host->rows * sizeof(int));
    device_upload(pack->rows_by_token, host->rows_by_token, host->rows * sizeof(int));
    device_upload(pack->target_of_row, host->target_of_row, host->rows * sizeof(int));
    device_upload(pack->row_of_target, host->row_of_target, host->head_rows * sizeof(int));
    device_upload(pack->head_targets, host->head_targets, host->head_rows * sizeof(int));
}

static UnitView begin_unit(Model *model, int unit, int next_unit, bool backward) {
    UnitView view = {shard_acquire(&model->shards, unit), NULL};
    shard_prefetch(&model->shards, next_unit);
    if (backward) view.gradient = shard_gradient(&model->shards, unit);
    return view;
}

static void end_unit(Model *model, int unit, bool backward) {
    shard_release(&model->shards, unit);
    if (backward) shard_reduce(&model->shards, unit);
}

static Block block_of(const Model *model, const Layer *layer, const LayerWeights *w) {
    const PackLayout *pack = &model->pack.layout;
    Block block = {&model->config, w, &layer->saved, &model->scratch, pack, model->rope, pack->rows};
    return block;
}

static void layers_forward(Model *model, bool training) {
    const int n_layers = model->config.n_layers, embedding = unit_of(model, model->embedding);
    UnitView view = begin_unit(model, embedding, model->layers[0].unit, false);
    select_rows(model->layers[0].saved.input, view.weights, model->pack.tokens, model->pack.layout.rows,
                model->config.channels);
    end_unit(model, embedding, false);

    for (int l = 0; l < n_layers; l++) {
        const Layer *layer = &model->layers[l];
        int next = l + 1 < n_layers ? layer[1].unit : unit_of(model, model->head);
        LayerWeights w = layer_weights(model, layer, begin_unit(model, layer->unit, next, false));
        Block b = block_of(model, layer, &w);
        mixer_forward(&b, layer, l > 0 ? layer[-1].saved.middle : NULL, training && layer->keep == KEEP_ALL);
        mlp_forward(&b);
        end_unit(model, layer->unit, false);
    }
}

static void layers_backward(Model *model) {
    for (int l = model->config.n_layers - 1; l >= 0; l--) {
        const Layer *layer = &model->layers[l];
        int next = l > 0 ? layer[-1].unit : layer->unit;  // the embedding's gradient needs no weights
        LayerWeights w = layer_weights(model, layer, begin_unit(model, layer->unit, next, true));
        Block b = block_of(model, layer, &w);
        layer_backward(&b, layer);
        end_unit(model, layer->unit, true);
    }

    const int embedding = unit_of(model, model->embedding);
    embedding_backward(shard_gradient(&model->shards, embedding), model->scratch.d_residual.data, model->pack.tokens,
                       model->pack.rows_by_token, model->pack.layout.rows, model->config.vocabulary,
                       model->config.channels);
    shard_reduce(&model->shards, embedding);
}

// Adds the pack's losses to model->loss_sum. The logits exist only for supervised rows, a chunk at a time, so in
// training the head's backward pass happens right here, and leaves s->d_residual.
static void head_and_loss(Model *model, bool training, float gradient_scale) {
    const Scratch *s = &model->scratch;
    const DevicePack *pack = &model->pack;
    const Layer *last = &model->layers[model->config.n_layers - 1];
    const int T = pack->layout.rows, C = model->config.channels, unit = unit_of(model, model->head);
    Norm norm = norm_of(model, model->final_norm);
    add_norm_forward(&s->normed, s->final_sum, last->saved.middle, s->branch, &norm, T, C);
    select_rows(s->selected, s->normed.data, pack->row_of_target, pack->head_rows, C);

    Linear head = linear_of(model, begin_unit(model, unit, last->unit, training), model->head, model->head);
    for (int first = 0; first < pack->head_rows; first += HEAD_CHUNK_ROWS) {
        int rows = MIN(HEAD_CHUNK_ROWS, pack->head_rows - first);
        Operand chunk = operand(s->selected + (size_t)first * C);
        linear_forward(s->logits.data, &chunk, &head, rows);  // (rows, C) -> (rows, V)
        cross_entropy(model->loss_sum, &s->logits, pack->head_targets + first, rows, head.out, gradient_scale,
                      training);
        if (!training) continue;
        linear_backward_weight(&head, &s->logits, &chunk, rows, first > 0);
        linear_backward_input(chunk.data, &s->logits, &head, rows, false);
    }
    end_unit(model, unit, training);
    if (!training) return;
    select_rows(s->branch, s->selected, pack->target_of_row, T, C);
    add_norm_backward(&s->d_residual, NULL, s->branch, s->final_sum, &norm, T, C, false);
}

// What the maths needs for the loaded pack, without padding or recomputation: the numerator of MFU.
static double pack_flops(const Model *model) {
    const Config *c = &model->config;
    const Pack *pack = &model->host_pack;
    double products = (double)pack->n_supervised * c->vocabulary * c->channels;
    for (int l = 0; l < c->n_layers; l++) {
        products += (double)pack->n_tokens * (double)model->table.units[model->layers[l].unit].elements;
        products += c->is_attention[l] ? 2.0 * model->pack.layout.causal_pairs * attention_out_width(c->attention)
                                       : 3.0 * pack->n_tokens * delta_value_width(c->delta) * c->delta.head_size;
    }
    return 6 * products;  // a multiply and an add, in each of three directions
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
    shard_begin_step(&model->shards, loader->options.seed, step, rounds);
    device_zero(model->loss_sum, sizeof(double), STREAM_COMPUTE);
    for (int round = 0; round < rounds; round++) {
        load_pack(model, loader, step, round * ranks + topology_rank(topology));  // an empty one past the last
        layers_forward(model, true);
        head_and_loss(model, true, (float)(1 / supervised));
        layers_backward(model);
        sums[1] += pack_flops(model);
        if (own_tokens) *own_tokens += model->host_pack.n_tokens;
    }
    double norm = shard_finish_step(&model->shards);
    device_download(&sums[0], model->loss_sum, sizeof(double));
    shard_sum(&model->shards, sums, COUNT_OF(sums));

    StepReport report = {
        step + 1, loader->n_steps, data.epoch + 1, sums[0] / supervised, norm, 0, data.tokens, data.supervised,
        0,        sums[1],         false};
    return report;
}

// The mean loss over every supervised token. The loader's steps have one pack a rank.
static double evaluate(Model *model, DataLoader *loader) {
    watch_activity("validation");
    double supervised = 0, loss = 0;
    device_zero(model->loss_sum, sizeof(double), STREAM_COMPUTE);
    for (int step = 0; step < loader->n_steps; step++) {
        supervised += (double)dataloader_step(loader, step).supervised;
        load_pack(model, loader, step, this_rank());
        layers_forward(model, false);
        head_and_loss(model, false, 0);
    }
    device_download(&loss, model->loss_sum, sizeof loss);
    shard_sum(&model->shards, &loss, 1);
    return loss / supervised;
}

// ---------------------------------------------------------------------------------------------------------------------
// The run

typedef struct {
    Dataset train_set, validation_set;
    DataLoader train, validation;
} Data;

static void data_open(Data *data, const Options *options, int vocabulary) {
    options_require_data(options);
    data->train_set = dataset_open(options->data, "train");
    data->validation_set = dataset_open(options->data, "val");
    const Dataset *sets[] = {&data->train_set, &data->validation_set};
    bool warned = false;
    for (int i = 0; i < COUNT_OF(sets); i++) {
        char *warning = this_rank() == 0 ? dataset_check_model(sets[i], options->model) : NULL;
        if (warning && !warned) warn("%s", warning);
        warned = warned || warning;
        free(warning);
        ranks_barrier();
        dataset_verify(sets[i], vocabulary, this_rank(), rank_count());
    }
    ranks_barrier();
}

static void data_lay_out(Data *data, const Options *options, int steps) {
    LoaderOptions loading = {
        options->tokens, options->batch, options->epochs, steps, (Batching)options->batching, (uint32_t)options->seed};
    data->train = dataloader_create(&data->train_set, loading);
    LoaderOptions one_pass = {options->tokens, rank_count(), 1, -1, BATCHING_PACKED, (uint32_t)options->seed};
    data->validation = dataloader_create(&data->validation_set, one_pass);
}

// Random examples, enough for `steps` steps and the packer's look-ahead, laid out.
static void data_make_up(Data *data, const Options *options, int vocabulary, int steps) {
    double examples_in_pack = ceil((double)options->tokens / (options->bench_length ? options->bench_length : 1000));
    int n_examples = (int)fmin(examples_in_pack * options->batch * steps + 4 * PACKING_WINDOW, 1 << 22);
    data->train_set = dataset_synthetic(n_examples, options->bench_length, options->tokens, vocabulary, options->seed);
    data_lay_out(data, options, steps);
}

static void data_print(const Data *data) {
    const DataLoader *train = &data->train;
    say("data: %s examples, %s tokens | %s packs an epoch, %.2f%% full | %s steps of %d packs | %s validation examples",
        with_commas(data->train_set.n_examples).text, with_commas(data->train_set.n_tokens).text,
        with_commas(train->packs_per_epoch).text, 100 * train->fill, with_commas(train->n_steps).text,
        train->options.batch, with_commas(data->validation_set.n_examples).text);
}

static Plan plan_model(Model *model, const Options *options, const Device *device, const Data *data) {
    const Config *c = &model->config;
    say("model: %s, %d layers of %d channels, %s parameters", c->model_type, c->n_layers, c->channels,
        with_commas(model->table.total_elements).text);
    if (!options->plan) config_check_kernels(c);
    Sizing needs;
    memset(&needs, 0, sizeof needs);
    needs.rows = MAX(data->train.max_rows, data->validation.max_rows);
    needs.tiles = MAX(data->train.max_tiles, data->validation.max_tiles);
    needs.batch = options->batch;
    needs.n_layers = c->n_layers;
    Rehearsal rehearsal = {lay_out_model, model};
    Plan plan = plan_memory(options, device, needs, rehearsal);
    plan_print(&plan, options->plan);
    return plan;
}

static void train_step(Model *model, Run *run, DataLoader *loader, bool is_first) {
    const Options *options = run->options;
    double start = seconds_now();
    StepReport report = compute_gradient(model, loader, run->progress.step, NULL);
    if (is_first && options->dump_grads) {
        export_gradients(options->dump_grads, run->source, state_as_source(&model->shards.state));
    }
    report.lr = learning_rate(&options->optimizer, report.step, report.n_steps);
    if (run_accepts_step(run, &report)) {
        optimizer_update(&model->shards, &options->optimizer, report.lr, report.gradient_norm, run->progress.updates);
    }
    report.seconds = seconds_now() - start;  // a GPU is still updating: that counts towards the next step
    metrics_step(&run->metrics, &report);
}

static void fine_tune(Model *model, Options *options, const Device *device, Data *data) {
    data_open(data, options, model->config.vocabulary);
    ModelFiles source = model_files_open(options->model, &model->table);
    Run run = run_open(options, &source, data->train_set.fingerprint);
    data_lay_out(data, options, options->steps);
    data_print(data);
    const int first_step = run.progress.step, n_steps = data->train.n_steps;
    Plan plan = plan_model(model, options, device, data);
    run_check(&run, n_steps);
    model_allocate(model, &plan);
    State *state = &model->shards.state;
    run_start(&run, state, device->peak_flops * rank_count() / device->sharers);

    for (int step = first_step;; step++) {
        bool is_due = step == n_steps || (step > 0 && options->eval_every > 0 && step % options->eval_every == 0);
        if (is_due && data->validation.n_steps > 0) {
            metrics_validation(&run.metrics, step, evaluate(model, &data->validation));
        }
        if (step == n_steps) break;
        bool profiled = options->profile && step == MIN(first_step + 1, n_steps - 1);  // the first one warms up
        if (profiled) profile_start();
        train_step(model, &run, &data->train, step == first_step);
        if (profiled) profile_print(profile_stop(), device, &model->arena);
        if (!run_goes_on(&run, state)) return;
    }
    export_model(options->out, &source, state_as_source(state));
}

// ---------------------------------------------------------------------------------------------------------------------
// Instead of training: --plan, --show-pack, --bench and --self-check

static void print_plan(Model *model, const Options *options, const Device *device, Data *data) {
    bool has_data = option_given(options, "data") || dataset_exists(options->data, "train");
    if (has_data) {
        data_open(data, options, model->config.vocabulary);
        data_lay_out(data, options, options->steps);
        data_print(data);
    } else {
        data_make_up(data, options, model->config.vocabulary, 8);
    }
    Plan plan = plan_model(model, options, device, data);
    char packing[64] = "";
    if (has_data) {
        snprintf(packing, sizeof packing, ", \"packs\": %d, \"fill\": %.6f", data->train.packs_per_epoch,
                 data->train.fill);
    }
    say("{\"peak_gib\": %.4f, \"fits\": %s%s}", plan_peak_gib(&plan), plan.fits ? "true" : "false", packing);
}

static void show_pack(const Model *model, Options *options, Data *data) {
    data_open(data, options, model->config.vocabulary);
    options->batch = 1;
    data_lay_out(data, options, -1);
    if (options->show_pack > data->train.n_steps) {
        fail_input("--show-pack: expected 1 to %d, found %d.", data->train.n_steps, options->show_pack);
    }
    Tokenizer tokenizer = tokenizer_open(options->model);
    Pack pack = pack_create(data->train.max_rows);
    dataloader_fill(&pack, &data->train, options->show_pack - 1, 0);
    if (this_rank() == 0) tokenizer_print_pack(stdout, &tokenizer, &pack, isatty(STDOUT_FILENO));
    pack_free(&pack);
    tokenizer_free(&tokenizer);
}

static double bench_step(Model *model, const Options *options, Data *data, int step, int64_t *own_tokens) {
    StepReport report = compute_gradient(model, &data->train, step, own_tokens);
    if (!isfinite(report.loss + report.gradient_norm)) fail_run("the benchmark's loss or gradient is not finite.");
    optimizer_update(&model->shards, &options->optimizer, options->optimizer.lr, report.gradient_norm, step + 1);
    return report.flops;
}

static void bench(Model *model, const Options *options, const Device *device, Data *data) {
    const int warmup = 2, timed = options->steps > 0 ? options->steps : 5;
    data_make_up(data, options, model->config.vocabulary, warmup + timed + 1);
    Plan plan = plan_model(model, options, device, data);
    model_allocate(model, &plan);
    state_fill_random(&model->shards.state, options->seed);
    for (int step = 0; step < warmup; step++) bench_step(model, options, data, step, NULL);

    device_synchronize();
    BenchResult result = {timed, 0, 0, -seconds_now(), -launches_so_far()};
    for (int step = warmup; step < warmup + timed; step++) {
        result.flops += bench_step(model, options, data, step, &result.tokens);
    }
    device_synchronize();
    result.seconds += seconds_now();
    result.launches += launches_so_far();

    if (options->profile) {
        profile_start();
        bench_step(model, options, data, warmup + timed, NULL);
        profile_print(profile_stop(), device, &model->arena);
    }
    bench_print(&result, &plan, device);
}

// All ranks take a step together. Then each takes the same step alone, and the gradients must agree.
static void self_check(Model *model, const Options *options, const Device *device, Data *data) {
    data_make_up(data, options, model->config.vocabulary, 2);
    Plan plan = plan_model(model, options, device, data);
    model_allocate(model, &plan);
    self_check_collectives(&model->arena);
    state_fill_random(&model->shards.state, options->seed);
    compute_gradient(model, &data->train, 0, NULL);
    profile_start();
    compute_gradient(model, &data->train, 1, NULL);
    Profile profile = profile_stop();

    Model *alone = model_declare(model->config);
    Rehearsal rehearsal = {lay_out_model, alone};
    Plan plan_alone = plan_for_one_rank(&plan, rehearsal);
    model_allocate(alone, &plan_alone);
    state_fill_random(&alone->shards.state, options->seed);
    compute_gradient(alone, &data->train, 1, NULL);
    self_check_gradients(&model->shards.state, &alone->shards.state);
    self_check_print_waits(&profile, device);
}

int main(int argc, char **argv) {
    static Options options;
    static Data data;
    static Model *model;
    signals_start();
    ranks_start();
    if (options_parse(&options, argc, argv)) {
        watchdog_start(options.collective_timeout);
        if (!options.self_check) model = model_declare(config_read(options.model));
        if (options.show_pack) {
            show_pack(model, &options, &data);
        } else if (options.export_from) {
            ModelFiles source = model_files_open(options.model, &model->table);
            export_from_checkpoint(&options, &source);
        } else {
            Device device = device_start(&options);
            if (options.self_check) {
                model = model_declare(self_check_config(&options, &device));
                self_check(model, &options, &device, &data);
            } else if (options.plan) {
                print_plan(model, &options, &device, &data);
            } else if (options.bench) {
                bench(model, &options, &device, &data);
            } else {
                fine_tune(model, &options, &device, &data);
            }
            collectives_finalize();
        }
    }
    ranks_finish();
    return 0;
}
