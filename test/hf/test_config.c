#include "lib/hf/config.h"
#include "test/check.h"

static Config read_llama_with(const char *member) {
    char *text = format_text(
        "{\"model_type\": \"llama\", \"vocab_size\": 9, \"hidden_size\": 64, \"intermediate_size\": 8, "
        "\"num_hidden_layers\": 2, \"num_attention_heads\": 4, %s}",
        member);
    write_text("config.json", text);
    free(text);
    return config_read(".");
}

// As fp32 these would be 0 or infinite, and the norms or RoPE would give NaN.
static void config_numbers_must_fit_fp32(void) {
    CHECK(read_llama_with("\"rms_norm_eps\": 1e-12").norm_eps == 1e-12f);
    CHECK_REFUSED(read_llama_with("\"rms_norm_eps\": 1e-62"), "*\"rms_norm_eps\": expected *found 1e-62.");
    CHECK_REFUSED(read_llama_with("\"rms_norm_eps\": 1e62"), "*\"rms_norm_eps\": expected *found 1e+62.");
    CHECK_REFUSED(read_llama_with("\"rope_theta\": 1e-62"), "*\"rope_theta\": expected *found 1e-62.");
}

static void config_points_out_rope_settings_that_do_nothing(void) {
    CHECK(!read_llama_with("\"rope_scaling\": {\"rope_type\": \"default\", \"factor\": 1}").rope.warning);
    CHECK(read_llama_with("\"rope_scaling\": {\"factor\": 4}").rope.warning);
    CHECK(read_llama_with("\"rope_parameters\": {\"rope_type\": \"default\", \"type\": \"yarn\", \"factor\": 4}")
              .rope.warning);
    CHECK_REFUSED(
        read_llama_with("\"rope_parameters\": {\"rope_theta\": 5}, \"rope_scaling\": {\"rope_type\": \"default\"}"),
        "*lose what rope_parameters says*");
}

static Config parse_mixture(const char *type, const char *members) {
    char *text = format_text(
        "{\"model_type\": \"%s\", \"vocab_size\": 9, \"hidden_size\": 64, \"num_hidden_layers\": 4, "
        "\"num_attention_heads\": 4, \"full_attention_interval\": 1, \"moe_intermediate_size\": 16, "
        "\"num_experts_per_tok\": 2, %s}",
        type, members);
    Json *root = json_parse(text, strlen(text), "config.json");
    Config config = config_from_json(root);
    json_free(root), free(text);
    return config;
}

static void config_says_which_layers_have_experts(void) {
    Config some = parse_mixture(
        "qwen3_moe",
        "\"num_local_experts\": 5, \"intermediate_size\": 8, \"decoder_sparse_step\": 2, \"mlp_only_layers\": [3]");
    CHECK(memcmp(some.has_experts, (bool[]){false, true, false, false}, 4) == 0);
    CHECK(some.experts.count == 5 && some.experts.chosen == 2 && some.experts.ffn == 16 && some.ffn == 8);
    CHECK(!some.experts.normalizes && some.experts.shared_ffn == 0 && some.attention.head_size == 16);

    Config all = parse_mixture("qwen3_5_moe_text",
                               "\"num_experts\": 3, \"shared_expert_intermediate_size\": 24, \"mlp_only_layers\": [3]");
    CHECK(!memchr(all.has_experts, false, 4) && all.ffn == 0 && all.experts.normalizes && all.experts.shared_ffn == 24);

    CHECK_REFUSED(parse_mixture("qwen3_moe", "\"num_experts\": 1"), "*\"num_experts_per_tok\"*");
    CHECK_REFUSED(parse_mixture("qwen3_moe", "\"num_experts\": 4, \"num_local_experts\": 5"), "*\"num_experts\"*");
    CHECK_REFUSED(parse_mixture("qwen3_moe", "\"num_experts\": 4, \"mlp_only_layers\": [4]"), "*\"mlp_only_layers\"*");
    CHECK_REFUSED(parse_mixture("qwen3", "\"num_experts\": 4"), "*a qwen3 model has no experts.");
}

int main(void) {
    RUN(config_says_which_layers_have_experts);
    RUN(config_numbers_must_fit_fp32);
    RUN(config_points_out_rope_settings_that_do_nothing);
    return tests_exit_status();
}
