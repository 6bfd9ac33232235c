#include "lib/run/config_file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/error.h"
#include "lib/base/files.h"
#include "lib/base/json.h"
#include "lib/ranks/ranks.h"

#define MAX_CONFIG_BYTES (1 << 20)
#define MAX_LIST_ITEMS 4096
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

typedef struct {
    const char *path;
    Json *root;
} Reading;

static void read_object(void *context) {
    Reading *reading = context;
    size_t bytes = 0;
    char *text = read_whole_file(reading->path, MAX_CONFIG_BYTES, &bytes);
    size_t mark = strncmp(text, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
    reading->root = json_parse(text + mark, bytes - mark, reading->path);
    free(text);
    json_object(reading->root);
}

// "--lora-rank" and "LORA_RANK" are "lora-rank". To be freed.
static char *flag_name(const Json *member) {
    char *name = format_text("%s", member->key + strspn(member->key, "-"));
    for (char *c = name; *c; c++) *c = *c == '_' ? '-' : (char)tolower((unsigned char)*c);
    if (!*name || strchr(name, '=') || strlen(member->key) != (size_t)member->key_bytes) {
        json_fail(member, "expected the name of a flag. --help lists them.");
    }
    return name;
}

// As one would type it: a list is its items with commas between. To be freed.
static char *value_text(const Json *member) {
    if (member->type == JSON_OBJECT) json_fail(member, "expected a flag's value, found an object. Flags do not nest.");
    if (member->type == JSON_STRING) return format_text("%s", json_string(member));
    if (member->type != JSON_ARRAY) return format_text("%s", member->text);
    if (member->count > MAX_LIST_ITEMS) json_fail(member, "expected at most %d items.", MAX_LIST_ITEMS);
    char *list = format_text("%s", "");
    for (int i = 0; i < member->count; i++) {
        char *longer = format_text("%s%s%s", list, i ? "," : "", json_string(&member->items[i]));
        free(list);
        list = longer;
    }
    return list;
}

typedef struct {
    Flag *flag;
    const char *value;
} Setting;

static void set_flag(void *context) {
    Setting *setting = context;
    flag_set(setting->flag, setting->value);
}

// A run.json has every flag, and says "not given" with a default that could not be typed: "steps": -1.
static void take_member(Flag *flag, const Json *member, bool is_of_run) {
    if (member->type == JSON_NULL) return;
    char *value = value_text(member), *unchanged = flag_value_text(flag, 1, flag->name);
    if (flag_is_text(flag) && member->type != JSON_ARRAY) json_string(member);  // refuses true, and numbers
    bool says_nothing = is_of_run && strcmp(value, unchanged) == 0 &&
                        (flag->kind == FLAG_SWITCH || (member->type == JSON_NUMBER && json_double(member) < flag->min));
    Setting setting = {flag, value};
    Failure failure;
    if (!says_nothing && !try_call(set_flag, &setting, &failure)) {
        fail_input("%s, line %d: %s", member->file, member->line, failure.message);
    }
    free(value), free(unchanged);
}

// What a run did about its --out was for that one start: taken over, "overwrite" would delete the run. And --eval-only
// takes a run's model and data, but has no use for its folder or for how it trained. A real run's "link-sms" of
// 0 means "not given", but to --bench it would mean no SMs.
static bool is_left_behind(const char *name, bool only_evaluates) {
    return flag_is_among(name, " overwrite resume config dump-grads link-sms ") ||
           (only_evaluates &&
            (strncmp(name, "lora-", 5) == 0 || flag_is_among(name, " out keep-best patience freeze no-merge ")));
}

static bool is_on(const Flag *flags, int n_flags, const char *name) {
    return *(const bool *)flag_find(flags, n_flags, name)->value;
}

void config_file_apply(Flag *flags, int n_flags, const char *path) {
    Reading reading = {path, NULL};
    Failure failure;
    if (!try_call(read_object, &reading, &failure)) {
        fail_input("--config: %s It takes JSON in UTF-8, such as {\"lr\": 1e-4, \"fp8\": true}.", failure.message);
    }
    const Json *of_run = json_find(reading.root, "program") ? json_get(reading.root, "options") : NULL;
    const Json *members = of_run ? json_object(of_run) : reading.root;
    bool *is_in_file = allocate(n_flags, sizeof *is_in_file);
    const bool only_evaluates = is_on(flags, n_flags, "eval-only") && !json_bool_or(of_run, "eval-only", false);
    const bool has_own_length = flag_given(flags, n_flags, "epochs");  // which the file's "steps" would override
    const bool has_own_precision = is_on(flags, n_flags, "int8") || is_on(flags, n_flags, "fp8");
    for (const Json *member = members->items; member < members->items + members->count; member++) {
        char *name = flag_name(member);
        const Flag *flag = flag_find(flags, n_flags, name);
        if (!flag) {
            json_fail(member, "there is no such flag. Did you mean \"%s\"? docs/switching.md has other tools' names.",
                      flag_nearest(flags, n_flags, name));
        }
        if (is_in_file[flag - flags]) json_fail(member, "--%s is in this file twice.", name);
        is_in_file[flag - flags] = true;
        if (!of_run && strcmp(name, "config") == 0) json_fail(member, "one such file cannot name another.");
        bool is_overridden = flag->given || (has_own_length && strcmp(name, "steps") == 0) ||
                             (has_own_precision && flag_is_among(name, " int8 fp8 "));
        if (!is_overridden && !(of_run && is_left_behind(name, only_evaluates))) {
            take_member(&flags[flag - flags], member, of_run);
        }
        free(name);
    }
    free(is_in_file);
    json_free(reading.root);
}

void config_file_print(const Flag *flags, int n_flags) {
    if (this_rank() != 0) return;
    Flag *given = allocate(n_flags, sizeof *given);
    int count = 0;
    for (const Flag *flag = flags; flag < flags + n_flags; flag++) {
        if (flag->given && strcmp(flag->name, "config") != 0 && strcmp(flag->name, "print-config") != 0) {
            given[count++] = *flag;
        }
    }
    flags_write_json(stdout, given, count);
    putchar('\n');
    free(given);
}
