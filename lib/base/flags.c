#include "lib/base/flags.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/error.h"
#include "lib/base/json.h"

#define HELP_COLUMN 28

static Flag make_flag(FlagKind kind, const char *name, const char *placeholder, void *value, const char *help) {
    return (Flag){.kind = kind, .name = name, .placeholder = placeholder, .value = value, .help = help};
}

static Flag with_range(Flag flag, double min, double max) {
    flag.min = min;
    flag.max = max;
    return flag;
}

Flag flag_section(const char *title) { return make_flag(FLAG_SECTION, "", "", NULL, title); }

Flag flag_switch(const char *name, bool *value, const char *help) {
    return make_flag(FLAG_SWITCH, name, "", value, help);
}

Flag flag_int(const char *name, int *value, int min, int max, const char *help) {
    return with_range(make_flag(FLAG_INT, name, "N", value, help), min, max);
}

Flag flag_double(const char *name, double *value, double min, double max, const char *help) {
    return with_range(make_flag(FLAG_DOUBLE, name, "X", value, help), min, max);
}

Flag flag_text(const char *name, const char *placeholder, const char **value, const char *help) {
    return make_flag(FLAG_TEXT, name, placeholder, value, help);
}

Flag flag_amount(const char *name, Amount *value, const char *help) {
    return with_range(make_flag(FLAG_AMOUNT, name, "N|X%", value, help), 0, INT_MAX);
}

Flag flag_list(const char *name, const char *placeholder, const char **value, const char *help) {
    return make_flag(FLAG_LIST, name, placeholder, value, help);
}

Flag flag_choice(const char *name, const char *choices, int *value, const char *help) {
    return make_flag(FLAG_CHOICE, name, choices, value, help);
}

Flag flag_default_as(Flag flag, const char *words) {
    flag.default_words = words;
    return flag;
}

// ---------------------------------------------------------------------------------------------------------------------
// Parsing

static int find_flag(const Flag *flags, int n_flags, const char *name, size_t length) {
    for (int i = 0; i < n_flags; i++) {
        if (flags[i].kind == FLAG_SECTION) continue;
        if (strlen(flags[i].name) == length && memcmp(flags[i].name, name, length) == 0) return i;
    }
    return -1;
}

// The edit distance, except that letters missing from the end of `typed` are cheap: people shorten names.
static int distance(const char *typed, int n_typed, const char *name) {
    enum { EDIT = 16, MISSING_AT_END = 3 };
    int n_name = (int)strlen(name), *row = allocate(n_name + 1, sizeof *row);
    for (int j = 0; j <= n_name; j++) row[j] = j * EDIT;
    for (int i = 1; i <= n_typed; i++) {
        int diagonal = row[0], insertion = i == n_typed ? MISSING_AT_END : EDIT;
        row[0] = i * EDIT;
        for (int j = 1; j <= n_name; j++) {
            int replaced = diagonal + (typed[i - 1] == name[j - 1] ? 0 : EDIT);
            diagonal = row[j];
            row[j] = MIN(replaced, MIN(row[j] + EDIT, row[j - 1] + insertion));
        }
    }
    int result = row[n_name];
    free(row);
    return result;
}

const char *flag_nearest(const Flag *flags, int n_flags, const char *name) {
    const int length = (int)strcspn(name, "=");
    const char *nearest = "help";
    int best = distance(name, length, nearest);
    for (int i = 0; i < n_flags; i++) {
        if (flags[i].kind == FLAG_SECTION) continue;
        int candidate = distance(name, length, flags[i].name);
        if (candidate < best) {
            best = candidate;
            nearest = flags[i].name;
        }
    }
    return nearest;
}

static NO_RETURN void fail_unknown(const Flag *flags, int n_flags, const char *argument) {
    int dashes = (int)strspn(argument, "-"), length = (int)strcspn(argument, "=");
    if (dashes == 0) fail_input("expected a flag, found \"%s\". --help lists the flags.", argument);
    fail_input("unknown flag %.*s. Did you mean --%s? --help lists the flags.", length, argument,
               flag_nearest(flags, n_flags, argument + dashes));
}

static double parse_number(const Flag *flag, const char *text) {
    char *end = NULL;
    double number = strtod(text, &end);
    bool whole = flag->kind == FLAG_INT;
    if (end != text && !*end && isfinite(number) && number >= flag->min && number <= flag->max &&
        (!whole || number == floor(number))) {
        return number;
    }
    const char *kind = whole ? "a whole number" : "a number";
    if (flag->max >= INT_MAX && !(number > flag->max)) {
        fail_input("--%s: expected %s of at least %.10g, found \"%s\".", flag->name, kind, flag->min, text);
    }
    fail_input("--%s: expected %s from %.10g to %.10g, found \"%s\".", flag->name, kind, flag->min, flag->max, text);
}

static Amount parse_amount(const Flag *flag, const char *text) {
    char *end = NULL;
    const double number = strtod(text, &end);
    const bool is_percent = strcmp(end + strspn(end, " "), "%") == 0;
    const bool fits = is_percent ? number <= 100 : !*end && number <= flag->max && number == floor(number);
    if (end != text && number >= 0 && fits) return (Amount){number, is_percent};
    fail_input("--%s: expected a whole number of at least 0, or a percentage such as 5%%, found \"%s\".", flag->name,
               text);
}

// Where choice `index` starts in "a|b|c", with its length; 0 past the last.
static const char *choice_name(const Flag *flag, int index, int *length) {
    const char *name = flag->placeholder;
    for (; *name && index > 0; name++) index -= *name == '|';
    *length = (int)strcspn(name, "|");
    return name;
}

static int parse_choice(const Flag *flag, const char *text) {
    for (int index = 0;; index++) {
        int length = 0;
        const char *name = choice_name(flag, index, &length);
        if (length == 0) fail_input("--%s: expected %s, found \"%s\".", flag->name, flag->placeholder, text);
        if (strlen(text) == (size_t)length && strncasecmp(name, text, length) == 0) return index;
    }
}

static void set_value(Flag *flag, const char *text) {
    if (flag->kind == FLAG_SWITCH) {
        if (text && strcasecmp(text, "true") != 0 && strcasecmp(text, "false") != 0) {
            fail_input("--%s takes no value but true or false, found \"%s\".", flag->name, text);
        }
        *(bool *)flag->value = !text || strcasecmp(text, "true") == 0;
    } else if (!text || !*text) {
        fail_input("--%s needs a value: --%s %s.", flag->name, flag->name, flag->placeholder);
    } else if (flag->kind == FLAG_INT) {
        *(int *)flag->value = (int)parse_number(flag, text);
    } else if (flag->kind == FLAG_DOUBLE) {
        *(double *)flag->value = parse_number(flag, text);
    } else if (flag->kind == FLAG_AMOUNT) {
        *(Amount *)flag->value = parse_amount(flag, text);
    } else if (flag->kind == FLAG_LIST && flag->given) {
        char *longer = format_text("%s,%s", *(const char **)flag->value, text);
        free(flag->own_text);
        *(const char **)flag->value = flag->own_text = longer;
    } else if (flag->kind == FLAG_CHOICE) {
        *(int *)flag->value = parse_choice(flag, text);
    } else {
        *(const char **)flag->value = text;
    }
    flag->given = true;
}

void flag_set(Flag *flag, const char *text) {
    set_value(flag, text);
    if (!flag_is_text(flag)) return;
    char *copy = format_text("%s", *(const char **)flag->value);
    free(flag->own_text);
    *(const char **)flag->value = flag->own_text = copy;
}

static bool is_long_flag(const char *argument) { return strncmp(argument, "--", 2) == 0; }

bool flags_parse(Flag *flags, int n_flags, int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) return false;
    }
    for (int i = 1; i < argc; i++) {
        const char *equals = strchrnul(argv[i], '=');
        int index = is_long_flag(argv[i]) ? find_flag(flags, n_flags, argv[i] + 2, equals - argv[i] - 2) : -1;
        if (index < 0) fail_unknown(flags, n_flags, argv[i]);
        const char *text = *equals ? equals + 1 : NULL;
        if (!text && flags[index].kind != FLAG_SWITCH && i + 1 < argc && !is_long_flag(argv[i + 1])) text = argv[++i];
        set_value(&flags[index], text);
    }
    return true;
}

const Flag *flag_find(const Flag *flags, int n_flags, const char *name) {
    int index = find_flag(flags, n_flags, name, strlen(name));
    return index < 0 ? NULL : &flags[index];
}

static const Flag *flag_named(const Flag *flags, int n_flags, const char *name) {
    const Flag *flag = flag_find(flags, n_flags, name);
    if (!flag) fail_run("the program asks about a flag that it does not have: --%s", name);
    return flag;
}

bool flag_is_among(const char *name, const char *names) {
    char *word = format_text(" %s ", name);
    bool found = strstr(names, word) != NULL;
    free(word);
    return found;
}

bool flag_given(const Flag *flags, int n_flags, const char *name) { return flag_named(flags, n_flags, name)->given; }

// ---------------------------------------------------------------------------------------------------------------------
// Printing

static void write_value(FILE *out, const Flag *flag, bool as_json) {
    if (flag->kind == FLAG_SWITCH) {
        fputs(*(const bool *)flag->value ? "true" : "false", out);
    } else if (flag->kind == FLAG_INT) {
        fprintf(out, "%d", *(const int *)flag->value);
    } else if (flag->kind == FLAG_DOUBLE) {
        json_write_double(out, *(const double *)flag->value);
    } else if (flag->kind == FLAG_AMOUNT) {
        const Amount *amount = flag->value;
        const char *quote = as_json ? "\"" : "";
        if (amount->is_percent) fprintf(out, "%s%.15g%%%s", quote, amount->number, quote);
        if (!amount->is_percent) fprintf(out, "%d", (int)amount->number);
    } else if (flag->kind == FLAG_CHOICE) {
        int length = 0;
        const char *name = choice_name(flag, *(const int *)flag->value, &length);
        fprintf(out, as_json ? "\"%.*s\"" : "%.*s", length, name);
    } else {
        const char *text = *(const char *const *)flag->value;
        if (text && as_json) {
            json_write_string(out, text);
        } else {
            fputs(text ? text : as_json ? "null" : "none", out);
        }
    }
}

char *flag_value_text(const Flag *flags, int n_flags, const char *name) {
    const Flag *flag = flag_named(flags, n_flags, name);
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (!out) fail_run("out of host memory");
    if (!flag_is_text(flag) || *(const char *const *)flag->value) write_value(out, flag, false);
    fclose(out);
    return text;
}

void flags_print_help(FILE *out, const Flag *flags, int n_flags) {
    for (const Flag *flag = flags; flag < flags + n_flags; flag++) {
        if (flag->kind == FLAG_SECTION) {
            fprintf(out, "\n%s\n", flag->help);
            continue;
        }
        int width = fprintf(out, "  --%s%s%s", flag->name, *flag->placeholder ? " " : "", flag->placeholder);
        if (width > HELP_COLUMN - 2) {
            fputc('\n', out);
            width = 0;
        }
        fprintf(out, "%*s%s", HELP_COLUMN - width, "", flag->help);
        if (flag->default_words) {
            fprintf(out, " (default: %s)", flag->default_words);
        } else if (flag->kind != FLAG_SWITCH) {
            fputs(" (default: ", out);
            write_value(out, flag, false);
            fputc(')', out);
        }
        fputc('\n', out);
    }
}

void flags_write_json(FILE *out, const Flag *flags, int n_flags) {
    const char *separator = "";
    fputc('{', out);
    for (const Flag *flag = flags; flag < flags + n_flags; flag++) {
        if (flag->kind == FLAG_SECTION) continue;
        fprintf(out, "%s\"%s\": ", separator, flag->name);
        write_value(out, flag, true);
        separator = ", ";
    }
    fputc('}', out);
}
