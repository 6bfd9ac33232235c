#include "lib/state/checkpoint.h"

#include <ctype.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "lib/base/crc32.h"
#include "lib/base/threads.h"
#include "lib/ranks/progress.h"

#define FORMAT_VERSION 1
#define MAX_FILES 65536

// The manifest's first line holds the checksum of the rest.
#define CHECKSUM_LINE "{\"checksum\": \"%08x\",\n"
#define CHECKSUM_LINE_BYTES 25

static const char *const array_names[N_SAVED_ARRAYS] = {"weight", "low_bits", "first_moment", "second_moment"};

const char *checkpoint_array_name(Array array) { return array_names[array]; }

char *checkpoint_file_path(const char *folder, int rank) {
    return format_text("%s/rank_%04d.safetensors", folder, rank);
}

// ---------------------------------------------------------------------------------------------------------------
// Writing

void checkpoint_write_manifest(const char *folder, Progress progress, const char *run_json, const FileSummary *files,
                               int n_files) {
    char *list = format_text("%s", "");
    for (int rank = 0; rank < n_files; rank++) {
        char *longer = format_text("%s%s\n  {\"bytes\": %llu, \"checksum\": %llu}", list, rank ? "," : "",
                                   (unsigned long long)files[rank].bytes, (unsigned long long)files[rank].checksum);
        free(list);
        list = longer;
    }
    char *rest = format_text(
        "\"version\": %d,\n\"step\": %d,\n\"updates\": %d,\n\"bad_steps\": %d,\n\"run\": %s,\n\"files\": [%s\n]}\n",
        FORMAT_VERSION, progress.step, progress.updates, progress.bad_steps, run_json, list);
    char *text = format_text(CHECKSUM_LINE "%s", crc32_update(0, rest, strlen(rest)), rest);
    char *path = format_text("%s/checkpoint.json", folder);
    write_whole_file(path, text, strlen(text));
    sync_directory(folder);
    free(list), free(rest), free(text), free(path);
}

uint64_t checkpoint_bytes(const ParameterTable *table, size_t floatx_bytes, int ranks) {
    const uint64_t header_bytes_a_piece = 192, other_bytes_a_file = 8192;
    uint64_t bytes = ranks * other_bytes_a_file;
    for (int p = 0; p < table->n_parameters; p++) {
        const Parameter *parameter = &table->parameters[p];
        size_t element_bytes = is_in_unit(parameter) && floatx_bytes == sizeof(bf16) ? 2 + 1 + 2 + 2 : 4 + 4 + 4;
        if (parameter->trains) bytes += parameter->elements * element_bytes + N_SAVED_ARRAYS * header_bytes_a_piece;
    }
    return bytes;
}

// ---------------------------------------------------------------------------------------------------------------
// Reading

Json *checkpoint_read_manifest(const char *folder) {
    size_t bytes = 0;
    char *path = format_text("%s/checkpoint.json", folder), *text = read_whole_file(path, JSON_MAX_BYTES, &bytes);
    size_t skipped = MIN(bytes, CHECKSUM_LINE_BYTES);
    char *line = format_text(CHECKSUM_LINE, crc32_update(0, text + skipped, bytes - skipped));
    Json *manifest = strncmp(text, line, CHECKSUM_LINE_BYTES) == 0 ? json_parse(text, bytes, path) : NULL;
    free(path), free(text), free(line);
    return manifest;
}

static int version_of(const Json *manifest) { return (int)json_int(json_get(manifest, "version"), 1, INT_MAX); }

bool checkpoint_is_from_later_release(const char *folder) {
    char *path = format_text("%s/checkpoint.json", folder);
    Json *manifest = path_exists(path) ? checkpoint_read_manifest(folder) : NULL;
    bool later = manifest && version_of(manifest) > FORMAT_VERSION;
    if (manifest) json_free(manifest);
    free(path);
    return later;
}

Checkpoint checkpoint_open(const char *folder) {
    Json *manifest = checkpoint_read_manifest(folder);
    if (!manifest) fail_input("%s/checkpoint.json is damaged: it does not match its checksum.", folder);
    if (version_of(manifest) > FORMAT_VERSION) {
        fail_input("%s has format version %d, and this release reads %d. Use a newer train_qwen.", folder,
                   version_of(manifest), FORMAT_VERSION);
    }
    Checkpoint checkpoint = {format_text("%s", folder), manifest, .run = json_object(json_get(manifest, "run"))};
    Progress *progress = &checkpoint.progress;
    progress->step = (int)json_int(json_get(manifest, "step"), 0, INT_MAX);
    progress->updates = (int)json_int(json_get(manifest, "updates"), 0, progress->step);
    progress->bad_steps = (int)json_int(json_get(manifest, "bad_steps"), 0, progress->step);

    const Json *files = json_array(json_get(manifest, "files"));
    if (files->count < 1 || files->count > MAX_FILES) json_fail(files, "expected 1 to %d files.", MAX_FILES);
    checkpoint.files = allocate(files->count, sizeof(Safetensors));
    for (int f = 0; f < files->count; f++) {
        char *path = checkpoint_file_path(folder, f);
        uint64_t expected = json_int(json_get(json_object(&files->items[f]), "bytes"), 0, INT64_MAX);
        checkpoint.files[checkpoint.n_files++] = safetensors_open_file(path);
        uint64_t found = checkpoint.files[f].files[0].file.bytes;
        if (found != expected) {
            fail_input("%s is damaged: expected %s bytes, found %s.", path, with_commas(expected).text,
                       with_commas(found).text);
        }
        free(path);
    }
    return checkpoint;
}

typedef struct {
    const File *file;
    atomic_uint checksum;
} Checking;

static void check_block(void *context, size_t block, int worker) {
    Checking *checking = context;
    uint64_t first = block * BLOCK_BYTES, left = checking->file->bytes - first, bytes = MIN(BLOCK_BYTES, left);
    void *data = block_buffer(worker);
    file_read(checking->file, data, bytes, first);
    checking->checksum ^= crc32_of_block(data, bytes, left - bytes);
}

void checkpoint_verify(const Checkpoint *checkpoint, int rank, int ranks) {
    const Json *files = json_get(checkpoint->manifest, "files");
    for (int f = rank; f < checkpoint->n_files; f += ranks) {
        const File *file = &checkpoint->files[f].files[0].file;
        Checking checking = {file, 0};
        progress_begin("checking", (double)file->bytes / BLOCK_BYTES);
        work_in_parallel(check_block, &checking, CEIL_DIV(file->bytes, BLOCK_BYTES), progress_add);
        progress_end();
        if (checking.checksum != json_int(json_get(&files->items[f], "checksum"), 0, UINT32_MAX)) {
            fail_input("%s is damaged: it does not match its checksum.", file->path);
        }
    }
}

void checkpoint_close(Checkpoint *checkpoint) {
    for (int f = 0; f < checkpoint->n_files; f++) safetensors_close(&checkpoint->files[f]);
    if (checkpoint->manifest) json_free(checkpoint->manifest);
    free(checkpoint->files);
    free(checkpoint->folder);
    *checkpoint = (Checkpoint){0};
}

// The piece named `prefix` + its first element that holds `element`, or NULL.
static const StoredTensor *find_piece(const Safetensors *file, const char *prefix, size_t element, uint64_t *first) {
    size_t length = strlen(prefix);
    for (const StoredTensor *piece = file->tensors; piece < file->tensors + file->n_tensors; piece++) {
        if (strncmp(piece->name, prefix, length) != 0 || piece->dtype == DTYPE_OTHER) continue;
        char *end = NULL;
        *first = strtoull(piece->name + length, &end, 10);
        if (!isdigit((unsigned char)piece->name[length]) || *end) continue;
        if (*first <= element && element - *first < piece->elements) return piece;
    }
    return NULL;
}

// Reads piece after piece, into fp32 if `dtype` is DTYPE_OTHER, and else from pieces of that dtype only. Returns the
// elements read before one was lacking.
static size_t read_pieces(void *out, Dtype dtype, const Checkpoint *checkpoint, const Parameter *parameter, Array array,
                          Range range) {
    char *prefix = format_text("%s/%s/", parameter->name, array_names[array]);
    size_t done = 0;
    for (int f = 0; f < checkpoint->n_files && done < range.count; f++) {
        uint64_t first = 0;
        const StoredTensor *piece = find_piece(&checkpoint->files[f], prefix, range.first + done, &first);
        if (!piece || (dtype != DTYPE_OTHER && piece->dtype != dtype)) continue;
        size_t skipped = range.first + done - first, count = MIN(range.count - done, piece->elements - skipped);
        if (dtype == DTYPE_OTHER) {
            safetensors_read((float *)out + done, &checkpoint->files[f], piece, skipped, count);
        } else {
            safetensors_read_stored((char *)out + done * dtype_bytes(dtype), &checkpoint->files[f], piece, skipped,
                                    count);
        }
        done += count;
        f = -1;  // the next piece may be in any file
    }
    free(prefix);
    return done;
}

// Returns false if the checkpoint has none of the range and the array is `optional`.
static bool read_array(void *out, Dtype dtype, const Checkpoint *checkpoint, const Parameter *parameter, Array array,
                       Range range, bool optional) {
    size_t done = read_pieces(out, dtype, checkpoint, parameter, array, range);
    if (done < range.count && !(optional && done == 0)) {
        fail_input("%s lacks element %zu of the %s of %s. It is not a checkpoint of this model.", checkpoint->folder,
                   range.first + done, array_names[array], parameter->name);
    }
    return done > 0;
}

static bool read_stored(void *out, Dtype dtype, const void *context, const Parameter *parameter, Array array,
                        Range range) {
    return read_array(out, dtype, context, parameter, array, range, true);
}

static void read_values(float *out, const void *context, const Parameter *parameter, Array array, Range range) {
    read_array(out, DTYPE_OTHER, context, parameter, array, range, false);
    if (array != ARRAY_WEIGHT) return;
    float *low_bits = allocate(range.count, sizeof *low_bits);
    if (read_array(low_bits, DTYPE_OTHER, context, parameter, ARRAY_LOW_BITS, range, true)) {
        for (size_t i = 0; i < range.count; i++) {
            float in_range = low_bits[i] >= INT8_MIN && low_bits[i] <= INT8_MAX ? low_bits[i] : 0;
            out[i] = master_join(bf16_truncated(out[i], 0), (int8_t)in_range);
        }
    }
    free(low_bits);
}

Source checkpoint_as_source(const Checkpoint *checkpoint) {
    return (Source){read_values, read_stored, checkpoint, NULL};
}
