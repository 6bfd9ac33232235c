#include "lib/hf/model_files.h"

#include <stdlib.h>

#include "lib/base/crc32.h"
#include "lib/base/json.h"
#include "lib/ranks/ranks.h"

#define FINGERPRINT_VALUES 256

static const char *const prefixes[] = {"model.language_model.", "model.", ""};

const StoredTensor *find_under_any_prefix(const Safetensors *files, const char *outer_prefix, const char *name) {
    const StoredTensor *tensor = NULL;
    for (int i = 0; name && !tensor && i < COUNT_OF(prefixes); i++) {
        char *full_name = format_text("%s%s%s", outer_prefix, prefixes[i], name);
        tensor = safetensors_find(files, full_name);
        free(full_name);
    }
    return tensor;
}

static const StoredTensor *find_tensor(const Safetensors *files, const char *name) {
    return find_under_any_prefix(files, "", name);
}

bool is_float_tensor(const StoredTensor *tensor) {
    return tensor->dtype == DTYPE_BF16 || tensor->dtype == DTYPE_F16 || tensor->dtype == DTYPE_F32;
}

static void read_stored_finite(void *out, const Safetensors *files, const StoredTensor *tensor, Range range) {
    safetensors_read_stored(out, files, tensor, range.first, range.count);
    if (all_finite(out, range.count, tensor->dtype)) return;
    fail_input("%s: %s holds a value that is not finite. The file is damaged: download it again.",
               files->files[tensor->file].file.path, tensor->name);
}

void read_finite(float *out, const Safetensors *files, const StoredTensor *tensor, Range range) {
    read_stored_finite(out, files, tensor, range);
    floats_from_dtype(out, out, range.count, tensor->dtype);
}

// transformers would use a bias that we train without, and more layers would be exported as if they were trained.
static void refuse_tensors_left_over(const ModelFiles *model) {
    for (const StoredTensor *tensor = model->files.tensors; tensor < model->files.tensors + model->files.n_tensors;
         tensor++) {
        bool in_layer = false;
        for (int i = 0; i < COUNT_OF(prefixes); i++) {
            size_t length = strlen(prefixes[i]);
            in_layer |=
                strncmp(tensor->name, prefixes[i], length) == 0 && strncmp(tensor->name + length, "layers.", 7) == 0;
        }
        if (!in_layer && strcmp(tensor->name, "lm_head.bias") != 0) continue;
        if (strstr(tensor->name, ".rotary_emb.") || model_files_parameter(model, tensor)) continue;
        const char *path = model->files.files[tensor->file].file.path;
        if (strstr(tensor->name, ".bias"))
            fail_input("%s: %s: train_qwen does not support biases.", path, tensor->name);
        fail_input("%s: config.json has no place for %s. The two files are not of one model.", path, tensor->name);
    }
}

static void check_tensor(const ModelFiles *model, const StoredTensor *tensor, const Parameter *parameter) {
    const char *path = model->files.files[tensor->file].file.path;
    if (!is_float_tensor(tensor)) {
        fail_input(
            "%s: %s: expected BF16, F16 or F32, found %s. This checkpoint is quantised; train from its BF16 release.",
            path, tensor->name, tensor->dtype_name);
    }
    if (tensor->n_dims != parameter->n_dims ||
        memcmp(tensor->shape, parameter->shape, parameter->n_dims * sizeof(int64_t)) != 0) {
        fail_input("%s: %s: config.json implies the shape %s, found %s. The two files are not of one model.", path,
                   tensor->name, shape_text(parameter->shape, parameter->n_dims).text,
                   shape_text(tensor->shape, tensor->n_dims).text);
    }
}

ModelFiles model_files_open(const char *folder, const ParameterTable *table) {
    ModelFiles model = {folder, table, safetensors_open(folder), allocate(table->n_parameters, sizeof(StoredTensor *))};
    for (int p = 0; p < table->n_parameters; p++) {
        const Parameter *parameter = &table->parameters[p];
        const StoredTensor *tensor = find_tensor(&model.files, parameter->name);
        const StoredTensor *copy = find_tensor(&model.files, parameter->alias);
        if (!tensor && !copy) {
            fail_input(
                "%s: config.json implies a tensor named %s, and the weights have none. Download the model again.",
                folder, parameter->name);
        }
        if (tensor) check_tensor(&model, tensor, parameter);
        if (copy) check_tensor(&model, copy, parameter);
        model.tensors[p] = tensor ? tensor : copy;
    }
    refuse_tensors_left_over(&model);
    return model;
}

static void read_weights(float *out, const void *context, const Parameter *parameter, Array array, Range range) {
    (void)array;
    const ModelFiles *model = context;
    read_finite(out, &model->files, model->tensors[parameter - model->table->parameters], range);
}

static bool read_stored(void *out, Dtype dtype, const void *context, const Parameter *parameter, Array array,
                        Range range) {
    const ModelFiles *model = context;
    const StoredTensor *tensor = model->tensors[parameter - model->table->parameters];
    if (array != ARRAY_WEIGHT || tensor->dtype != dtype) return false;
    read_stored_finite(out, &model->files, tensor, range);
    return true;
}

Source model_files_as_source(const ModelFiles *model) { return (Source){read_weights, read_stored, model, NULL}; }

const Parameter *model_files_parameter(const ModelFiles *model, const StoredTensor *tensor) {
    for (int p = 0; p < model->table->n_parameters; p++) {
        const Parameter *parameter = &model->table->parameters[p];
        if (model->tensors[p] == tensor || find_tensor(&model->files, parameter->alias) == tensor) return parameter;
    }
    return NULL;
}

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
            size_t count = MIN(model->tensors[p]->elements, FINGERPRINT_VALUES);
            safetensors_read(values, &model->files, model->tensors[p], 0, count);
            crc = crc32_update(crc, values, count * sizeof *values);
        }
    }
    ranks_broadcast(&crc, sizeof crc, 0, GROUP_WORLD);
    return crc;
}
