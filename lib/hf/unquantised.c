#include "lib/hf/unquantised.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/json.h"
#include "lib/ranks/ranks.h"

// The trees that are edited here were read for that purpose, and nothing else sees them.
static Json *editable(const Json *value) { return (Json *)value; }

typedef bool (*Test)(const char *key, const ModelFiles *model);

// Returns whether it removed any. `object` may be NULL.
static bool remove_members(const Json *object, Test is_unwanted, const ModelFiles *model) {
    if (!object) return false;
    const int count = object->count;
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (!is_unwanted(object->items[i].key, model)) editable(object->items)[kept++] = object->items[i];
    }
    editable(object)->count = kept;
    return kept < count;
}

static void replace_value(const Json *member, JsonType type, const char *text) {
    Json *value = editable(member);
    if (value) value->type = type, value->text = text, value->count = (int)strlen(text);
}

static Json *read_source(const ModelFiles *model, const char *name) {
    char *path = format_text("%s/%s", model->folder, name);
    Json *root = json_read_file(path);
    free(path);
    return root;
}

static void replace_file(const char *folder, const char *name, const Json *root) {
    char *path = format_text("%s/%s", folder, name), *text = json_text(root), *line = format_text("%s\n", text);
    remove_tree(path);
    write_whole_file(path, line, strlen(line));
    free(path), free(text), free(line);
}

static bool is_quantization(const char *key, const ModelFiles *model) {
    (void)model;
    return strcmp(key, "quantization_config") == 0;
}

static bool unquantise_level(const Json *config) {
    replace_value(json_find(config, "dtype"), JSON_STRING, "bfloat16");
    replace_value(json_find(config, "torch_dtype"), JSON_STRING, "bfloat16");
    return json_find(config, "quantization_config") && remove_members(config, is_quantization, NULL);
}

static void rewrite_config(const char *folder, const ModelFiles *model) {
    Json *root = read_source(model, "config.json");
    const bool at_top = unquantise_level(root), in_text = unquantise_level(json_find(root, "text_config"));
    if (at_top || in_text) {
        replace_file(folder, "config.json", root);
        say("writing config.json without quantization_config: the export is in BF16");
    }
    json_free(root);
}

static bool names_scales(const char *key, const ModelFiles *model) {
    return model->tensors[safetensors_find(&model->files, key) - model->files.tensors].is_scales;
}

static void rewrite_index(const char *folder, const ModelFiles *model) {
    uint64_t bytes = 0;
    for (const ModelTensor *tensor = model->tensors; tensor < model->tensors + model->files.n_tensors; tensor++) {
        if (!tensor->is_scales) bytes += tensor->stored->bytes * (tensor->scales ? dtype_bytes(tensor->dtype) : 1);
    }
    char total[24];
    snprintf(total, sizeof total, "%" PRIu64, bytes);
    Json *root = read_source(model, SAFETENSORS_INDEX);
    replace_value(json_find(json_find(root, "metadata"), "total_size"), JSON_NUMBER, total);
    remove_members(json_get(root, "weight_map"), names_scales, model);
    replace_file(folder, SAFETENSORS_INDEX, root);
    json_free(root);
}

void describe_as_unquantised(const char *folder, const ModelFiles *model) {
    rewrite_config(folder, model);
    bool has_scales = false;
    for (int t = 0; t < model->files.n_tensors; t++) has_scales |= model->tensors[t].is_scales;
    if (has_scales && model->files.has_index) rewrite_index(folder, model);
}
