// The model's greedy answers to a few prompts, to watch it learn.
//
// There is no cache: each new token is one ordinary forward pass over the prompts and their answers so far. All ranks
// run the same packs, since each holds a share of the weights; rank 0 picks the tokens and tells the others.
//
//     sampler_begin(&sampler);
//     while (sampler_next_pack(&sampler, &pack)) { forward; sampler_take_logits(&sampler, logits, V); }
//     sampler_report(&sampler, &metrics, step);
#pragma once

#include "kernels/backend.h"
#include "lib/ranks/progress.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"
#include "lib/report/metrics.h"
#include "tokenizer.h"

#define MAX_SAMPLES 16
#define MAX_STOP_TOKENS 16
#define SAMPLE_CANDIDATES 256   // the first examples, of which those with the shortest prompts are taken
#define PROMPT_TOKENS_SHOWN 64  // the last ones

typedef struct {
    int every;      // steps between samples; 0 is never
    int n_prompts;  // at most
    int max_new_tokens;
    int capacity;  // further prompts are taken only while they fit one pack of this size
} SamplerOptions;

typedef struct {
    int *tokens;  // the prompt, then the answer so far
    int prompt_length, length;
    int end_of_turn;  // the control token that ends the example's own answer, or -1
    bool stopped;
} Sample;

typedef struct {
    SamplerOptions options;
    Tokenizer tokenizer;
    Sample samples[MAX_SAMPLES];
    int n_samples, n_new_tokens;
    int stop_tokens[MAX_STOP_TOKENS], n_stop_tokens;
    int max_rows, max_tiles;  // of any of its packs, for the memory plan
} Sampler;

// ---------------------------------------------------------------------------------------------------------------------
// Choosing the prompts

// Where the first stretch of targets (or of others) that begins at `position` ends.
static inline int end_of_stretch(const Dataset *data, int example, int position, bool of_targets) {
    const uint32_t *stored = data->tokens[example];
    while (position < data->lengths[example] && ((stored[position] & TOKEN_IS_TARGET) != 0) == of_targets) position++;
    return position;
}

static inline bool is_control_token(const Tokenizer *tokenizer, int id) {
    if (!tokenizer_has(tokenizer, id)) return false;
    TokenText text = tokenizer->tokens[id];
    return text.length > 2 && text.bytes[0] == '<' && text.bytes[text.length - 1] == '>';
}

static inline void sampler_add_prompt(Sampler *sampler, const Dataset *data, int example, int length) {
    int *tokens = (int *)allocate(length + sampler->options.max_new_tokens, sizeof *tokens);
    for (int i = 0; i < length; i++) tokens[i] = (int)(data->tokens[example][i] & ~TOKEN_IS_TARGET);
    for (int i = 0; i < sampler->n_samples; i++) {
        const Sample *other = &sampler->samples[i];
        if (other->prompt_length == length && memcmp(other->tokens, tokens, length * sizeof *tokens) == 0) {
            free(tokens);
            return;
        }
    }
    int last = (int)(data->tokens[example][end_of_stretch(data, example, length, true) - 1] & ~TOKEN_IS_TARGET);
    Sample sample = {tokens, length, length, is_control_token(&sampler->tokenizer, last) ? last : -1, false};
    sampler->samples[sampler->n_samples++] = sample;
    sampler->max_rows += length + sampler->options.max_new_tokens;
    sampler->max_tiles += CEIL_DIV(length + sampler->options.max_new_tokens, TILE_ROWS);
}

static inline void sampler_add_eos_tokens(Sampler *sampler, const char *model_folder, const char *file) {
    char *path = format_text("%s/%s", model_folder, file);
    Json *root = path_exists(path) ? json_read_file(path) : NULL;
    const Json *eos = json_find(json_find(root, "text_config"), "eos_token_id");
    if (!eos) eos = json_find(root, "eos_token_id");
    int count = !eos ? 0 : eos->type == JSON_ARRAY ? eos->count : 1;
    for (int i = 0; i < count && sampler->n_stop_tokens < MAX_STOP_TOKENS; i++) {
        const Json *id = eos->type == JSON_ARRAY ? &eos->items[i] : eos;
        sampler->stop_tokens[sampler->n_stop_tokens++] = (int)json_int(id, -1, INT_MAX);
    }
    if (root) json_free(root);
    free(path);
}

// A prompt is an example's tokens before its first target. They come from `validation`, unless that is empty.
static inline Sampler sampler_create(const char *model_folder, const Dataset *validation, const Dataset *train,
                                     SamplerOptions options) {
    Sampler sampler;
    memset(&sampler, 0, sizeof sampler);
    sampler.options = options;
    if (options.every == 0) return sampler;
    sampler.tokenizer = tokenizer_open(model_folder);
    sampler_add_eos_tokens(&sampler, model_folder, "generation_config.json");
    if (sampler.n_stop_tokens == 0) sampler_add_eos_tokens(&sampler, model_folder, "config.json");

    const Dataset *data = validation->n_examples > 0 ? validation : train;
    int order[SAMPLE_CANDIDATES], lengths[SAMPLE_CANDIDATES], n_candidates = 0;
    for (int example = 0; example < MIN(data->n_examples, SAMPLE_CANDIDATES); example++) {
        lengths[example] = end_of_stretch(data, example, 1, false);
        if (lengths[example] < data->lengths[example]) order[n_candidates++] = example;
    }
    sort_by_key(order, n_candidates, lengths);
    for (int i = 0; i < n_candidates && sampler.n_samples < MIN(options.n_prompts, MAX_SAMPLES); i++) {
        if (i > 0 && sampler.max_rows + lengths[order[i]] + options.max_new_tokens > options.capacity) break;
        sampler_add_prompt(&sampler, data, order[i], lengths[order[i]]);
    }
    sampler.max_rows = ROUND_UP(sampler.max_rows, ROW_MULTIPLE);
    sampler.max_tiles += CEIL_DIV(ROW_MULTIPLE, TILE_ROWS);  // the padding's
    return sampler;
}

// Before the first step, after every so many, and after the last.
static inline bool sampler_is_due(const Sampler *sampler, int steps_done, int n_steps) {
    return sampler->n_samples > 0 && (steps_done % sampler->options.every == 0 || steps_done == n_steps);
}

// ---------------------------------------------------------------------------------------------------------------------
// Decoding

static inline void sampler_begin(Sampler *sampler) {
    watch_activity("sampling");
    progress_begin("sampling", sampler->options.max_new_tokens);
    sampler->n_new_tokens = 0;
    for (int i = 0; i < sampler->n_samples; i++) {
        sampler->samples[i].length = sampler->samples[i].prompt_length;
        sampler->samples[i].stopped = false;
    }
}

// Packs the unfinished samples, if there are any. The head sees only rows with a target, so each last row gets one.
static inline bool sampler_next_pack(const Sampler *sampler, Pack *pack) {
    pack_clear(pack);
    for (int i = 0; i < sampler->n_samples && sampler->n_new_tokens < sampler->options.max_new_tokens; i++) {
        const Sample *sample = &sampler->samples[i];
        if (sample->stopped) continue;
        pack_append(pack, (const uint32_t *)sample->tokens, sample->length);
        int row = pack->rows - 1, target = pack->n_supervised++;
        pack->targets[row] = pack->head_targets[target] = 0;
        pack->target_of_row[row] = target;
        pack->row_of_target[target] = row;
    }
    pack_finish(pack);
    if (pack->n_supervised == 0) progress_end();
    return pack->n_supervised > 0;
}

static inline int likeliest_token(const floatX *device_logits, int vocabulary) {
    floatX *logits = (floatX *)allocate(vocabulary, sizeof *logits);
    device_download(logits, device_logits, vocabulary * sizeof *logits);
    int best = 0;
    for (int id = 1; id < vocabulary; id++) best = to_float(logits[id]) > to_float(logits[best]) ? id : best;
    free(logits);
    return best;
}

// `device_logits` is (the pack's targets, vocabulary).
static inline void sampler_take_logits(Sampler *sampler, const floatX *device_logits, int vocabulary) {
    int next[MAX_SAMPLES] = {0};
    for (int i = 0, row = 0; i < sampler->n_samples && this_rank() == 0; i++) {
        if (sampler->samples[i].stopped) continue;
        next[i] = likeliest_token(device_logits + (size_t)row++ * vocabulary, vocabulary);
    }
    ranks_broadcast(next, sizeof next, 0, GROUP_WORLD);
    for (int i = 0; i < sampler->n_samples; i++) {
        Sample *sample = &sampler->samples[i];
        if (sample->stopped) continue;
        sample->tokens[sample->length++] = next[i];
        sample->stopped = next[i] == sample->end_of_turn;
        for (int s = 0; s < sampler->n_stop_tokens; s++) sample->stopped |= next[i] == sampler->stop_tokens[s];
    }
    sampler->n_new_tokens++;
    progress_add(1);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reporting

// Well-formed UTF-8, to be freed.
static inline char *printable_text(const Tokenizer *tokenizer, const int *ids, int count) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *stream = open_memstream(&text, &bytes);
    if (!stream) fail_run("out of host memory");
    tokenizer_print(stream, tokenizer, ids, count);
    if (fclose(stream) != 0) fail_run("out of host memory");
    return text;
}

// Behind a margin, so that no line of it passes for one of the trainer's.
static inline void print_quoted(const char *label, const char *before, const char *text, const char *after) {
    printf("  %s | %s", label, before);
    for (; *text; text++) {
        if (*text != '\n') putchar(*text);
        if (*text == '\n' && text[1]) printf("\n  %*s | ", (int)strlen(label), "");
    }
    printf("%s\n", after);
}

static inline void sampler_report(const Sampler *sampler, Metrics *metrics, int step) {
    for (int i = 0; i < sampler->n_samples && this_rank() == 0; i++) {
        const Sample *sample = &sampler->samples[i];
        const int *answer_ids = sample->tokens + sample->prompt_length;
        int answer_length = sample->length - sample->prompt_length;
        int shown = MIN(sample->prompt_length, PROMPT_TOKENS_SHOWN);
        char *prompt = printable_text(&sampler->tokenizer, sample->tokens, sample->prompt_length);
        char *prompt_end = printable_text(&sampler->tokenizer, answer_ids - shown, shown);
        char *answer = printable_text(&sampler->tokenizer, answer_ids, answer_length - sample->stopped);
        say("sample %d after step %d", i + 1, step);
        print_quoted("prompt", shown < sample->prompt_length ? "[...] " : "", prompt_end, "");
        print_quoted("answer", "", answer, sample->stopped ? "" : " [...]");
        SampleReport report = {step, i + 1, prompt, answer, answer_ids, answer_length, sample->stopped};
        metrics_sample(metrics, &report);
        free(prompt), free(prompt_end), free(answer);
    }
}
