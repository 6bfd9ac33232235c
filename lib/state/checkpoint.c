#include "lib/state/checkpoint.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>

#include "lib/base/crc32.h"
#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"

#define FORMAT_VERSION 1
#define MAX_FILES 65536
#define BLOCK_BYTES ((size_t)8 << 20)

// The manifest's first line holds the checksum of the rest.
#define CHECKSUM_LINE "{\"checksum\": \"%08x\",\n"
#define CHECKSUM_LINE_BYTES 25

static const char *const array_names[] = {"weight", "low_bits", "first_moment", "second_moment"};

static char *rank_file_path(const char *folder, int rank) {
    return format_text("%s/rank_%04d.safetensors", folder, rank);
}

static uint32_t checksum_of(const File *file, uint64_t bytes) {
    char *block = allocate(MIN(BLOCK_BYTES, bytes), 1);
    uint32_t crc = 0;
    for (uint64_t done = 0; done < bytes; done += BLOCK_BYTES) {
        file_read(file, block, MIN(BLOCK_BYTES, bytes - done), done);
        crc = crc32_update(crc, block, MIN(BLOCK_BYTES, bytes - done));
        progress_add(MIN(BLOCK_BYTES, bytes - done));
    }
    free(block);
    return crc;
}

// ---------------------------------------------------------------------------------------------------------------
// Writing

typedef struct {
    uint64_t bytes, checksum;
} FileSummary;

typedef struct {
    StoredTensor *tensors;
    const char **addresses;  // on the device
    int count;
} Pieces;

// The replicas of a share each take a part of it.
static Pieces list_own_pieces(const State *state) {
    const Topology *topology = &state->topology;
    size_t most = (size_t)state->table->n_parameters * COUNT_OF(array_names);
    Pieces pieces = {allocate(most, sizeof(StoredTensor)), allocate(most, sizeof(char *)), 0};
    for (int p = 0; p < state->table->n_parameters; p++) {
        const Parameter *parameter = &state->table->parameters[p];
        Range held = state_range(state, parameter, topology->shard_rank);
        size_t first = held.first + held.count * topology->replica / topology->replicas;
        size_t end = held.first + held.count * (topology->replica + 1) / topology->replicas;
        for (int array = 0; first < end && array < COUNT_OF(array_names); array++) {
            size_t element_bytes = state_element_bytes(parameter, array);
            if (element_bytes == 0) continue;
            pieces.addresses[pieces.count] = state_address(state, parameter, array, first);
            pieces.tensors[pieces.count++] = (StoredTensor){
                .name = format_text("%s/%s/%zu", parameter->name, array_names[array], first),
                .dtype = element_bytes == 1   ? DTYPE_I8
                         : element_bytes == 2 ? DTYPE_BF16
                                              : DTYPE_F32,
                .n_dims = 1,
                .shape = {(int64_t)(end - first)},
            };
        }
    }
    return pieces;
}

static FileSummary write_rank_file(const char *path, const State *state) {
    Pieces pieces = list_own_pieces(state);
    File file = file_create(path);
    uint64_t bytes = safetensors_write_header(&file, pieces.tensors, pieces.count);
    File header = file_open(path);
    uint32_t crc = checksum_of(&header, pieces.count > 0 ? pieces.tensors[0].offset : bytes);
    file_close(&header);

    progress_begin("saving", bytes);
    char *block = allocate(BLOCK_BYTES, 1);
    for (int i = 0; i < pieces.count; i++) {
        const StoredTensor *tensor = &pieces.tensors[i];
        for (uint64_t done = 0; done < tensor->bytes; done += BLOCK_BYTES) {
            size_t count = MIN(BLOCK_BYTES, tensor->bytes - done);
            device_download(block, pieces.addresses[i] + done, count);
            crc = crc32_update(crc, block, count);
            file_write(&file, block, count, tensor->offset + done);
            progress_add(count);
            // A hint: the disk starts on this block while the next is fetched.
            if (count == BLOCK_BYTES) sync_file_range(file.descriptor, 0, 0, SYNC_FILE_RANGE_WRITE);
        }
        free((char *)tensor->name);
    }
    file_sync(&file);
    progress_end();
    file_close(&file);
    free(block), free(pieces.tensors), free(pieces.addresses);
    return (FileSummary){bytes, crc};
}

static void write_manifest(const char *folder, Progress progress, const char *run_json, const FileSummary *files) {
    char *list = format_text("%s", "");
    for (int rank = 0; rank < rank_count(); rank++) {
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

void checkpoint_write(const char *folder, const State *state, Progress progress, const char *run_json) {
    char *path = rank_file_path(folder, this_rank());
    FileSummary own = write_rank_file(path, state), *all = allocate(rank_count(), sizeof *all);
    ranks_all_gather(all, &own, sizeof own, GROUP_WORLD);
    if (this_rank() == 0) write_manifest(folder, progress, run_json, all);
    free(all);
    free(path);
}

uint64_t checkpoint_bytes(const ParameterTable *table) {
    const uint64_t header_bytes_a_piece = 192, other_bytes_a_file = 8192;
    uint64_t bytes = rank_count() * other_bytes_a_file;
    for (int p = 0; p < table->n_parameters; p++) {
        for (int array = 0; array < COUNT_OF(array_names); array++) {
            const Parameter *parameter = &table->parameters[p];
            bytes += parameter->elements * state_element_bytes(parameter, array) + header_bytes_a_piece;
        }
    }
    return bytes;
}

// ---------------------------------------------------------------------------------------------------------------
// Reading

// NULL if the file does not match its checksum.
static Json *read_manifest(const char *folder) {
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
    Json *manifest = path_exists(path) ? read_manifest(folder) : NULL;
    bool later = manifest && version_of(manifest) > FORMAT_VERSION;
    if (manifest) json_free(manifest);
    free(path);
    return later;
}

Checkpoint checkpoint_open(const char *folder) {
    Json *manifest = read_manifest(folder);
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
        char *path = rank_file_path(folder, f);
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

void checkpoint_verify(const Checkpoint *checkpoint, int rank, int ranks) {
    const Json *files = json_get(checkpoint->manifest, "files");
    for (int f = rank; f < checkpoint->n_files; f += ranks) {
        const File *file = &checkpoint->files[f].files[0].file;
        progress_begin("checking", file->bytes);
        uint32_t checksum = checksum_of(file, file->bytes);
        progress_end();
        if (checksum != json_int(json_get(&files->items[f], "checksum"), 0, UINT32_MAX)) {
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

// Reads from the piece named `prefix` + first element that holds the range's start. Returns the elements read.
static size_t read_from_one_piece(float *out, const Checkpoint *checkpoint, const char *prefix, Range range) {
    size_t length = strlen(prefix);
    for (const Safetensors *file = checkpoint->files; file < checkpoint->files + checkpoint->n_files; file++) {
        for (const StoredTensor *piece = file->tensors; piece < file->tensors + file->n_tensors; piece++) {
            if (strncmp(piece->name, prefix, length) != 0 || piece->dtype == DTYPE_OTHER) continue;
            char *end = NULL;
            uint64_t first = strtoull(piece->name + length, &end, 10);
            if (!isdigit((unsigned char)piece->name[length]) || *end) continue;
            if (first > range.first || range.first - first >= piece->elements) continue;
            size_t count = MIN(range.count, piece->elements - (range.first - first));
            safetensors_read(out, file, piece, range.first - first, count);
            return count;
        }
    }
    return 0;
}

// Returns false if the checkpoint has none of the range and the array is `optional`.
static bool read_array(float *out, const Checkpoint *checkpoint, const Parameter *parameter, Array array, Range range,
                       bool optional) {
    char *prefix = format_text("%s/%s/", parameter->name, array_names[array]);
    size_t done = 0;
    for (size_t count = 1; done < range.count && count > 0; done += count) {
        count = read_from_one_piece(out + done, checkpoint, prefix, (Range){range.first + done, range.count - done});
    }
    free(prefix);
    if (done < range.count && !(optional && done == 0)) {
        fail_input("%s lacks element %zu of the %s of %s. It is not a checkpoint of this model.", checkpoint->folder,
                   range.first + done, array_names[array], parameter->name);
    }
    return done > 0;
}

static void read_values(float *out, const void *context, const Parameter *parameter, Array array, Range range) {
    read_array(out, context, parameter, array, range, false);
    if (array != ARRAY_WEIGHT) return;
    float *low_bits = allocate(range.count, sizeof *low_bits);
    if (read_array(low_bits, context, parameter, ARRAY_LOW_BITS, range, true)) {
        for (size_t i = 0; i < range.count; i++) {
            float in_range = low_bits[i] >= INT8_MIN && low_bits[i] <= INT8_MAX ? low_bits[i] : 0;
            out[i] = master_join(bf16_truncated(out[i], 0), (int8_t)in_range);
        }
    }
    free(low_bits);
}

Source checkpoint_as_source(const Checkpoint *checkpoint) { return (Source){read_values, checkpoint}; }
