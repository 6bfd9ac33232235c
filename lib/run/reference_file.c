#include "lib/run/reference_file.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/crc32.h"
#include "lib/base/files.h"
#include "lib/ranks/ranks.h"

#define MAGIC "QWENLOGP"
#define VERSION 1

typedef struct {
    char magic[8];
    uint32_t version;
    ReferenceKey key;
    uint32_t n_pairs, checksum;
} Header;

_Static_assert(sizeof(Header) == 48, "the header's fields lie as in the file");

static size_t value_bytes(const Dataset *data) { return data->n_examples * sizeof(PairLogP); }

static Header header_for(ReferenceKey key, const Dataset *data, const PairLogP *values) {
    Header header = {.version = VERSION, .key = key, .n_pairs = data->n_examples};
    memcpy(header.magic, MAGIC, sizeof header.magic);
    header.checksum = crc32_update(0, values, value_bytes(data));
    return header;
}

// Returns what is wrong with the file, or NULL.
static const char *read_values(const File *file, ReferenceKey key, Dataset *data) {
    const char *damaged = "is damaged";
    Header found;
    if (file->bytes < sizeof found) return damaged;
    file_read(file, &found, sizeof found, 0);
    if (memcmp(found.magic, MAGIC, sizeof found.magic) != 0) return damaged;
    if (found.version != VERSION) return "is of another version";
    if (found.key.reference != key.reference) return "belongs to another reference";
    if (found.key.data != key.data) return "belongs to other data";
    if (memcmp(&found.key, &key, sizeof key) != 0) return "was made in another precision, or with other packs";
    if (file->bytes != sizeof found + value_bytes(data)) return damaged;
    PairLogP *values = allocate(data->n_examples, sizeof *values);
    file_read(file, values, value_bytes(data), sizeof found);
    const Header expected = header_for(key, data, values);
    const bool is_whole = memcmp(&found, &expected, sizeof found) == 0;
    if (is_whole) memcpy(data->reference_log_p, values, value_bytes(data));
    free(values);
    return is_whole ? NULL : damaged;
}

// Rank 0 reads for all, so that they agree on what is left to evaluate.
void reference_file_read(const char *path, ReferenceKey key, Dataset *data) {
    if (this_rank() == 0 && path_exists(path)) {
        File file = file_open(path);
        const char *fault = read_values(&file, key, data);
        if (fault) warn("%s %s, so it is not used.", path, fault);
        file_close(&file);
    }
    ranks_broadcast(data->reference_log_p, value_bytes(data), 0, GROUP_WORLD);
}

void reference_file_write(const char *path, ReferenceKey key, const Dataset *data) {
    const Header header = header_for(key, data, data->reference_log_p);
    char *partial = format_text("%s.partial", path);
    File file = file_create(partial);
    file_write(&file, &header, sizeof header, 0);
    file_write(&file, data->reference_log_p, value_bytes(data), sizeof header);
    file_sync(&file);
    file_close(&file);
    rename_path(partial, path);
    free(partial);
}
