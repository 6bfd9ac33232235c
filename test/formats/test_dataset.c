#include <math.h>

#include "lib/base/crc32.h"
#include "lib/formats/dataset.h"
#include "test/check.h"

#define TARGET TOKEN_IS_TARGET

typedef struct {
    TokenShardHeader header;
    uint32_t tokens[6], lengths[2];
} SmallShard;

static SmallShard small_shard(uint32_t first_token) {
    return (SmallShard){
        {.magic = {'Q', 'W', 'E', 'N', 'S', 'H', 'R', 'D'}, .version = 1, .n_examples = 2, .n_tokens = 6},
        {first_token, 2 | TARGET, 3 | TARGET, 4, 70000 | TARGET, 6 | TARGET},
        {2, 4}};
}

static void write_shard(const char *path, SmallShard shard) {
    shard.header.header_checksum = crc32_update(0, &shard.header, 60);
    write_whole_file(path, &shard, sizeof shard);
}

static void write_set(const char *prefix, SmallShard *shards, int count) {
    uint32_t set_id = 0;
    for (int i = 0; i < count; i++) {
        shards[i].header.body_checksum = crc32_update(0, &shards[i].header + 1, sizeof *shards - 64);
        set_id = crc32_update(set_id, &shards[i].header.body_checksum, 4);
    }
    for (int i = 0; i < count; i++) {
        shards[i].header.set_id = set_id;
        shards[i].header.index_in_set = i;
        shards[i].header.set_size = count;
        char *path = format_text("%s_%04d.bin", prefix, i);
        write_shard(path, shards[i]);
        free(path);
    }
}

static uint32_t open_and_verify(void) {
    Dataset data = dataset_open(".", "train");
    dataset_verify(&data, 70001, 0, 1);
    uint32_t fingerprint = data.fingerprint;
    dataset_close(&data);
    return fingerprint;
}

static void shards_are_read_in_name_order(void) {
    write_set("train_more", (SmallShard[]){small_shard(12)}, 1);
    write_set("train", (SmallShard[]){small_shard(10), small_shard(11)}, 2);
    write_text("train_0002.bin.partial", "");
    write_text("training.bin", "");
    CHECK(dataset_exists(".", "train") && !dataset_exists(".", "val") && !dataset_exists("missing", "train"));
    Dataset data = dataset_open(".", "train"), none = dataset_open(".", "val");
    CHECK(data.n_examples == 6 && data.n_tokens == 18 && none.n_examples == 0);
    for (int example = 0; example < 6; example += 2) {
        CHECK(data.lengths[example] == 2 && data.tokens[example][0] == 10u + example / 2);
        CHECK(data.lengths[example + 1] == 4 && data.tokens[example + 1][2] == (70000 | TARGET));
    }
    CHECK(dataset_count_targets(&data, 0) == 1 && dataset_count_targets(&data, 1) == 2);
    dataset_close(&data);
    dataset_close(&none);
}

static void the_fingerprint_follows_contents_not_names(void) {
    write_set("train", (SmallShard[]){small_shard(10), small_shard(11)}, 2);
    uint32_t original = open_and_verify();
    CHECK(rename("train_0001.bin", "train_b.bin") == 0 && open_and_verify() == original);
    CHECK(rename("train_0000.bin", "train_c.bin") == 0 && open_and_verify() != original);
}

static void any_flipped_byte_or_other_size_is_refused(void) {
    SmallShard shard = small_shard(1);
    write_set("train", &shard, 1);
    char *bytes = read_whole_file("train_0000.bin", sizeof shard, NULL);
    for (size_t i = 0; i < sizeof shard; i++) {
        bytes[i] ^= 1;
        write_whole_file("train_0000.bin", bytes, sizeof shard);
        CHECK_REFUSED(open_and_verify(), "./train_0000.bin: *scripts/tokenize.sh*");
        bytes[i] ^= 1;
    }
    const size_t sizes[] = {0, 63, 64, sizeof shard - 1, sizeof shard + 1};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        write_whole_file("train_0000.bin", bytes, sizes[i]);
        CHECK_REFUSED(open_and_verify(), sizes[i] < 64 ? "*expected at least 64 bytes*" : "*expected 96 bytes, found*");
    }
    free(bytes);
}

static void write_and_open(SmallShard shard) {
    write_set("train", &shard, 1);
    open_and_verify();
}

static void impossible_contents_are_refused_despite_good_checksums(void) {
    const uint32_t lengths[][2] = {{0, 6}, {2, 5}, {2, 3}, {0xffffffff, 7}};
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        SmallShard shard = small_shard(1);
        memcpy(shard.lengths, lengths[i], sizeof shard.lengths);
        CHECK_REFUSED(write_and_open(shard), "*the file is damaged: *example*");
    }
    SmallShard wraps = small_shard(1), newer = small_shard(1), unmasked = small_shard(1);
    wraps.header.n_tokens += 1ull << 62;  // the same size in bytes, modulo 2^64
    CHECK_REFUSED(write_and_open(wraps), "*the header is impossible*");
    newer.header.version = 4;
    CHECK_REFUSED(write_and_open(newer), "*version 1 to 3, found version 4*");
    unmasked.tokens[1] = unmasked.tokens[4] = unmasked.tokens[5] = 0;  // an example's first token keeps its bit
    CHECK_REFUSED(write_and_open(unmasked), "./train_*.bin: no token of these 2 examples is a target*");
}

static void pairs_are_whole_and_never_mixed_with_examples(void) {
    SmallShard plain = small_shard(1), pair = plain;
    pair.header.version = 3;
    write_set("train", &pair, 1);
    Dataset data = dataset_open(".", "train");
    CHECK(data.n_examples == 1 && data.lengths[0] == 6 && data.chosen_lengths[0] == 2);
    CHECK(dataset_count_targets(&data, 0) == 3);
    dataset_close(&data);

    SmallShard twin = pair, unmasked = pair, odd = pair;
    const uint32_t of_pairs = open_and_verify();
    twin.header.version = 1;
    write_set("train", &twin, 1);
    CHECK(open_and_verify() != of_pairs);
    unmasked.tokens[1] = 2;
    CHECK_REFUSED(write_and_open(unmasked), "*pair 0: its chosen member has no target*");
    odd.header.n_examples = 1, odd.header.n_tokens = 7;
    CHECK_REFUSED(write_and_open(odd), "*the header is impossible*");
    write_set("train_more", &plain, 1);
    CHECK_REFUSED(write_and_open(pair), "*one holds pairs, and the other plain examples*");
}

static void sets_must_be_whole(void) {
    SmallShard set[] = {small_shard(1), small_shard(2)};
    write_set("train", set, 2);
    write_shard("train_copy0.bin", set[0]);
    CHECK_REFUSED(open_and_verify(), "*expected the 2 shards*found 3, some of them copies*");
    write_shard("train_copy1.bin", set[1]);
    open_and_verify();
    CHECK(remove("train_0001.bin") == 0 && remove("train_copy1.bin") == 0);
    CHECK_REFUSED(open_and_verify(), "*expected the 2 shards*found 2, some of them copies*");
    CHECK(remove("train_copy0.bin") == 0);
    CHECK_REFUSED(open_and_verify(), "./train_0000.bin: expected the 2 shards*found 1.*");
    set[1].header.body_checksum++;
    write_shard("train_0001.bin", set[1]);
    CHECK_REFUSED(open_and_verify(), "*were not written together*");
}

static void one_rank_finds_a_token_beyond_the_vocabulary(void) {
    SmallShard set[] = {small_shard(1), small_shard(2), small_shard(3)};
    set[2].tokens[3] = 70001;
    write_set("train", set, 3);
    Dataset data = dataset_open(".", "train");
    CHECK_REFUSED(dataset_verify(&data, 70001, 0, 2),
                  "./train_0002.bin, example 1, position 1: *vocabulary of 70,001, found 70,001*");
    dataset_verify(&data, 70001, 1, 2);
    dataset_verify(&data, 70002, 0, 2);
    dataset_close(&data);
}

static bool warns(const Dataset *data) {
    char *warning = dataset_check_model(data, ".");
    bool warned = warning && strstr(warning, "another chat template");
    free(warning);
    return warned;
}

static void shards_are_matched_with_the_model(void) {
    SmallShard known = small_shard(1), unknown = small_shard(1);
    known.header.tokenizer_hash = crc32_update(0, "{}", 2);
    known.header.template_hash = crc32_update(0, "right\n", 6);
    write_set("train", &known, 1);
    write_set("val", &unknown, 1);
    Dataset data = dataset_open(".", "train"), unhashed = dataset_open(".", "val");
    CHECK(!warns(&data));
    write_text("tokenizer.json", "{}");
    // Each place of the template takes precedence over the one before.
    write_text("chat_template.json", "{\"chat_template\": \"wrong\"}");
    write_text("tokenizer_config.json", "{\"chat_template\": null}");
    CHECK(warns(&data));
    write_text("tokenizer_config.json", "{\"chat_template\": \"right\\n\"}");
    CHECK(!warns(&data));
    write_text("tokenizer_config.json",
               "{\"chat_template\": [{\"name\": \"tools\", \"template\": \"wrong\"},"
               "{\"name\": \"default\", \"template\": \"right\\n\"}]}");
    CHECK(!warns(&data));
    write_text("chat_template.jinja", "wrong");
    CHECK(warns(&data));
    write_text("tokenizer.json", "{ }");
    CHECK_REFUSED(warns(&data), "./train_0000.bin was made with another tokenizer*");
    CHECK(!warns(&unhashed));
    dataset_close(&data);
    dataset_close(&unhashed);
}

static void synthetic_data_has_the_modelled_lengths(void) {
    enum { N = 100000 };
    Dataset data = dataset_synthetic(N, 0, 8192, 1000, 1), clipped = dataset_synthetic(N, 0, 512, 1000, 1);
    Dataset fixed = dataset_synthetic(3, 77, 8192, 1000, 1);
    double mean = (double)data.n_tokens / N, variance = 0;
    for (int i = 0; i < N; i++) {
        variance += pow(data.lengths[i] - mean, 2) / N;
        CHECK(data.lengths[i] >= 32 && clipped.lengths[i] == MIN(data.lengths[i], 512));
    }
    CHECK(fabs(mean - 1258) < 7 && fabs(sqrt(variance) - 1258 / sqrt(5)) < 7);  // four standard errors
    CHECK(fixed.n_tokens == 231 && dataset_count_targets(&fixed, 2) == 76);
    for (int i = 0; i < 77; i++) CHECK((fixed.tokens[0][i] & ~TARGET) < 1000);
    CHECK(memcmp(fixed.tokens[0], fixed.tokens[1], 77 * sizeof(uint32_t)) != 0);
    dataset_close(&data);
    dataset_close(&clipped);
    dataset_close(&fixed);
}

int main(void) {
    RUN(shards_are_read_in_name_order);
    RUN(the_fingerprint_follows_contents_not_names);
    RUN(any_flipped_byte_or_other_size_is_refused);
    RUN(impossible_contents_are_refused_despite_good_checksums);
    RUN(pairs_are_whole_and_never_mixed_with_examples);
    RUN(sets_must_be_whole);
    RUN(one_rank_finds_a_token_beyond_the_vocabulary);
    RUN(shards_are_matched_with_the_model);
    RUN(synthetic_data_has_the_modelled_lengths);
    return tests_exit_status();
}
