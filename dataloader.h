// From a data set to the packs of each step.
//
//     examples -> shuffled -> packs of whole examples -> steps of `batch` packs -> Pack: tokens, positions, targets
//
// An epoch's packs depend on the data, the seed, the epoch and the capacity alone. So every rank lays them out for
// itself, any step can be asked for at any time, and the cursor of a resumed run is its step number.
//
// A preference pair is laid out as one example, and becomes two only in the Pack. So its members always share one.
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/layout.h"
#include "kernels/numbers.h"
#include "lib/base/error.h"
#include "lib/formats/dataset.h"

typedef struct {
    int capacity;   // tokens in a pack
    int batch;      // packs in a step
    double epochs;  // a last, partial one takes that share of its steps, rounded up
    int steps;      // negative: as many as `epochs` have
    Batching batching;
    uint32_t seed;
} LoaderOptions;

typedef struct {
    int first, count;   // its examples, in DataLoader.order
    int padded_length;  // of each of them; 0 when packed
} PackSpan;

typedef struct {
    const Dataset *data;
    LoaderOptions options;
    int n_steps, n_epochs;    // of the run; one epoch is laid out even for no steps
    uint64_t run_tokens;      // in all its steps, without padding
    int packs_per_epoch;      // in the first epoch
    double fill;              // of the first epoch: tokens / (packs x capacity)
    int max_rows, max_tiles;  // over every pack of every epoch, padding included
    int *first_step;          // (n_epochs)
    // The one epoch that is laid out at present:
    int epoch, n_packs;
    int *order;  // (n_examples)
    PackSpan *packs;
} DataLoader;

// ---------------------------------------------------------------------------------------------------------------------
// Laying out an epoch

#define PACKING_WINDOW 128  // examples that may wait for a pack with room
#define PACKING_TRADES 4    // a pack's last examples that may be traded for a longer one

static inline int random_below(uint32_t key, int index, int bound) {
    uint64_t bits = (uint64_t)random_bits(key, 2 * (uint64_t)index) << 32 | random_bits(key, 2 * (uint64_t)index + 1);
    return (int)(bits % (uint64_t)bound);
}

static inline int compare_sort_keys(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

// Sorts `items` by keys[item], which are not negative. Items with equal keys keep their order.
static inline void sort_by_key(int *items, int count, const int *keys) {
    uint64_t *sorted = (uint64_t *)allocate(count, sizeof *sorted);
    for (int i = 0; i < count; i++) sorted[i] = (uint64_t)keys[items[i]] << 32 | (uint32_t)i;
    qsort(sorted, count, sizeof *sorted, compare_sort_keys);
    for (int i = 0; i < count; i++) sorted[i] = items[(uint32_t)sorted[i]];
    for (int i = 0; i < count; i++) items[i] = (int)sorted[i];
    free(sorted);
}

typedef struct {
    int example, length;
} Waiting;

// Trades one of the pack's last examples for the waiting one that fills `room` best. The first example always stays,
// so that none is put off for ever.
static inline void trade_for_longer(int *examples, int count, int room, Waiting *waiting, int n_waiting,
                                    const int *lengths) {
    int best_gain = 0, best_own = 0, best_other = 0;
    for (int own = MAX(1, count - PACKING_TRADES); own < count && best_gain < room; own++) {
        int length = lengths[examples[own]];
        for (int other = 0; other < n_waiting; other++) {
            int gain = waiting[other].length - length;
            gain = gain <= room ? gain : 0;
            if (gain > best_gain) best_gain = gain, best_own = own, best_other = other;
        }
    }
    if (best_gain > 0) {
        Waiting returned = {examples[best_own], lengths[examples[best_own]]};
        examples[best_own] = waiting[best_other].example;
        waiting[best_other] = returned;
    }
}

// A pack takes, in shuffled order, every example that fits, until a window of passed-over examples is full; these come
// first for the next pack. One trade then closes most of the gap. Sorting by length would fill as well, but would give
// each step examples of one kind.
static inline void pack_whole_examples(DataLoader *loader) {
    const int *lengths = loader->data->lengths;
    int *order = loader->order;  // rewritten in place: `placed` never passes `next`
    int n_examples = loader->data->n_examples, n_waiting = 0, next = 0, placed = 0;
    Waiting waiting[PACKING_WINDOW];
    while (placed < n_examples) {
        PackSpan pack = {placed, 0, 0};
        int room = loader->options.capacity, n_passed = 0;
        for (int i = 0; i < n_waiting || (next < n_examples && n_passed < PACKING_WINDOW && room > 0); i++) {
            Waiting candidate;
            if (i < n_waiting) {
                candidate = waiting[i];
            } else {
                candidate.example = order[next++];
                candidate.length = lengths[candidate.example];
            }
            if (candidate.length <= room) {
                order[placed++] = candidate.example;
                room -= candidate.length;
            } else {
                waiting[n_passed++] = candidate;
            }
        }
        n_waiting = n_passed;
        pack.count = placed - pack.first;
        trade_for_longer(order + pack.first, pack.count, room, waiting, n_waiting, lengths);
        loader->packs[loader->n_packs++] = pack;
    }
}

static inline void batch_padded_examples(DataLoader *loader, uint32_t key) {
    const Dataset *data = loader->data;
    if (loader->options.batching == BATCHING_SORTED) sort_by_key(loader->order, data->n_examples, data->lengths);
    for (int next = 0; next < data->n_examples;) {
        PackSpan pack = {next, 0, 0};
        for (; next < data->n_examples; next++, pack.count++) {
            int longest = MAX(pack.padded_length, data->lengths[loader->order[next]]);
            if ((int64_t)(pack.count + 1) * longest > loader->options.capacity) break;
            pack.padded_length = longest;
        }
        // Each batch takes a random place among those so far, which shuffles them.
        int last = loader->n_packs++, place = random_below(key, last, last + 1);
        loader->packs[last] = loader->packs[place];
        loader->packs[place] = pack;
    }
}

static inline void lay_out_epoch(DataLoader *loader, int epoch) {
    if (loader->epoch == epoch) return;
    loader->epoch = epoch;
    loader->n_packs = 0;
    uint32_t key = random_bits(random_bits(loader->options.seed, 0), epoch);
    for (int example = 0; example < loader->data->n_examples; example++) {
        int place = random_below(key, example, example + 1);
        loader->order[example] = loader->order[place];
        loader->order[place] = example;
    }
    if (loader->options.batching == BATCHING_PACKED) {
        pack_whole_examples(loader);
    } else {
        batch_padded_examples(loader, random_bits(~key, 0));
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The run's steps

static inline void check_examples_fit(const Dataset *data, int capacity) {
    int n_too_long = 0, longest = 0;
    for (int example = 0; example < data->n_examples; example++) {
        n_too_long += data->lengths[example] > capacity;
        longest = MAX(longest, data->lengths[example]);
    }
    if (n_too_long == 0) return;
    fail_input(
        "%s: %s of %s %s %s longer than --tokens %d; the longest has %s tokens. Examples are never cut: "
        "raise --tokens to %d, or run scripts/tokenize.sh again with --max-tokens %d.",
        data->name, with_commas(n_too_long).text, with_commas(data->n_examples).text, dataset_noun(data),
        n_too_long == 1 ? "is" : "are", capacity, with_commas(longest).text, longest, capacity);
}

// Of a pair's first member. 0 for a plain example.
static inline int chosen_length(const Dataset *data, int example) {
    return dataset_has_pairs(data) ? data->chosen_lengths[example] : 0;
}

// Raises max_rows and max_tiles to what this pack needs, and returns its tokens.
static inline int measure_pack(DataLoader *loader, PackSpan pack) {
    int tokens = 0, used_rows = 0, tiles = 0;
    for (int i = 0; i < pack.count; i++) {
        int length = loader->data->lengths[loader->order[pack.first + i]];
        int chosen = chosen_length(loader->data, loader->order[pack.first + i]);
        int padding = MAX(pack.padded_length - length, 0);
        tokens += length;
        used_rows += length + padding;
        tiles += CEIL_DIV(chosen, TILE_ROWS) + CEIL_DIV(length - chosen, TILE_ROWS) + CEIL_DIV(padding, TILE_ROWS);
    }
    int rows = ROUND_UP(MAX(used_rows, 1), ROW_MULTIPLE);
    loader->max_rows = MAX(loader->max_rows, rows);
    loader->max_tiles = MAX(loader->max_tiles, tiles + CEIL_DIV(rows - used_rows, TILE_ROWS));
    return tokens;
}

// Lays out one more epoch, and gives the run as many of its steps as it still wants.
static inline void add_epoch(DataLoader *loader) {
    int epoch = loader->n_epochs++, batch = loader->options.batch;
    lay_out_epoch(loader, epoch);
    if ((epoch & (epoch - 1)) == 0) {
        loader->first_step = (int *)reallocate(loader->first_step, 2 * (size_t)epoch + 1, sizeof(int));
    }
    loader->first_step[epoch] = loader->n_steps;

    int n_steps = (int)CEIL_DIV((int64_t)loader->n_packs, batch);
    const double epochs_left = loader->options.epochs - epoch;
    if (loader->options.steps >= 0) {
        n_steps = MIN(n_steps, loader->options.steps - loader->n_steps);
    } else if (epochs_left < 1) {
        n_steps = round_up_share(epochs_left, n_steps);
    }
    if (n_steps > INT_MAX - loader->n_steps) {
        fail_input("--epochs %g makes more than %s steps.", loader->options.epochs, with_commas(INT_MAX).text);
    }
    loader->n_steps += n_steps;
    for (int pack = 0; pack < loader->n_packs; pack++) {
        int tokens = measure_pack(loader, loader->packs[pack]);
        if (pack / batch < n_steps) loader->run_tokens += tokens;
    }
}

// Every epoch is laid out before the first step, so a slip of the finger must not ask for millions.
#define EPOCHS_ALWAYS_ALLOWED 100
#define MAX_EXAMPLES_IN_RUN 100000000

static inline void check_run_is_not_endless(const DataLoader *loader) {
    const LoaderOptions *o = &loader->options;
    double epochs = o->steps < 0 ? o->epochs : (double)o->steps / MAX(CEIL_DIV((int64_t)loader->n_packs, o->batch), 1);
    if (epochs <= EPOCHS_ALWAYS_ALLOWED || epochs * loader->data->n_examples <= MAX_EXAMPLES_IN_RUN) return;
    fail_input("--%s: that is %.0f passes over %s examples. A run of more than %d passes may see at most %s examples.",
               o->steps < 0 ? "epochs" : "steps", epochs, with_commas(loader->data->n_examples).text,
               EPOCHS_ALWAYS_ALLOWED, with_commas(MAX_EXAMPLES_IN_RUN).text);
}

// `data` must outlive the loader. Without examples there are no steps.
static inline DataLoader dataloader_create(const Dataset *data, LoaderOptions options) {
    check_examples_fit(data, options.capacity);
    if (data->n_examples == 0 || (options.steps < 0 && options.epochs <= 0)) options.steps = 0;
    DataLoader loader;
    memset(&loader, 0, sizeof loader);
    loader.data = data;
    loader.options = options;
    loader.epoch = -1;
    loader.order = (int *)allocate(data->n_examples, sizeof *loader.order);
    loader.packs = (PackSpan *)allocate(data->n_examples, sizeof *loader.packs);
    PackSpan empty = {0, 0, 0};
    measure_pack(&loader, empty);

    add_epoch(&loader);
    check_run_is_not_endless(&loader);
    loader.packs_per_epoch = loader.n_packs;
    loader.fill = (double)data->n_tokens / MAX(loader.n_packs, 1) / options.capacity;
    while (options.steps < 0 ? loader.n_epochs < options.epochs : loader.n_steps < options.steps) add_epoch(&loader);
    return loader;
}

static inline void dataloader_free(DataLoader *loader) {
    free(loader->first_step);
    free(loader->order);
    free(loader->packs);
    memset(loader, 0, sizeof *loader);
}

// Lays out the epoch of `step`, and returns the step's first pack in it.
static inline int seek_step(DataLoader *loader, int step) {
    if (step < 0 || step >= loader->n_steps) fail_run("no step %d in a run of %d", step, loader->n_steps);
    int epoch = MAX(loader->epoch, 0);
    while (step < loader->first_step[epoch]) epoch--;
    while (epoch + 1 < loader->n_epochs && step >= loader->first_step[epoch + 1]) epoch++;
    lay_out_epoch(loader, epoch);
    return (step - loader->first_step[epoch]) * loader->options.batch;
}

typedef struct {
    int epoch;                   // from 0
    int first_pack, n_packs;     // in that epoch; its last step may have fewer than `batch`
    int64_t tokens, supervised;  // over all of them, without padding
    int pairs;
} StepData;

// Steps count from 0.
static inline StepData dataloader_step(DataLoader *loader, int step) {
    int first_pack = seek_step(loader, step);
    StepData result = {loader->epoch, first_pack, MIN(loader->options.batch, loader->n_packs - first_pack), 0, 0, 0};
    for (int index = 0; index < result.n_packs; index++) {
        PackSpan pack = loader->packs[first_pack + index];
        if (dataset_has_pairs(loader->data)) result.pairs += pack.count;
        for (int i = pack.first; i < pack.first + pack.count; i++) {
            result.tokens += loader->data->lengths[loader->order[i]];
            result.supervised += dataset_count_targets(loader->data, loader->order[i]);
        }
    }
    return result;
}

// ---------------------------------------------------------------------------------------------------------------------
// One pack, as the model reads it

typedef struct {
    int rows;          // a multiple of ROW_MULTIPLE
    int n_tokens;      // rows that are not padding
    int n_supervised;  // rows with a target
    int last_id;       // shards are checked at the start, but may change: no id that is larger gets in
    int head_rows;     // n_supervised, rounded up to ROW_MULTIPLE; never 0

    int n_examples;    // padding runs through the model as examples of token 0 without targets
    int *lengths;      // (n_examples) in row order
    bool *is_padding;  // (n_examples)

    int n_pairs;                // if there are any, the examples that are not padding are chosen and rejected in turns
    PairLogP *reference_log_p;  // (n_pairs) zeros without a reference

    int *tokens;         // (rows)
    int *position_ids;   // (rows) 0 at each example's first row
    int *targets;        // (rows) the example's next token if that is a target, else -1
    int *rows_by_token;  // (rows) sorted by token, then by row

    // The head sees the supervised rows only. All three hold -1 where there is nothing to point to.
    int *row_of_target;  // (head_rows)
    int *head_targets;   // (head_rows)
    int *target_of_row;  // (rows) the inverse of row_of_target
} Pack;

// Room for `max_rows`, a multiple of ROW_MULTIPLE.
static inline Pack pack_create(int max_rows) {
    Pack pack;
    memset(&pack, 0, sizeof pack);
    pack.last_id = INT_MAX;
    int **arrays[] = {&pack.lengths,       &pack.tokens,        &pack.position_ids, &pack.targets,
                      &pack.rows_by_token, &pack.row_of_target, &pack.head_targets, &pack.target_of_row};
    int *memory = (int *)allocate(max_rows, COUNT_OF(arrays) * sizeof(int));
    for (int i = 0; i < COUNT_OF(arrays); i++) *arrays[i] = memory + (size_t)i * max_rows;
    pack.is_padding = (bool *)allocate(max_rows, sizeof(bool));
    pack.reference_log_p = (PairLogP *)allocate(max_rows / 2, sizeof(PairLogP));
    return pack;
}

static inline void pack_free(Pack *pack) {
    free(pack->lengths);  // the first of the arrays that share one allocation
    free(pack->is_padding);
    free(pack->reference_log_p);
    memset(pack, 0, sizeof *pack);
}

// A pack is made by pack_clear(), pack_append() for each example, and pack_finish().
static inline void pack_clear(Pack *pack) {
    pack->rows = pack->n_tokens = pack->n_supervised = pack->n_examples = pack->n_pairs = 0;
}

static inline int token_id(const Pack *pack, uint32_t stored) {
    return MIN((int)(stored & ~TOKEN_IS_TARGET), pack->last_id);
}

// `stored` are tokens as a Dataset holds them, or NULL for padding.
static inline void pack_append(Pack *pack, const uint32_t *stored, int length) {
    if (length <= 0) return;
    pack->is_padding[pack->n_examples] = !stored;
    pack->lengths[pack->n_examples++] = length;
    if (stored) pack->n_tokens += length;
    for (int position = 0; position < length; position++) {
        int row = pack->rows++;
        bool has_target = stored && position + 1 < length && (stored[position + 1] & TOKEN_IS_TARGET);
        pack->tokens[row] = stored ? token_id(pack, stored[position]) : 0;
        pack->position_ids[row] = position;
        pack->targets[row] = has_target ? token_id(pack, stored[position + 1]) : -1;
        pack->target_of_row[row] = has_target ? pack->n_supervised : -1;
        if (has_target) {
            pack->row_of_target[pack->n_supervised] = row;
            pack->head_targets[pack->n_supervised++] = pack->targets[row];
        }
    }
}

static inline void pack_finish(Pack *pack) {
    pack_append(pack, NULL, ROUND_UP(MAX(pack->rows, 1), ROW_MULTIPLE) - pack->rows);
    pack->head_rows = ROUND_UP(MAX(pack->n_supervised, 1), ROW_MULTIPLE);
    for (int i = pack->n_supervised; i < pack->head_rows; i++) pack->row_of_target[i] = pack->head_targets[i] = -1;
    for (int row = 0; row < pack->rows; row++) pack->rows_by_token[row] = row;
    sort_by_key(pack->rows_by_token, pack->rows, pack->tokens);
}

static inline void pack_append_example(Pack *pack, const Dataset *data, int example) {
    const int chosen = chosen_length(data, example);
    pack_append(pack, data->tokens[example], chosen);
    pack_append(pack, data->tokens[example] + chosen, data->lengths[example] - chosen);
    if (data->reference_log_p) pack->reference_log_p[pack->n_pairs] = data->reference_log_p[example];
    pack->n_pairs += dataset_has_pairs(data);
}

// Pack `number` of the epoch that is laid out, or with -1 one that is all padding.
static inline void dataloader_fill_from_epoch(Pack *pack, const DataLoader *loader, int number) {
    pack_clear(pack);
    if (number >= 0) {
        PackSpan span = loader->packs[number];
        for (int i = span.first; i < span.first + span.count; i++) {
            pack_append_example(pack, loader->data, loader->order[i]);
            pack_append(pack, NULL, span.padded_length - loader->data->lengths[loader->order[i]]);
        }
    }
    pack_finish(pack);
}

// Pack `index` of a step. Past the step's last it is all padding: a rank with nothing to do still joins the others.
static inline void dataloader_fill(Pack *pack, DataLoader *loader, int step, int index) {
    int first_pack = seek_step(loader, step);
    bool exists = index < MIN(loader->options.batch, loader->n_packs - first_pack);
    dataloader_fill_from_epoch(pack, loader, exists ? first_pack + index : -1);
}
