#include "lib/report/metrics.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/json.h"
#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"
#include "lib/report/health.h"
#include "lib/report/wall_time.h"

#define FINISH_START "{\"finished\": true"
#define LONGEST_FINISH_BYTES 1024

typedef struct {
    char text[32];
} Text;

// JSON has no NaN.
static Text json_number(double number) {
    Text result = {"null"};
    if (isfinite(number)) snprintf(result.text, sizeof result.text, "%.9g", number);
    return result;
}

// Frees `line`.
static void append(Journal *journal, char *line) {
    if (!journal->path) {
        free(line);
        return;
    }
    if (!journal->file.path) journal->file = file_open_for_writing(journal->path);
    file_write(&journal->file, line, strlen(line), journal->bytes);
    journal->bytes += strlen(line);
    free(line);
}

// The length of the records that stand. A step's validation and samples follow its checkpoint, so they are made again.
static size_t bytes_up_to(const char *text, int step) {
    const char *key = "{\"step\": ", *line = text;
    for (const char *end; (end = strchr(line, '\n')); line = end + 1) {
        if (strncmp(line, FINISH_START, strlen(FINISH_START)) == 0) break;
        if (strncmp(line, key, strlen(key)) != 0) continue;
        char *rest = NULL;
        long recorded = strtol(line + strlen(key), &rest, 10);
        if (recorded > step || (recorded == step && strncmp(rest, ", \"loss\"", 8) != 0)) break;
    }
    return line - text;
}

// Keeps `path`.
static Journal journal_open(char *path, int step) {
    char *text = step > 0 && path_exists(path) ? read_whole_file(path, SIZE_MAX / 2, NULL) : NULL;
    Journal journal = {path, .bytes = text ? bytes_up_to(text, step) : 0};
    if (journal.bytes > 0) {
        char *partial = format_text("%s.partial", path);
        write_whole_file(partial, text, journal.bytes);
        rename_path(partial, path);
        free(partial);
    } else {
        remove_tree(path);
    }
    free(text);
    return journal;
}

Metrics metrics_open(const char *path, int step, double peak_flops) {
    Metrics metrics = {.peak_flops = peak_flops};
    if (this_rank() != 0) return metrics;
    const char *slash = strrchr(path, '/');
    metrics.steps = journal_open(format_text("%s", path), step);
    metrics.samples = journal_open(format_text("%.*ssamples.jsonl", slash ? (int)(slash + 1 - path) : 0, path), step);
    metrics.steps.file = file_open_for_writing(path);  // at once, for those who follow it
    if (step > 0) append(&metrics.steps, format_text("{\"resumed_from\": %d}\n", step));
    return metrics;
}

// Keys to append to a step's. To be freed.
static char *load_as_json(const LoadReport *load) {
    if (load->busiest == 0) return format_text("%s", "");
    const bool balances = load->balance_loss != 0;
    return format_text(", \"expert_load_max\": %.6g, \"expert_load_top_tenth\": %.6g, \"experts_idle\": %.6g%s%s",
                       load->busiest, load->top_tenth, load->idle, balances ? ", \"balance_loss\": " : "",
                       balances ? json_number(load->balance_loss).text : "");
}

char *pairs_as_json(const PairSums *s, const char *prefix) {
    if (s->pairs == 0) return format_text("%s", "");
    return format_text(
        ", \"%spairs\": %.0f, \"%sreward_accuracy\": %s, \"%sreward_margin\": %s, \"%schosen_logp\": %s, "
        "\"%srejected_logp\": %s",
        prefix, s->pairs, prefix, json_number(s->wins / s->pairs).text, prefix,
        json_number(s->reward_margin / s->pairs).text, prefix, json_number(s->chosen_log_p / s->pairs).text, prefix,
        json_number(s->rejected_log_p / s->pairs).text);
}

// The same for the terminal.
static char *pairs_as_text(const PairSums *s) {
    if (s->pairs == 0) return format_text("%s", "");
    return format_text(" | reward accuracy %.1f%% | margin %.3f", 100 * s->wins / s->pairs,
                       s->reward_margin / s->pairs);
}

void metrics_step(Metrics *metrics, const StepReport *r) {
    char *gpus = health_check(r->step);
    if (this_rank() != 0) return;
    double rate = (double)r->tokens / r->seconds;
    char *load = load_as_json(&r->load), *pairs = pairs_as_json(&r->pairs, "");
    append(&metrics->steps,
           format_text("{\"step\": %d, \"loss\": %s, \"grad_norm\": %s, \"lr\": %s, \"tokens\": %lld, "
                       "\"supervised_tokens\": %lld, \"tokens_per_second\": %.1f, \"epoch\": %d%s%s%s%s%s}\n",
                       r->step, json_number(r->loss).text, json_number(r->gradient_norm).text, json_number(r->lr).text,
                       (long long)r->tokens, (long long)r->supervised_tokens, rate, r->epoch, pairs, load,
                       r->skipped ? ", \"skipped\": true" : "", gpus ? ", \"gpus\": " : "", gpus ? gpus : ""));
    free(gpus), free(load), free(pairs);

    // The first step warms everything up, so the second replaces it.
    int weight = MAX(1, MIN(metrics->steps_timed, 20));
    metrics->steps_timed++;
    metrics->usual_seconds += (r->seconds - metrics->usual_seconds) / weight;
    Text mfu = {"n/a"};
    if (metrics->peak_flops > 0) {
        snprintf(mfu.text, sizeof mfu.text, "%.1f%%", 100 * r->flops / r->seconds / metrics->peak_flops);
    }
    char *rewards = pairs_as_text(&r->pairs);
    say("step %*d/%d | loss %.4f%s | grad norm %.3f | lr %.2e | %s tokens/s | MFU %s | %s left",
        snprintf(NULL, 0, "%d", r->n_steps), r->step, r->n_steps, r->loss, rewards, r->gradient_norm, r->lr,
        with_commas((unsigned long long)rate).text, mfu.text,
        as_duration(metrics->usual_seconds * (r->n_steps - r->step)).text);
    free(rewards);
}

void metrics_validation(Metrics *metrics, int step, double loss, double accuracy, const PairSums *pairs) {
    if (this_rank() != 0) return;
    char *keys = pairs_as_json(pairs, "val_"), *rewards = pairs_as_text(pairs);
    append(&metrics->steps, format_text("{\"step\": %d, \"val_loss\": %s, \"val_accuracy\": %s%s}\n", step,
                                        json_number(loss).text, json_number(accuracy).text, keys));
    say("validation loss %.4f after step %d | token accuracy %.2f%%%s", loss, step, 100 * accuracy, rewards);
    free(keys), free(rewards);
}

void metrics_sample(Metrics *metrics, const SampleReport *r) {
    if (this_rank() != 0) return;
    char *line = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&line, &bytes);
    if (!out) fail_run("out of host memory");
    fprintf(out, "{\"step\": %d, \"sample\": %d, \"prompt\": ", r->step, r->number);
    json_write_string(out, r->prompt);
    fputs(", \"answer\": ", out);
    json_write_string(out, r->answer);
    fprintf(out, ", \"finished\": %s, \"answer_ids\": [", r->finished ? "true" : "false");
    for (int i = 0; i < r->answer_length; i++) fprintf(out, "%s%d", i ? ", " : "", r->answer_ids[i]);
    fputs("]}\n", out);
    if (fclose(out) != 0) fail_run("out of host memory");
    append(&metrics->samples, line);
}

void metrics_finish(Metrics *metrics, int steps) {
    if (this_rank() != 0) return;
    if (metrics->samples.file.path) file_sync(&metrics->samples.file);
    char *seconds = wall_time_as_json();
    append(&metrics->steps, format_text(FINISH_START ", \"steps\": %d, %s}\n", steps, seconds));
    file_sync(&metrics->steps.file);
    free(seconds);
}

bool metrics_end_in_finish(const char *path) {
    if (!path_exists(path)) return false;
    File file = file_open(path);
    char tail[LONGEST_FINISH_BYTES + 1] = "";
    size_t bytes = MIN(file.bytes, LONGEST_FINISH_BYTES);
    file_read(&file, tail, bytes, file.bytes - bytes);
    file_close(&file);
    const char *line = strstr(tail, FINISH_START);
    return line && strchr(line, '\n') == tail + bytes - 1;
}
