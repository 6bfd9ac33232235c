#include "lib/run/run.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "lib/base/signals.h"
#include "lib/base/version.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"
#include "lib/run/checkpoint_folder.h"
#include "lib/run/disk_space.h"
#include "lib/run/out_folder.h"
#include "lib/state/load.h"

#define MAX_BAD_STEPS 3
#define FEWEST_USEFUL_STEPS 10
#define SECONDS_OF_NOTICE 120  // before a save, to make room for its snapshot

// ---------------------------------------------------------------------------------------------------------------------
// Starting

static bool has_fingerprint(const Json *run, const char *key, uint32_t fingerprint) {
    return json_int(json_get(run, key), 0, UINT32_MAX) == fingerprint;
}

static void require_same(const Checkpoint *checkpoint, const char *flag, const char *folder, uint32_t fingerprint) {
    char *key = format_text("%s_fingerprint", flag);
    if (!has_fingerprint(checkpoint->run, key, fingerprint)) {
        const char *before = json_string(json_get(json_get(checkpoint->run, "options"), flag));
        fail_input("--%s: %s is not the %s that %s was trained with (then at %s). Pass that one, or start a new run.",
                   flag, folder, flag, checkpoint->folder, before);
    }
    free(key);
}

// How the run in --out stands to this one, by its run.json.
typedef struct {
    const Options *options;
    uint32_t model_fingerprint, data_fingerprint;
    const Json *saved_options;
    bool is_same, is_finished;
} Comparison;

// The batch follows the rank count unless it is given, so it counts only where an export is at stake. With --overwrite,
// a flag that is left out means its default.
static void compare_with_description(void *context) {
    Comparison *c = context;
    const Options *o = c->options;
    char *path = format_text("%s/run.json", o->out), *metrics = format_text("%s/metrics.jsonl", o->out);
    const Json *run = json_read_file(path), *saved = json_get(run, "options");
    bool same_batch = !option_given(o, "batch") || json_int(json_get(saved, "batch"), 1, INT_MAX) == o->batch;
    c->saved_options = saved;
    c->is_same = has_fingerprint(run, "model_fingerprint", c->model_fingerprint) &&
                 has_fingerprint(run, "data_fingerprint", c->data_fingerprint) &&
                 !options_first_difference(o, saved, !o->overwrite) && (same_batch || !out_folder_holds_export(o->out));
    bool adapts = json_int_or(saved, "lora-rank", 0, INT_MAX, 0) > 0;
    bool has_outputs =
        (!adapts || out_folder_has(o->out, "adapter")) && ((adapts && o->no_merge) || out_folder_has(o->out, "model"));
    bool same_precision = json_bool_or(saved, "fp8", false) == o->fp8 && json_bool_or(saved, "int8", false) == o->int8;
    c->is_finished = c->is_same && has_outputs && same_precision && metrics_end_in_finish(metrics);
    free(path), free(metrics);
}

// Only the same run, stopped before its first checkpoint, starts again without --overwrite.
static void start_without_checkpoint(Options *options, const Comparison *comparison) {
    if (comparison->is_same) {
        options_resume_from(options, comparison->saved_options, false);
    } else if (!options->overwrite && out_folder_holds_run(options->out)) {
        fail_input(options->resume ? "--out: %s holds another run, and no checkpoint. Pass --overwrite to replace it, "
                                     "or choose another --out."
                                   : "--out: %s holds a run already. Pass --resume to go on with it, --overwrite to "
                                     "replace it, or choose another --out.",
                   options->out);
    }
    if (options->resume) say("%s holds no checkpoint, so this run starts from the beginning", options->out);
}

// Before anything is trained or written, since a damaged file of the model's would stop it. Rank 0 writes these files.
static Serving plan_serving(const Options *options, const Json *description) {
    bool exports_source = options->steps == 0 && !options->lora_from;
    if (this_rank() != 0 || options->keep_source_files || exports_source) return (Serving){0};
    return serving_plan(json_find(description, "renderings"), options->model);
}

static void forget_losses_of_another_objective(Run *run) {
    History *history = &run->history;
    if (history->last.step < 0 || !options_change_objective(run->options, json_get(run->resumed.run, "options")))
        return;
    warn("the objective's settings have changed, so the search for the lowest validation loss starts anew.");
    history_forget_best(history);
    history->first = history->last = history->best;
}

Run run_open(Options *options, const ModelFiles *source, const Dataset *train, const Dataset *validation) {
    Run run = {options, source, .checkpoints = format_text("%s/checkpoints", options->out)};
    inputs_add_model(&run.model_inputs, source);
    inputs_add_shards(&run.data_inputs, train);
    inputs_add_shards(&run.data_inputs, validation);
    Comparison comparison = {options, model_files_fingerprint(source), train->fingerprint, NULL, false, false};
    out_folder_claim(options);
    if (options->resume) {
        Failure failure;
        if (!try_call(compare_with_description, &comparison, &failure) && !failure.is_bad_content) fail_with(&failure);
        run.is_finished = ranks_minimum(comparison.is_finished) > 0;
        if (run.is_finished) {
            say("the run in %s has finished already, and its export stays", options->out);
            return run;
        }
        run.resumed = checkpoints_open_newest(run.checkpoints);
    }
    if (run.resumed.folder) {
        require_same(&run.resumed, "model", options->model, comparison.model_fingerprint);
        require_same(&run.resumed, "data", options->data, train->fingerprint);
        options_resume_from(options, json_get(run.resumed.run, "options"), true);
        run.progress = run.resumed.progress;
        run.saved_step = run.progress.step;
    } else {
        start_without_checkpoint(options, &comparison);
    }
    run.history = history_from_json(json_find(run.resumed.run, "history"));
    history_set_data(&run.history, train, validation);
    forget_losses_of_another_objective(&run);
    if (!run.resumed.folder) run.history.began_from_adapter = options->lora_from != NULL;
    char *flags = options_as_json(options), *renderings = serving_renderings(train);
    run.description = format_text(
        "{\"program\": \"%s\", \"model_fingerprint\": %u, \"data_fingerprint\": %u,\n"
        "  \"options\": %s,\n  \"renderings\": %s}",
        version_text(), comparison.model_fingerprint, train->fingerprint, flags, renderings);
    Json *description = json_parse(run.description, strlen(run.description), train->name);
    run.serving = plan_serving(options, description);
    json_free(description);
    free(flags), free(renderings);
    return run;
}

static bool replaces_run(const Run *run) { return run->options->overwrite && !run->resumed.folder; }

static void check_dump(const Run *run) {
    static Inputs others;
    if (run->options->lora_from) inputs_add_folder(&others, run->options->lora_from);
    const char *reference = run->options->reference;
    if (reference && is_directory(reference)) inputs_add_folder(&others, reference);
    if (run->options->config) inputs_add_file(&others, run->options->config);
    if (run->resumed.folder) inputs_add_folder(&others, run->resumed.folder);
    const Inputs *inputs[] = {&run->model_inputs, &run->data_inputs, &others};
    out_folder_check_dump(run->options, inputs, COUNT_OF(inputs));
}

void run_check(Run *run, int n_steps, const Outputs *outputs) {
    const int step = run->progress.step;
    if (step > n_steps) {
        fail_input(
            "--steps, --epochs: this run would end at step %d, and %s is past that. To export it, use "
            "--export-from.",
            n_steps, run->resumed.folder);
    }
    run->n_steps = n_steps;
    run->best = best_start(run->options, &run->history, run->checkpoints, n_steps);
    if (this_rank() == 0) {
        DiskUse use = {checkpoint_bytes(outputs_trained_table(outputs), sizeof(floatX), rank_count()),
                       outputs_bytes(outputs), step, n_steps,
                       run->resumed.folder ? checkpoints_count(run->checkpoints, step) : 0};
        disk_check_run(run->options, use, replaces_run(run));
        if (run->options->dump_grads) check_dump(run);
    }
    ranks_barrier();
    if (run->options->steps < 0 && step == 0 && n_steps < FEWEST_USEFUL_STEPS) {
        warn(
            "this run has only %d step%s, so the model will learn little. Lower --tokens or --batch, or raise "
            "--epochs.",
            n_steps, n_steps == 1 ? "" : "s");
    }
}

static void write_description(const Run *run) {
    char *path = format_text("%s/run.json", run->options->out), *partial = format_text("%s.partial", path);
    char *text = format_text("%s\n", run->description);
    write_whole_file(partial, text, strlen(text));
    rename_path(partial, path);
    sync_directory(run->options->out);
    free(path), free(partial), free(text);
}

static void load(Run *run, State *model, State *trained, Source fresh_weights) {
    watch_activity("loading");
    watch_expect_disk_waits();
    wall_time_goes_to(TIME_LOADING);
    double start = seconds_now();
    state_load(model, ARRAY_WEIGHT, model_files_as_source(run->source), LOAD_FROZEN);
    const char *checkpoint = run->resumed.folder;
    if (checkpoint) {
        const Array arrays[] = {ARRAY_WEIGHT, ARRAY_FIRST_MOMENT, ARRAY_SECOND_MOMENT};
        Source saved = checkpoint_as_source(&run->resumed);
        for (int i = 0; i < COUNT_OF(arrays); i++) state_load(trained, arrays[i], saved, LOAD_TRAINED);
    } else {
        state_load(trained, ARRAY_WEIGHT, fresh_weights, trained == model ? LOAD_TRAINED : LOAD_ALL);
    }
    inputs_require_unchanged(&run->model_inputs);
    ranks_barrier();
    say("%s %s in %.1f s", checkpoint ? "resumed from" : "loaded", checkpoint ? checkpoint : run->source->folder,
        seconds_now() - start);
    wall_time_goes_to(TIME_START_UP);
}

// run.json comes before a new metrics.jsonl, which alone would pass for another run's. It comes after an old one has
// been cut back, which might say that this run has finished.
void run_start(Run *run, State *model, State *trained, Source fresh_weights, double peak_flops) {
    const char *out = run->options->out;
    bool replaces = replaces_run(run);
    run->best.first_weights = fresh_weights;
    load(run, model, trained, fresh_weights);
    checkpoint_close(&run->resumed);
    if (this_rank() == 0) {
        out_folder_clear(out, replaces);
        checkpoints_tidy(run->checkpoints, run->progress.step, replaces);
        if (!out_folder_has(out, "metrics.jsonl")) write_description(run);
    }
    signals_defer_termination();
    ranks_barrier();
    char *path = format_text("%s/metrics.jsonl", out);
    bool is_sequel = this_rank() == 0 && path_exists(path);
    run->metrics = metrics_open(path, run->progress.step, peak_flops);
    free(path);
    if (is_sequel) write_description(run);
    saver_init(&run->saver, out, run->checkpoints, trained);
    run->last_saved = run->last_step_ended = seconds_now();
}

// ---------------------------------------------------------------------------------------------------------------------
// Between steps

static void save(Run *run, bool in_background, int keep) {
    if (run->progress.step != run->saved_step) {
        char *history = history_as_json(&run->history);
        char *json = format_text("{\"history\": %s,\n  %s", history, run->description + 1);
        saver_begin(&run->saver, (Save){run->progress, json, keep, best_step_to_keep(&run->best), in_background});
        free(history), free(json);
    }
    run->saved_step = run->progress.step;
    run->last_saved = seconds_now();
    run->owes_save = false;
}

static void save_in_background(Run *run) { save(run, true, run->options->keep_checkpoints); }

bool run_evaluates(const Run *run) {
    const int step = run->progress.step, every = run->best.eval_every;
    return run->history.validation.examples > 0 && (step == 0 || step == run->n_steps || (every && step % every == 0));
}

bool run_takes_evaluation(Run *run, Evaluation evaluation) {
    Score score = evaluation.score;
    score.step = run->progress.step;
    metrics_validation(&run->metrics, score.step, score.loss, score.accuracy, &evaluation.pairs);
    history_add_evaluation(&run->history, score);
    if (best_step_to_keep(&run->best) == score.step) save_in_background(run);
    return score.step == run->n_steps || !best_ends_run(&run->best);
}

// What has been trained outlives the failure, and pushes no checkpoint out.
static NO_RETURN void save_and_fail(Run *run, const Failure *failure) {
    if (run->progress.step == 0) fail_run("%s", failure->message);
    say("saving the trained weights, since: %s", failure->message);
    save(run, false, INT_MAX);
    saver_finish(&run->saver);
    char *path = checkpoints_path(run->checkpoints, run->progress.step, "");
    fail_run("%s The trained weights are kept in %s, and --resume goes on from there.", failure->message, path);
}

static void require_unchanged(void *inputs) { inputs_require_unchanged(inputs); }

// After the packs have been read, so that no change slips in between.
static void require_same_data(Run *run) {
    Failure failure;
    if (!ranks_try(require_unchanged, &run->data_inputs, &failure)) save_and_fail(run, &failure);
}

bool run_accepts_step(Run *run, StepReport *report) {
    saver_let_go_of_state(&run->saver);
    require_same_data(run);
    Progress *progress = &run->progress;
    bool finite = isfinite(report->loss) && isfinite(report->gradient_norm);
    report->skipped = !finite || report->supervised_tokens == 0;
    progress->step++;
    history_add_step(&run->history, progress->step, report->loss);
    progress->updates += !report->skipped;
    progress->bad_steps = finite ? 0 : progress->bad_steps + 1;
    if (!finite) warn("step %d: the loss or the gradient is not finite. The weights stay as they were.", report->step);
    return !report->skipped;
}

static bool minutes_have_passed(double minutes, double seconds) { return minutes > 0 && seconds >= 60 * minutes; }

// If steps go on as long as the last one, and the run lasts until then.
static bool save_is_near(const Run *run, double now) {
    const Options *o = run->options;
    double step_seconds = now - run->last_step_ended, wait = INFINITY;
    if (o->save_every > 0) wait = step_seconds * (o->save_every - run->progress.step % o->save_every);
    if (o->save_minutes > 0) wait = fmin(wait, run->last_saved + 60 * o->save_minutes - now);
    return wait < SECONDS_OF_NOTICE && wait <= step_seconds * (run->n_steps - run->progress.step);
}

bool run_goes_on(Run *run) {
    const Options *o = run->options;
    if (run->progress.bad_steps >= MAX_BAD_STEPS) {
        saver_finish(&run->saver);
        fail_run(
            "the loss or the gradient was not finite in %d steps in a row. Lower --lr, check the model's weights, and "
            "go on from an earlier checkpoint.",
            run->progress.bad_steps);
    }
    double now = seconds_now();
    enum { SIGNALLED, OUT_OF_TIME, SAVE_IS_DUE, SAVE_IS_NEAR, N_VOTES };
    double votes[N_VOTES] = {signal_received(), minutes_have_passed(o->time_limit_minutes, seconds_since_start()),
                             minutes_have_passed(o->save_minutes, now - run->last_saved), save_is_near(run, now)};
    run->last_step_ended = now;
    ranks_sum(votes, N_VOTES, GROUP_WORLD);  // what one rank sees, all act on at the same step
    if (votes[SIGNALLED] > 0 || votes[OUT_OF_TIME] > 0) {
        saver_release(&run->saver);
        save(run, false, o->keep_checkpoints);
        saver_close(&run->saver);
        say("stopped after step %d by %s. The same command with --resume goes on from there.", run->progress.step,
            votes[SIGNALLED] > 0 ? "a signal" : "--time-limit");
        wall_time_print();
        return false;
    }
    saver_poll(&run->saver);
    if (votes[SAVE_IS_NEAR] > 0) saver_expect_save(&run->saver);
    run->owes_save |= votes[SAVE_IS_DUE] > 0 || (o->save_every > 0 && run->progress.step % o->save_every == 0);
    // After a bad step the weights are in doubt, and must not push good checkpoints out.
    if (run->owes_save && run->progress.bad_steps == 0) save_in_background(run);
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// Ending

typedef struct {
    Best *best;
    ChosenWeights chosen;
} Choice;

static void choose_export(void *context) {
    Choice *choice = context;
    best_choose_export(choice->best, &choice->chosen);
}

void run_finish(Run *run, const Outputs *outputs, Source trained, double last_loss) {
    saver_release(&run->saver);
    wall_time_goes_to(TIME_EXPORT);
    require_same_data(run);
    Failure failure;
    Choice choice = {&run->best, {trained, {last_loss, NAN, run->progress.step}}};
    if (!ranks_try(choose_export, &choice, &failure)) save_and_fail(run, &failure);
    if (!isfinite(choice.chosen.score.loss)) {
        fail_run(
            "the loss is not finite after the last step, so nothing was exported. Lower --lr, or use --export-from on "
            "an earlier checkpoint.");
    }
    const ModelCard card = {run->options, &run->history, choice.chosen.score.step};
    if (!outputs_write(outputs, choice.chosen.weights, &card, &run->serving, &run->model_inputs, &failure)) {
        save_and_fail(run, &failure);
    }
    checkpoint_close(&run->best.exported);
    saver_close(&run->saver);
    metrics_finish(&run->metrics, run->progress.step);
    wall_time_print();
}

Checkpoint open_checkpoint_to_export(Options *options, const ModelFiles *source) {
    if (rank_count() > 1) fail_input("--export-from is one process's work. Start it without mpirun.");
    if (!out_folder_has(options->export_from, "checkpoint.json")) {
        fail_input(
            "--export-from: %s holds no checkpoint.json. Name one checkpoint, such as out/checkpoints/step_00000100.",
            options->export_from);
    }
    Checkpoint checkpoint = checkpoint_open(options->export_from);
    require_same(&checkpoint, "model", options->model, model_files_fingerprint(source));
    out_folder_claim(options);
    if (out_folder_holds_export(options->out) && !options->overwrite) {
        fail_input("--out: %s holds an export. Pass --overwrite to replace it, or choose another --out.", options->out);
    }
    checkpoint_verify(&checkpoint, 0, 1);
    options_resume_from(options, json_get(checkpoint.run, "options"), true);
    return checkpoint;
}

void export_opened_checkpoint(const Checkpoint *checkpoint, const Outputs *outputs) {
    static Inputs model_inputs;
    inputs_add_model(&model_inputs, outputs->source);
    Serving serving = plan_serving(outputs->options, checkpoint->run);
    disk_check_export(outputs->options->out, outputs_bytes(outputs));
    out_folder_clear(outputs->options->out, false);
    Failure failure;
    const History history = history_from_json(json_find(checkpoint->run, "history"));
    const ModelCard card = {outputs->options, &history, checkpoint->progress.step};
    if (!outputs_write(outputs, checkpoint_as_source(checkpoint), &card, &serving, &model_inputs, &failure)) {
        fail_with(&failure);
    }
    serving_free(&serving);
}
