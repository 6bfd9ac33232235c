#include "lib/hf/model_files.h"

#include <stdlib.h>

#include "lib/base/crc32.h"
#include "lib/base/json.h"
#include "lib/hf/block_scales.h"
#include "lib/ranks/ranks.h"

#define FINGERPRINT_VALUES 256
#define MULTIMODAL_PREFIX "model.language_model."
#define TEXT_ONLY_PREFIX "model."

static const char *const prefixes[] = {MULTIMODAL_PREFIX, TEXT_ONLY_PREFIX, ""};

const StoredTensor *find_under_any_prefix(const Safetensors *files, const char *outer_prefix, const char *name) {
    const StoredTensor *tensor = NULL;
    for (int i = 0; name && !tensor && i < COUNT_OF(prefixes); i++) {
        char *full_name = format_text("%s%s%s", outer_prefix, prefixes[i], name);
        tensor = safetensors_find(files, full_name);
        free(full_name);
    }
    return tensor;
}

const char *prefix_for_config(const char *folder) {
    char *path = format_text("%s/config.json", folder);
    Json *config = json_read_file(path);
    const char *prefix = json_find(config, "text_config") ? MULTIMODAL_PREFIX : TEXT_ONLY_PREFIX;
    json_free(config);
    free(path);
    return prefix;
}

static const char *path_of(const Safetensors *files, const StoredTensor *tensor) {
    return files->files[tensor->file].file.path;
}

// ---------------------------------------------------------------------------------------------------------------------
// Matching

static ModelTensor *find_tensor(const ModelFiles *model, const char *name) {
    const StoredTensor *stored = find_under_any_prefix(&model->files, "", name);
    return stored ? &model->tensors[stored - model->files.tensors] : NULL;
}

static void pair_with_scales(ModelFiles *model) {
    for (int t = 0; t < model->files.n_tensors; t++) {
        ModelTensor *tensor = &model->tensors[t];
        tensor->stored = &model->files.tensors[t];
        tensor->scales = find_block_scales(&model->files, tensor->stored);
        tensor->dtype = tensor->scales ? DTYPE_BF16 : tensor->stored->dtype;
        if (tensor->scales) model->tensors[tensor->scales - model->files.tensors].is_scales = true;
    }
}

static NO_RETURN void fail_missing(const ModelFiles *model, const char *name) {
    fail_input("%s: config.json implies a tensor named %s, and the weights have none. Download the model again.",
               model->folder, name);
}

static void check_tensor(const ModelFiles *model, const ModelTensor *tensor, const int64_t *shape, int n_dims) {
    const StoredTensor *stored = tensor->stored;
    const char *path = path_of(&model->files, stored);
    if (!is_float_tensor(stored) && !tensor->scales) {
        fail_input(
            "%s: %s: expected BF16, F16, F32 or F8_E4M3, found %s. This checkpoint is quantised; train from its BF16 "
            "release.",
            path, stored->name, stored->dtype_name);
    }
    if (!has_shape(stored, shape, n_dims)) {
        fail_input("%s: %s: config.json implies the shape %s, found %s. The two files are not of one model.", path,
                   stored->name, shape_text(shape, n_dims).text, shape_text(stored->shape, stored->n_dims).text);
    }
}

static void add_part(ModelFiles *model, const Parameter *parameter, ModelTensor *tensor) {
    ParameterParts *parts = &model->parts[parameter - model->table->parameters];
    tensor->parameter = parameter, tensor->first = parts->count * tensor->stored->elements;
    parts->tensors[parts->count++] = tensor;
}

// The table has a layer's experts fused: experts.gate_up_proj is (E, 2 F, C). A checkpoint may instead have
// experts.0.gate_proj.weight, experts.0.up_proj.weight, experts.1.gate_proj.weight and so on, (F, C) each.
static const struct {
    const char *fused, *split[2];
    int count;
} expert_matrices[] = {{"experts.gate_up_proj", {"gate_proj", "up_proj"}, 2}, {"experts.down_proj", {"down_proj"}, 1}};

char *split_expert_name(const Parameter *parameter, int part) {
    for (int m = 0; m < COUNT_OF(expert_matrices); m++) {
        const char *fused = strstr(parameter->name, expert_matrices[m].fused);
        const int each = expert_matrices[m].count;
        if (!fused || part >= each * matrix_count(parameter)) continue;
        return format_text("%.*sexperts.%d.%s.weight", (int)(fused - parameter->name), parameter->name, part / each,
                           expert_matrices[m].split[part % each]);
    }
    return NULL;
}

// Returns false if the parameter is no experts' matrix.
static bool match_split_experts(ModelFiles *model, const Parameter *parameter) {
    for (int m = 0; m < COUNT_OF(expert_matrices); m++) {
        if (!strstr(parameter->name, expert_matrices[m].fused)) continue;
        const int each = expert_matrices[m].count, count = each * matrix_count(parameter);
        const int64_t shape[] = {matrix_out(parameter) / each, matrix_in(parameter)};
        model->parts[parameter - model->table->parameters].tensors = allocate(count, sizeof(ModelTensor *));
        for (int i = 0; i < count; i++) {
            char *name = split_expert_name(parameter, i);
            ModelTensor *tensor = find_tensor(model, name);
            if (!tensor) fail_missing(model, i == 0 ? format_text("%s or %s", parameter->name, name) : name);
            check_tensor(model, tensor, shape, COUNT_OF(shape));
            add_part(model, parameter, tensor);
            free(name);
        }
        return true;
    }
    return false;
}

static void match_parameter(ModelFiles *model, const Parameter *parameter) {
    ModelTensor *tensor = find_tensor(model, parameter->name), *copy = find_tensor(model, parameter->alias);
    if (!tensor && !copy) {
        if (!match_split_experts(model, parameter)) fail_missing(model, parameter->name);
        return;
    }
    if (tensor) check_tensor(model, tensor, parameter->shape, parameter->n_dims);
    if (copy) check_tensor(model, copy, parameter->shape, parameter->n_dims);
    if (copy) copy->parameter = parameter;
    ParameterParts *parts = &model->parts[parameter - model->table->parameters];
    parts->tensors = allocate(1, sizeof(ModelTensor *));
    parts->copy = tensor ? copy : NULL;
    add_part(model, parameter, tensor ? tensor : copy);
}

// transformers would use a bias that we train without, and more layers would be exported as if they were trained.
static void refuse_tensors_left_over(const ModelFiles *model) {
    for (const ModelTensor *tensor = model->tensors; tensor < model->tensors + model->files.n_tensors; tensor++) {
        const char *name = tensor->stored->name, *path = path_of(&model->files, tensor->stored);
        if (tensor->parameter || tensor->is_scales || strstr(name, ".rotary_emb.")) continue;
        bool in_layer = false;
        for (int i = 0; i < COUNT_OF(prefixes); i++) {
            size_t length = strlen(prefixes[i]);
            in_layer |= strncmp(name, prefixes[i], length) == 0 && strncmp(name + length, "layers.", 7) == 0;
        }
        if (!in_layer && strcmp(name, "lm_head.bias") != 0) continue;
        fail_input("%s: config.json has no place for %s. The two files are not of one model.", path, name);
    }
}

// The tensors' names alone do not say: transformers saves the text part of a Qwen3.5 under its old names, and renames
// them when it loads them. Only if both they and the config are multimodal does the multimodal class load the folder.
static const char *find_module_prefix(const ModelFiles *model) {
    const bool is_stored_multimodal = safetensors_find(&model->files, MULTIMODAL_PREFIX "norm.weight") != NULL;
    return is_stored_multimodal ? prefix_for_config(model->folder) : TEXT_ONLY_PREFIX;
}

ModelFiles model_files_open(const char *folder, const ParameterTable *table) {
    ModelFiles model = {.folder = folder, .table = table, .files = safetensors_open(folder)};
    model.tensors = allocate(model.files.n_tensors, sizeof *model.tensors);
    model.parts = allocate(table->n_parameters, sizeof *model.parts);
    pair_with_scales(&model);
    for (int p = 0; p < table->n_parameters; p++) match_parameter(&model, &table->parameters[p]);
    refuse_tensors_left_over(&model);
    model.module_prefix = find_module_prefix(&model);
    return model;
}

void model_files_close(ModelFiles *model) {
    for (int p = 0; p < model->table->n_parameters; p++) free(model->parts[p].tensors);
    free(model->parts), free(model->tensors);
    safetensors_close(&model->files);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

static void require_finite(const void *values, size_t count, Dtype dtype, const Safetensors *files,
                           const StoredTensor *tensor) {
    if (all_finite(values, count, dtype)) return;
    fail_input("%s: %s holds a value that is not finite. The file is damaged: download it again.",
               path_of(files, tensor), tensor->name);
}

void read_finite(float *out, const Safetensors *files, const StoredTensor *tensor, Range range) {
    safetensors_read(out, files, tensor, range.first, range.count);
    require_finite(out, range.count, DTYPE_F32, files, tensor);
}

void model_tensor_read(void *out, const ModelFiles *model, const ModelTensor *tensor, Range range) {
    if (tensor->scales) {
        read_block_scaled(out, &model->files, tensor->stored, tensor->scales, range.first, range.count);
    } else {
        safetensors_read_stored(out, &model->files, tensor->stored, range.first, range.count);
    }
}

static float *read_as_floats(const ModelFiles *model, const ModelTensor *tensor, Range range) {
    float *values = allocate(range.count, sizeof *values);
    model_tensor_read(values, model, tensor, range);
    floats_from_dtype(values, values, range.count, tensor->dtype);
    return values;
}

// transformers does not tie two tensors that differ. We would train without the head, and export the embedding over it.
static void require_equal_copy(const ModelFiles *model, const ParameterParts *parts, Range range) {
    float *values = read_as_floats(model, parts->tensors[0], range), *copy = read_as_floats(model, parts->copy, range);
    size_t equal = 0;
    while (equal < range.count && values[equal] == copy[equal]) equal++;
    free(values), free(copy);
    if (equal == range.count) return;
    fail_input("%s: config.json ties %s to %s, and their values differ. Set its tie_word_embeddings to false.",
               model->folder, parts->copy->stored->name, parts->tensors[0]->stored->name);
}

// A range of a parameter, part after part. Returns false at a part that is not in `dtype`, unless that is F32.
static bool read_parts(void *out, Dtype dtype, const ModelFiles *model, const Parameter *parameter, Range range) {
    const ParameterParts *parts = &model->parts[parameter - model->table->parameters];
    const size_t part_elements = parameter->elements / parts->count;
    for (size_t done = 0; done < range.count;) {
        const ModelTensor *tensor = parts->tensors[(range.first + done) / part_elements];
        if (tensor->dtype != dtype && dtype != DTYPE_F32) return false;
        const size_t first = range.first + done - tensor->first, count = MIN(range.count - done, part_elements - first);
        void *values = (char *)out + done * dtype_bytes(dtype);
        model_tensor_read(values, model, tensor, (Range){first, count});
        require_finite(values, count, tensor->dtype, &model->files, tensor->stored);
        if (tensor->dtype != dtype) floats_from_dtype(values, values, count, tensor->dtype);
        done += count;
    }
    if (parts->copy) require_equal_copy(model, parts, range);
    return true;
}

static void read_weights(float *out, const void *model, const Parameter *parameter, Array array, Range range) {
    (void)array;
    read_parts(out, DTYPE_F32, model, parameter, range);
}

static bool read_stored(void *out, Dtype dtype, const void *model, const Parameter *parameter, Array array,
                        Range range) {
    return array == ARRAY_WEIGHT && read_parts(out, dtype, model, parameter, range);
}

Source model_files_as_source(const ModelFiles *model) { return (Source){read_weights, read_stored, model, NULL}; }

uint32_t model_files_fingerprint(const ModelFiles *model) {
    uint32_t crc = 0;
    if (this_rank() == 0) {
        size_t bytes = 0;
        char *path = format_text("%s/config.json", model->folder);
        char *config = read_whole_file(path, JSON_MAX_BYTES, &bytes);
        crc = crc32_update(crc, config, bytes);
        free(config);
        free(path);
        for (int p = 0; p < model->table->n_parameters; p++) {
            float values[FINGERPRINT_VALUES];
            const ModelTensor *tensor = model->parts[p].tensors[0];
            size_t count = MIN(tensor->stored->elements, FINGERPRINT_VALUES);
            model_tensor_read(values, model, tensor, (Range){0, count});
            floats_from_dtype(values, values, count, tensor->dtype);
            crc = crc32_update(crc, values, count * sizeof *values);
        }
    }
    ranks_broadcast(&crc, sizeof crc, 0, GROUP_WORLD);
    return crc;
}
