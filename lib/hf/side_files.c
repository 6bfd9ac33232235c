#include "lib/hf/side_files.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "lib/ranks/ranks.h"

#define MAX_FOLDER_DEPTH 8  // links may form a loop

static void copy_file(const char *path, const File *from, uint64_t bytes) {
    File copy = file_create(path);
    void *buffer = block_buffer(0);
    for (uint64_t done = 0; done < bytes; done += BLOCK_BYTES) {
        file_read(from, buffer, MIN(BLOCK_BYTES, bytes - done), done);
        file_write(&copy, buffer, MIN(BLOCK_BYTES, bytes - done), done);
    }
    file_sync(&copy);
    file_close(&copy);
}

// An --out may lie inside the model's folder: this run's, or an earlier one's.
static bool is_out_folder(const char *folder) {
    char *lock = format_text("%s/.lock", folder), *description = format_text("%s/run.json", folder);
    bool found = path_exists(lock) || path_exists(description);
    free(lock), free(description);
    return found;
}

static bool is_left_out(const char *name, const ModelFiles *model) {
    const char *patterns[] = {
        "*.safetensors", "*.bin",  "*.bin.index.json", "*.gguf", "*.pt",     "*.pth", "*.ckpt", "*.h5",
        "*.msgpack",     "*.onnx", "*.onnx_data",      "onnx",   "openvino", ".git",  ".cache"};
    for (int i = 0; i < COUNT_OF(patterns); i++) {
        if (fnmatch(patterns[i], name, 0) == 0) return true;
    }
    return !model->files.has_index && strcmp(name, SAFETENSORS_INDEX) == 0;
}

static bool is_tensor_file(const char *name, const ModelFiles *model) {
    for (int f = 0; f < model->files.n_files; f++) {
        if (strcmp(name, model->files.files[f].name) == 0) return true;
    }
    return false;
}

// Returns the bytes of the side files under `from`, and copies them unless `to` is NULL.
static uint64_t copy_side_files(const char *to, const char *from, const ModelFiles *model, int depth) {
    if (depth > MAX_FOLDER_DEPTH) fail_input("%s: folders nest more than %d deep.", from, MAX_FOLDER_DEPTH);
    if (to) make_output_folder(to);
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
            if (target) copy_file(target, &original, status.st_size);
        } else if (S_ISDIR(status.st_mode) && is_out_folder(source)) {
            if (to) say("not copying %s: it is the --out of a run", source);
        } else if (S_ISDIR(status.st_mode)) {
            bytes += copy_side_files(target, source, model, depth + 1);
        }
        file_close(&original);
        free(target);
    }
    listing_free(&listing);
    if (to) sync_directory(to);
    return bytes;
}

void side_files_copy(const char *to, const ModelFiles *model) { copy_side_files(to, model->folder, model, 0); }

uint64_t side_files_bytes(const ModelFiles *model) { return copy_side_files(NULL, model->folder, model, 0); }
