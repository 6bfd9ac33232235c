// A run's training and validation sets with their loaders, as the command line asks for them.
#pragma once

#include <math.h>

#include "dataloader.h"
#include "lib/ranks/ranks.h"
#include "lib/report/sampler.h"
#include "lib/run/options.h"
#include "tokenizer.h"

typedef struct {
    Dataset train_set, validation_set;
    DataLoader train, validation;
    Sampler sampler;
    int max_rows, max_tiles;  // of any pack
} RunData;

// Every rank calls it, and they share the work of checking the shards.
static inline void run_data_open(RunData *data, Options *options, int vocabulary) {
    options_require_data(options);
    const bool measures_train = options->eval_only && !dataset_exists(options->data, "val");
    if (!options->eval_only) data->train_set = dataset_open(options->data, "train");
    data->validation_set = dataset_open(options->data, measures_train ? "train" : "val");
    const Dataset *sets[] = {&data->train_set, &data->validation_set};
    const bool has_pairs = dataset_has_pairs(sets[options->eval_only]);
    if (sets[1]->n_examples > 0 && dataset_has_pairs(sets[1]) != has_pairs) {
        fail_input("%s holds %s, and %s holds %s. Make both with one run of scripts/tokenize.sh.", sets[0]->name,
                   dataset_noun(sets[0]), sets[1]->name, dataset_noun(sets[1]));
    }
    options_take_objective(options, has_pairs);
    bool warned = false;
    for (int i = 0; i < COUNT_OF(sets); i++) {
        char *warning = this_rank() == 0 ? dataset_check_model(sets[i], options->model) : NULL;
        if (warning && !warned) warn("%s", warning);
        warned = warned || warning;
        free(warning);
        ranks_barrier();  // another tokenizer explains ids beyond the vocabulary, so it is reported first
        dataset_verify(sets[i], vocabulary, this_rank(), rank_count());
    }
    ranks_barrier();
}

// `steps` is negative where --epochs decides.
static inline void run_data_lay_out(RunData *data, const Options *options, int steps) {
    options_check_objective(options);
    LoaderOptions loading = {
        options->tokens, options->batch, options->epochs, steps, (Batching)options->batching, (uint32_t)options->seed};
    data->train = dataloader_create(&data->train_set, loading);
    LoaderOptions one_pass = {options->tokens, rank_count(), 1, -1, BATCHING_PACKED, (uint32_t)options->seed};
    data->validation = dataloader_create(&data->validation_set, one_pass);
    SamplerOptions sampling = {options->sample_every, options->sample_prompts, options->sample_tokens, options->tokens};
    data->sampler = sampler_create(options->model, &data->validation_set, &data->train_set, sampling);
    data->max_rows = MAX(MAX(data->train.max_rows, data->validation.max_rows), data->sampler.max_rows);
    data->max_tiles = MAX(MAX(data->train.max_tiles, data->validation.max_tiles), data->sampler.max_tiles);
}

// In place of the two above: random examples, enough for `steps` steps and the packer's look-ahead.
static inline void run_data_make_up(RunData *data, Options *options, int vocabulary, int steps) {
    double examples_in_pack = ceil((double)options->tokens / (options->bench_length ? options->bench_length : 1000));
    int n_examples = (int)fmin(examples_in_pack * options->batch * steps + 4 * PACKING_WINDOW, 1 << 22);
    const int members = objective_takes_pairs(&options->objective) ? 2 : 1;
    const int longest = MAX(options->tokens / members, 2);
    data->train_set =
        dataset_synthetic(members * n_examples, options->bench_length, longest, vocabulary, options->seed);
    if (members == 2) dataset_pair_up(&data->train_set);
    options_take_objective(options, members == 2);
    options->sample_every = 0;  // these examples are no text, and the model may be a config.json alone
    run_data_lay_out(data, options, steps);
}

static inline void run_data_print(const RunData *data) {
    const DataLoader *train = &data->train;
    if (data->train_set.n_examples == 0) {
        say("data: %s %s, %s tokens, in %s", with_commas(data->validation_set.n_examples).text,
            dataset_noun(&data->validation_set), with_commas(data->validation_set.n_tokens).text,
            data->validation_set.name);
        return;
    }
    const char *noun = dataset_noun(&data->train_set);
    say("data: %s %s, %s tokens | %s packs an epoch, %.2f%% full | %s steps at --batch %d | %s validation %s",
        with_commas(data->train_set.n_examples).text, noun, with_commas(data->train_set.n_tokens).text,
        with_commas(train->packs_per_epoch).text, 100 * train->fill, with_commas(train->n_steps).text,
        train->options.batch, with_commas(data->validation_set.n_examples).text, noun);
}

// --show-pack
static inline void run_data_show_pack(RunData *data, Options *options, int vocabulary) {
    run_data_open(data, options, vocabulary);
    options->batch = 1;
    run_data_lay_out(data, options, -1);
    if (options->show_pack > data->train.n_steps) {
        fail_input("--show-pack: expected 1 to %d, found %d.", data->train.n_steps, options->show_pack);
    }
    Tokenizer tokenizer = tokenizer_open(options->model);
    Pack pack = pack_create(data->train.max_rows);
    dataloader_fill(&pack, &data->train, options->show_pack - 1, 0);
    if (this_rank() == 0) tokenizer_print_pack(stdout, &tokenizer, &pack, output_is_terminal());
    pack_free(&pack);
    tokenizer_free(&tokenizer);
}
