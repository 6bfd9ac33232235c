// The input is config.json. What is accepted must be a model that can be wired.
#include <math.h>

#include "dev/fuzz/harness.h"
#include "lib/hf/config.h"

static void fuzz(char *data, size_t bytes) {
    Json *root = json_parse(data, bytes, "config.json");
    Config config = config_from_json(root);
    json_free(root);
    AttentionShape attention = config.attention;
    REQUIRE(attention.heads % attention.kv_heads == 0 && attention.rotary_size <= attention.head_size);
    REQUIRE(config.delta.head_size == 0 || config.delta.value_heads % config.delta.key_heads == 0);
    REQUIRE(config.norm_eps > 0 && isfinite(config.norm_eps));
    float *rope = config_rope_table(&config, 2);
    for (int i = 0; i < 2 * attention.rotary_size; i++) REQUIRE(isfinite(rope[i]));
    free(rope);
}
