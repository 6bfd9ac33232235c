#include "lib/run/freeze.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "lib/hf/model_files.h"
#include "lib/ranks/ranks.h"

// The checkpoint's tensors. One that is no parameter, such as the vision tower's, is never trained anyway.
typedef struct {
    const char *folder;
    const ParameterTable *table;
    char **names;
    int *parameters;  // or -1
    int count;
} Names;

static void add_name(Names *names, char *name, int parameter) {
    names->names = reallocate(names->names, names->count + 1, sizeof *names->names);
    names->parameters = reallocate(names->parameters, names->count + 1, sizeof *names->parameters);
    names->names[names->count] = name;
    names->parameters[names->count++] = parameter;
}

static void read_names(void *context) {
    Names *names = context;
    ModelFiles model = model_files_open(names->folder, names->table);
    for (const StoredTensor *tensor = model.files.tensors; tensor < model.files.tensors + model.files.n_tensors;
         tensor++) {
        const Parameter *parameter = model_files_parameter(&model, tensor);
        add_name(names, format_text("%s", tensor->name), parameter ? (int)(parameter - names->table->parameters) : -1);
    }
    safetensors_close(&model.files);
    free(model.tensors);
}

// --plan and --bench need no weights. The names are then those that transformers would save for this config.
static void derive_names(Names *names) {
    char *path = format_text("%s/config.json", names->folder);
    Json *config = json_read_file(path);
    const char *prefix = json_find(config, "text_config") ? "model.language_model." : "model.";
    for (int p = 0; p < names->table->n_parameters; p++) {
        const char *name = names->table->parameters[p].name;
        add_name(names, format_text("%s%s", strcmp(name, "lm_head.weight") == 0 ? "" : prefix, name), p);
    }
    json_free(config);
    free(path);
}

static void match(bool *frozen, const Names *names, const char *pattern) {
    int matched = 0, example = 0;
    uint64_t elements = 0;
    for (int i = 0; i < names->count; i++) {
        const int p = names->parameters[i];
        if (p >= 0 && strstr(names->names[i], ".0.mlp.up_proj.")) example = i;
        if (fnmatch(pattern, names->names[i], FNM_EXTMATCH) != 0) continue;
        matched++;
        if (p >= 0 && !frozen[p]) elements += names->table->parameters[p].elements;
        if (p >= 0) frozen[p] = true;
    }
    if (matched == 0) {
        const bool means_tied_head = names->table->parameters[0].alias && strstr(pattern, "lm_head");
        fail_input("--freeze: %s matches no tensor. A pattern must match whole names, as '*.mlp.*' does %s.%s", pattern,
                   names->names[example], means_tied_head ? " This model's head is its embed_tokens.weight." : "");
    }
    say("--freeze %s matches %d tensor%s, and freezes %s parameters", pattern, matched, matched == 1 ? "" : "s",
        with_commas(elements).text);
}

bool *freeze_choose(const Options *options, const ParameterTable *table) {
    bool *frozen = allocate(table->n_parameters, sizeof *frozen);
    if (!options->freeze || options->eval_only) return frozen;
    Names names = {options->model, table, NULL, NULL, 0};
    Failure failure;  // a run that needs the weights has opened them already
    if (!try_call(read_names, &names, &failure)) derive_names(&names);

    char *patterns = format_text("%s", options->freeze), *rest = NULL;
    char *pattern = strtok_r(patterns, ", ", &rest);
    if (!pattern) fail_input("--freeze: expected a pattern such as '*.mlp.*', found \"%s\".", options->freeze);
    for (; pattern; pattern = strtok_r(NULL, ", ", &rest)) match(frozen, &names, pattern);
    if (!memchr(frozen, false, table->n_parameters)) {
        fail_input("--freeze leaves nothing to train. To measure the model as it is, use --eval-only.");
    }
    for (int i = 0; i < names.count; i++) free(names.names[i]);
    free(names.names), free(names.parameters), free(patterns);
    return frozen;
}
