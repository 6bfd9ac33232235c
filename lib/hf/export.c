#include "lib/hf/export.h"

#include <stdlib.h>

#include "kernels/merge.h"
#include "lib/base/threads.h"
#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"

#define LEAST_BYTES_TO_HURRY (1 << 20)  // smaller writes wait for their neighbours

typedef enum { BLOCK_TRAINED, BLOCK_MERGED, BLOCK_COPIED } BlockKind;

typedef struct {
    BlockKind kind;
    const StoredTensor *tensor;  // says the file, the place and the dtype
    const Parameter *parameter;
    Range range;  // of elements; of bytes when it is copied
} Block;

typedef struct {
    const ModelFiles *model;  // NULL for an ArrayFile
    const PeftFiles *adapter;
    Source trained;
    Array array;
    File *files;
    int n_files;
    Block *blocks;  // this rank's
    size_t n_blocks, n_dealt;
} Export;

// ---------------------------------------------------------------------------------------------------------------------
// One block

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

static void read_trained(void *out, const Export *export, const Block *block) {
    const Source *source = &export->trained;
    const Dtype dtype = block->tensor->dtype;
    const Range range = block->range;
    bool restores = export->model && dtype == DTYPE_F32 && state_element_bytes(block->parameter, ARRAY_LOW_BITS);
    if (!restores && source->read_stored &&
        source->read_stored(out, dtype, source->context, block->parameter, export->array, range))
        return;

    float *values = out;
    source->read(values, source->context, block->parameter, export->array, range);
    if (restores) restore_unmoved(values, export->model, block->tensor, range);
    // BF16's ties go away from zero, as a master weight's do: the export is then the very weights that were evaluated.
    for (size_t i = 0; dtype == DTYPE_BF16 && i < range.count; i++) {
        values[i] = bf16_to_float(bf16_truncated(values[i], 0x8000));
    }
    floats_to_dtype(out, values, range.count, dtype);
}

// It starts from the source's own weights, whatever form they were held in while training.
static void read_merged(void *out, const Export *export, const Block *block) {
    const PeftFiles *adapter = export->adapter;
    const StoredTensor *tensor = block->tensor;
    const StoredTensor *a = peft_factor(adapter, block->parameter, 'A'),
                       *b = peft_factor(adapter, block->parameter, 'B');
    const size_t rank = adapter->lora.rank, columns = tensor->shape[1], rows = block->range.count / columns;
    float *a_values = reallocate(NULL, (columns + rows) * rank, sizeof(float)), *b_values = a_values + a->elements;
    safetensors_read(a_values, &adapter->file, a, 0, a->elements);
    safetensors_read(b_values, &adapter->file, b, block->range.first / columns * rank, rows * rank);
    safetensors_read_stored(out, &export->model->files, tensor, block->range.first, block->range.count);

    if (tensor->dtype == DTYPE_F16) floats_from_dtype(out, out, block->range.count, DTYPE_F16);
    MergeRows merge = {out,       tensor->dtype == DTYPE_BF16,
                       b_values,  a_values,
                       (int)rows, (int)columns,
                       (int)rank, (float)(adapter->lora.alpha / (double)rank)};
    if (!merge_on_device(merge)) merge_on_host(merge);
    if (tensor->dtype == DTYPE_F16) floats_to_dtype(out, out, block->range.count, DTYPE_F16);
    free(a_values);
}

static void write_block(void *context, size_t item, int worker) {
    const Export *export = context;
    const Block *block = &export->blocks[item];
    const StoredTensor *tensor = block->tensor;
    void *buffer = block_buffer(worker);
    size_t element_bytes = block->kind == BLOCK_COPIED ? 1 : dtype_bytes(tensor->dtype);
    uint64_t offset = tensor->offset + block->range.first * element_bytes, bytes = block->range.count * element_bytes;
    if (block->kind == BLOCK_COPIED) {
        file_read(&export->model->files.files[tensor->file].file, buffer, bytes, offset);
    } else {
        (block->kind == BLOCK_MERGED ? read_merged : read_trained)(buffer, export, block);
        if (export->array == ARRAY_WEIGHT && !all_finite(buffer, block->range.count, tensor->dtype)) {
            fail_run(
                "%s has a value that is not finite in its dtype, so nothing was exported. Lower --lr, or use "
                "--export-from on an earlier checkpoint.",
                tensor->name);
        }
    }
    file_write(&export->files[tensor->file], buffer, bytes, offset);
    if (bytes >= LEAST_BYTES_TO_HURRY) file_start_writing(&export->files[tensor->file], offset, bytes);
}

// ---------------------------------------------------------------------------------------------------------------------
// A rank's blocks

// What is on a device is written by the rank that holds it. What is in files is dealt out in turn.
static void add_blocks(Export *export, BlockKind kind, const StoredTensor *tensor, const Parameter *parameter) {
    const State *state = kind == BLOCK_TRAINED ? export->trained.state : NULL;
    Range all = {0, kind == BLOCK_COPIED ? tensor->bytes : tensor->elements};
    if (state) all = state_own_part(state, parameter);
    size_t size = kind == BLOCK_COPIED ? BLOCK_BYTES : BLOCK_ELEMENTS;
    if (kind == BLOCK_MERGED) size -= size % tensor->shape[1];  // whole rows
    if (size == 0) fail_run("%s: cannot merge rows of more than %s.", tensor->name, with_commas(BLOCK_ELEMENTS).text);
    export->blocks = reallocate(export->blocks, export->n_blocks + CEIL_DIV(all.count, size), sizeof(Block));
    for (size_t done = 0; done < all.count; done += size) {
        if (!state && (int)(export->n_dealt++ % rank_count()) != this_rank()) continue;
        Range range = {all.first + done, MIN(size, all.count - done)};
        export->blocks[export->n_blocks++] = (Block){kind, tensor, parameter, range};
    }
}

static void write_blocks(void *context) {
    Export *export = context;
    work_in_parallel(write_block, export, export->n_blocks, progress_add);
    for (int f = 0; f < export->n_files; f++) file_sync(&export->files[f]);
}

// The files are closed after a failure too, or removing them would free no space for a checkpoint.
static void write_and_close(Export *export) {
    Failure failure;
    progress_begin("exporting", (double)export->n_blocks);
    bool written = try_call(write_blocks, export, &failure);
    progress_end();
    free(export->blocks);
    for (int f = 0; f < export->n_files; f++) file_close(&export->files[f]);
    if (!written) fail_with(&failure);
}

// A file has its whole size before other ranks open it: on NFS, a write past the end may zero the rest of its page.
static void begin_file(const char *path, TensorHeader header) {
    File file = file_create(path);
    file_write(&file, header.data, header.bytes, 0);
    file_resize(&file, header.file_bytes);
    file_close(&file);
    free(header.data);
}

// ---------------------------------------------------------------------------------------------------------------------
// The model

void export_model_begin(const char *folder, const ModelFiles *model) {
    for (const TensorFile *from = model->files.files; from < model->files.files + model->files.n_files; from++) {
        TensorHeader header = {allocate(from->data_start, 1), from->data_start, from->file.bytes};
        file_read(&from->file, header.data, header.bytes, 0);
        char *path = format_text("%s/%s", folder, from->name);
        begin_file(path, header);
        free(path);
    }
}

void export_model_fill(const char *folder, const ModelFiles *model, Source trained, const PeftFiles *adapter) {
    const Safetensors *source = &model->files;
    Export export = {model, adapter, trained, ARRAY_WEIGHT, allocate(source->n_files, sizeof(File)), .n_files = 0};
    for (; export.n_files < source->n_files; export.n_files++) {
        char *path = format_text("%s/%s", folder, source->files[export.n_files].name);
        export.files[export.n_files] = file_open_for_writing(path);
        free(path);
    }
    for (const StoredTensor *tensor = source->tensors; tensor < source->tensors + source->n_tensors; tensor++) {
        const Parameter *parameter = model_files_parameter(model, tensor);
        BlockKind kind = parameter && parameter->trains ? BLOCK_TRAINED : BLOCK_COPIED;
        if (parameter && adapter && peft_factor(adapter, parameter, 'A')) kind = BLOCK_MERGED;
        add_blocks(&export, kind, tensor, parameter);
    }
    write_and_close(&export);
    free(export.files);
}

uint64_t export_model_bytes(const ModelFiles *model) {
    uint64_t bytes = 0;
    for (int f = 0; f < model->files.n_files; f++) bytes += model->files.files[f].file.bytes;
    return bytes;
}

// ---------------------------------------------------------------------------------------------------------------------
// One array

// `tensors` has room for all parameters, and gets those that train.
static TensorHeader lay_out_array(StoredTensor *tensors, const ArrayFile *file) {
    int count = 0;
    for (int p = 0; p < file->table->n_parameters; p++) {
        const Parameter *parameter = &file->table->parameters[p];
        if (!parameter->trains) continue;
        tensors[count] = (StoredTensor){.name = file->names[p], .dtype = DTYPE_F32, .n_dims = parameter->n_dims};
        memcpy(tensors[count++].shape, parameter->shape, sizeof parameter->shape);
    }
    return safetensors_header(tensors, count, file->array == ARRAY_GRADIENT ? GRADIENTS_CONTENT : NULL);
}

void export_array_begin(const ArrayFile *file) {
    StoredTensor *tensors = allocate(file->table->n_parameters, sizeof *tensors);
    begin_file(file->path, lay_out_array(tensors, file));
    free(tensors);
}

void export_array_fill(const ArrayFile *file, Source trained) {
    StoredTensor *tensors = allocate(file->table->n_parameters, sizeof *tensors), *next = tensors;
    free(lay_out_array(tensors, file).data);
    File out = file_open_for_writing(file->path);
    Export export = {.trained = trained, .array = file->array, .files = &out, .n_files = 1};
    for (int p = 0; p < file->table->n_parameters; p++) {
        const Parameter *parameter = &file->table->parameters[p];
        if (parameter->trains) add_blocks(&export, BLOCK_TRAINED, next++, parameter);
    }
    write_and_close(&export);
    free(tensors);
}
