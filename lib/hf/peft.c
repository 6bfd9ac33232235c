#include "lib/hf/peft.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/mman.h>

#include "lib/base/error.h"
#include "lib/base/json.h"
#include "lib/hf/hub_name.h"

#define PEFT_PREFIX "base_model.model."

// `factor` is "layers.0.mlp.up_proj.lora_A.weight".
static const StoredTensor *find_factor(const Safetensors *file, const char *factor) {
    return find_under_any_prefix(file, PEFT_PREFIX, factor);
}

// PEFT writes every option; one that is in use is true, a word, or a list or object with something in it.
static void refuse_variants(const Json *config) {
    const char *type = json_string(json_get(config, "peft_type"));
    if (strcmp(type, "LORA") != 0) json_fail(json_get(config, "peft_type"), "expected LORA, found %s.", type);
    const char *keys[] = {
        "use_dora",       "use_rslora", "use_qalora",        "rank_pattern",    "alpha_pattern",
        "fan_in_fan_out", "lora_bias",  "layer_replication", "modules_to_save", "alora_invocation_tokens"};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        const Json *value = json_find(config, keys[i]);
        if (value && (value->type == JSON_BOOL ? json_bool(value) : value->count > 0)) {
            json_fail(value, "train_qwen trains plain LoRA, without this option.");
        }
    }
}

// These ways to start an adapter change the base's weights too, which the adapter's files do not hold.
static void refuse_changed_base(const Json *start) {
    const char *methods[] = {"pissa", "olora", "corda", "astra", "loftq", "lora_ga"};
    for (int i = 0; start && start->type == JSON_STRING && i < COUNT_OF(methods); i++) {
        if (strncasecmp(start->text, methods[i], strlen(methods[i])) != 0) continue;
        json_fail(start,
                  "an adapter that began with %s fits only the changed weights that PEFT makes for it. Merge it there, "
                  "and train the result.",
                  start->text);
    }
}

static const StoredTensor *factor_at(const PeftFiles *peft, const Parameter *matrix, bool is_a, bool deeper) {
    char *name = adapters_factor_name(matrix, is_a, deeper);
    const StoredTensor *tensor = find_factor(&peft->file, name);
    free(name);
    return tensor;
}

// The keys of the experts' factors do not say which of the two parameters they adapt. Their shapes do.
const StoredTensor *peft_factor(const PeftFiles *peft, const Parameter *matrix, char letter) {
    if (!matrix->is_adaptable) return NULL;
    if (!is_of_experts(matrix)) return factor_at(peft, matrix, letter == 'A', false);
    for (int deeper = 0; deeper <= 1; deeper++) {
        const StoredTensor *a = factor_at(peft, matrix, true, deeper), *b = factor_at(peft, matrix, false, deeper);
        if (a && b && a->shape[1] == matrix_in(matrix) && b->shape[0] == matrix_out(matrix))
            return letter == 'A' ? a : b;
    }
    return NULL;
}

// Marks the tensor as used.
static bool has_factor(const PeftFiles *peft, bool *used, const Parameter *matrix, char letter) {
    const Safetensors *file = &peft->file;
    const StoredTensor *tensor = peft_factor(peft, matrix, letter);
    if (!tensor) return false;
    int64_t shape[2];
    adapters_factor_shape(shape, matrix, peft->lora.rank, letter == 'A');
    if (!is_float_tensor(tensor) || tensor->n_dims != 2 || memcmp(tensor->shape, shape, sizeof shape) != 0) {
        fail_input("%s: %s: expected floats of shape %s, found %s of shape %s. The adapter is for another model.",
                   file->files[0].file.path, tensor->name, shape_text(shape, 2).text, tensor->dtype_name,
                   shape_text(tensor->shape, tensor->n_dims).text);
    }
    used[tensor - file->tensors] = true;
    return true;
}

PeftFiles peft_open(const char *folder, const ParameterTable *base) {
    char *config_path = format_text("%s/adapter_config.json", folder);
    char *path = format_text("%s/" ADAPTER_FILE, folder);
    Json *config = json_read_file(config_path);
    refuse_variants(json_object(config));
    refuse_changed_base(json_find(config, "init_lora_weights"));
    int rank = (int)json_int(json_get(config, "r"), 1, MAX_LORA_RANK);
    double alpha = json_double(json_get(config, "lora_alpha"));
    PeftFiles peft = {safetensors_open_file(path), {.rank = rank, .alpha = alpha}, NULL};

    bool *chosen = allocate(base->n_parameters, sizeof *chosen), *used = allocate(peft.file.n_tensors, sizeof *used);
    for (int p = 0; p < base->n_parameters; p++) {
        chosen[p] = has_factor(&peft, used, &base->parameters[p], 'A');
        if (chosen[p] != has_factor(&peft, used, &base->parameters[p], 'B')) {
            fail_input("%s has only one of lora_A and lora_B for %s.", path, base->parameters[p].name);
        }
    }
    if (peft.file.n_tensors == 0) fail_input("%s holds no tensor.", path);
    for (int t = 0; t < peft.file.n_tensors; t++) {
        if (used[t]) continue;
        fail_input("%s: %s adapts no linear module of this model's layers, and would be lost.", path,
                   peft.file.tensors[t].name);
    }
    peft.lora.modules = adapters_module_list(base, chosen);
    json_free(config);
    free(config_path), free(path), free(chosen), free(used);
    return peft;
}

static void read_factor(float *out, const void *context, const Parameter *factor, Array array, Range range) {
    (void)array;
    const PeftFiles *peft = context;
    read_finite(out, &peft->file, find_factor(&peft->file, factor->name), range);
}

Source peft_as_source(const PeftFiles *peft) { return (Source){.read = read_factor, .context = peft}; }

// One expert's B is spread over all of the tensor. Through a map, only its own values are read.
PeftFiles peft_open_for_merging(const char *path, LoraOptions lora) {
    PeftFiles peft = {safetensors_open_file(path), lora, NULL};
    const File *file = &peft.file.files[0].file;
    peft.mapped = mmap(NULL, file->bytes, PROT_READ, MAP_PRIVATE, file->descriptor, 0);
    if (peft.mapped == MAP_FAILED) fail_run("%s: cannot map: %s.", path, strerror(errno));
    return peft;
}

void peft_close(PeftFiles *peft) {
    if (peft->mapped) munmap((void *)peft->mapped, peft->file.files[0].file.bytes);
    safetensors_close(&peft->file);
}

void peft_read_for_rows(float *a, float *b, const PeftFiles *peft, const Parameter *matrix, Range elements) {
    const size_t rank = peft->lora.rank, in = matrix_in(matrix), out = matrix_out(matrix),
                 experts = matrix_count(matrix);
    const size_t expert = elements.first / in / out, first_row = elements.first / in % out;
    safetensors_read(a, &peft->file, peft_factor(peft, matrix, 'A'), expert * rank * in, rank * in);
    const float *all_b = (const float *)(peft->mapped + peft_factor(peft, matrix, 'B')->offset);
    for (size_t i = 0; i < elements.count / in * rank; i++) b[i] = all_b[(first_row * rank + i) * experts + expert];
}

char **peft_tensor_names(const Adapters *adapters, const ModelFiles *source) {
    char **names = allocate(adapters->table.n_parameters, sizeof *names);
    for (int f = 0; f < adapters->table.n_parameters; f++) {
        names[f] = format_text(PEFT_PREFIX "%s%s", source->module_prefix, adapters->table.parameters[f].name);
    }
    return names;
}

// PEFT takes the experts as parameters, and all else as modules.
static void write_targets(FILE *out, const Adapters *adapters, bool experts) {
    const ParameterTable *base = adapters->base;
    bool *chosen = allocate(base->n_parameters, sizeof *chosen);
    for (int p = 0; p < base->n_parameters; p++) {
        chosen[p] = adapters->a[p] >= 0 && is_of_experts(&base->parameters[p]) == experts;
    }
    char *names = adapters_module_list(base, chosen), *rest = NULL;
    if (*names || !experts) {
        fprintf(out, ",\n  \"target_%s\": [", experts ? "parameters" : "modules");
        for (char *name = strtok_r(names, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
            fprintf(out, "%s\"%s\"", name == names ? "" : ", ", name);
        }
        fprintf(out, "]");
    }
    free(chosen), free(names);
}

void peft_write_config(const char *folder, const Adapters *adapters, const ModelFiles *source) {
    char *base = hub_name_of(source->folder);
    if (!base) base = realpath(source->folder, NULL);
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (!out) fail_run("out of host memory");
    fprintf(out, "{\n  \"peft_type\": \"LORA\",\n  \"task_type\": \"CAUSAL_LM\",\n  \"base_model_name_or_path\": ");
    json_write_string(out, base ? base : source->folder);
    fprintf(out, ",\n  \"r\": %d,\n  \"lora_alpha\": ", adapters->rank);
    json_write_double(out, adapters->alpha);
    fprintf(out, ",\n  \"lora_dropout\": 0.0,\n  \"bias\": \"none\"");
    write_targets(out, adapters, false);
    write_targets(out, adapters, true);
    fprintf(out, "\n}\n");
    fclose(out);

    char *path = format_text("%s/adapter_config.json", folder);
    write_whole_file(path, text, bytes);
    free(base), free(text), free(path);
}
