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

void adapter_servers_print(const Adapters *adapters, const Config *config) {
    const bool stops_sglang = adapts(adapters, "linear_attn.in_proj_");
    // Its converter reorders the value heads where a key head has several, and cannot do that to an adapter's columns.
    const bool stops_llama_cpp =
        adapts(adapters, "linear_attn.out_proj") && config->delta.value_heads > config->delta.key_heads;
    if (!stops_sglang && !stops_llama_cpp) return;
    if (stops_sglang) say("serving: SGLang cannot load an adapter of linear_attn's in_proj_qkv, _z, _a or _b");
    if (stops_llama_cpp) say("serving: llama.cpp cannot convert an adapter of linear_attn's out_proj");
    say("serving: use the merged model there, or train with --lora-modules " ATTENTION_MODULES "%s",
        config->experts.count > 0 ? "" : ",gate_proj,up_proj,down_proj");
}
