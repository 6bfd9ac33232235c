#include "lib/hf/rope.h"

#include <math.h>
#include <string.h>

#include "lib/base/error.h"

// ---------------------------------------------------------------------------------------------------------------------
// Reading

static RopeKind read_kind(const Json *settings) {
    const char *names[] = {
        [ROPE_DEFAULT] = "default", [ROPE_LINEAR] = "linear", [ROPE_LLAMA3] = "llama3", [ROPE_YARN] = "yarn"};
    const char *name = json_string_or(settings, "rope_type", json_string_or(settings, "type", "default"));
    for (int kind = 0; kind < COUNT_OF(names); kind++) {
        if (strcmp(name, names[kind]) == 0) return kind;
    }
    json_fail(settings, "train_qwen does not support %s RoPE scaling, only linear, llama3 and yarn.", name);
}

static double read_required(const Json *object, const char *key) {
    json_get(object, key);
    return json_positive_or(object, key, 1);
}

// transformers prefers the top level's, and falls back on the length that the model takes now.
static double read_original_positions(const Json *settings, const Json *text) {
    const char *key = "original_max_position_embeddings";
    if (json_find(text, key)) return read_required(text, key);
    return json_find(settings, key) ? read_required(settings, key) : read_required(text, "max_position_embeddings");
}

static void read_yarn(Rope *rope, const Json *settings) {
    if (json_find(settings, "mscale") && json_find(settings, "mscale_all_dim")) {
        json_fail(settings, "train_qwen does not support YaRN's mscale. Give attention_factor in its place.");
    }
    if (rope->theta <= 1) json_fail(settings, "YaRN needs a rope_theta above 1, found %g.", rope->theta);
    rope->slow_turns = json_positive_or(settings, "beta_slow", 1);
    rope->fast_turns = json_positive_or(settings, "beta_fast", 32);
    rope->truncates = json_bool_or(settings, "truncate", true);
    rope->amplitude = json_positive_or(settings, "attention_factor", 1 + 0.1 * log(rope->factor));
}

// What `settings` does not name stays as in `rope`.
static Rope with_settings(Rope rope, const Json *settings, const Json *text) {
    if (!settings) return rope;
    for (int i = 0; i < json_object(settings)->count; i++) {
        if (settings->items[i].type != JSON_OBJECT) continue;
        json_fail(&settings->items[i], "train_qwen has one RoPE for all layers. Move these keys up into %s.",
                  settings->key);
    }
    rope.kind = read_kind(settings);
    rope.theta = json_positive_or(settings, "rope_theta", rope.theta);
    rope.share = json_positive_or(settings, "partial_rotary_factor", rope.share);
    if (rope.kind == ROPE_DEFAULT && json_double_or(settings, "factor", 1) != 1) {
        rope.warning = "RoPE's factor does nothing. To scale it, set its rope_type to linear, llama3 or yarn.";
    }
    if (rope.kind != ROPE_DEFAULT) rope.factor = read_required(settings, "factor");
    if (rope.factor < 1) json_fail(json_get(settings, "factor"), "expected 1 or more, found %g.", rope.factor);
    if (rope.kind == ROPE_DEFAULT || rope.kind == ROPE_LINEAR) return rope;

    rope.original_positions = read_original_positions(settings, text);
    if (rope.kind == ROPE_YARN) {
        read_yarn(&rope, settings);
    } else {
        rope.slow_turns = read_required(settings, "low_freq_factor");
        rope.fast_turns = read_required(settings, "high_freq_factor");
    }
    if (rope.slow_turns > rope.fast_turns) {
        json_fail(settings, "expected its low or slow bound under its high or fast one, found %g and %g.",
                  rope.slow_turns, rope.fast_turns);
    }
    return rope;
}

static const char *warning_of_scaling_outside(const Json *root) {
    const char *keys[] = {"rope_parameters", "rope_scaling"};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        const Json *settings = json_find(root, keys[i]);
        if (json_double_or(settings, "factor", 1) == 1) continue;
        return "RoPE's scaling does nothing outside text_config. Move its keys to the rope_parameters there.";
    }
    return NULL;
}

// transformers 5 keeps all in rope_parameters. Before that, theta stood at the top, and scaling in rope_scaling.
Rope rope_read(const Json *root, const Json *text, double default_share) {
    const Rope top = {ROPE_DEFAULT,
                      json_positive_or(text, "rope_theta", 10000),
                      json_positive_or(text, "partial_rotary_factor", default_share),
                      .factor = 1,
                      .amplitude = 1,
                      .warning = root != text ? warning_of_scaling_outside(root) : NULL};
    const Json *newer = json_find(text, "rope_parameters"), *older = json_find(text, "rope_scaling");
    const Rope of_newer = with_settings(top, newer, text);
    if (!older || json_object(older)->count == 0) return of_newer;

    // Given both, transformers drops rope_parameters whole, its theta too. Nobody means that.
    const Rope of_older = with_settings(top, older, text);
    if (newer &&
        (of_newer.theta != of_older.theta || of_newer.share != of_older.share ||
         (of_newer.kind != ROPE_DEFAULT && (of_newer.kind != of_older.kind || of_newer.factor != of_older.factor)))) {
        json_fail(older, "transformers would use this alone, and lose what rope_parameters says. Move its keys there.");
    }
    return of_older;
}

// ---------------------------------------------------------------------------------------------------------------------
// The angles

// The pair, as a real number, that turns this often in the original length.
static double pair_with_turns(const Rope *rope, int size, double turns) {
    return size * log(rope->original_positions / (2 * M_PI * turns)) / (2 * log(rope->theta));
}

// 0 for a pair that keeps its frequency, and 1 for one whose frequency is divided by the factor. Llama 3's ramp is
// straight in the frequency, and YaRN's in the pair's index.
static double stretch_of(const Rope *rope, int size, int pair, double frequency) {
    double stretch = rope->kind == ROPE_LINEAR;
    if (rope->kind == ROPE_LLAMA3) {
        const double turns = rope->original_positions * frequency / (2 * M_PI);
        stretch = (rope->fast_turns - turns) / (rope->fast_turns - rope->slow_turns);
    } else if (rope->kind == ROPE_YARN) {
        double low = pair_with_turns(rope, size, rope->fast_turns),
               high = pair_with_turns(rope, size, rope->slow_turns);
        low = fmax(rope->truncates ? floor(low) : low, 0), high = fmin(rope->truncates ? ceil(high) : high, size - 1);
        stretch = (pair - low) / (high == low ? 0.001 : high - low);
    }
    return fmin(fmax(stretch, 0), 1);
}

// The angles are rounded to fp32 at the points where transformers rounds them: the model will be served with those.
float *rope_table(const Rope *rope, int rotary_size, int positions) {
    const int half = rotary_size / 2;
    float *table = allocate((size_t)positions * rotary_size, sizeof *table);
    for (int i = 0; i < half; i++) {
        const float unscaled = 1 / powf((float)rope->theta, (float)i / (float)half);
        const double stretch = stretch_of(rope, rotary_size, i, unscaled);
        const float frequency = (float)(unscaled * (1 - stretch + stretch / rope->factor));
        for (int position = 0; position < positions; position++) {
            const float angle = (float)position * frequency;
            table[(size_t)position * rotary_size + i] = cosf(angle) * (float)rope->amplitude;
            table[(size_t)position * rotary_size + half + i] = sinf(angle) * (float)rope->amplitude;
        }
    }
    return table;
}
