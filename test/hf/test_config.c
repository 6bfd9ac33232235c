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

int main(void) {
    RUN(config_numbers_must_fit_fp32);
    return tests_exit_status();
}
