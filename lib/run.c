#include "lib/run.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/checkpoint_folder.h"
#include "lib/export.h"
#include "lib/out_folder.h"
#include "lib/ranks.h"
#include "lib/signals.h"
#include "lib/version.h"
#include "lib/watchdog.h"

#define MAX_BAD_STEPS 3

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

// A run that was stopped before its first checkpoint starts again under --resume.
static bool out_holds_same_run(const Options *options, uint32_t model, uint32_t data) {
    if (!out_folder_has(options->out, "run.json")) return false;
    char *path = format_text("%s/run.json", options->out);
    Json *run = json_read_file(path);
    bool same = has_fingerprint(run, "model_fingerprint", model) && has_fingerprint(run, "data_fingerprint", data) &&
                !options_first_difference(options, json_get(run, "options"));
    json_free(run);
    free(path);
    return same;
}

Run run_open(Options *options, const ModelFiles *source, uint32_t data_fingerprint) {
    Run run = {options, source, .checkpoints = format_text("%s/checkpoints", options->out), .started = seconds_now()};
    uint32_t model_fingerprint = model_files_fingerprint(source);
    out_folder_claim(options->out, options->model, options->data);
    if (options->resume) run.resumed = checkpoints_open_newest(run.checkpoints);
    if (run.resumed.folder) {
        require_same(&run.resumed, "model", options->model, model_fingerprint);
        require_same(&run.resumed, "data", options->data, data_fingerprint);
        options_resume_from(options, json_get(run.resumed.run, "options"));
        run.progress = run.resumed.progress;
    } else if (this_rank() == 0 && !options->overwrite && out_folder_holds_run(options->out)) {
        if (!options->resume) {
            fail_input(
                "--out: %s holds a run already. Pass --resume to go on with it, --overwrite to replace it, or "
                "choose another --out.",
                options->out);
        }
        if (!out_holds_same_run(options, model_fingerprint, data_fingerprint)) {
            fail_input(
                "--out: %s holds another run, and no checkpoint. Pass --overwrite to replace it, or choose "
                "another --out.",
                options->out);
        }
    }
    char *flags = options_as_json(options);
    run.description = format_text(
        "{\"program\": \"%s\", \"model_fingerprint\": %u, \"data_fingerprint\": %u,\n"
        "  \"options\": %s}",
        version_text(), model_fingerprint, data_fingerprint, flags);
    free(flags);
    return run;
}

static uint64_t bytes_of(const char *out, const char *entry) {
    char *path = format_text("%s/%s", out, entry);
    uint64_t bytes = tree_bytes(path);
    free(path);
    return bytes;
}

// The oldest checkpoint goes only when a new one is whole, and the export comes when no save is under way.
static void check_disk(const Run *run, int n_steps, const ParameterTable *trained, uint64_t model) {
    const Options *o = run->options;
    int64_t saves = o->save_every > 0 ? n_steps / o->save_every : 0;
    if (o->save_minutes > 0) saves = n_steps;
    if (o->time_limit_minutes > 0) saves++;
    uint64_t one = checkpoint_bytes(trained);
    uint64_t needed = MAX(MIN(saves, o->keep_checkpoints + 1L) * one, MIN(saves, o->keep_checkpoints) * one + model);
    uint64_t reused = bytes_of(o->out, "checkpoints") + bytes_of(o->out, "model.partial");
    if (!run->resumed.folder) reused += bytes_of(o->out, "model");
    needed -= MIN(needed, reused);
    uint64_t available = out_folder_free_bytes(o->out);
    if (needed > available) {
        fail_input(
            "--out: the disk of %s has %s bytes free, and this run needs %s: the export takes %s and each "
            "checkpoint %s. Free some, lower --keep-checkpoints, or turn checkpoints off with --save-every 0.",
            o->out, with_commas(available).text, with_commas(needed).text, with_commas(model).text,
            with_commas(one).text);
    }
}

static void check_can_write(const char *flag, const char *path) {
    const char *slash = strrchr(path, '/');
    char *folder = slash ? format_text("%.*s/", (int)(slash - path), path) : format_text(".");
    if (is_directory(path) || access(folder, W_OK) != 0) fail_input("--%s: cannot write the file %s.", flag, path);
    free(folder);
}

void run_check(const Run *run, int n_steps, const ParameterTable *trained, uint64_t output_bytes) {
    if (run->progress.step > n_steps) {
        fail_input(
            "--steps, --epochs: this run would end at step %d, and %s is past that. To export it, use "
            "--export-from.",
            n_steps, run->resumed.folder);
    }
    if (this_rank() == 0) {
        check_disk(run, n_steps, trained, output_bytes);
        if (run->options->dump_grads) check_can_write("dump-grads", run->options->dump_grads);
    }
    ranks_barrier();
}

static void write_description(const Run *run) {
    char *path = format_text("%s/run.json", run->options->out), *partial = format_text("%s.partial", path);
    char *text = format_text("%s\n", run->description);
    write_whole_file(partial, text, strlen(text));
    rename_path(partial, path);
    free(path), free(partial), free(text);
}

void run_start(Run *run, State *state, Source fresh_weights, double peak_flops) {
    watch_activity("loading");
    double start = seconds_now();
    bool resumes = run->resumed.folder != NULL;
    Source source = resumes ? checkpoint_as_source(&run->resumed) : fresh_weights;
    state_load(state, ARRAY_WEIGHT, source);
    if (resumes) {
        state_load(state, ARRAY_FIRST_MOMENT, source);
        state_load(state, ARRAY_SECOND_MOMENT, source);
    }
    ranks_barrier();
    say("%s %s in %.1f s", resumes ? "resumed from" : "loaded", resumes ? run->resumed.folder : run->source->folder,
        seconds_now() - start);
    checkpoint_close(&run->resumed);

    if (this_rank() == 0) {
        if (resumes) checkpoints_tidy(run->checkpoints, run->progress.step);
        if (!resumes) out_folder_clear(run->options->out);
        write_description(run);
    }
    char *path = format_text("%s/metrics.jsonl", run->options->out);
    signals_defer_termination();
    ranks_barrier();
    run->metrics = metrics_open(path, run->progress.step, peak_flops);
    free(path);
    run->last_saved = seconds_now();
}

bool run_accepts_step(Run *run, StepReport *report) {
    Progress *progress = &run->progress;
    bool finite = isfinite(report->loss) && isfinite(report->gradient_norm);
    report->skipped = !finite || report->supervised_tokens == 0;
    progress->step++;
    progress->updates += !report->skipped;
    progress->bad_steps = finite ? 0 : progress->bad_steps + 1;
    if (!finite) warn("step %d: the loss or the gradient is not finite. The weights stay as they were.", report->step);
    if (progress->bad_steps >= MAX_BAD_STEPS) {
        metrics_step(&run->metrics, report);
        fail_run(
            "the loss or the gradient was not finite in %d steps in a row. Lower --lr, check the model's weights, "
            "and go on from an earlier checkpoint.",
            progress->bad_steps);
    }
    return !report->skipped;
}

static bool minutes_have_passed(double minutes, double since) {
    return minutes > 0 && seconds_now() - since >= 60 * minutes;
}

bool run_goes_on(Run *run, const State *state) {
    const Options *o = run->options;
    enum { SIGNALLED, OUT_OF_TIME, SAVE_IS_DUE, N_VOTES };
    double votes[N_VOTES] = {signal_received() != 0, minutes_have_passed(o->time_limit_minutes, run->started),
                             minutes_have_passed(o->save_minutes, run->last_saved)};
    ranks_sum(votes, N_VOTES, GROUP_WORLD);  // what one rank sees, all act on at the same step
    bool stops = votes[SIGNALLED] > 0 || votes[OUT_OF_TIME] > 0;
    if (stops || votes[SAVE_IS_DUE] > 0 || (o->save_every > 0 && run->progress.step % o->save_every == 0)) {
        metrics_sync(&run->metrics);
        checkpoints_save(run->checkpoints, state, run->progress, run->description, o->keep_checkpoints);
        run->last_saved = seconds_now();
    }
    if (stops) {
        say("stopped after step %d by %s. The same command with --resume goes on from there.", run->progress.step,
            votes[SIGNALLED] > 0 ? "a signal" : "--time-limit");
    }
    return !stops;
}

Checkpoint open_checkpoint_to_export(Options *options, const ModelFiles *source) {
    if (rank_count() > 1) fail_input("--export-from is one process's work. Start it without mpirun.");
    Checkpoint checkpoint = checkpoint_open(options->export_from);
    require_same(&checkpoint, "model", options->model, model_files_fingerprint(source));
    out_folder_claim(options->out, options->model, options->data);
    if ((out_folder_has(options->out, "model") || out_folder_has(options->out, "adapter")) && !options->overwrite) {
        fail_input("--out: %s holds an export. Pass --overwrite to replace it, or choose another --out.", options->out);
    }
    uint64_t needed = export_bytes(options->out, source), available = out_folder_free_bytes(options->out);
    if (needed > available) {
        fail_input("--out: the disk of %s has %s bytes free, and the export needs %s.", options->out,
                   with_commas(available).text, with_commas(needed).text);
    }
    checkpoint_verify(&checkpoint, 0, 1);
    options_resume_from(options, json_get(checkpoint.run, "options"));
    return checkpoint;
}
