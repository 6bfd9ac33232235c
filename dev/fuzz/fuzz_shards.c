// The input is tokenizer_config.json and up to three token shards. What opens is packed in each way of batching,
// and its renderings are made into an export's changes.
#include "dataloader.h"
#include "dev/fuzz/harness.h"
#include "lib/base/crc32.h"
#include "lib/hf/serving.h"

#define VOCABULARY (1 << 24)

// A checksum or set id of 0 becomes the right one; any other value is left to be refused.
static void repair_checksums(Piece *shards, int count) {
    uint32_t set_id = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < count; i++) {
            TokenShardHeader header;
            if (shards[i].bytes < sizeof header) continue;
            memcpy(&header, shards[i].data, sizeof header);
            if (pass == 0) {
                const char *body = shards[i].data + sizeof header;
                size_t bytes = shards[i].bytes - sizeof header, tail = MIN(header.rendering_bytes, bytes);
                if (!header.body_checksum) header.body_checksum = crc32_update(0, body, bytes - tail);
                if (!header.rendering_checksum) header.rendering_checksum = crc32_update(0, body + bytes - tail, tail);
                set_id = crc32_update(set_id, &header.body_checksum, sizeof set_id);
            } else if (!header.header_checksum) {
                if (!header.set_id) header.set_id = set_id;
                header.header_checksum = crc32_update(0, &header, offsetof(TokenShardHeader, header_checksum));
            }
            memcpy(shards[i].data, &header, sizeof header);
        }
    }
}

static void run_epoch(const Dataset *data, LoaderOptions options) {
    DataLoader loader = dataloader_create(data, options);
    Pack pack = pack_create(loader.max_rows);
    uint64_t tokens = 0;
    for (int step = 0; step < loader.n_steps; step++) {
        for (int index = 0; index < options.batch; index++) {
            dataloader_fill(&pack, &loader, step, index);
            REQUIRE(pack.rows <= loader.max_rows);
            for (int row = 0; row < pack.rows; row++) REQUIRE(pack.tokens[row] >= 0 && pack.tokens[row] < VOCABULARY);
            tokens += pack.n_tokens;
        }
    }
    REQUIRE(tokens == data->n_tokens);
    pack_free(&pack);
    dataloader_free(&loader);
}

void warn(const char *format, ...) { (void)format; }  // ranks.c has the real one, and needs MPI

static void plan_serving(const Dataset *data) {
    char *text = serving_renderings(data);
    Json *renderings = json_parse(text, strlen(text), data->name);
    Serving serving = serving_plan(renderings, ".");
    serving_free(&serving);
    json_free(renderings);
    free(text);
}

static void fuzz(char *data, size_t bytes) {
    const char *names[] = {"tokenizer_config.json", "train_0.bin", "train_1.bin", "train_2.bin"};
    Piece files[COUNT_OF(names)] = {0};
    int count = split_input(files, COUNT_OF(names), data, bytes);
    repair_checksums(files + 1, count - 1);
    write_pieces(names, files, COUNT_OF(names));

    Dataset dataset = dataset_open(".", "train");
    for (int rank = 0; rank < 2; rank++) dataset_verify(&dataset, VOCABULARY, rank, 2);
    free(dataset_check_model(&dataset, "."));
    for (Batching batching = BATCHING_PACKED; batching <= BATCHING_SORTED; batching++) {
        run_epoch(&dataset,
                  (LoaderOptions){.capacity = 10, .batch = 2, .epochs = 1, .steps = -1, .batching = batching});
    }
    plan_serving(&dataset);
    dataset_close(&dataset);
}
