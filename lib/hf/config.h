// A checkpoint's config.json: the sizes, and which parts of the wiring this model has. Refuses what would need more.
#pragma once

#include "kernels/experts.h"
#include "lib/hf/rope.h"

BEGIN_C_LINKAGE

#define MAX_LAYERS 256

// A mixture of experts, in place of a layer's MLP.
typedef struct {
    int count, chosen;  // E in a layer, and the k of them that a token goes to
    int ffn;            // the width of each
    int shared_ffn;     // that of the expert which every token goes to, or 0
    bool normalizes;    // the chosen experts' weights are divided by their sum
} ExpertConfig;

typedef struct {
    const char *model_type;  // of the family: never the one that ends in _text
    int vocabulary, channels, n_layers;
    int ffn;                        // of a dense MLP; 0 if no layer has one
    bool is_attention[MAX_LAYERS];  // else Gated DeltaNet
    bool has_experts[MAX_LAYERS];   // else a dense MLP
    bool tied;                      // the head is the embedding
    int pad_token;                  // or -1. As in transformers, looking it up gives the embedding no gradient
    bool has_qk_norms, has_qkv_biases;
    float norm_offset, norm_eps;  // a norm's scale is norm_offset + weight
    Rope rope;
    AttentionShape attention;
    DeltaShape delta;      // zeros if no layer has it
    ExpertConfig experts;  // likewise
} Config;

Config config_read(const char *model_folder);
Config config_from_json(const Json *root);

// Refuses sizes that this back end has no kernel for.
void config_check_kernels(const Config *config);
void config_check_format(const Config *config, Format format);

// All of those checks, for a model whose weights have not been fetched yet. Prints that it passed.
void config_check_model(const char *model_folder, Format format);

// The `rope` of qk_norm_rope_forward(), to be freed.
float *config_rope_table(const Config *config, int positions);

END_C_LINKAGE
