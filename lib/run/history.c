#include "lib/run/history.h"

#include <limits.h>
#include <math.h>

#include "lib/ranks/ranks.h"

static const Score no_score = {NAN, NAN, -1};

static Score read_score(const Json *saved, const char *key) {
    const Json *score = json_find(saved, key);
    if (!score) return no_score;
    return (Score){json_double_or(score, "loss", NAN), json_double_or(score, "accuracy", NAN),
                   (int)json_int(json_get(score, "step"), 0, INT_MAX)};
}

static void write_score(FILE *out, const char *key, Score score) {
    if (score.step < 0) return;
    fprintf(out, "\"%s\": {\"step\": %d, \"loss\": ", key, score.step);
    json_write_double(out, score.loss);
    fputs(", \"accuracy\": ", out);
    json_write_double(out, score.accuracy);
    fputs("}, ", out);
}

static DataCounts read_counts(const Json *saved, const char *key) {
    const Json *counts = json_find(saved, key);
    return (DataCounts){json_int_or(counts, "examples", 0, INT64_MAX, 0),
                        json_int_or(counts, "tokens", 0, INT64_MAX, 0),
                        (uint32_t)json_int_or(counts, "fingerprint", 0, UINT32_MAX, 0)};
}

static void write_counts(FILE *out, const char *key, DataCounts counts) {
    fprintf(out, "\"%s\": {\"examples\": %lld, \"tokens\": %lld, \"fingerprint\": %u}, ", key,
            (long long)counts.examples, (long long)counts.tokens, counts.fingerprint);
}

History history_from_json(const Json *saved) {
    return (History){
        .train = read_counts(saved, "train"),
        .validation = read_counts(saved, "validation"),
        .first_step = read_score(saved, "first_step"),
        .last_step = read_score(saved, "last_step"),
        .first = read_score(saved, "first"),
        .best = read_score(saved, "best"),
        .last = read_score(saved, "last"),
        .evaluations_without_gain = (int)json_int_or(saved, "evaluations_without_gain", 0, INT_MAX - 1, 0),
        .began_from_adapter = json_bool_or(saved, "began_from_adapter", false),
        .reference_fingerprint = (uint32_t)json_int_or(saved, "reference_fingerprint", 0, UINT32_MAX, 0),
    };
}

char *history_as_json(const History *history) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (!out) fail_run("out of host memory");
    fputc('{', out);
    write_counts(out, "train", history->train);
    write_counts(out, "validation", history->validation);
    write_score(out, "first_step", history->first_step);
    write_score(out, "last_step", history->last_step);
    write_score(out, "first", history->first);
    write_score(out, "best", history->best);
    write_score(out, "last", history->last);
    if (history->reference_fingerprint) fprintf(out, "\"reference_fingerprint\": %u, ", history->reference_fingerprint);
    fprintf(out, "\"evaluations_without_gain\": %d, \"began_from_adapter\": %s}", history->evaluations_without_gain,
            history->began_from_adapter ? "true" : "false");
    if (fclose(out) != 0) fail_run("out of host memory");
    return text;
}

void history_forget_best(History *history) {
    history->best = no_score;
    history->evaluations_without_gain = 0;
}

static DataCounts counts_of(const Dataset *data) {
    return (DataCounts){data->n_examples, (int64_t)data->n_tokens, data->fingerprint};
}

void history_set_data(History *history, const Dataset *train, const Dataset *validation) {
    if (history->last.step >= 0 && history->validation.fingerprint != validation->fingerprint) {
        warn("the validation data has changed, so the search for the lowest validation loss starts anew.");
        history->first = history->last = no_score;
        history_forget_best(history);
    }
    history->train = counts_of(train);
    history->validation = counts_of(validation);
}

void history_add_step(History *history, int step, double loss) {
    history->last_step = (Score){loss, NAN, step};
    if (history->first_step.step < 0) history->first_step = history->last_step;
}

void history_add_evaluation(History *history, Score score) {
    if (score.step == history->last.step && history->best.step >= 0) return;
    history->last = score;
    if (history->first.step < 0) history->first = score;
    bool is_gain = isfinite(score.loss) && !(score.loss >= history->best.loss);
    if (is_gain) history->best = score;
    history->evaluations_without_gain = is_gain ? 0 : history->evaluations_without_gain + 1;
}
