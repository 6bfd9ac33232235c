// The examples of one split: mapped from its token shards (docs/formats.md), or made up for a benchmark.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

#define TOKEN_IS_TARGET 0x80000000u  // the other bits of a stored token are its id
#define DATASET_MAX_EXAMPLES (1 << 30)

typedef struct {
    char magic[8];
    uint32_t version, set_id, index_in_set, set_size;
    uint64_t n_examples, n_tokens;
    uint32_t tokenizer_hash, template_hash, body_checksum;
    uint32_t rendering_bytes, rendering_checksum;  // zeros in version 1
    uint32_t header_checksum;
} TokenShardHeader;

typedef struct {
    char *path;
    const TokenShardHeader *header;  // the start of the mapped file
    const uint32_t *tokens, *lengths;
    const char *rendering;  // (rendering_bytes) JSON that says how the examples were made; lib/hf/serving.c reads it
    size_t bytes;
} TokenShard;

typedef struct {
    double chosen, rejected;
} PairLogP;

// In preference data, a pair counts as one example here, so that nothing can part it. Its tokens are those of its two
// members, the chosen one first.
typedef struct {
    char *name;      // "data/ultrachat/train_*.bin", for messages
    int n_examples;  // 0 if the folder has no shard of this split
    uint64_t n_tokens;
    const uint32_t **tokens;    // (n_examples) each example's stored tokens
    int *lengths;               // (n_examples)
    int *chosen_lengths;        // (n_examples) NULL unless they are pairs
    PairLogP *reference_log_p;  // (n_examples) for lib/run/reference.c to fill; NULL without a reference
    uint32_t fingerprint;       // changes with the tokens, the masks and their order; not with the files' names
    TokenShard *shards;
    int n_shards;
    uint32_t *synthetic_tokens;
} Dataset;

static inline bool dataset_has_pairs(const Dataset *data) { return data->chosen_lengths != NULL; }
static inline const char *dataset_noun(const Dataset *data) { return dataset_has_pairs(data) ? "pairs" : "examples"; }

bool dataset_exists(const char *folder, const char *split);

// Checks all that needs no pass over the tokens: headers, sizes, lengths, whole sets, and that there is a target.
Dataset dataset_open(const char *folder, const char *split);

// That pass: checksums, token ids, and a target in each member of a pair. Each rank takes some of the shards; all must
// pass before any trains.
void dataset_verify(const Dataset *data, int vocabulary, int rank, int ranks);

// Refuses shards made with another tokenizer. For another chat template that no rendering records, it returns a
// warning, to be freed; else NULL.
char *dataset_check_model(const Dataset *data, const char *model_folder);
uint32_t tokenizer_hash(const char *model_folder);      // 0 if it has none
uint32_t chat_template_hash(const char *model_folder);  // 0 if it has none

// Random ids, all of them targets. Lengths are `length`, or if that is 0, like ultrachat's and at most `max_length`.
Dataset dataset_synthetic(int n_examples, int length, int max_length, int vocabulary, uint32_t seed);
void dataset_pair_up(Dataset *data);  // every two of its random examples become a pair

int dataset_count_targets(const Dataset *data, int example);  // the first token, of each member too, is never one
void dataset_close(Dataset *data);

// How dataloader.h groups examples.
// The last two are for comparison: a "pack" is then a batch of examples, each padded to the longest of them.
typedef enum { BATCHING_PACKED, BATCHING_PADDED, BATCHING_SORTED } Batching;
#define BATCHING_CHOICES "packed|padded|sorted"

END_C_LINKAGE
