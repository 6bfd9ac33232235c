#include "lib/formats/dataset.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "kernels/numbers.h"
#include "lib/base/crc32.h"
#include "lib/base/error.h"
#include "lib/base/files.h"
#include "lib/base/json.h"

#define SHARD_MAGIC "QWENSHRD"
#define VERSION_OF_PAIRS 3
#define NEWEST_SHARD_VERSION 3
#define TOKENIZE_AGAIN "Run scripts/tokenize.sh again."

_Static_assert(sizeof(TokenShardHeader) == 64, "the header's fields lie as in the file");

// ---------------------------------------------------------------------------------------------------------------------
// Opening

static bool holds_pairs(const TokenShardHeader *header) { return header->version == VERSION_OF_PAIRS; }

static void check_header(const TokenShardHeader *header, const File *file) {
    if (memcmp(header->magic, SHARD_MAGIC, sizeof header->magic) != 0) {
        fail_input("%s: not a token shard: it does not start with " SHARD_MAGIC ". scripts/tokenize.sh makes them.",
                   file->path);
    }
    if (header->version < 1 || header->version > NEWEST_SHARD_VERSION) {
        fail_input("%s: expected a token shard of version 1 to %d, found version %u. " TOKENIZE_AGAIN, file->path,
                   NEWEST_SHARD_VERSION, header->version);
    }
    if (header->header_checksum != crc32_update(0, header, offsetof(TokenShardHeader, header_checksum))) {
        fail_input("%s: the header is damaged: its checksum does not match. " TOKENIZE_AGAIN, file->path);
    }
    if (header->n_examples < 1 || header->n_examples > header->n_tokens || header->n_tokens > INT64_MAX / 8 ||
        header->index_in_set >= header->set_size || (holds_pairs(header) && header->n_examples % 2 != 0)) {
        fail_input("%s: the header is impossible: %s examples of %s tokens, shard %u of %u. " TOKENIZE_AGAIN,
                   file->path, with_commas(header->n_examples).text, with_commas(header->n_tokens).text,
                   header->index_in_set, header->set_size);
    }
    uint64_t bytes =
        sizeof *header + (header->n_tokens + header->n_examples) * sizeof(uint32_t) + header->rendering_bytes;
    if (bytes != file->bytes) {
        fail_input("%s: expected %s bytes, found %s. " TOKENIZE_AGAIN, file->path, with_commas(bytes).text,
                   with_commas(file->bytes).text);
    }
}

static TokenShard map_shard(const char *folder, const char *name) {
    TokenShard shard = {.path = format_text("%s/%s", folder, name)};
    File file = file_open(shard.path);
    if (file.bytes < sizeof *shard.header) {
        fail_input("%s: expected at least %zu bytes, found %s. " TOKENIZE_AGAIN, shard.path, sizeof *shard.header,
                   with_commas(file.bytes).text);
    }
    shard.bytes = file.bytes;
    shard.header = mmap(NULL, shard.bytes, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
    if (shard.header == MAP_FAILED) fail_run("%s: cannot map: %s.", shard.path, strerror(errno));
    check_header(shard.header, &file);
    file_close(&file);
    shard.tokens = (const uint32_t *)(shard.header + 1);
    shard.lengths = shard.tokens + shard.header->n_tokens;
    shard.rendering = (const char *)(shard.lengths + shard.header->n_examples);
    if (crc32_update(0, shard.rendering, shard.header->rendering_bytes) != shard.header->rendering_checksum) {
        fail_input("%s: the file is damaged: the checksum of its rendering does not match. " TOKENIZE_AGAIN,
                   shard.path);
    }
    return shard;
}

static int compare_places_in_sets(const void *a, const void *b) {
    const TokenShard *x = a, *y = b;
    if (x->header->set_id != y->header->set_id) return x->header->set_id < y->header->set_id ? -1 : 1;
    if (x->header->index_in_set != y->header->index_in_set) {
        return x->header->index_in_set < y->header->index_in_set ? -1 : 1;
    }
    return strcmp(x->path, y->path);
}

// `set` holds all shards with one set id, by index. Several whole copies are allowed: they repeat the data.
static void check_set(const TokenShard *set, uint32_t count) {
    uint32_t size = set[0].header->set_size, copies = count / size, set_id = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (count % size != 0 || set[i].header->index_in_set != i / copies) {
            fail_input(
                "%s: expected the %u shards that were written together with this one, found %u%s. Restore "
                "the set, or run scripts/tokenize.sh again.",
                set[0].path, size, count, count < size ? "" : ", some of them copies");
        }
        if (i % copies == 0) set_id = crc32_update(set_id, &set[i].header->body_checksum, sizeof set_id);
    }
    if (set_id != set[0].header->set_id) {
        fail_input("%s: the shards of its set were not written together. " TOKENIZE_AGAIN, set[0].path);
    }
}

static void check_sets_are_whole(const Dataset *data) {
    TokenShard *sorted = allocate(data->n_shards, sizeof *sorted);
    for (int i = 0; i < data->n_shards; i++) sorted[i] = data->shards[i];
    qsort(sorted, data->n_shards, sizeof *sorted, compare_places_in_sets);
    for (int first = 0, end = 0; first < data->n_shards; first = end) {
        while (end < data->n_shards && sorted[end].header->set_id == sorted[first].header->set_id) end++;
        check_set(sorted + first, end - first);
    }
    free(sorted);
}

static void add_examples(Dataset *data, const TokenShard *shard) {
    const TokenShardHeader *header = shard->header;
    uint64_t start = 0;
    for (uint64_t i = 0; i < header->n_examples; i++) {
        uint32_t length = shard->lengths[i];
        const bool is_rejected = holds_pairs(header) && i % 2 == 1;
        const uint32_t before = is_rejected ? shard->lengths[i - 1] : 0;
        if (length < 1 || length > INT_MAX - before || length > header->n_tokens - start) {
            fail_input("%s: the file is damaged: example %s has %s tokens, of %s that are left. " TOKENIZE_AGAIN,
                       shard->path, with_commas(i).text, with_commas(length).text,
                       with_commas(header->n_tokens - start).text);
        }
        if (is_rejected) {
            data->chosen_lengths[data->n_examples - 1] = (int)before;
            data->lengths[data->n_examples - 1] += (int)length;
        } else {
            data->tokens[data->n_examples] = shard->tokens + start;
            data->lengths[data->n_examples++] = (int)length;
        }
        start += length;
    }
    if (start != header->n_tokens) {
        fail_input("%s: the file is damaged: expected examples of %s tokens in all, found %s. " TOKENIZE_AGAIN,
                   shard->path, with_commas(header->n_tokens).text, with_commas(start).text);
    }
    data->n_tokens += header->n_tokens;
    uint64_t identity[] = {header->body_checksum, header->n_examples, header->n_tokens};
    data->fingerprint = crc32_update(data->fingerprint, identity, sizeof identity);
    if (holds_pairs(header)) data->fingerprint = crc32_update(data->fingerprint, &header->version, sizeof(uint32_t));
}

static int count_targets(const uint32_t *tokens, int length) {
    int count = 0;
    for (int i = 1; i < length; i++) count += (tokens[i] & TOKEN_IS_TARGET) != 0;
    return count;
}

int dataset_count_targets(const Dataset *data, int example) {
    const uint32_t *tokens = data->tokens[example];
    const int chosen = dataset_has_pairs(data) ? data->chosen_lengths[example] : 0;
    return count_targets(tokens, chosen) + count_targets(tokens + chosen, data->lengths[example] - chosen);
}

static void check_there_is_a_target(const Dataset *data) {
    for (int example = 0; example < data->n_examples; example++) {
        if (dataset_count_targets(data, example) > 0) return;
    }
    fail_input(
        "%s: no token of these %s examples is a target, so there is nothing to learn from. "
        "`scripts/tokenize.sh --show 3` shows what gets loss.",
        data->name, with_commas(data->n_examples).text);
}

static Listing list_shards(const char *folder, const char *split) {
    if (!is_directory(folder)) return (Listing){0};
    Listing listing = list_directory(folder);
    size_t split_bytes = strlen(split);
    int n_kept = 0;
    for (int i = 0; i < listing.count; i++) {
        char *name = listing.names[i];
        const char *extension = strrchr(name, '.');
        if (strncmp(name, split, split_bytes) == 0 && name[split_bytes] == '_' && extension &&
            strcmp(extension, ".bin") == 0) {
            listing.names[n_kept++] = name;
        } else {
            free(name);
        }
    }
    listing.count = n_kept;
    return listing;
}

bool dataset_exists(const char *folder, const char *split) {
    Listing listing = list_shards(folder, split);
    bool exists = listing.count > 0;
    listing_free(&listing);
    return exists;
}

Dataset dataset_open(const char *folder, const char *split) {
    Listing listing = list_shards(folder, split);
    Dataset data = {.name = format_text("%s/%s_*.bin", folder, split),
                    .shards = allocate(listing.count, sizeof(TokenShard)),
                    .n_shards = listing.count};
    uint64_t n_examples = 0;
    for (int i = 0; i < data.n_shards; i++) {
        data.shards[i] = map_shard(folder, listing.names[i]);
        if (holds_pairs(data.shards[i].header) != holds_pairs(data.shards[0].header)) {
            fail_input("%s, %s: one holds pairs, and the other plain examples. Keep each kind in a folder of its own.",
                       data.shards[0].path, data.shards[i].path);
        }
        n_examples += data.shards[i].header->n_examples;
        if (n_examples > DATASET_MAX_EXAMPLES) {
            fail_input("%s: more than %s examples.", data.name, with_commas(DATASET_MAX_EXAMPLES).text);
        }
    }
    listing_free(&listing);
    check_sets_are_whole(&data);

    data.tokens = allocate(n_examples, sizeof *data.tokens);
    data.lengths = allocate(n_examples, sizeof *data.lengths);
    if (data.n_shards > 0 && holds_pairs(data.shards[0].header))
        data.chosen_lengths = allocate(n_examples, sizeof(int));
    for (int i = 0; i < data.n_shards; i++) add_examples(&data, &data.shards[i]);
    if (data.n_examples > 0) check_there_is_a_target(&data);
    return data;
}

void dataset_close(Dataset *data) {
    for (int i = 0; i < data->n_shards; i++) {
        munmap((void *)data->shards[i].header, data->shards[i].bytes);
        free(data->shards[i].path);
    }
    free(data->shards);
    free(data->name);
    free(data->tokens);
    free(data->lengths);
    free(data->chosen_lengths);
    free(data->reference_log_p);
    free(data->synthetic_tokens);
    *data = (Dataset){0};
}

// ---------------------------------------------------------------------------------------------------------------------
// Checking the tokens, and that they belong to the model

static void verify_shard(const TokenShard *shard, int vocabulary) {
    size_t body_bytes = shard->rendering - (const char *)shard->tokens;
    if (crc32_update(0, shard->tokens, body_bytes) != shard->header->body_checksum) {
        fail_input("%s: the file is damaged: its checksum does not match. " TOKENIZE_AGAIN, shard->path);
    }
    const uint32_t *token = shard->tokens;
    for (uint64_t example = 0; example < shard->header->n_examples; example++) {
        if (holds_pairs(shard->header) && count_targets(token, (int)shard->lengths[example]) == 0) {
            fail_input("%s, pair %s: its %s member has no target. " TOKENIZE_AGAIN, shard->path,
                       with_commas(example / 2).text, example % 2 == 0 ? "chosen" : "rejected");
        }
        for (uint32_t position = 0; position < shard->lengths[example]; position++) {
            uint32_t id = *token++ & ~TOKEN_IS_TARGET;
            if (id < (uint32_t)vocabulary) continue;
            fail_input(
                "%s, example %s, position %s: expected a token id below the model's vocabulary of %s, found "
                "%s. Run scripts/tokenize.sh with this --model.",
                shard->path, with_commas(example).text, with_commas(position).text, with_commas(vocabulary).text,
                with_commas(id).text);
        }
    }
}

void dataset_verify(const Dataset *data, int vocabulary, int rank, int ranks) {
    for (int i = rank; i < data->n_shards; i += ranks) verify_shard(&data->shards[i], vocabulary);
}

// Each of these hashes is 0 where there is nothing to hash.
static uint32_t hash_of_file(const char *folder, const char *name) {
    char *path = format_text("%s/%s", folder, name);
    size_t bytes = 0;
    char *contents = path_exists(path) ? read_whole_file(path, JSON_MAX_BYTES, &bytes) : NULL;
    uint32_t hash = crc32_update(0, contents, bytes);
    free(contents);
    free(path);
    return hash;
}

static const Json *default_template(const Json *templates) {
    if (!templates || templates->type != JSON_ARRAY) return templates;
    for (int i = 0; i < templates->count; i++) {
        const Json *entry = &templates->items[i];
        if (strcmp(json_string_or(entry, "name", ""), "default") == 0) return json_get(entry, "template");
    }
    return NULL;
}

static uint32_t hash_of_template_in_json(const char *folder, const char *name) {
    char *path = format_text("%s/%s", folder, name);
    Json *root = path_exists(path) ? json_read_file(path) : NULL;
    const Json *text = default_template(json_find(root, "chat_template"));
    uint32_t hash = text ? crc32_update(0, json_string(text), text->count) : 0;
    json_free(root);
    free(path);
    return hash;
}

uint32_t tokenizer_hash(const char *model_folder) { return hash_of_file(model_folder, "tokenizer.json"); }

uint32_t chat_template_hash(const char *model_folder) {
    uint32_t hash = hash_of_file(model_folder, "chat_template.jinja");
    if (!hash) hash = hash_of_template_in_json(model_folder, "tokenizer_config.json");
    return hash ? hash : hash_of_template_in_json(model_folder, "chat_template.json");
}

char *dataset_check_model(const Dataset *data, const char *model_folder) {
    uint32_t model_hash = tokenizer_hash(model_folder);
    uint32_t template_hash = chat_template_hash(model_folder);

    char *warning = NULL;
    for (int i = 0; i < data->n_shards; i++) {
        const TokenShardHeader *header = data->shards[i].header;
        if (model_hash && header->tokenizer_hash && header->tokenizer_hash != model_hash) {
            fail_input(
                "%s was made with another tokenizer (hash %08x) than %s/tokenizer.json (hash %08x). Run "
                "scripts/tokenize.sh with this --model.",
                data->shards[i].path, header->tokenizer_hash, model_folder, model_hash);
        }
        bool has_other_template = template_hash && header->template_hash && header->template_hash != template_hash;
        if (!warning && has_other_template && header->rendering_bytes == 0) {
            warning = format_text(
                "%s was made with another chat template than that of %s, so the model may be "
                "served in another format than it is trained in. If you run scripts/tokenize.sh again, the export will "
                "carry the data's template.",
                data->shards[i].path, model_folder);
        }
    }
    return warning;
}

// ---------------------------------------------------------------------------------------------------------------------
// Data for benchmarks

#define ULTRACHAT_GAMMA_SHAPE 5
#define ULTRACHAT_MEAN_LENGTH 1258
#define SHORTEST_SYNTHETIC 32
#define SYNTHETIC_STARTS (1 << 20)

// A gamma variable of whole shape k is the sum of k exponential ones.
static int ultrachat_length(uint32_t key, uint64_t example, int max_length) {
    double sum = 0;
    for (int i = 0; i < ULTRACHAT_GAMMA_SHAPE; i++) {
        sum -= log((random_bits(key, example * ULTRACHAT_GAMMA_SHAPE + i) + 0.5) * 0x1p-32);
    }
    int length = (int)lround(sum * ULTRACHAT_MEAN_LENGTH / ULTRACHAT_GAMMA_SHAPE);
    return MIN(MAX(length, SHORTEST_SYNTHETIC), max_length);
}

// The examples are windows on one run of random tokens, so that millions of them take little memory.
Dataset dataset_synthetic(int n_examples, int length, int max_length, int vocabulary, uint32_t seed) {
    uint32_t token_key = random_bits(seed, 1), length_key = random_bits(seed, 2), start_key = random_bits(seed, 3);
    size_t n_stored = SYNTHETIC_STARTS + 2 * (size_t)MAX(length, max_length);  // a window may hold a pair
    int identity[] = {n_examples, length, max_length, vocabulary};
    Dataset data = {.name = format_text("the benchmark's data"),
                    .n_examples = n_examples,
                    .tokens = allocate(n_examples, sizeof *data.tokens),
                    .lengths = allocate(n_examples, sizeof *data.lengths),
                    .fingerprint = crc32_update(seed, identity, sizeof identity),
                    .synthetic_tokens = allocate(n_stored, sizeof(uint32_t))};
    for (size_t i = 0; i < n_stored; i++) {
        data.synthetic_tokens[i] = random_bits(token_key, i) % vocabulary | TOKEN_IS_TARGET;
    }
    for (int i = 0; i < n_examples; i++) {
        data.tokens[i] = data.synthetic_tokens + random_bits(start_key, i) % SYNTHETIC_STARTS;
        data.lengths[i] = length > 0 ? length : ultrachat_length(length_key, i, max_length);
        data.n_tokens += data.lengths[i];
    }
    return data;
}

void dataset_pair_up(Dataset *data) {
    data->n_examples /= 2;
    data->chosen_lengths = allocate(data->n_examples, sizeof *data->chosen_lengths);
    data->n_tokens = 0;
    for (int pair = 0, member = 0; pair < data->n_examples; pair++, member += 2) {
        data->chosen_lengths[pair] = data->lengths[member];
        data->lengths[pair] = data->lengths[member] + data->lengths[member + 1];
        data->n_tokens += data->lengths[pair];
    }
}
