#include "lib/hf/export.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"

#define MAX_FOLDER_DEPTH 8     // links may form a loop
#define F16_OVERFLOW 65520.0f  // the least that rounds to infinity

static void copy_bytes(const File *to, const File *from, uint64_t offset, uint64_t bytes) {
    size_t block = MIN(bytes, STREAM_ELEMENTS * sizeof(float));
    char *buffer = allocate(block, 1);
    for (uint64_t done = 0; done < bytes; done += block) {
        file_read(from, buffer, MIN(block, bytes - done), offset + done);
        file_write(to, buffer, MIN(block, bytes - done), offset + done);
        progress_add(MIN(block, bytes - done));
    }
    free(buffer);
}

static void sync_and_close(File *file) {
    file_sync(file);
    file_close(file);
}

// ---------------------------------------------------------------------------------------------------------------
// Side files

static bool is_left_out(const char *name, const ModelFiles *model) {
    const char *patterns[] = {
        "*.safetensors", "*.bin",  "*.bin.index.json", "*.gguf", "*.pt",     "*.pth", "*.ckpt", "*.h5",
        "*.msgpack",     "*.onnx", "*.onnx_data",      "onnx",   "openvino", ".git",  ".cache"};
    for (int i = 0; i < COUNT_OF(patterns); i++) {
        if (fnmatch(patterns[i], name, 0) == 0) return true;
    }
    return !model->files.has_index && strcmp(name, "model.safetensors.index.json") == 0;
}

static bool is_tensor_file(const char *name, const ModelFiles *model) {
    for (int f = 0; f < model->files.n_files; f++) {
        if (strcmp(name, model->files.files[f].name) == 0) return true;
    }
    return false;
}

// Returns the bytes of the side files under `from`, and copies them unless `to` is NULL. Links are followed.
static uint64_t copy_side_files(const char *to, const char *from, const ModelFiles *model, const char *out, int depth) {
    if (depth > MAX_FOLDER_DEPTH) fail_input("%s: folders nest more than %d deep.", from, MAX_FOLDER_DEPTH);
    if (to) make_output_folder(to);
    struct stat out_status = {0};
    stat(out, &out_status);  // --out may lie inside the model's folder
    uint64_t bytes = 0;
    Listing listing = list_directory(from);
    for (int i = 0; i < listing.count; i++) {
        if (is_left_out(listing.names[i], model)) {
            if (to && listing.names[i][0] != '.' && !(depth == 0 && is_tensor_file(listing.names[i], model))) {
                say("leaving out %s/%s: the trained weights are not in it", from, listing.names[i]);
            }
            continue;
        }
        char *source = format_text("%s/%s", from, listing.names[i]);
        char *target = to ? format_text("%s/%s", to, listing.names[i]) : NULL;
        // Not file_open(): a picture that is still a Git LFS pointer is no reason to stop.
        File original = {open(source, O_RDONLY | O_NONBLOCK), source, 0};
        struct stat status;
        if (original.descriptor < 0 || fstat(original.descriptor, &status) != 0) {
            fail_input("%s: %s. The export copies the model's whole folder: mend or remove it.", source,
                       strerror(errno));
        }
        if (S_ISREG(status.st_mode)) {
            bytes += status.st_size;
            if (target) {
                File copy = file_create(target);
                copy_bytes(&copy, &original, 0, status.st_size);
                sync_and_close(&copy);
            }
        } else if (S_ISDIR(status.st_mode) &&
                   (status.st_ino != out_status.st_ino || status.st_dev != out_status.st_dev)) {
            bytes += copy_side_files(target, source, model, out, depth + 1);
        }
        file_close(&original);
        free(target);
    }
    listing_free(&listing);
    if (to) sync_directory(to);
    return bytes;
}

static uint64_t tensor_file_bytes(const ModelFiles *model) {
    uint64_t bytes = 0;
    for (int f = 0; f < model->files.n_files; f++) bytes += model->files.files[f].file.bytes;
    return bytes;
}

uint64_t export_bytes(const char *out, const ModelFiles *model) {
    return copy_side_files(NULL, model->folder, model, out, 0) + tensor_file_bytes(model);
}

// ---------------------------------------------------------------------------------------------------------------
// Tensors

// BF16's ties go away from zero, as a master weight's do: the export is then the very weights that were evaluated.
static void round_as_trained(float *values, size_t count) {
    for (size_t i = 0; i < count; i++) values[i] = bf16_to_float(bf16_truncated(values[i], 0x8000));
}

// A master weight has 24 bits. Where training has not moved it, an F32 source keeps all of its 32.
static void restore_unmoved(float *values, const ModelFiles *model, const StoredTensor *tensor, Range range) {
    float *source = allocate(range.count, sizeof *source);
    safetensors_read(source, &model->files, tensor, range.first, range.count);
    for (size_t i = 0; i < range.count; i++) {
        floatX weight;
        int8_t low_bits = 0;
        store_master(&weight, &low_bits, 0, source[i], 128);
        if (load_master(&weight, &low_bits, 0) == values[i]) values[i] = source[i];
    }
    free(source);
}

// The last update is followed by no step that would show this.
static void refuse_non_finite(const float *values, size_t count, const StoredTensor *tensor) {
    float limit = tensor->dtype == DTYPE_F16 ? F16_OVERFLOW : INFINITY;
    bool finite = true;
    for (size_t i = 0; i < count; i++) finite &= fabsf(values[i]) < limit;
    if (finite) return;
    fail_run(
        "%s has a value that is not finite in its dtype, so nothing was exported. Lower --lr, or use --export-from on "
        "an earlier checkpoint.",
        tensor->name);
}

// `file` is open on rank 0 alone, where `tensor` says the place and the dtype. `model` may be NULL.
static void write_tensor(const File *file, const StoredTensor *tensor, const ModelFiles *model,
                         const Parameter *parameter, Array array, Source source) {
    float *values = allocate(MIN(STREAM_ELEMENTS, parameter->elements), sizeof *values);
    for (size_t first = 0; first < parameter->elements; first += STREAM_ELEMENTS) {
        Range range = {first, MIN(STREAM_ELEMENTS, parameter->elements - first)};
        source.read(values, source.context, parameter, array, range);
        if (this_rank() != 0) continue;
        if (tensor->dtype == DTYPE_BF16) round_as_trained(values, range.count);
        if (model && tensor->dtype == DTYPE_F32 && state_element_bytes(parameter, ARRAY_LOW_BITS)) {
            restore_unmoved(values, model, tensor, range);
        }
        if (array == ARRAY_WEIGHT) refuse_non_finite(values, range.count, tensor);
        size_t element_bytes = dtype_bytes(tensor->dtype);
        floats_to_dtype(values, values, range.count, tensor->dtype);
        file_write(file, values, range.count * element_bytes, tensor->offset + first * element_bytes);
        progress_add(range.count * element_bytes);
    }
    free(values);
    ranks_barrier();  // so that the watchdog sees progress on ranks that had nothing to send
}

static void write_tensor_file(const char *folder, const TensorFile *source, const ModelFiles *model, Source weights) {
    File file = {0};
    if (this_rank() == 0) {
        char *path = format_text("%s/%s", folder, source->name);
        file = file_create(path);
        free(path);
        copy_bytes(&file, &source->file, 0, source->data_start);
    }
    for (int t = 0; t < source->n_tensors; t++) {
        const StoredTensor *tensor = &model->files.tensors[source->first_tensor + t];
        const Parameter *parameter = model_files_parameter(model, tensor);
        if (parameter) {
            write_tensor(&file, tensor, model, parameter, ARRAY_WEIGHT, weights);
        } else if (this_rank() == 0) {
            copy_bytes(&file, &source->file, tensor->offset, tensor->bytes);
        }
    }
    if (this_rank() == 0) sync_and_close(&file);
}

char *export_begin_folder(const char *out, const char *name) {
    watch_activity("the export");
    watch_expect_disk_waits();
    char *partial = format_text("%s/%s.partial", out, name);
    if (this_rank() == 0) {
        remove_tree(partial);
        make_output_folder(partial);
    }
    return partial;
}

void export_publish_folder(const char *out, const char *name) {
    if (this_rank() != 0) return;
    char *whole = format_text("%s/%s", out, name), *partial = format_text("%s.partial", whole);
    char *replaced = format_text("%s.replaced", whole);
    sync_directory(partial);
    remove_tree(replaced);
    if (path_exists(whole)) rename_path(whole, replaced);
    rename_path(partial, whole);
    sync_directory(out);
    remove_tree(replaced);
    free(whole), free(partial), free(replaced);
}

void export_model(const char *out, const ModelFiles *model, Source weights) {
    double start = seconds_now();
    say("exporting to %s/model", out);
    char *partial = export_begin_folder(out, "model");
    if (this_rank() == 0) copy_side_files(partial, model->folder, model, out, 0);
    progress_begin("exporting", tensor_file_bytes(model));
    for (int f = 0; f < model->files.n_files; f++) write_tensor_file(partial, &model->files.files[f], model, weights);
    progress_end();
    export_publish_folder(out, "model");
    say("exported %s/model in %.1f s", out, seconds_now() - start);
    free(partial);
}

void export_tensors(const char *path, const ParameterTable *table, const char *const *names, Array array,
                    Source source) {
    watch_expect_disk_waits();
    StoredTensor *tensors = allocate(table->n_parameters, sizeof *tensors);
    for (int p = 0; p < table->n_parameters; p++) {
        const Parameter *parameter = &table->parameters[p];
        tensors[p] = (StoredTensor){.name = names[p], .dtype = DTYPE_F32, .n_dims = parameter->n_dims};
        memcpy(tensors[p].shape, parameter->shape, sizeof parameter->shape);
    }
    char *partial = format_text("%s.partial", path);
    File file = {0};
    if (this_rank() == 0) {
        file = file_create(partial);
        safetensors_write_header(&file, tensors, table->n_parameters);
    }
    for (int p = 0; p < table->n_parameters; p++) {
        write_tensor(&file, &tensors[p], NULL, &table->parameters[p], array, source);
    }
    if (this_rank() == 0) {
        sync_and_close(&file);
        rename_path(partial, path);
    }
    free(partial);
    free(tensors);
}
