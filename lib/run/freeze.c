#include "lib/run/freeze.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "lib/hf/config.h"
#include "lib/hf/model_files.h"
#include "lib/ranks/ranks.h"

// A tensor of the checkpoint. One that is no parameter, such as the vision tower's, is never trained anyway.
typedef struct {
    char *text;
    int parameter;  // or -1
    bool is_part;   // of several: one expert's matrix
    bool is_matched;
} Name;

typedef struct {
    const char *folder;
    const ParameterTable *table;
    Name *names;
    int count;
} Names;

static void read_names(void *context) {
    Names *names = context;
    ModelFiles model = model_files_open(names->folder, names->table);
    names->names = allocate(model.files.n_tensors, sizeof(Name));
    for (const ModelTensor *tensor = model.tensors; tensor < model.tensors + model.files.n_tensors; tensor++) {
        if (tensor->is_scales) continue;
        const int p = tensor->parameter ? (int)(tensor->parameter - names->table->parameters) : -1;
        names->names[names->count++] =
            (Name){format_text("%s", tensor->stored->name), p, .is_part = p >= 0 && model.parts[p].count > 1};
    }
    model_files_close(&model);
}

static void add_name(Names *names, const char *prefix, const char *name, int parameter, bool is_part) {
    names->names = reallocate(names->names, names->count + 1, sizeof(Name));
    names->names[names->count++] = (Name){format_text("%s%s", prefix, name), parameter, .is_part = is_part};
}

// --plan and --bench need no weights. The names are then those of the releases, where Qwen3's experts are split.
static void derive_names(Names *names) {
    const char *prefix = prefix_for_config(names->folder);
    const bool splits_experts = strcmp(config_read(names->folder).model_type, "qwen3_moe") == 0;
    for (int p = 0; p < names->table->n_parameters; p++) {
        const Parameter *parameter = &names->table->parameters[p];
        if (splits_experts && is_of_experts(parameter)) {
            char *name = NULL;
            for (int part = 0; (name = split_expert_name(parameter, part)); part++) {
                add_name(names, prefix, name, p, true);
                free(name);
            }
        } else {
            add_name(names, strcmp(parameter->name, "lm_head.weight") == 0 ? "" : prefix, parameter->name, p, false);
        }
    }
}

static void match(bool *frozen, const Names *names, const char *pattern) {
    int matched = 0, example = 0;
    uint64_t elements = 0;
    for (int i = 0; i < names->count; i++) {
        Name *name = &names->names[i];
        const int p = name->parameter;
        if (p >= 0 && (strstr(name->text, ".0.mlp.up_proj.") || strstr(name->text, ".0.mlp.gate."))) example = i;
        if (fnmatch(pattern, name->text, FNM_EXTMATCH) != 0) continue;
        matched++, name->is_matched = true;
        if (p >= 0 && !frozen[p]) elements += names->table->parameters[p].elements;
        if (p >= 0) frozen[p] = true;
    }
    if (matched == 0) {
        const bool means_tied_head = names->table->parameters[0].alias && strstr(pattern, "lm_head");
        fail_input("--freeze: %s matches no tensor. A pattern must match whole names, as '*.mlp.*' does %s.%s", pattern,
                   names->names[example].text, means_tied_head ? " This model's head is its embed_tokens.weight." : "");
    }
    say("--freeze %s matches %d tensor%s, and freezes %s parameters", pattern, matched, matched == 1 ? "" : "s",
        with_commas(elements).text);
}

static void refuse_frozen_in_part(const bool *frozen, const Names *names) {
    for (const Name *name = names->names; name < names->names + names->count; name++) {
        if (!name->is_part || name->is_matched || !frozen[name->parameter]) continue;
        fail_input(
            "--freeze leaves out %s, and matches others of %s, which trains or freezes as a whole. Match them all, as "
            "'*.experts.*' does.",
            name->text, names->table->parameters[name->parameter].name);
    }
}

bool *freeze_choose(const Options *options, const ParameterTable *table) {
    bool *frozen = allocate(table->n_parameters, sizeof *frozen);
    if (!options->freeze || options->eval_only) return frozen;
    Names names = {options->model, table, NULL, 0};
    Failure failure;  // a run that needs the weights has opened them already
    if (!try_call(read_names, &names, &failure)) derive_names(&names);

    char *patterns = format_text("%s", options->freeze), *rest = NULL;
    char *pattern = strtok_r(patterns, ", ", &rest);
    if (!pattern) fail_input("--freeze: expected a pattern such as '*.mlp.*', found \"%s\".", options->freeze);
    for (; pattern; pattern = strtok_r(NULL, ", ", &rest)) match(frozen, &names, pattern);
    refuse_frozen_in_part(frozen, &names);
    if (!memchr(frozen, false, table->n_parameters)) {
        fail_input("--freeze leaves nothing to train. To measure the model as it is, use --eval-only.");
    }
    for (int i = 0; i < names.count; i++) free(names.names[i].text);
    free(names.names), free(patterns);
    return frozen;
}
