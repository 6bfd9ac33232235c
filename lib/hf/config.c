#include "lib/hf/config.h"

#include <stdlib.h>

#include "lib/base/error.h"
#include "lib/hf/block_scales.h"
#include "lib/ranks/ranks.h"

#define MAX_CHANNELS 8192
#define MAX_HEADS 256
#define MAX_HEAD_SIZE 512
#define MAX_FFN (1 << 20)

typedef struct {
    const char *name, *text_only_name;
    bool is_hybrid;  // 1 + w norms, gated attention and Gated DeltaNet layers
    bool has_qk_norms, has_qkv_biases, has_experts;
    int default_head_size;  // 0: channels / heads
} Family;

static const Family families[] = {
    {"qwen3_5", "qwen3_5_text", .is_hybrid = true, .has_qk_norms = true, .default_head_size = 256},
    {"qwen3_5_moe", "qwen3_5_moe_text", .is_hybrid = true, .has_qk_norms = true, .has_experts = true,
     .default_head_size = 256},
    {"qwen3", "qwen3", .has_qk_norms = true, .default_head_size = 128},
    {"qwen3_moe", "qwen3_moe", .has_qk_norms = true, .has_experts = true},
    {"qwen2", "qwen2", .has_qkv_biases = true},
    {"llama", "llama", .has_qk_norms = false},
};

static const Family *read_family(const Json *root) {
    const Json *type = json_get(root, "model_type");
    const char *name = json_string(type);
    for (int i = 0; i < COUNT_OF(families); i++) {
        if (strcmp(name, families[i].name) == 0 || strcmp(name, families[i].text_only_name) == 0) return &families[i];
    }
    json_fail(type, "expected qwen3_5 (Qwen3.5, 3.6 and 3.8), qwen3_5_moe, qwen3, qwen3_moe, qwen2 or llama, found %s.",
              name);
}

static void refuse_if_true(const Json *text, const char *key, const char *feature) {
    if (json_bool_or(text, key, false)) json_fail(json_get(text, key), "train_qwen does not support %s.", feature);
}

static void require_silu(const Json *text, const char *key) {
    const char *name = json_string_or(text, key, "silu");
    if (strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0) {
        json_fail(json_get(text, key), "expected silu or swish, found %s.", name);
    }
}

// The weights' dtypes say which of them are in FP8. This only makes sure that they can be read.
static void check_quantization(const Json *quantization) {
    if (!quantization) return;
    const char *advice =
        "Of quantised weights, train_qwen reads only FP8 in blocks of 128 x 128. Use the BF16 release.";
    const char *method = json_string_or(json_object(quantization), "quant_method", "a method without a name");
    if (strcmp(method, "fp8") != 0) json_fail(quantization, "this checkpoint is quantised by %s. %s", method, advice);
    const char *required[][2] = {{"fmt", "e4m3"}, {"activation_scheme", "dynamic"}};
    for (int i = 0; i < COUNT_OF(required); i++) {
        const char *found = json_string_or(quantization, required[i][0], required[i][1]);
        if (strcmp(found, required[i][1]) == 0) continue;
        json_fail(json_get(quantization, required[i][0]), "expected %s, found %s. %s", required[i][1], found, advice);
    }
    const Json *block = json_find(quantization, "weight_block_size");
    bool is_ours = block && json_array(block)->count == 2;
    for (int i = 0; is_ours && i < 2; i++) is_ours = json_double(&block->items[i]) == SCALED_BLOCK;
    if (!is_ours) json_fail(quantization, "expected a weight_block_size of [128, 128]. %s", advice);
}

static void refuse_what_needs_more(const Json *root, const Json *text, const Family *family) {
    check_quantization(json_find(root, "quantization_config"));
    check_quantization(json_find(text, "quantization_config"));
    // qwen2 has its three biases whatever the key says. In the others the key gives o_proj one too.
    if (!family->has_qkv_biases) refuse_if_true(text, "attention_bias", "biases, except qwen2's");
    refuse_if_true(text, "mlp_bias", "biases in the MLP");
    refuse_if_true(text, "use_sliding_window", "a sliding window");
    // To Qwen's models a window's size means nothing without that key. Servers differ over a llama's.
    if (json_find(text, "sliding_window") && !json_find(text, "use_sliding_window") &&
        strcmp(family->name, "llama") == 0) {
        json_fail(json_get(text, "sliding_window"), "train_qwen does not support a sliding window.");
    }
    if (!json_bool_or(text, "is_causal", true)) {
        json_fail(json_get(text, "is_causal"), "train_qwen does not support attention to later tokens.");
    }
    if (json_double_or(text, "attention_dropout", 0) != 0) {
        json_fail(json_get(text, "attention_dropout"), "train_qwen does not support dropout. Set it to 0.");
    }
    require_silu(text, "hidden_act");
    require_silu(text, "output_gate_type");
}

static int read_size(const Json *text, const char *key, int max, int multiple_of) {
    const Json *value = json_get(text, key);
    int size = (int)json_int(value, 1, max);
    if (size % multiple_of != 0) json_fail(value, "expected a multiple of %d, found %d.", multiple_of, size);
    return size;
}

static void read_layer_types(Config *config, const Json *text, const Family *family) {
    int interval = family->is_hybrid ? (int)json_int_or(text, "full_attention_interval", 1, MAX_LAYERS, 4) : 1;
    for (int l = 0; l < config->n_layers; l++) config->is_attention[l] = (l + 1) % interval == 0;
    const Json *types = json_find(text, "layer_types");
    if (!types) return;
    if (json_array(types)->count != config->n_layers) {
        json_fail(types, "expected num_hidden_layers = %d entries, found %d.", config->n_layers, types->count);
    }
    for (int l = 0; l < config->n_layers; l++) {
        const char *type = json_string(&types->items[l]);
        config->is_attention[l] = strcmp(type, "full_attention") == 0;
        if (strstr(type, "sliding")) json_fail(&types->items[l], "train_qwen does not support a sliding window.");
        if (!config->is_attention[l] && !(family->is_hybrid && strcmp(type, "linear_attention") == 0)) {
            json_fail(&types->items[l], "a %s model has no layers of type %s.", family->name, type);
        }
    }
}

static void read_attention(Config *config, const Json *text, const Family *family) {
    AttentionShape *shape = &config->attention;
    shape->heads = read_size(text, "num_attention_heads", MAX_HEADS, 1);
    shape->kv_heads = (int)json_int_or(text, "num_key_value_heads", 1, MAX_HEADS, shape->heads);
    read_size(text, "num_attention_heads", MAX_HEADS, shape->kv_heads);
    int head_size = family->default_head_size ? family->default_head_size : config->channels / shape->heads;
    shape->head_size = (int)json_int_or(text, "head_dim", 1, MAX_HEAD_SIZE, head_size);
    shape->gated = family->is_hybrid;
    if (family->is_hybrid && !json_bool_or(text, "attn_output_gate", true)) {
        json_fail(json_get(text, "attn_output_gate"), "train_qwen does not support a qwen3_5 model without the gate.");
    }
}

static void read_rope(Config *config, const Json *root, const Json *text, const Family *family) {
    config->rope = rope_read(root, text, family->is_hybrid ? 0.25 : 1);
    const double share = config->rope.share;
    AttentionShape *shape = &config->attention;
    shape->rotary_size = (int)(shape->head_size * MIN(share, 1));
    if (share > 1 || shape->rotary_size == 0 || shape->rotary_size % 2 != 0 || (!family->is_hybrid && share != 1)) {
        json_fail(text, "a partial_rotary_factor of %g does not suit a %s model with heads of %d.", share, family->name,
                  shape->head_size);
    }
}

static void read_delta(Config *config, const Json *text) {
    DeltaShape *shape = &config->delta;
    shape->key_heads = read_size(text, "linear_num_key_heads", MAX_HEADS, 1);
    shape->value_heads = read_size(text, "linear_num_value_heads", MAX_HEADS, shape->key_heads);
    shape->head_size = read_size(text, "linear_key_head_dim", MAX_HEAD_SIZE, 1);
    json_int(json_get(text, "linear_value_head_dim"), shape->head_size, shape->head_size);
    json_int_or(text, "linear_conv_kernel_dim", CONVOLUTION_WIDTH, CONVOLUTION_WIDTH, CONVOLUTION_WIDTH);
}

// qwen3_moe may leave some layers dense. qwen3_5_moe has the same keys, and transformers ignores them there.
static void read_expert_layers(Config *config, const Json *text, const Family *family) {
    const int step = family->is_hybrid ? 1 : (int)json_int_or(text, "decoder_sparse_step", 1, INT32_MAX, 1);
    for (int l = 0; l < config->n_layers; l++) config->has_experts[l] = (l + 1) % step == 0;
    const Json *dense = family->is_hybrid ? NULL : json_find(text, "mlp_only_layers");
    for (int i = 0; dense && i < json_array(dense)->count; i++) {
        config->has_experts[json_int(&dense->items[i], 0, config->n_layers - 1)] = false;
    }
}

static void read_experts(Config *config, const Json *text, const Family *family) {
    const char *count_key = json_find(text, "num_local_experts") ? "num_local_experts" : "num_experts";
    if (!family->has_experts) {
        if (json_int_or(text, count_key, 0, INT32_MAX, 0) == 0) return;
        json_fail(json_get(text, count_key), "a %s model has no experts.", family->name);
    }
    read_expert_layers(config, text, family);
    if (!memchr(config->has_experts, true, config->n_layers)) return;
    ExpertConfig *experts = &config->experts;
    experts->count = read_size(text, count_key, MAX_EXPERTS, 1);
    json_int_or(text, "num_experts", experts->count, experts->count, 0);  // if both keys are there, they agree
    experts->chosen = read_size(text, "num_experts_per_tok", experts->count, 1);
    experts->ffn = read_size(text, "moe_intermediate_size", MAX_FFN, 8);
    if (family->is_hybrid) experts->shared_ffn = read_size(text, "shared_expert_intermediate_size", MAX_FFN, 8);
    experts->normalizes = family->is_hybrid || json_bool_or(text, "norm_topk_prob", false);
}

Config config_from_json(const Json *root) {
    const Json *text = json_find(json_object(root), "text_config");
    text = text ? json_object(text) : root;
    const Family *family = read_family(root);
    refuse_what_needs_more(root, text, family);

    Config config = {.model_type = family->name, .has_qk_norms = family->has_qk_norms};
    config.has_qkv_biases = family->has_qkv_biases;
    config.vocabulary = read_size(text, "vocab_size", 1 << 24, 1);
    config.channels = read_size(text, "hidden_size", MAX_CHANNELS, 8);
    config.n_layers = read_size(text, "num_hidden_layers", MAX_LAYERS, 1);
    config.tied = json_bool_or(root, "tie_word_embeddings", json_bool_or(text, "tie_word_embeddings", false));
    config.pad_token = (int)json_int_or(text, "pad_token_id", -config.vocabulary, config.vocabulary - 1, -1);
    if (config.pad_token < 0 && json_find(text, "pad_token_id")) config.pad_token += config.vocabulary;
    config.norm_offset = family->is_hybrid ? 1 : 0;
    config.norm_eps = (float)json_positive_or(text, "rms_norm_eps", 1e-6);
    read_layer_types(&config, text, family);
    read_attention(&config, text, family);
    read_rope(&config, root, text, family);
    if (memchr(config.is_attention, false, config.n_layers)) read_delta(&config, text);
    read_experts(&config, text, family);
    if (memchr(config.has_experts, false, config.n_layers))
        config.ffn = read_size(text, "intermediate_size", MAX_FFN, 8);
    return config;
}

Config config_read(const char *model_folder) {
    char *path = format_text("%s/config.json", model_folder);
    Json *root = json_read_file(path);
    Config config = config_from_json(root);
    json_free(root);
    free(path);
    return config;
}

void config_check_kernels(const Config *config) {
    const char *needed = attention_requirement(config->attention);
    if (needed) {
        fail_input("config.json: head_dim is %d, and this build's attention needs %s.", config->attention.head_size,
                   needed);
    }
    needed = rope_requirement(config->attention);
    if (needed) {
        fail_input("config.json: RoPE turns %d dimensions of a head, and this build's kernel needs %s.",
                   config->attention.rotary_size, needed);
    }
    needed = config->delta.head_size ? delta_rule_requirement(config->delta) : NULL;
    if (needed) {
        fail_input("config.json: linear_key_head_dim is %d, and this build's delta rule needs %s.",
                   config->delta.head_size, needed);
    }
}

void config_check_format(const Config *config, Format format) {
    if (config->experts.chosen > MAX_CHOSEN) {
        fail_input("config.json: num_experts_per_tok is %d, and a token can go to at most %d experts.",
                   config->experts.chosen, MAX_CHOSEN);
    }
    if (format == FORMAT_FLOATX) return;
    if (format == FORMAT_E4M3 && config->experts.count > 0) {
        fail_input("--fp8 is for dense models: the experts' products have no FP8 kernel. Use --int8.");
    }
    const char *flag = format == FORMAT_INT8 ? "--int8" : "--fp8";
    const int multiple = format == FORMAT_INT8 ? ROTATION : 16;
    const struct {
        const char *key;
        int size;
    } sizes[] = {{"hidden_size", config->channels},
                 {"intermediate_size", config->ffn},
                 {"moe_intermediate_size", config->experts.ffn},
                 {"shared_expert_intermediate_size", config->experts.shared_ffn},
                 {"head_dim", config->attention.head_size},
                 {"linear_key_head_dim", config->delta.head_size}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        if (sizes[i].size % multiple == 0) continue;
        fail_input("%s needs widths that are multiples of %d, and config.json's %s is %d.", flag, multiple,
                   sizes[i].key, sizes[i].size);
    }
    const int ffn = MAX(config->ffn, MAX(config->experts.ffn, config->experts.shared_ffn));
    const int widest = MAX(ffn, MAX(delta_value_width(config->delta), attention_out_width(config->attention)));
    if (format == FORMAT_INT8 && widest > INT8_WIDEST_ROW) {
        fail_input("--int8 takes matrices with up to %d columns, and this model has one with %d.", INT8_WIDEST_ROW,
                   widest);
    }
}

void config_check_model(const char *model_folder, Format format) {
    const Config config = config_read(model_folder);
    config_check_format(&config, format);
    config_check_kernels(&config);
    say("this build can train the %s model in %s", config.model_type, model_folder);
}

float *config_rope_table(const Config *config, int positions) {
    return rope_table(&config->rope, config->attention.rotary_size, positions);
}
