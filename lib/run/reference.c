#include "lib/run/reference.h"

#include "lib/base/crc32.h"
#include "lib/base/signals.h"
#include "lib/hf/config.h"
#include "lib/run/checkpoint_folder.h"
#include "lib/run/out_folder.h"
#include "lib/run/reference_file.h"
#include "lib/state/load.h"

#define FINGERPRINT_VALUES 256  // of each of an adapter's tensors

// ---------------------------------------------------------------------------------------------------------------------
// Which model it is

static bool has_same_rope(const Config *a, const Config *b) {
    float *ours = config_rope_table(a, 2), *theirs = config_rope_table(b, 2);  // position 1 shows every frequency
    bool is_same = true;
    for (int i = 0; i < 2 * a->attention.rotary_size; i++) is_same = is_same && ours[i] == theirs[i];
    free(ours), free(theirs);
    return is_same;
}

// The main sizes, and all that the tensors' shapes do not show. Opening the files checks those.
static bool computes_alike(const Config *a, const Config *b) {
    return strcmp(a->model_type, b->model_type) == 0 && a->n_layers == b->n_layers && a->channels == b->channels &&
           a->ffn == b->ffn && a->vocabulary == b->vocabulary && a->tied == b->tied && a->norm_eps == b->norm_eps &&
           a->experts.chosen == b->experts.chosen && a->experts.normalizes == b->experts.normalizes &&
           a->attention.head_size == b->attention.head_size && a->attention.rotary_size == b->attention.rotary_size &&
           has_same_rope(a, b);
}

// It will lie in the model's memory, and run with the model's settings.
static void require_like_the_model(const Options *o) {
    const uint32_t own_hash = tokenizer_hash(o->model), other_hash = tokenizer_hash(o->reference);
    if (own_hash && other_hash && own_hash != other_hash) {
        fail_input("--reference: %s/tokenizer.json differs from that of --model. The two must have one tokenizer.",
                   o->reference);
    }
    const Config own = config_read(o->model), other = config_read(o->reference);
    if (!computes_alike(&own, &other)) {
        fail_input(
            "--reference: %s/config.json describes another model than that of --model. The two may differ in their "
            "weights only, as a model and its fine-tune do.",
            o->reference);
    }
}

static uint32_t with_adapter(uint32_t fingerprint, const PeftFiles *adapter) {
    const Safetensors *file = &adapter->file;
    for (const StoredTensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors; tensor++) {
        float values[FINGERPRINT_VALUES];
        const size_t count = MIN(tensor->elements, FINGERPRINT_VALUES);
        safetensors_read(values, file, tensor, 0, count);
        fingerprint = crc32_update(fingerprint, values, count * sizeof *values);
    }
    return crc32_update(fingerprint, &adapter->lora.alpha, sizeof adapter->lora.alpha);
}

static bool is_resumed(const Reference *r) { return r->run && r->run->progress.step > 0; }

// A resumed run does without its reference, as long as it has the values.
static bool is_at_hand(const Reference *r) {
    if (r->options->reference) return is_directory(r->options->reference);
    return r->options->lora_from || !r->run || !r->run->history.began_from_adapter;
}

static uint32_t identify(Reference *r) {
    const Options *o = r->options;
    if (o->reference) {
        require_like_the_model(o);
        r->files = model_files_open(o->reference, r->model->table);
    }
    uint32_t fingerprint = model_files_fingerprint(o->reference ? &r->files : r->model);
    if (!o->reference && o->lora_from) fingerprint = with_adapter(fingerprint, r->adapter);
    if (is_resumed(r) && fingerprint != r->run->history.reference_fingerprint) {
        fail_input("--%s: %s is not the reference that %s was trained against. Pass that one, or start a new run.",
                   o->reference   ? "reference"
                   : o->lora_from ? "lora-from"
                                  : "model",
                   o->reference   ? o->reference
                   : o->lora_from ? o->lora_from
                                  : o->model,
                   r->run->resumed.folder);
    }
    return fingerprint;
}

// ---------------------------------------------------------------------------------------------------------------------
// Its values

typedef struct {
    const char *name;
    Dataset *set;
    DataLoader *loader;
} Split;
#define N_SPLITS 2

static Split split_of(const Reference *r, int index) {
    RunData *data = r->data;
    return index == 0 ? (Split){"train", &data->train_set, &data->train}
                      : (Split){"val", &data->validation_set, &data->validation};
}

static ReferenceKey key_of(const Reference *r, Split split) {
    const LoaderOptions *packs = &split.loader->options;
    return (ReferenceKey){
        r->fingerprint, split.set->fingerprint, sizeof(floatX), options_format(r->options), packs->capacity,
        packs->seed,    packs->batching};
}

static char *path_of(const Reference *r, Split split) {
    return format_text("%s/" REFERENCE_FOLDER "/%s.bin", r->options->out, split.name);
}

static void store(const Reference *r, Split split) {
    if (!r->run || this_rank() != 0) return;
    char *folder = format_text("%s/" REFERENCE_FOLDER, r->options->out), *path = path_of(r, split);
    make_output_folder(folder);
    reference_file_write(path, key_of(r, split), split.set);
    sync_directory(folder);
    free(folder), free(path);
}

static int count_missing_packs(const Reference *r) {
    int count = 0;
    for (int i = 0; i < N_SPLITS; i++) {
        DataLoader *loader = split_of(r, i).loader;
        ReferencePass pass = reference_pass_plan(loader, loader->n_steps);
        count += pass.n_packs;
        free(pass.packs);
    }
    return count;
}

static NO_RETURN void fail_without_reference(const Options *o) {
    if (o->reference) fail_input("--reference: %s is not a folder. Name the reference model's.", o->reference);
    fail_input("--lora-from: this run's reference is the adapter that it began from, and %s/" REFERENCE_FOLDER
               " lacks some of its log-probabilities. Name that adapter again.",
               o->out);
}

void reference_check_config(const Options *options) {
    if (!options->reference) return;
    if (is_directory(options->reference)) {
        require_like_the_model(options);
    } else if (!options->resume) {
        fail_without_reference(options);
    }
}

Reference reference_open(const Options *options, RunData *data, Run *run, const ModelFiles *model,
                         const PeftFiles *adapter) {
    Reference r = {options, data, run, .model = model, .adapter = adapter};
    if (!objective_has_reference(&options->objective)) return r;
    if (!is_at_hand(&r) && !is_resumed(&r)) fail_without_reference(options);
    r.fingerprint = is_at_hand(&r) ? identify(&r) : run->history.reference_fingerprint;
    if (run) run->history.reference_fingerprint = r.fingerprint;
    if (!run && !options->reference) {
        warn(
            "the model is its own reference here, so it prefers nothing. Name the one to compare with: --reference "
            "DIR.");
    }
    const bool goes_on = is_resumed(&r) || (run && options->resume && !options->overwrite);
    for (int i = 0; i < N_SPLITS; i++) {
        const Split split = split_of(&r, i);
        reference_forget(split.set);
        char *path = path_of(&r, split);
        if (goes_on && split.set->n_examples > 0) reference_file_read(path, key_of(&r, split), split.set);
        free(path);
    }
    if (!is_at_hand(&r) && count_missing_packs(&r) > 0) fail_without_reference(options);
    return r;
}

// ---------------------------------------------------------------------------------------------------------------------
// Evaluating

// Through fp32, which also sets the master weights' low bits. A plain copy of BF16 would leave those that were there.
static Source with_low_bits(Source source) {
    source.read_stored = NULL;
    return source;
}

static void replace_weights(Weights *weights, Source frozen, Source trained) {
    watch_activity("loading");
    watch_expect_disk_waits();
    const TimeUse before = wall_time_goes_to(TIME_LOADING);
    state_load(&weights->of_model.state, ARRAY_WEIGHT, frozen, LOAD_FROZEN);
    state_load(&weights->trained->state, ARRAY_WEIGHT, trained, weights_are_frozen(weights) ? LOAD_ALL : LOAD_TRAINED);
    fsdp_weights_loaded(&weights->of_model);
    fsdp_weights_loaded(&weights->of_adapters);
    ranks_barrier();
    wall_time_goes_to(before);
}

// A fresh adapter adds nothing.
static void load_model(Weights *weights, const ModelFiles *model, const PeftFiles *adapter) {
    const Source files = with_low_bits(model_files_as_source(model));
    const Source of_adapter = adapter ? with_low_bits(peft_as_source(adapter)) : adapters_fresh(&weights->adapters);
    replace_weights(weights, files, weights_are_frozen(weights) ? of_adapter : files);
}

static void load_starting_model(const Reference *r, Weights *weights) {
    load_model(weights, r->model, r->options->lora_from ? r->adapter : NULL);
}

static void load_checkpoint(const Reference *r, Weights *weights) {
    char *path = checkpoints_path(r->run->checkpoints, r->run->progress.step, "");
    Checkpoint checkpoint = checkpoint_open(path);
    replace_weights(weights, model_files_as_source(r->model), checkpoint_as_source(&checkpoint));
    checkpoint_close(&checkpoint);
    free(path);
}

// What one rank sees, all act on.
static bool is_told_to_stop(const Reference *r) {
    const double limit = 60 * r->options->time_limit_minutes;
    return r->run && ranks_minimum(!signal_received() && !(limit > 0 && seconds_since_start() >= limit)) == 0;
}

// Returns false if it was stopped. The pass is a third as long as an epoch, so it saves as often as training does.
static bool evaluate_split(const Reference *r, Split split, Scorer scorer) {
    const double save_seconds = 60 * r->options->save_minutes;
    ReferencePass pass = reference_pass_plan(split.loader, split.loader->n_steps);
    double last_stored = seconds_now();
    bool stops = false;
    while (!stops && pass.n_done < pass.n_packs) {
        progress_add(reference_pass_advance(&pass, scorer));
        stops = pass.n_done < pass.n_packs && is_told_to_stop(r);
        if (stops || pass.n_done == pass.n_packs || (save_seconds > 0 && seconds_now() - last_stored > save_seconds)) {
            store(r, split);
            last_stored = seconds_now();
        }
    }
    free(pass.packs);
    return !stops;
}

bool reference_complete(Reference *r, Scorer scorer) {
    const Options *o = r->options;
    const int missing = objective_has_reference(&o->objective) ? count_missing_packs(r) : 0;
    if (missing == 0) return true;
    if (o->reference) {
        load_model(scorer.weights, &r->files, NULL);
    } else if (is_resumed(r)) {
        load_starting_model(r, scorer.weights);
    }

    const double start = seconds_now();
    wall_time_goes_to(TIME_EVALUATING);
    watch_activity("the reference pass");
    progress_begin("evaluating the reference", missing);
    const bool is_done = evaluate_split(r, split_of(r, 0), scorer) && evaluate_split(r, split_of(r, 1), scorer);
    progress_end();
    if (!is_done) {
        saver_close(&r->run->saver);
        say("stopped in the reference pass by a signal or --time-limit. The same command with --resume goes on from "
            "there.");
        wall_time_print();
        return false;
    }
    say("evaluated the reference on %s pack%s in %.1f s", with_commas(missing).text, missing == 1 ? "" : "s",
        seconds_now() - start);

    if (is_resumed(r)) {
        load_checkpoint(r, scorer.weights);
    } else if (o->reference) {
        load_starting_model(r, scorer.weights);
    }
    return true;
}

static double tokens_per_second(DataLoader *loader, int n_steps, Scorer scorer) {
    ReferencePass pass = reference_pass_plan(loader, n_steps);
    const double start = seconds_now();
    while (pass.n_done < pass.n_packs) reference_pass_advance(&pass, scorer);
    free(pass.packs);
    return (double)pass.own_tokens / (seconds_now() - start);
}

double reference_bench(const Options *options, RunData *data, Scorer scorer, int warmup) {
    if (!objective_has_reference(&options->objective)) return 0;
    reference_forget(&data->train_set);
    tokens_per_second(&data->train, warmup, scorer);
    return tokens_per_second(&data->train, data->train.n_steps, scorer);
}
