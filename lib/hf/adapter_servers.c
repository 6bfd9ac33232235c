#include "lib/hf/adapter_servers.h"

#include <string.h>

#include "lib/ranks/ranks.h"

#define ATTENTION_MODULES "q_proj,k_proj,v_proj,o_proj"

static bool adapts(const Adapters *adapters, const char *part_of_name) {
    for (int p = 0; p < adapters->base->n_parameters; p++) {
        if (adapters->a[p] >= 0 && strstr(adapters->base->parameters[p].name, part_of_name)) return true;
    }
    return false;
}

// docs/lora.md gives the sources.
void adapter_servers_print(const Adapters *adapters, const Config *config) {
    const bool q = adapts(adapters, "q_proj"), k = adapts(adapters, "k_proj"), v = adapts(adapters, "v_proj");
    const bool gate_up = adapts(adapters, ".experts.gate_up_proj"), down = adapts(adapters, ".experts.down_proj");
    const struct {
        bool holds;
        const char *text;
    } limits[] = {
        {adapts(adapters, "linear_attn.in_proj_"),
         "SGLang cannot load an adapter of linear_attn's in_proj_qkv, _z, _a or _b"},
        {(q || k || v) && !(q && v),
         "SGLang cannot load an adapter of q_proj, k_proj or v_proj without both q_proj and v_proj"},
        {gate_up || down, "SGLang cannot load an adapter of the routed experts"},
        {gate_up != down, "vLLM cannot load an adapter of just one of the experts' gate_up_proj and down_proj"},
        {gate_up && down && strcmp(config->model_type, "qwen3_moe") == 0,
         "vLLM loads an adapter of Qwen3's experts only with --enable-mixed-moe-lora-format and is_3d_lora_weight"},
        // Its converter reorders the value heads where a key head has several, and cannot do that to A's columns.
        {adapts(adapters, "linear_attn.out_proj") && config->delta.value_heads > config->delta.key_heads,
         "llama.cpp cannot convert an adapter of linear_attn's out_proj"},
    };
    bool any = false;
    for (int i = 0; i < COUNT_OF(limits); i++) {
        if (limits[i].holds) say("serving: %s", limits[i].text), any = true;
    }
    if (!any) return;
    say("serving: use the merged model there, or train with --lora-modules " ATTENTION_MODULES "%s",
        config->experts.count > 0 ? "" : ",gate_proj,up_proj,down_proj");
}
