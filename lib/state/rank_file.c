#include "lib/state/rank_file.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "lib/base/crc32.h"
#include "lib/base/host_memory.h"
#include "lib/base/threads.h"
#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"

#define CHUNK_BYTES ((size_t)64 << 20)  // pinned one by one, since kernels cannot be launched meanwhile
#define BLOCKS_IN_FLIGHT 64             // to the disk. More would fill the system's cache, and hold up the log's writes

RankFile rank_file_lay_out(const State *state) {
    size_t most = (size_t)state->table->n_parameters * N_SAVED_ARRAYS;
    RankFile file = {.pieces = allocate(most, sizeof(StoredTensor)), .addresses = allocate(most, sizeof(char *))};
    for (int p = 0; p < state->table->n_parameters; p++) {
        const Parameter *parameter = &state->table->parameters[p];
        Range own = state_own_part(state, parameter);
        for (int array = 0; parameter->trains && own.count > 0 && array < N_SAVED_ARRAYS; array++) {
            if (state_element_bytes(parameter, array) == 0) continue;
            file.addresses[file.n_pieces] = state_address(state, parameter, array, own.first);
            file.pieces[file.n_pieces++] = (StoredTensor){
                .name = format_text("%s/%s/%zu", parameter->name, checkpoint_array_name(array), own.first),
                .dtype = state_dtype(parameter, array),
                .n_dims = 1,
                .shape = {(int64_t)own.count},
            };
        }
    }
    file.header = safetensors_header(file.pieces, file.n_pieces, NULL);
    return file;
}

// Part `index` of the file, when it is cut every `size` bytes.
static Range part_of(const RankFile *file, size_t index, size_t size) {
    return (Range){index * size, MIN(size, file->header.file_bytes - index * size)};
}

static void fetch(char *out, const RankFile *file, Range bytes) {
    const TensorHeader *header = &file->header;
    if (bytes.first < header->bytes) {
        memcpy(out, header->data + bytes.first, MIN(bytes.count, header->bytes - bytes.first));
    }
    for (int i = 0; i < file->n_pieces; i++) {
        const StoredTensor *piece = &file->pieces[i];
        size_t begin = MAX(bytes.first, piece->offset),
               end = MIN(bytes.first + bytes.count, piece->offset + piece->bytes);
        if (begin >= end) continue;
        device_copy_aside(out + (begin - bytes.first), file->addresses[i] + (begin - piece->offset), end - begin);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

typedef struct {
    const RankFile *file;
    bool from_snapshot;
    File out;
    atomic_uint checksum;
} Writing;

static void write_block(void *context, size_t block, int worker) {
    Writing *writing = context;
    const RankFile *file = writing->file;
    Range bytes = part_of(file, block, BLOCK_BYTES);
    char *data = writing->from_snapshot ? file->snapshot + bytes.first : block_buffer(worker);
    if (!writing->from_snapshot) fetch(data, file, bytes);
    writing->checksum ^= crc32_of_block(data, bytes.count, file->header.file_bytes - bytes.first - bytes.count);
    file_write(&writing->out, data, bytes.count, bytes.first);
    file_start_writing(&writing->out, bytes.first, bytes.count);
    if (block >= BLOCKS_IN_FLIGHT) {
        file_write_and_forget(&writing->out, (block - BLOCKS_IN_FLIGHT) * BLOCK_BYTES, BLOCK_BYTES);
    }
}

static FileSummary write_file(const RankFile *file, const char *folder, bool from_snapshot) {
    make_output_folder(folder);
    char *path = checkpoint_file_path(folder, this_rank());
    Writing writing = {file, from_snapshot, file_create(path), 0};
    free(path);
    size_t n_blocks = CEIL_DIV(file->header.file_bytes, BLOCK_BYTES);
    work_in_parallel(write_block, &writing, n_blocks, from_snapshot ? NULL : progress_add);
    file_sync(&writing.out);
    file_close(&writing.out);
    return (FileSummary){file->header.file_bytes, writing.checksum};
}

FileSummary rank_file_write(const RankFile *file, const char *folder) {
    progress_begin("saving", (double)file->header.file_bytes / BLOCK_BYTES);
    FileSummary summary = write_file(file, folder, false);
    progress_end();
    return summary;
}

FileSummary rank_file_write_snapshot(const RankFile *file, const char *folder) {
    return write_file(file, folder, true);
}

// ---------------------------------------------------------------------------------------------------------------------
// The snapshot

static size_t count_chunks(const RankFile *file) { return CEIL_DIV(file->header.file_bytes, CHUNK_BYTES); }

bool snapshot_reserve(RankFile *file) {
    file->snapshot = host_map(file->header.file_bytes);
    if (!file->snapshot) return false;
    file->is_pinned = allocate(count_chunks(file), sizeof(bool));
    return true;
}

static void prepare_chunk(void *context, size_t chunk, int worker) {
    (void)worker;
    RankFile *file = context;
    Range bytes = part_of(file, chunk, CHUNK_BYTES);
    file->is_pinned[chunk] = host_pin_fresh(file->snapshot + bytes.first, bytes.count);
}

void snapshot_prepare(RankFile *file) { work_in_parallel(prepare_chunk, file, count_chunks(file), NULL); }

// One thread fills the link, and leaves gaps for the step's own small copies.
void snapshot_take(const RankFile *file) {
    for (size_t chunk = 0; chunk < count_chunks(file); chunk++) {
        fetch(file->snapshot + chunk * CHUNK_BYTES, file, part_of(file, chunk, CHUNK_BYTES));
    }
}

void snapshot_release(RankFile *file) {
    if (!file->snapshot) return;
    for (size_t chunk = 0; chunk < count_chunks(file); chunk++) {
        Range bytes = part_of(file, chunk, CHUNK_BYTES);
        if (file->is_pinned[chunk]) host_unpin(file->snapshot + bytes.first);
        munmap(file->snapshot + bytes.first, bytes.count);
    }
    free(file->is_pinned);
    file->snapshot = NULL, file->is_pinned = NULL;
}
