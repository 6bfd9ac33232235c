// A safetensors file is the size of its header (u64), the header (JSON), and the tensors' bytes.
#include "lib/formats/safetensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/numbers.h"
#include "lib/base/error.h"
#include "lib/base/json.h"

#define SINGLE_FILE "model.safetensors"
#define MAX_ELEMENTS (INT64_MAX / 8)  // so that a tensor's size in bytes cannot overflow
#define FETCH_AGAIN "Download or copy it again."

// ---------------------------------------------------------------------------------------------------------------------
// Number formats

static const struct {
    const char *name;
    size_t bytes;
} DTYPES[] = {
    [DTYPE_OTHER] = {"", 0},  [DTYPE_BF16] = {"BF16", 2}, [DTYPE_F16] = {"F16", 2},
    [DTYPE_F32] = {"F32", 4}, [DTYPE_I8] = {"I8", 1},
};

size_t dtype_bytes(Dtype dtype) { return DTYPES[dtype].bytes; }

static float f16_to_float(uint16_t bits) {
    // In place in an fp32, exponent and mantissa are 2^112 too small, whether or not the number is subnormal.
    uint32_t shifted = (bits & 0x7fffu) << 13;
    float magnitude = shifted >= 0x0f800000 ? float_of_bits(shifted | 0x7f800000) : float_of_bits(shifted) * 0x1p112f;
    return bits & 0x8000 ? -magnitude : magnitude;
}

static uint16_t f16_nearest(float x) {
    uint32_t sign = (bits_of_float(x) >> 16) & 0x8000, magnitude = bits_of_float(x) & 0x7fffffff;
    if (isnan(x)) return sign | 0x7e00;
    if (fabsf(x) >= 65520.0f) return sign | 0x7c00;
    // Subnormals are multiples of 2^-24, the last place of 0.5f: the addition does the rounding.
    if (fabsf(x) < 0x1p-14f) return sign | (bits_of_float(fabsf(x) + 0.5f) - bits_of_float(0.5f));
    return sign | (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
}

static int8_t i8_nearest(float x) { return (int8_t)rintf(MIN(MAX(x, -128.0f), 127.0f)); }

// Both directions go through a block on the stack, and in the order that lets them work in place.
#define BLOCK 1024

typedef union {
    uint16_t halves[BLOCK];
    int8_t bytes[BLOCK];
} Block;

void floats_from_dtype(float *out, const void *in, size_t count, Dtype dtype) {
    if (dtype == DTYPE_F32) {
        memmove(out, in, count * sizeof(float));
        return;
    }
    for (size_t end = count, n; end > 0; end -= n) {
        n = MIN(end, BLOCK);
        Block block;
        memcpy(&block, (const char *)in + (end - n) * dtype_bytes(dtype), n * dtype_bytes(dtype));
        float *values = out + end - n;
        for (size_t i = 0; dtype == DTYPE_BF16 && i < n; i++) values[i] = bf16_to_float((bf16){block.halves[i]});
        for (size_t i = 0; dtype == DTYPE_F16 && i < n; i++) values[i] = f16_to_float(block.halves[i]);
        for (size_t i = 0; dtype == DTYPE_I8 && i < n; i++) values[i] = block.bytes[i];
    }
}

void floats_to_dtype(void *out, const float *in, size_t count, Dtype dtype) {
    if (dtype == DTYPE_F32) {
        memmove(out, in, count * sizeof(float));
        return;
    }
    for (size_t start = 0; start < count; start += BLOCK) {
        size_t n = MIN(count - start, BLOCK);
        Block block;
        const float *values = in + start;
        for (size_t i = 0; dtype == DTYPE_BF16 && i < n; i++) block.halves[i] = bf16_nearest(values[i]).bits;
        for (size_t i = 0; dtype == DTYPE_F16 && i < n; i++) block.halves[i] = f16_nearest(values[i]);
        for (size_t i = 0; dtype == DTYPE_I8 && i < n; i++) block.bytes[i] = i8_nearest(values[i]);
        memcpy((char *)out + start * dtype_bytes(dtype), &block, n * dtype_bytes(dtype));
    }
}

bool all_finite(const void *values, size_t count, Dtype dtype) {
    int finite = 1;
    if (dtype == DTYPE_F32) {
        const float *floats = values;
        for (size_t i = 0; i < count; i++) finite &= magnitude_bits(floats[i]) < bits_of_float(INFINITY);
    } else {
        const uint16_t *halves = values, exponent = dtype == DTYPE_BF16 ? 0x7f80 : 0x7c00;
        for (size_t i = 0; i < count; i++) finite &= (halves[i] & exponent) != exponent;
    }
    return finite;
}

ShapeText shape_text(const int64_t *shape, int n_dims) {
    ShapeText result = {"["};
    size_t length = 1;
    for (int i = 0; i < n_dims; i++) {
        length += snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    result.text[length] = ']';
    return result;
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

static StoredTensor parse_tensor(const Json *entry, int file, uint64_t data_start) {
    if (strlen(entry->key) != (size_t)entry->key_bytes) json_fail(entry, "the tensor's name holds a zero byte.");
    StoredTensor tensor = {.name = format_text("%s", entry->key),
                           .dtype_name = format_text("%s", json_string(json_get(entry, "dtype"))),
                           .elements = 1,
                           .file = file};
    for (int dtype = 0; dtype < COUNT_OF(DTYPES); dtype++) {
        if (strcmp(tensor.dtype_name, DTYPES[dtype].name) == 0) tensor.dtype = dtype;
    }

    const Json *shape = json_array(json_get(entry, "shape"));
    if (shape->count > TENSOR_MAX_DIMS) {
        json_fail(entry, "expected at most %d dimensions, found %d.", TENSOR_MAX_DIMS, shape->count);
    }
    tensor.n_dims = shape->count;
    for (int i = 0; i < tensor.n_dims; i++) {
        tensor.shape[i] = json_int(&shape->items[i], 0, MAX_ELEMENTS);
        if (tensor.shape[i] > 0 && tensor.elements > (uint64_t)(MAX_ELEMENTS / tensor.shape[i])) {
            json_fail(entry, "the shape has more elements than any file can hold.");
        }
        tensor.elements *= tensor.shape[i];
    }

    const Json *offsets = json_array(json_get(entry, "data_offsets"));
    if (offsets->count != 2) json_fail(entry, "expected 2 data_offsets, found %d.", offsets->count);
    int64_t begin = json_int(&offsets->items[0], 0, INT64_MAX);
    tensor.offset = data_start + begin;
    tensor.bytes = json_int(&offsets->items[1], begin, INT64_MAX) - begin;
    uint64_t expected = tensor.elements * dtype_bytes(tensor.dtype);
    if (tensor.dtype != DTYPE_OTHER && tensor.bytes != expected) {
        json_fail(entry, "expected %s bytes for %s %s, found %s.", with_commas(expected).text, tensor.dtype_name,
                  shape_text(tensor.shape, tensor.n_dims).text, with_commas(tensor.bytes).text);
    }
    return tensor;
}

static int compare_places(const void *a, const void *b) {
    const StoredTensor *x = a, *y = b;
    if (x->offset != y->offset) return x->offset < y->offset ? -1 : 1;
    if (x->bytes != y->bytes) return x->bytes < y->bytes ? -1 : 1;  // an empty tensor shares its successor's offset
    return strcmp(x->name, y->name);
}

static void check_tensors_cover_file(const TensorFile *file, const StoredTensor *tensors) {
    uint64_t end = file->data_start;
    for (int i = 0; i < file->n_tensors; i++) {
        if (tensors[i].offset != end) {
            fail_input("%s: expected %.200s to start at byte %s, found %s: tensors %s. " FETCH_AGAIN, file->file.path,
                       tensors[i].name, with_commas(end).text, with_commas(tensors[i].offset).text,
                       tensors[i].offset < end ? "overlap" : "leave a gap");
        }
        end += tensors[i].bytes;
    }
    if (end != file->file.bytes) {
        fail_input("%s: expected %s bytes, found %s. " FETCH_AGAIN, file->file.path, with_commas(end).text,
                   with_commas(file->file.bytes).text);
    }
}

static Json *read_header(TensorFile *file) {
    uint64_t header_bytes = 0;
    if (file->file.bytes >= sizeof header_bytes) file_read(&file->file, &header_bytes, sizeof header_bytes, 0);
    if (header_bytes > JSON_MAX_BYTES) {
        fail_input("%s: not a safetensors file: expected a header of at most %s bytes, found one of %s. " FETCH_AGAIN,
                   file->file.path, with_commas(JSON_MAX_BYTES).text, with_commas(header_bytes).text);
    }
    file->data_start = sizeof header_bytes + header_bytes;
    if (file->data_start > file->file.bytes) {
        fail_input("%s: expected at least %s bytes, found %s. " FETCH_AGAIN, file->file.path,
                   with_commas(file->data_start).text, with_commas(file->file.bytes).text);
    }
    char *text = allocate(header_bytes, 1);
    file_read(&file->file, text, header_bytes, sizeof header_bytes);
    Json *header = json_parse(text, header_bytes, file->file.path);
    free(text);
    return header;
}

static void add_file(Safetensors *checkpoint, const char *path) {
    const char *slash = strrchr(path, '/');
    TensorFile file = {.name = format_text("%s", slash ? slash + 1 : path),
                       .file = file_open(path),
                       .first_tensor = checkpoint->n_tensors};
    Json *header = read_header(&file);
    int n_entries = json_object(header)->count;
    if (n_entries > JSON_MAX_VALUES - checkpoint->n_tensors) {
        fail_input("%s: the checkpoint has more than %s tensors.", path, with_commas(JSON_MAX_VALUES).text);
    }
    checkpoint->tensors = reallocate(checkpoint->tensors, checkpoint->n_tensors + n_entries, sizeof(StoredTensor));
    StoredTensor *tensors = checkpoint->tensors + file.first_tensor;
    for (int i = 0; i < n_entries; i++) {
        if (strcmp(header->items[i].key, "__metadata__") == 0) continue;
        tensors[file.n_tensors++] = parse_tensor(&header->items[i], checkpoint->n_files, file.data_start);
    }
    json_free(header);
    qsort(tensors, file.n_tensors, sizeof *tensors, compare_places);
    check_tensors_cover_file(&file, tensors);

    checkpoint->n_tensors += file.n_tensors;
    checkpoint->files = reallocate(checkpoint->files, checkpoint->n_files + 1, sizeof file);
    checkpoint->files[checkpoint->n_files++] = file;
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(const StoredTensor *const *)a)->name, (*(const StoredTensor *const *)b)->name);
}

static void sort_by_name(Safetensors *checkpoint) {
    const StoredTensor **sorted = checkpoint->by_name = allocate(checkpoint->n_tensors, sizeof(const StoredTensor *));
    for (int i = 0; i < checkpoint->n_tensors; i++) sorted[i] = &checkpoint->tensors[i];
    qsort(sorted, checkpoint->n_tensors, sizeof(const StoredTensor *), compare_names);
    for (int i = 1; i < checkpoint->n_tensors; i++) {
        if (compare_names(&sorted[i - 1], &sorted[i]) == 0) {
            fail_input("%s: %.200s is also in %s. Download the model again into an empty folder.",
                       checkpoint->files[sorted[i]->file].file.path, sorted[i]->name,
                       checkpoint->files[sorted[i - 1]->file].name);
        }
    }
}

const StoredTensor *safetensors_find(const Safetensors *checkpoint, const char *name) {
    const StoredTensor wanted = {.name = name}, *key = &wanted;
    const StoredTensor **found =
        bsearch(&key, checkpoint->by_name, checkpoint->n_tensors, sizeof(const StoredTensor *), compare_names);
    return found ? *found : NULL;
}

bool is_float_tensor(const StoredTensor *tensor) {
    return tensor->dtype == DTYPE_BF16 || tensor->dtype == DTYPE_F16 || tensor->dtype == DTYPE_F32;
}

bool has_shape(const StoredTensor *tensor, const int64_t *shape, int n_dims) {
    return tensor->n_dims == n_dims && memcmp(tensor->shape, shape, n_dims * sizeof *shape) == 0;
}

Safetensors safetensors_open_file(const char *path) {
    Safetensors checkpoint = {0};
    add_file(&checkpoint, path);
    sort_by_name(&checkpoint);
    return checkpoint;
}

static int compare_texts(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static Safetensors open_indexed_files(const char *folder, const char *index_path) {
    Json *index = json_read_file(index_path);
    const Json *map = json_object(json_get(index, "weight_map"));
    if (map->count == 0) json_fail(map, "it names no tensor. " FETCH_AGAIN);
    const char **names = allocate(map->count, sizeof *names);
    for (int i = 0; i < map->count; i++) {
        names[i] = json_string(&map->items[i]);
        if (strchr(names[i], '/') || strspn(names[i], ".") == strlen(names[i])) {
            json_fail(&map->items[i], "expected the name of a file in this folder, found \"%.200s\".", names[i]);
        }
    }
    qsort(names, map->count, sizeof *names, compare_texts);

    Safetensors checkpoint = {.has_index = true};
    for (int i = 0; i < map->count; i++) {
        if (i > 0 && strcmp(names[i - 1], names[i]) == 0) continue;
        char *path = format_text("%s/%s", folder, names[i]);
        if (!path_exists(path))
            fail_input("%s: " SAFETENSORS_INDEX " names this file, but it is missing. " FETCH_AGAIN, path);
        add_file(&checkpoint, path);
        free(path);
    }
    sort_by_name(&checkpoint);
    for (int i = 0; i < map->count; i++) {
        const Json *entry = &map->items[i];
        const StoredTensor *tensor = safetensors_find(&checkpoint, entry->key);
        if (!tensor || strcmp(checkpoint.files[tensor->file].name, entry->text) != 0) {
            json_fail(entry, "%s has no such tensor. Download the model again into an empty folder.", entry->text);
        }
    }
    free(names);
    json_free(index);
    return checkpoint;
}

Safetensors safetensors_open(const char *folder) {
    char *single_path = format_text("%s/" SINGLE_FILE, folder),
         *index_path = format_text("%s/" SAFETENSORS_INDEX, folder);
    if (!path_exists(single_path) && !path_exists(index_path)) {
        fail_input("%s: expected " SINGLE_FILE " or " SAFETENSORS_INDEX
                   ", found neither. Download the model's weights in the safetensors format.",
                   folder);
    }
    // Where both are there, transformers takes the single file too.
    Safetensors checkpoint =
        path_exists(single_path) ? safetensors_open_file(single_path) : open_indexed_files(folder, index_path);
    free(single_path);
    free(index_path);
    return checkpoint;
}

void safetensors_close(Safetensors *checkpoint) {
    for (int i = 0; i < checkpoint->n_tensors; i++) {
        free((char *)checkpoint->tensors[i].name);
        free((char *)checkpoint->tensors[i].dtype_name);
    }
    for (int i = 0; i < checkpoint->n_files; i++) {
        free(checkpoint->files[i].name);
        file_close(&checkpoint->files[i].file);
    }
    free(checkpoint->tensors);
    free(checkpoint->files);
    free(checkpoint->by_name);
    *checkpoint = (Safetensors){0};
}

void safetensors_read_stored(void *out, const Safetensors *checkpoint, const StoredTensor *tensor, uint64_t first,
                             size_t count) {
    const File *file = &checkpoint->files[tensor->file].file;
    if (tensor->dtype == DTYPE_OTHER) {
        fail_input(
            "%s: %.200s: expected BF16, F16 or F32, found %.40s. If this checkpoint is quantised, use the "
            "original that it was made from.",
            file->path, tensor->name, tensor->dtype_name);
    }
    if (first > tensor->elements || count > tensor->elements - first) {
        fail_input("%s: %.200s has %s elements, too few to read %s from element %s.", file->path, tensor->name,
                   with_commas(tensor->elements).text, with_commas(count).text, with_commas(first).text);
    }
    size_t element_bytes = dtype_bytes(tensor->dtype);
    file_read(file, out, count * element_bytes, tensor->offset + first * element_bytes);
}

void safetensors_read(float *out, const Safetensors *checkpoint, const StoredTensor *tensor, uint64_t first,
                      size_t count) {
    safetensors_read_stored(out, checkpoint, tensor, first, count);
    floats_from_dtype(out, out, count, tensor->dtype);
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

#define METADATA_START "{\"__metadata__\":{\"format\":\"pt\""
#define CONTENT_FORMAT ",\"content\":\"%s\""

TensorHeader safetensors_header(StoredTensor *tensors, int n_tensors, const char *content) {
    char *text = NULL;
    size_t text_bytes = 0;
    FILE *header = open_memstream(&text, &text_bytes);
    if (!header) fail_run("out of host memory");
    uint64_t json_bytes = 0;
    fwrite(&json_bytes, sizeof json_bytes, 1, header);
    fputs(METADATA_START, header);
    if (content) fprintf(header, CONTENT_FORMAT, content);
    fputc('}', header);
    uint64_t data_bytes = 0;
    for (StoredTensor *tensor = tensors; tensor < tensors + n_tensors; tensor++) {
        tensor->elements = 1;
        for (int i = 0; i < tensor->n_dims; i++) tensor->elements *= tensor->shape[i];
        if (tensor->dtype != DTYPE_OTHER) {
            tensor->dtype_name = DTYPES[tensor->dtype].name;
            tensor->bytes = tensor->elements * dtype_bytes(tensor->dtype);
        }
        tensor->offset = data_bytes;
        data_bytes += tensor->bytes;
        fputc(',', header);
        json_write_string(header, tensor->name);
        fputs(":{\"dtype\":", header);
        json_write_string(header, tensor->dtype_name);
        fprintf(header, ",\"shape\":%s,\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}",
                shape_text(tensor->shape, tensor->n_dims).text, tensor->offset, data_bytes);
    }
    fputc('}', header);
    fprintf(header, "%*s", (int)(-ftell(header) & 7), "");  // readers that map the file want the data aligned
    if (fclose(header) != 0) fail_run("out of host memory");

    json_bytes = text_bytes - sizeof json_bytes;
    memcpy(text, &json_bytes, sizeof json_bytes);
    for (int i = 0; i < n_tensors; i++) tensors[i].offset += text_bytes;
    return (TensorHeader){text, text_bytes, text_bytes + data_bytes};
}

bool safetensors_has_content(const File *file, const char *content) {
    char *expected = format_text(METADATA_START CONTENT_FORMAT, content), *found = allocate(strlen(expected) + 1, 1);
    if (file->bytes >= sizeof(uint64_t) + strlen(expected)) file_read(file, found, strlen(expected), sizeof(uint64_t));
    bool same = strcmp(found, expected) == 0;
    free(expected), free(found);
    return same;
}
