// The input is checkpoint.json and two ranks' files. What opens is asked for a tensor "w", whole and in part.
#include "dev/fuzz/harness.h"
#include "lib/base/crc32.h"
#include "lib/base/threads.h"
#include "lib/ranks/progress.h"
#include "lib/state/checkpoint.h"

#define ELEMENTS 8

// The real progress bar needs ranks.
void progress_begin(const char *task, double total) { (void)task, (void)total; }
void progress_add(double done) { (void)done; }
void progress_end(void) {}

// And the real buffers need a device.
void *block_buffer(int worker) {
    static char buffers[MAX_WORKERS][BLOCK_BYTES];
    return buffers[worker];
}

// An @ at the manifest's start becomes its checksum line. The others become, in turn, the first rank file's size and
// checksum, then the second's. The result is to be freed.
static Piece repaired_manifest(Piece manifest, const Piece *rank_files) {
    bool wants_line = manifest.bytes > 0 && manifest.data[0] == '@';
    Piece rest = {0}, whole = {0};
    FILE *out = open_memstream(&rest.data, &rest.bytes);
    for (size_t i = wants_line, n_filled = 0; i < manifest.bytes; i++) {
        if (manifest.data[i] == '@') {
            Piece file = rank_files[n_filled / 2 % 2];
            fprintf(out, "%zu", n_filled++ % 2 ? crc32_update(0, file.data, file.bytes) : file.bytes);
        } else {
            fputc(manifest.data[i], out);
        }
    }
    fclose(out);
    out = open_memstream(&whole.data, &whole.bytes);
    if (wants_line) fprintf(out, "{\"checksum\": \"%08x\",\n", crc32_update(0, rest.data, rest.bytes));
    fwrite(rest.data, 1, rest.bytes, out);
    fclose(out);
    free(rest.data);
    return whole;
}

static void fuzz(char *data, size_t bytes) {
    const char *names[] = {"checkpoint.json", "rank_0000.safetensors", "rank_0001.safetensors"};
    Piece files[COUNT_OF(names)] = {0};
    split_input(files, COUNT_OF(names), data, bytes);
    for (int i = 1; i < COUNT_OF(names); i++) repair_safetensors_header(files[i]);
    files[0] = repaired_manifest(files[0], files + 1);
    write_pieces(names, files, COUNT_OF(names));
    free(files[0].data);

    bool is_later = checkpoint_is_from_later_release(".");
    Checkpoint checkpoint = checkpoint_open(".");
    REQUIRE(!is_later && checkpoint.progress.updates <= checkpoint.progress.step);
    for (int rank = 0; rank < 2; rank++) checkpoint_verify(&checkpoint, rank, 2);

    Source source = checkpoint_as_source(&checkpoint);
    const Parameter parameter = {.name = "w", .elements = ELEMENTS};
    const Array arrays[] = {ARRAY_WEIGHT, ARRAY_FIRST_MOMENT, ARRAY_SECOND_MOMENT};
    const Range ranges[] = {{3, 4}, {0, ELEMENTS}};
    for (int i = 0; i < COUNT_OF(arrays) * COUNT_OF(ranges); i++) {
        Range range = ranges[i % COUNT_OF(ranges)];
        float *values = allocate(range.count, sizeof *values);
        source.read(values, source.context, &parameter, arrays[i / COUNT_OF(ranges)], range);
        source.read_stored(values, DTYPE_BF16, source.context, &parameter, arrays[i / COUNT_OF(ranges)], range);
        free(values);
    }
    checkpoint_close(&checkpoint);
}
