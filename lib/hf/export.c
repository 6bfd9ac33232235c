#include "lib/hf/export.h"

#include <stdlib.h>

#include "kernels/merge.h"
#include "lib/base/threads.h"
#include "lib/hf/unquantised.h"
#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"

#define LEAST_BYTES_TO_HURRY (1 << 20)  // smaller writes wait for their neighbours

typedef enum { BLOCK_TRAINED, BLOCK_MERGED, BLOCK_UNQUANTISED, BLOCK_COPIED } BlockKind;

typedef struct {
    BlockKind kind;
    const StoredTensor *tensor;  // as it is written: says the file, the place and the dtype
    const ModelTensor *source;   // NULL for an ArrayFile
    const Parameter *parameter;
    size_t first;  // the parameter's element at which the tensor starts
    Range range;   // of the parameter's elements. When it is copied or unquantised, of the tensor's bytes or elements
} Block;

typedef struct {
    const ModelFiles *model;  // NULL for an ArrayFile
    const PeftFiles *adapter;
    Source trained;
    Array array;
    File *files;
    int n_files;
    Block *blocks;  // this rank's
    size_t n_blocks, room, n_dealt;
} Export;

// ---------------------------------------------------------------------------------------------------------------------
// One block

// In the tensor's dtype.
static void read_source(void *out, const Export *export, const Block *block) {
    const Range range = {block->range.first - block->first, block->range.count};
    model_tensor_read(out, export->model, block->source, range);
}

// A master weight has 24 bits. Where training has not moved it, an F32 source keeps all of its 32.
static void restore_unmoved(float *values, const Export *export, const Block *block) {
    float *source = allocate(block->range.count, sizeof *source);
    read_source(source, export, block);
    for (size_t i = 0; i < block->range.count; i++) {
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
    if (restores) restore_unmoved(values, export, block);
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
    const size_t rank = adapter->lora.rank, columns = matrix_in(block->parameter), rows = block->range.count / columns;
    float *a_values = reallocate(NULL, (columns + rows) * rank, sizeof(float)), *b_values = a_values + columns * rank;
    peft_read_for_rows(a_values, b_values, adapter, block->parameter, block->range);
    read_source(out, export, block);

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
    uint64_t offset = tensor->offset + (block->range.first - block->first) * element_bytes;
    uint64_t bytes = block->range.count * element_bytes;
    if (block->kind == BLOCK_COPIED) {
        const File *from = &export->model->files.files[tensor->file].file;
        file_read(from, buffer, bytes, block->source->stored->offset + block->range.first);
    } else if (block->kind == BLOCK_UNQUANTISED) {
        read_source(buffer, export, block);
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

static void add_block(Export *export, Block block) {
    if (export->n_blocks == export->room) {
        export->room = 2 * export->room + 64;
        export->blocks = reallocate(export->blocks, export->room, sizeof(Block));
    }
    export->blocks[export->n_blocks++] = block;
}

// Cuts a tensor into blocks; `block` lacks only its range. What is on a device is written by the rank that holds it.
// What is in files is dealt out in turn.
static void add_blocks(Export *export, Block block) {
    const StoredTensor *tensor = block.tensor;
    const State *state = block.kind == BLOCK_TRAINED ? export->trained.state : NULL;
    size_t start = block.first, end = start + (block.kind == BLOCK_COPIED ? tensor->bytes : tensor->elements);
    if (state) {
        const Range own = state_own_part(state, block.parameter);
        start = MAX(start, own.first), end = MIN(end, own.first + own.count);
    }
    size_t size = block.kind == BLOCK_COPIED ? BLOCK_BYTES : BLOCK_ELEMENTS, matrix = SIZE_MAX;
    if (block.kind == BLOCK_MERGED) {  // whole rows, of one expert
        size -= size % matrix_in(block.parameter);
        matrix = block.parameter->elements / matrix_count(block.parameter);
    }
    if (size == 0) fail_run("%s: cannot merge rows of more than %s.", tensor->name, with_commas(BLOCK_ELEMENTS).text);
    for (; start < end; start += block.range.count) {
        block.range = (Range){start, MIN(MIN(size, end - start), matrix - start % matrix)};
        if (state || (int)(export->n_dealt++ % rank_count()) == this_rank()) add_block(export, block);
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

// Places the tensors of file `f` in `placed`, which has room for those of all files, and returns its header. That is
// the source's own, unless the file has FP8 or scales: the first grows to BF16, and the second are left out.
static TensorHeader lay_out_file(StoredTensor *placed, const ModelFiles *model, int f) {
    const TensorFile *from = &model->files.files[f];
    const ModelTensor *first = model->tensors + from->first_tensor, *end = first + from->n_tensors;
    StoredTensor *next = placed += from->first_tensor;
    bool changes = false;
    for (const ModelTensor *tensor = first; tensor < end; tensor++) {
        changes |= tensor->scales || tensor->is_scales;
        if (tensor->is_scales) continue;
        *next = *tensor->stored;
        next++->dtype = tensor->dtype;
    }
    if (changes) return safetensors_header(placed, (int)(next - placed), NULL);
    TensorHeader header = {allocate(from->data_start, 1), from->data_start, from->file.bytes};
    file_read(&from->file, header.data, header.bytes, 0);
    return header;
}

void export_model_begin(const char *folder, const ModelFiles *model) {
    describe_as_unquantised(folder, model);
    StoredTensor *placed = allocate(model->files.n_tensors, sizeof *placed);
    for (int f = 0; f < model->files.n_files; f++) {
        char *path = format_text("%s/%s", folder, model->files.files[f].name);
        begin_file(path, lay_out_file(placed, model, f));
        free(path);
    }
    free(placed);
}

static Block block_for(const StoredTensor *placed, const ModelTensor *source, const PeftFiles *adapter) {
    const Parameter *parameter = source->parameter;
    const bool is_adapted = parameter && adapter && peft_factor(adapter, parameter, 'A');
    if (is_adapted || (parameter && parameter->trains)) {
        return (Block){is_adapted ? BLOCK_MERGED : BLOCK_TRAINED, placed, source, parameter, .first = source->first};
    }
    return (Block){source->scales ? BLOCK_UNQUANTISED : BLOCK_COPIED, placed, .source = source};
}

void export_model_fill(const char *folder, const ModelFiles *model, Source trained, const PeftFiles *adapter) {
    const Safetensors *source = &model->files;
    StoredTensor *placed = allocate(source->n_tensors, sizeof *placed);
    Export export = {model, adapter, trained, ARRAY_WEIGHT, allocate(source->n_files, sizeof(File)), .n_files = 0};
    for (; export.n_files < source->n_files; export.n_files++) {
        const TensorFile *from = &source->files[export.n_files];
        char *path = format_text("%s/%s", folder, from->name);
        export.files[export.n_files] = file_open_for_writing(path);
        free(path);
        free(lay_out_file(placed, model, export.n_files).data);
        const StoredTensor *next = placed + from->first_tensor;
        for (int t = from->first_tensor; t < from->first_tensor + from->n_tensors; t++) {
            if (!model->tensors[t].is_scales) add_blocks(&export, block_for(next++, &model->tensors[t], adapter));
        }
    }
    write_and_close(&export);
    free(export.files), free(placed);
}

uint64_t export_model_bytes(const ModelFiles *model) {
    StoredTensor *placed = allocate(model->files.n_tensors, sizeof *placed);
    uint64_t bytes = 0;
    for (int f = 0; f < model->files.n_files; f++) {
        TensorHeader header = lay_out_file(placed, model, f);
        bytes += header.file_bytes;
        free(header.data);
    }
    free(placed);
    return bytes;
}

// ---------------------------------------------------------------------------------------------------------------------
// One array

static int count_parts(const ArrayFile *file, int p) {
    return !file->table->parameters[p].trains ? 0 : file->model ? file->model->parts[p].count : 1;
}

// Returns the tensors of the parameters that train, in the table's order, to be freed.
static StoredTensor *lay_out_array(TensorHeader *header, const ArrayFile *file) {
    const ParameterTable *table = file->table;
    StoredTensor *tensors = allocate(file->model ? file->model->files.n_tensors : table->n_parameters, sizeof *tensors);
    int count = 0;
    for (int p = 0; p < table->n_parameters; p++) {
        for (int i = 0; i < count_parts(file, p); i++) {
            StoredTensor *tensor = &tensors[count++];
            if (file->model) {
                *tensor = *file->model->parts[p].tensors[i]->stored;
            } else {
                *tensor = (StoredTensor){.name = file->names[p], .n_dims = table->parameters[p].n_dims};
                memcpy(tensor->shape, table->parameters[p].shape, sizeof table->parameters[p].shape);
            }
            tensor->dtype = DTYPE_F32, tensor->file = 0;
        }
    }
    *header = safetensors_header(tensors, count, file->array == ARRAY_GRADIENT ? GRADIENTS_CONTENT : NULL);
    return tensors;
}

void export_array_begin(const ArrayFile *file) {
    TensorHeader header;
    free(lay_out_array(&header, file));
    begin_file(file->path, header);
}

void export_array_fill(const ArrayFile *file, Source trained) {
    TensorHeader header;
    StoredTensor *tensors = lay_out_array(&header, file), *next = tensors;
    free(header.data);
    File out = file_open_for_writing(file->path);
    Export export = {.trained = trained, .array = file->array, .files = &out, .n_files = 1};
    for (int p = 0; p < file->table->n_parameters; p++) {
        for (int i = 0; i < count_parts(file, p); i++, next++) {
            const Parameter *parameter = &file->table->parameters[p];
            add_blocks(&export, (Block){BLOCK_TRAINED, next, NULL, parameter, .first = i * next->elements});
        }
    }
    write_and_close(&export);
    free(tensors);
}
