#include "lib/hf/serving.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/crc32.h"
#include "lib/base/error.h"
#include "lib/base/files.h"
#include "lib/ranks/ranks.h"

#define TEMPLATE_FILE "chat_template.jinja"
#define OTHER_TEMPLATES "additional_chat_templates"  // transformers prefers its tool_use.jinja when there are tools
#define GENERATION_FILE "generation_config.json"
#define MAX_END_TOKENS 64

// Replaces `*text`, which may be NULL, with itself and `more`. Takes `more`.
static void append(char **text, const char *separator, char *more) {
    char *longer = *text ? format_text("%s%s%s", *text, separator, more) : format_text("%s", more);
    free(*text), free(more);
    *text = longer;
}

static bool have_same_rendering(const TokenShard *a, const TokenShard *b) {
    return a->header->rendering_bytes == b->header->rendering_bytes &&
           memcmp(a->rendering, b->rendering, a->header->rendering_bytes) == 0;
}

char *serving_renderings(const Dataset *train) {
    char *items = NULL;
    for (int i = 0; i < train->n_shards; i++) {
        const TokenShard *shard = &train->shards[i];
        bool is_new = shard->header->rendering_bytes > 0;
        for (int earlier = 0; is_new && earlier < i; earlier++) {
            is_new = !have_same_rendering(shard, &train->shards[earlier]);
        }
        if (!is_new) continue;
        Json *rendering = json_parse(shard->rendering, shard->header->rendering_bytes, shard->path);
        append(&items, ", ", json_text(json_object(rendering)));
        json_free(rendering);
    }
    char *array = format_text("[%s]", items ? items : "");
    free(items);
    return array;
}

// ---------------------------------------------------------------------------------------------------------------------
// How the model was trained

typedef struct {
    char *template_text;  // with the defaults set; NULL if the source's is right, or if no one template is
    char *template_reason;
    const Json *end_tokens[MAX_END_TOKENS];  // each has an `id` and a `text`
    int n_end_tokens;
} Trained;

static int id_of(const Json *token) { return (int)json_int(json_get(token, "id"), 0, INT_MAX); }

static void gather_end_tokens(Trained *trained, const Json *rendering) {
    const Json *tokens = json_find(rendering, "end_tokens");
    for (int i = 0; tokens && i < json_array(tokens)->count; i++) {
        int known = 0, id = id_of(&tokens->items[i]);
        while (known < trained->n_end_tokens && id_of(trained->end_tokens[known]) != id) known++;
        if (known == MAX_END_TOKENS) json_fail(tokens, "expected at most %d.", MAX_END_TOKENS);
        if (known == trained->n_end_tokens) trained->end_tokens[trained->n_end_tokens++] = &tokens->items[i];
    }
}

static bool is_shared_default(const Json *setting, const Json *renderings) {
    bool shared = true;
    for (int i = 0; i < renderings->count; i++) {
        const Json *other = json_find(json_find(&renderings->items[i], "defaults"), setting->key);
        shared &= !json_find(&renderings->items[i], "template") ||
                  (other && other->type == setting->type && strcmp(other->text, setting->text) == 0);
    }
    return shared;
}

// A default is a line in front of the template, which sets a variable unless the caller has.
static void choose_template(Trained *trained, const Json *renderings, const char *model_folder) {
    const char *text = NULL;
    const Json *defaults = NULL;
    for (int i = 0; i < renderings->count; i++) {
        const char *own = json_string_or(&renderings->items[i], "template", NULL);
        if (own && text && strcmp(own, text) != 0) {
            warn("the training shards were made with different chat templates, so the export keeps the model's.");
            return;
        }
        if (own) text = own, defaults = json_find(&renderings->items[i], "defaults");
    }
    if (!text) return;
    char *lines = NULL;
    if (crc32_update(0, text, strlen(text)) != chat_template_hash(model_folder)) {
        trained->template_reason = format_text("the chat template that the data was rendered with");
    }
    for (int i = 0; defaults && i < json_object(defaults)->count; i++) {
        const Json *setting = &defaults->items[i];
        if (setting->type >= JSON_ARRAY) json_fail(setting, "expected a string, a number, true or false.");
        if (!is_shared_default(setting, renderings)) continue;
        char *value = json_text(setting);  // Jinja reads it alike
        append(&lines, "",
               format_text("{%%- if %s is not defined %%}{%%- set %s = %s %%}{%%- endif %%}\n", setting->key,
                           setting->key, value));
        append(&trained->template_reason, "; ", format_text("%s is %s by default", setting->key, value));
        if (strcmp(setting->key, "enable_thinking") == 0 && strcmp(value, "false") == 0) {
            append(&trained->template_reason, " ", format_text("(llama-server overrides it without --reasoning off)"));
        }
        free(value);
    }
    if (strncmp(text, "\xef\xbb\xbf", 3) == 0) text += 3;  // a byte order mark would be written into each prompt
    if (trained->template_reason) trained->template_text = format_text("%s%s", lines ? lines : "", text);
    free(lines);
}

// ---------------------------------------------------------------------------------------------------------------------
// The files

// A JSON file of the model's folder, with room for members that it lacks.
typedef struct {
    const char *name;
    Json *root;  // NULL if there is no such file
    Json object, *members;
    char *reason;  // NULL while it is unchanged
} Settings;

#define MAX_NEW_MEMBERS 4

static Settings settings_open(const char *folder, const char *name) {
    char *path = format_text("%s/%s", folder, name);
    Settings settings = {name, path_exists(path) ? json_read_file(path) : NULL, .object = {.type = JSON_OBJECT}};
    if (settings.root) settings.object = *json_object(settings.root);
    settings.members = allocate(settings.object.count + MAX_NEW_MEMBERS, sizeof(Json));
    for (int i = 0; i < settings.object.count; i++) settings.members[i] = settings.object.items[i];
    settings.object.items = settings.members;
    free(path);
    return settings;
}

// What `value` points to must live until settings_close().
static void settings_set(Settings *settings, const char *key, Json value) {
    int place = 0;
    while (place < settings->object.count && strcmp(settings->members[place].key, key) != 0) place++;
    value.key = key, value.key_bytes = (int)strlen(key);
    settings->members[place] = value;
    settings->object.count = MAX(settings->object.count, place + 1);
}

// Takes `contents` and `reason`.
static void add_change(Serving *serving, const char *file, char *contents, char *reason) {
    serving->changes[serving->n_changes++] = (ServingChange){file, contents, reason};
}

// Returns the file's new contents, or NULL if it is unchanged.
static const char *settings_close(Settings *settings, Serving *serving) {
    char *contents = settings->reason ? json_text(&settings->object) : NULL;
    if (contents) {
        append(&contents, "", format_text("\n"));
        add_change(serving, settings->name, contents, settings->reason);
    }
    free(settings->members);
    if (settings->root) json_free(settings->root);
    return contents;
}

static Json string_value(const char *text) { return (Json){JSON_STRING, .count = (int)strlen(text), .text = text}; }

static const Json *config_value(const Json *config, const char *key) {
    const Json *value = json_find(config, key);
    return value ? value : json_find(json_find(config, "text_config"), key);
}

static bool holds_id(const Json *ids, int id) {
    if (!ids || ids->type != JSON_ARRAY) return ids && json_int(ids, -1, INT_MAX) == id;
    bool found = false;
    for (int i = 0; i < ids->count; i++) found |= holds_id(&ids->items[i], id);
    return found;
}

// transformers takes its stop tokens from generation_config.json, and from config.json only where there is no such
// file. Returns whether the commonest end token was not among them.
static bool plan_stop_tokens(Serving *serving, const Trained *trained, const char *model_folder) {
    if (trained->n_end_tokens == 0) return false;
    Settings config = settings_open(model_folder, "config.json");
    Settings generation = settings_open(model_folder, GENERATION_FILE);
    const char *inherited[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    for (int i = 0; !generation.root && i < COUNT_OF(inherited); i++) {
        const Json *value = config_value(config.root, inherited[i]);
        if (value) settings_set(&generation, inherited[i], *value);
    }
    const Json *old = json_find(&generation.object, "eos_token_id");
    bool is_list = old && old->type == JSON_ARRAY, first_is_new = !holds_id(old, id_of(trained->end_tokens[0]));
    int n_old = is_list ? old->count : old != NULL, count = 0;
    Json *ids = allocate(n_old + trained->n_end_tokens, sizeof *ids);
    for (int i = 0; i < trained->n_end_tokens; i++) {
        const Json *token = trained->end_tokens[i];
        if (holds_id(old, id_of(token))) continue;
        ids[count++] = *json_get(token, "id");
        append(&generation.reason, "; ", format_text("it stops at %s", json_string(json_get(token, "text"))));
    }
    for (int i = 0; i < n_old; i++) ids[count++] = is_list ? old->items[i] : *old;
    settings_set(&generation, "eos_token_id", (Json){JSON_ARRAY, .count = count, .items = ids});
    // While this is true, transformers may make the file's values again from config.json.
    if (json_find(generation.root, "_from_model_config")) {
        settings_set(&generation, "_from_model_config", (Json){JSON_BOOL, .text = "false"});
    }
    serving->generation_config = settings_close(&generation, serving);
    settings_close(&config, serving);
    free(ids);
    return first_is_new;
}

// Converters, such as llama.cpp's, take their one stop token from the tokenizer's eos_token.
static void set_eos_token(Settings *settings, const char *text) {
    const Json *old = json_find(settings->root, "eos_token");
    if (old && old->type == JSON_OBJECT) old = json_find(old, "content");
    if (!settings->root || (old && strcmp(json_string(old), text) == 0)) return;
    settings_set(settings, "eos_token", string_value(text));
    append(&settings->reason, "; ", format_text("eos_token is %s", text));
}

static bool source_has(const char *model_folder, const char *name) {
    char *path = format_text("%s/%s", model_folder, name);
    bool exists = path_exists(path);
    free(path);
    return exists;
}

// The template goes wherever the source has one, since loaders differ in which copy they prefer.
static void plan_tokenizer_files(Serving *serving, const Trained *trained, const char *eos_token,
                                 const char *model_folder) {
    const struct {
        const char *name;
        bool names_tokens;
    } files[] = {{"tokenizer_config.json", true},
                 {"special_tokens_map.json", true},
                 {"chat_template.json", false},
                 {"processor_config.json", false}};
    const char *text = trained->template_text;
    bool tokenizer_has_it = false;
    for (int i = 0; (text || eos_token) && i < COUNT_OF(files); i++) {
        Settings settings = settings_open(model_folder, files[i].name);
        if (text && json_find(settings.root, "chat_template")) {
            settings_set(&settings, "chat_template", string_value(text));
            append(&settings.reason, "; ", format_text("%s", trained->template_reason));
            tokenizer_has_it |= i == 0;
        }
        if (eos_token && files[i].names_tokens) set_eos_token(&settings, eos_token);
        settings_close(&settings, serving);
    }
    if (text && (!tokenizer_has_it || source_has(model_folder, TEMPLATE_FILE))) {
        add_change(serving, TEMPLATE_FILE, format_text("%s", text), format_text("%s", trained->template_reason));
    }
    if (text && source_has(model_folder, OTHER_TEMPLATES)) {
        add_change(serving, OTHER_TEMPLATES, NULL, format_text("the data was not rendered with these"));
    }
}

static bool a_template_writes_eos_token(const Json *renderings) {
    bool writes = false;
    for (int i = 0; i < renderings->count; i++) {
        writes |= strstr(json_string_or(&renderings->items[i], "template", ""), "eos_token") != NULL;
    }
    return writes;
}

Serving serving_plan(const Json *renderings, const char *model_folder) {
    Serving serving = {0};
    if (!renderings) return serving;
    Trained trained = {0};
    for (int i = 0; i < json_array(renderings)->count; i++) gather_end_tokens(&trained, &renderings->items[i]);
    choose_template(&trained, renderings, model_folder);
    bool has_new_end = plan_stop_tokens(&serving, &trained, model_folder) && !a_template_writes_eos_token(renderings);
    const char *eos_token = has_new_end ? json_string(json_get(trained.end_tokens[0], "text")) : NULL;
    plan_tokenizer_files(&serving, &trained, eos_token, model_folder);
    serving.template_text = trained.template_text;
    free(trained.template_reason);
    return serving;
}

void serving_free(Serving *serving) {
    for (int i = 0; i < serving->n_changes; i++) free(serving->changes[i].contents), free(serving->changes[i].reason);
    free(serving->template_text);
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

static void replace_file(const char *folder, const char *name, const char *contents) {
    char *path = format_text("%s/%s", folder, name);
    remove_tree(path);
    if (contents) write_whole_file(path, contents, strlen(contents));
    free(path);
}

void serving_change_model(const Serving *serving, const char *folder) {
    for (const ServingChange *change = serving->changes; change < serving->changes + serving->n_changes; change++) {
        replace_file(folder, change->file, change->contents);
        say("%s %s: %s", change->contents ? "writing" : "leaving out", change->file, change->reason);
    }
    if (serving->n_changes > 0) say("so the export is served as it was trained; --keep-source-files changes no file");
}

void serving_add_to_adapter(const Serving *serving, const char *folder) {
    const char *files[][2] = {{TEMPLATE_FILE, serving->template_text}, {GENERATION_FILE, serving->generation_config}};
    for (int i = 0; i < COUNT_OF(files); i++) {
        if (!files[i][1]) continue;
        replace_file(folder, files[i][0], files[i][1]);
        say("writing the adapter's %s: serve it with this one, and not with the base model's", files[i][0]);
    }
}
