#include "lib/run/outputs.h"

#include <stdlib.h>

#include "lib/hf/export.h"
#include "lib/hf/side_files.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"

#define HEADER_BYTES_A_TENSOR 256

static bool adapts(const Outputs *outputs) { return outputs->adapters->rank > 0; }

const ParameterTable *outputs_trained_table(const Outputs *outputs) {
    return adapts(outputs) ? &outputs->adapters->table : outputs->adapters->base;
}

typedef struct {
    const Outputs *outputs;
    uint64_t bytes;
} Measuring;

static void measure_model(void *context) {
    Measuring *measuring = context;
    const Outputs *outputs = measuring->outputs;
    ModelFiles model =
        outputs->source ? *outputs->source : model_files_open(outputs->options->model, outputs->adapters->base);
    measuring->bytes = export_model_bytes(&model) + side_files_bytes(&model);
}

uint64_t outputs_bytes(const Outputs *outputs) {
    const ParameterTable *adapters = &outputs->adapters->table;
    uint64_t bytes =
        adapters->total_elements * sizeof(float) + (uint64_t)adapters->n_parameters * HEADER_BYTES_A_TENSOR;
    if (outputs->options->no_merge && adapts(outputs)) return bytes;
    Measuring model = {outputs, outputs->adapters->base->total_elements * sizeof(bf16)};  // for a plan without weights
    Failure failure;
    if (!try_call(measure_model, &model, &failure) && outputs->source) fail_with(&failure);
    return bytes + model.bytes;
}

// ---------------------------------------------------------------------------------------------------------------------
// A file or a folder is written under a name that ends in .partial: rank 0 begins it, all ranks fill it, and rank 0
// gives it its name. No stage talks to another rank, so that all can agree on a failure afterwards.

typedef struct {
    const Outputs *outputs;
    Source trained;
    const ModelCard *card;
    const Inputs *model_inputs;
    const Serving *serving;
    char *whole, *partial;
    ArrayFile array;
} Writing;

typedef void (*Stage)(void *writing);

static void do_nothing(void *writing) { (void)writing; }
static void remove_partial(void *writing) { remove_tree(((Writing *)writing)->partial); }

static bool on_first_rank(Stage stage, Writing *writing, Failure *failure) {
    return ranks_try(this_rank() == 0 ? stage : do_nothing, writing, failure);
}

// Takes `path`.
static bool write_in_stages(Writing writing, char *path, Stage begin, Stage fill, Stage publish, Failure *failure) {
    watch_expect_disk_waits();
    writing.whole = path, writing.partial = format_text("%s.partial", path);
    bool written = on_first_rank(remove_partial, &writing, failure) && on_first_rank(begin, &writing, failure) &&
                   ranks_try(fill, &writing, failure) && on_first_rank(publish, &writing, failure);
    Failure later;
    if (!written) on_first_rank(remove_partial, &writing, &later);
    free(writing.whole), free(writing.partial);
    return written;
}

static void publish_folder(void *context) {
    const Writing *writing = context;
    char *replaced = format_text("%s.replaced", writing->whole);
    sync_directory(writing->partial);
    remove_tree(replaced);
    if (path_exists(writing->whole)) rename_path(writing->whole, replaced);
    rename_path(writing->partial, writing->whole);
    sync_directory(writing->outputs->options->out);
    remove_tree(replaced);
    free(replaced);
}

// ---------------------------------------------------------------------------------------------------------------------
// The model

static void begin_model(void *context) {
    const Writing *writing = context;
    inputs_require_unchanged(writing->model_inputs);
    side_files_copy(writing->partial, writing->outputs->source);
    serving_change_model(writing->serving, writing->partial);
    const bool is_the_source =
        writing->card->history->last_step.step < 0 && writing->card->step == 0 && !adapts(writing->outputs);
    if (!is_the_source) model_card_write(writing->partial, writing->card, false);
    export_model_begin(writing->partial, writing->outputs->source);
}

// The merge reads the adapter that has just been written: there every rank finds all of it, in fp32.
static void fill_model(void *context) {
    const Writing *writing = context;
    const Outputs *outputs = writing->outputs;
    char *path = format_text("%s/adapter/" ADAPTER_FILE, outputs->options->out);
    PeftFiles adapter = {.lora = {.rank = outputs->adapters->rank, .alpha = outputs->adapters->alpha}};
    if (adapts(outputs)) adapter = peft_open_for_merging(path, adapter.lora);
    export_model_fill(writing->partial, outputs->source, writing->trained, adapts(outputs) ? &adapter : NULL);
    inputs_require_unchanged(writing->model_inputs);
    peft_close(&adapter);
    free(path);
}

// ---------------------------------------------------------------------------------------------------------------------
// The adapter, and gradients

// Takes `path`.
static ArrayFile trained_array(const Outputs *outputs, Array array, const char *path) {
    const ParameterTable *table = outputs_trained_table(outputs);
    if (!adapts(outputs)) return (ArrayFile){path, table, NULL, array, outputs->source};
    return (ArrayFile){path, table, peft_tensor_names(outputs->adapters, outputs->source), array, NULL};
}

static void free_array(ArrayFile *file) {
    for (int p = 0; file->names && p < file->table->n_parameters; p++) free(file->names[p]);
    free(file->names), free((char *)file->path);
}

static void begin_array(void *writing) { export_array_begin(&((Writing *)writing)->array); }

static void fill_array(void *context) {
    const Writing *writing = context;
    export_array_fill(&writing->array, writing->trained);
}

static void publish_file(void *context) {
    const Writing *writing = context;
    rename_path(writing->partial, writing->whole);
}

static void begin_adapter(void *context) {
    const Writing *writing = context;
    make_output_folder(writing->partial);
    serving_add_to_adapter(writing->serving, writing->partial);
    peft_write_config(writing->partial, writing->outputs->adapters, writing->outputs->source);
    model_card_write(writing->partial, writing->card, true);
    begin_array(context);
}

void outputs_dump_gradients(const Outputs *outputs, Source trained) {
    const char *path = outputs->options->dump_grads;
    Writing writing = {outputs, trained,
                       .array = trained_array(outputs, ARRAY_GRADIENT, format_text("%s.partial", path))};
    Failure failure;
    if (!write_in_stages(writing, format_text("%s", path), begin_array, fill_array, publish_file, &failure)) {
        fail_with(&failure);
    }
    free_array(&writing.array);
}

bool outputs_write(const Outputs *outputs, Source trained, const ModelCard *card, const Serving *serving,
                   const Inputs *model_inputs, Failure *failure) {
    watch_activity("the export");
    const char *out = outputs->options->out;
    Writing writing = {outputs, trained, card, .model_inputs = model_inputs, .serving = serving};
    if (adapts(outputs)) {
        writing.array = trained_array(outputs, ARRAY_WEIGHT, format_text("%s/adapter.partial/" ADAPTER_FILE, out));
        bool written = write_in_stages(writing, format_text("%s/adapter", out), begin_adapter, fill_array,
                                       publish_folder, failure);
        free_array(&writing.array);
        if (written) say("wrote %s/adapter", out);
        if (!written || outputs->options->no_merge) return written;
    }
    double start = seconds_now();
    say("exporting to %s/model", out);
    if (!write_in_stages(writing, format_text("%s/model", out), begin_model, fill_model, publish_folder, failure))
        return false;
    say("exported %s/model in %.1f s", out, seconds_now() - start);
    return true;
}
