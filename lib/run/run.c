#include "lib/run/run.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/signals.h"
#include "lib/base/version.h"
#include "lib/hf/export.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"
#include "lib/run/checkpoint_folder.h"
#include "lib/run/out_folder.h"
#include "lib/state/load.h"

#define MAX_BAD_STEPS 3
#define SPARE_DISK_BYTES (1 << 20)  // for files' last blocks, and the smaller files
#define METRICS_BYTES_A_STEP 256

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

typedef struct {
    const Options *options;
    uint32_t model_fingerprint, data_fingerprint;
    bool same;
} Comparison;

// The batch follows the rank count unless it is given, so it counts only where a finished export is at stake.
static void compare_with_description(void *context) {
    Comparison *c = context;
    char *path = format_text("%s/run.json", c->options->out);
    Json *run = json_read_file(path);
    const Json *saved = json_get(run, "options");
    c->same = has_fingerprint(run, "model_fingerprint", c->model_fingerprint) &&
              has_fingerprint(run, "data_fingerprint", c->data_fingerprint) &&
              !options_first_difference(c->options, saved) &&
              (!out_folder_holds_export(c->options->out) ||
               json_int(json_get(saved, "batch"), 1, INT_MAX) == c->options->batch);
    json_free(run);
    free(path);
}

// Only the same run, stopped before its first checkpoint, starts again without --overwrite.
static void refuse_to_replace(Comparison comparison) {
    const Options *options = comparison.options;
    if (options->overwrite || !out_folder_holds_run(options->out)) return;
    if (!options->resume) {
        fail_input(
            "--out: %s holds a run already. Pass --resume to go on with it, --overwrite to replace it, or choose "
            "another --out.",
            options->out);
    }
    Failure failure;
    if (!try_call(compare_with_description, &comparison, &failure) || !comparison.same) {
        fail_input(
            "--out: %s holds another run, and no checkpoint. Pass --overwrite to replace it, or choose another --out.",
            options->out);
    }
}

Run run_open(Options *options, const ModelFiles *source, uint32_t data_fingerprint) {
    Run run = {options, source, .checkpoints = format_text("%s/checkpoints", options->out)};
    uint32_t model_fingerprint = model_files_fingerprint(source);
    out_folder_claim(options->out, options->model, options->data);
    if (options->resume) run.resumed = checkpoints_open_newest(run.checkpoints);
    if (run.resumed.folder) {
        require_same(&run.resumed, "model", options->model, model_fingerprint);
        require_same(&run.resumed, "data", options->data, data_fingerprint);
        options_resume_from(options, json_get(run.resumed.run, "options"));
        run.progress = run.resumed.progress;
    } else if (this_rank() == 0) {
        refuse_to_replace((Comparison){options, model_fingerprint, data_fingerprint, false});
        if (options->resume) say("%s holds no checkpoint, so this run starts from the beginning", options->out);
    }
    char *flags = options_as_json(options);
    run.description = format_text(
        "{\"program\": \"%s\", \"model_fingerprint\": %u, \"data_fingerprint\": %u,\n"
        "  \"options\": %s}",
        version_text(), model_fingerprint, data_fingerprint, flags);
    free(flags);
    return run;
}

static bool replaces_run(const Run *run) { return run->options->overwrite && !run->resumed.folder; }

// The oldest checkpoint goes only when a new one is whole, and the export comes when no save is under way.
static void check_disk(const Run *run, int n_steps, const ParameterTable *trained, uint64_t output_bytes) {
    const Options *o = run->options;
    int64_t done = run->progress.step, keep = o->keep_checkpoints;
    int64_t saves = o->save_every > 0 ? n_steps / o->save_every - done / o->save_every : 0;
    saves = o->save_minutes > 0 ? n_steps - done : MIN(saves + (o->time_limit_minutes > 0), n_steps - done);
    int64_t room = MAX(keep - (run->resumed.folder ? checkpoints_count(run->checkpoints, run->progress.step) : 0), 0);
    uint64_t one = checkpoint_bytes(trained);
    uint64_t needed = MAX(MIN(saves, room + 1) * one, MIN(saves, room) * one + output_bytes);
    needed += SPARE_DISK_BYTES + (n_steps - done) * METRICS_BYTES_A_STEP;
    uint64_t freed = out_folder_bytes_to_clear(o->out, replaces_run(run));
    if (!replaces_run(run)) freed += checkpoints_leftover_bytes(run->checkpoints);
    needed -= MIN(needed, freed);
    uint64_t available = out_folder_free_bytes(o->out);
    if (needed > available) {
        fail_input(
            "--out: the disk of %s has %s bytes free, and this run needs %s: the export takes %s and each "
            "checkpoint %s. Free some, lower --keep-checkpoints, or turn checkpoints off with --save-every 0.",
            o->out, with_commas(available).text, with_commas(needed).text, with_commas(output_bytes).text,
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
    sync_directory(run->options->out);
    free(path), free(partial), free(text);
}

void run_start(Run *run, State *state, Source fresh_weights, double peak_flops) {
    watch_activity("loading");
    watch_expect_disk_waits();
    double start = seconds_now();
    bool resumes = run->resumed.folder != NULL, replaces = replaces_run(run);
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
        out_folder_clear(run->options->out, replaces);
        checkpoints_tidy(run->checkpoints, run->progress.step);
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
    return !report->skipped;
}

static bool minutes_have_passed(double minutes, double seconds) { return minutes > 0 && seconds >= 60 * minutes; }

bool run_goes_on(Run *run, const State *state) {
    const Options *o = run->options;
    if (run->progress.bad_steps >= MAX_BAD_STEPS) {
        fail_run(
            "the loss or the gradient was not finite in %d steps in a row. Lower --lr, check the model's weights, and "
            "go on from an earlier checkpoint.",
            run->progress.bad_steps);
    }
    enum { SIGNALLED, OUT_OF_TIME, SAVE_IS_DUE, N_VOTES };
    double votes[N_VOTES] = {signal_received(), minutes_have_passed(o->time_limit_minutes, seconds_since_start()),
                             minutes_have_passed(o->save_minutes, seconds_now() - run->last_saved)};
    ranks_sum(votes, N_VOTES, GROUP_WORLD);  // what one rank sees, all act on at the same step
    bool stops = votes[SIGNALLED] > 0 || votes[OUT_OF_TIME] > 0;
    run->owes_save |= votes[SAVE_IS_DUE] > 0 || (o->save_every > 0 && run->progress.step % o->save_every == 0);
    // After a bad step the weights are in doubt, and must not push good checkpoints out.
    if (stops || (run->owes_save && run->progress.bad_steps == 0)) {
        metrics_sync(&run->metrics);
        checkpoints_save(run->checkpoints, state, run->progress, run->description, o->keep_checkpoints);
        run->last_saved = seconds_now();
        run->owes_save = false;
    }
    if (stops) {
        say("stopped after step %d by %s. The same command with --resume goes on from there.", run->progress.step,
            votes[SIGNALLED] > 0 ? "a signal" : "--time-limit");
    }
    return !stops;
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
    out_folder_claim(options->out, options->model, options->data);
    if (out_folder_holds_export(options->out) && !options->overwrite) {
        fail_input("--out: %s holds an export. Pass --overwrite to replace it, or choose another --out.", options->out);
    }
    uint64_t needed = export_bytes(options->out, source), available = out_folder_free_bytes(options->out);
    needed -= MIN(needed, out_folder_bytes_to_clear(options->out, false));
    if (needed > available) {
        fail_input("--out: the disk of %s has %s bytes free, and the export needs %s.", options->out,
                   with_commas(available).text, with_commas(needed).text);
    }
    checkpoint_verify(&checkpoint, 0, 1);
    options_resume_from(options, json_get(checkpoint.run, "options"));
    out_folder_clear(options->out, false);
    return checkpoint;
}
