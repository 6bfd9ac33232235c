#include "lib/run/model_card.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "lib/base/error.h"
#include "lib/base/files.h"
#include "lib/base/version.h"
#include "lib/hf/hub_name.h"

// Those that decide the result.
static const char *const shown_flags[] = {"tokens",
                                          "batch",
                                          "batching",
                                          "epochs",
                                          "steps",
                                          "seed",
                                          "lr",
                                          "schedule",
                                          "warmup",
                                          "beta1",
                                          "beta2",
                                          "eps",
                                          "weight-decay",
                                          "clip",
                                          "balance-loss",
                                          "fp8",
                                          "int8",
                                          "freeze",
                                          "lora-rank",
                                          "lora-alpha",
                                          "lora-modules",
                                          "keep-best",
                                          "patience",
                                          "objective",
                                          "preference-beta",
                                          "preference-margin",
                                          "sft-weight"};

// Between backticks, where Markdown and HTML mean nothing. What could end that is left out.
static void write_as_code(FILE *out, const char *text) {
    fputc('`', out);
    for (const char *c = text; *c; c++) fputc(*c == '`' || iscntrl((unsigned char)*c) ? '?' : *c, out);
    fputc('`', out);
}

static void write_heading(FILE *out, const ModelCard *card, bool is_adapter) {
    const Options *options = card->options;
    char *hub_name = hub_name_of(options->model), *folder = realpath(options->model, NULL);
    char *objective = flag_value_text(options->flags, options->n_flags, "objective");
    fprintf(out, "---\nlibrary_name: %s\ntags:\n- train_qwen\n- %s\n", is_adapter ? "peft" : "transformers", objective);
    if (hub_name) {
        fprintf(out, "base_model: %s\nbase_model_relation: %s\n", hub_name, is_adapter ? "adapter" : "finetune");
    }
    fprintf(out, "---\n\n# %s ", is_adapter ? "A LoRA adapter for" : "A fine-tune of");
    write_as_code(out, hub_name ? hub_name : folder ? strrchr(folder, '/') + 1 : "?");
    fprintf(out, "\n\nTrained with %s. These are the weights after step %d", version_text(), card->step);
    if (options->keep_best && card->step == card->history->best.step) fputs(", of the lowest validation loss", out);
    fprintf(out, "%s.\n", options->lora.rank && !is_adapter ? ", with the LoRA adapter merged in" : "");
    if (card->history->began_from_adapter) fputs("Training went on from an earlier adapter.\n", out);
    free(hub_name), free(folder), free(objective);
}

static void write_counts(FILE *out, const char *name, DataCounts counts) {
    if (counts.examples == 0) return;
    fprintf(out, "| %s | %s | %s |\n", name, with_commas(counts.examples).text, with_commas(counts.tokens).text);
}

static void write_score(FILE *out, const char *name, Score score) {
    if (score.step < 0) return;
    fprintf(out, "| %s | %d | %.4f |", name, score.step, score.loss);
    if (isfinite(score.accuracy)) fprintf(out, " %.2f%%", 100 * score.accuracy);
    fputs(" |\n", out);
}

static void write_history(FILE *out, const History *history, bool has_pairs) {
    if (history->train.examples == 0) return;  // a checkpoint from before they were counted
    fprintf(out, "\n## Data\n\n| split | %s | tokens |\n|---|---|---|\n", has_pairs ? "pairs" : "examples");
    write_counts(out, "training", history->train);
    write_counts(out, "validation", history->validation);
    if (history->last_step.step < 0 && history->last.step < 0) return;
    fputs("\n## Losses\n\n| | step | loss | token accuracy |\n|---|---|---|---|\n", out);
    write_score(out, "training, first", history->first_step);
    write_score(out, "training, last", history->last_step);
    write_score(out, "validation, first", history->first);
    write_score(out, "validation, lowest", history->best);
    write_score(out, "validation, last", history->last);
}

// Those that are off, or have no value, are left out.
static void write_flags(FILE *out, const Options *options) {
    fputs("\n## Flags\n\n", out);
    for (int i = 0; i < COUNT_OF(shown_flags); i++) {
        const Flag *flag = flag_find(options->flags, options->n_flags, shown_flags[i]);
        char *value = flag_value_text(flag, 1, flag->name);
        bool is_switch = flag->kind == FLAG_SWITCH;
        bool is_unset = is_switch ? !*(const bool *)flag->value : !*value || strtod(value, NULL) < flag->min;
        bool is_idle = (strcmp(flag->name, "epochs") == 0 && options->steps >= 0) ||
                       (strcmp(flag->name, "objective") == 0 && !objective_takes_pairs(&options->objective)) ||
                       (strcmp(flag->name, "balance-loss") == 0 && options->balance_loss == 0) ||
                       (strncmp(flag->name, "lora-", 5) == 0 && !options->lora.rank);
        if (!is_unset && !is_idle) {
            char *words = format_text("--%s%s%s", flag->name, is_switch ? "" : " ", is_switch ? "" : value);
            fputs("- ", out);
            write_as_code(out, words);
            fputc('\n', out);
            free(words);
        }
        free(value);
    }
}

// Returns the new name, to be freed; NULL if there was no card.
static char *set_aside(const char *folder, const char *card) {
    for (int number = 1; path_exists(card); number++) {
        char *name = number == 1 ? format_text("README_base.md") : format_text("README_base_%d.md", number);
        char *path = format_text("%s/%s", folder, name);
        bool is_free = !path_exists(path);
        if (is_free) rename_path(card, path);
        free(path);
        if (is_free) return name;
        free(name);
    }
    return NULL;
}

void model_card_write(const char *folder, const ModelCard *card, bool is_adapter) {
    char *path = format_text("%s/README.md", folder), *base_card = set_aside(folder, path), *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (!out) fail_run("out of host memory");
    write_heading(out, card, is_adapter);
    if (base_card) fprintf(out, "The base model's card, with its licence, is [%s](%s).\n", base_card, base_card);
    write_history(out, card->history, objective_takes_pairs(&card->options->objective));
    write_flags(out, card->options);
    if (fclose(out) != 0) fail_run("out of host memory");
    write_whole_file(path, text, bytes);
    free(path), free(base_card), free(text);
}
