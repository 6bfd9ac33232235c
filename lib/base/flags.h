// Long flags from one table: `--flag value` or `--flag=value`. A variable's value before parsing is its default.
// A switch stands alone, and `--switch=false` turns it off.
//
//     Flag flags[] = {
//         flag_section("Data"),
//         flag_text("data", "DIR", &options.data, "holds train_*.bin"),
//         flag_default_as(flag_int("batch", &options.batch, 1, INT_MAX, "packs in a step"), "the rank count"),
//     };
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

typedef enum {
    FLAG_SECTION,
    FLAG_SWITCH,
    FLAG_INT,
    FLAG_DOUBLE,
    FLAG_AMOUNT,
    FLAG_TEXT,
    FLAG_LIST,
    FLAG_CHOICE
} FlagKind;

// "20" or "5%"
typedef struct {
    double number;
    bool is_percent;
} Amount;

typedef struct {
    FlagKind kind;
    bool given;
    const char *name;         // without the dashes
    const char *placeholder;  // "N", "DIR", or a choice's "constant|linear|cosine"
    const char *help;
    void *value;
    double min, max;            // both allowed
    const char *default_words;  // shown in place of the default
    char *own_text;             // what a text points to, where that is no argument
} Flag;

static inline bool flag_is_text(const Flag *flag) { return flag->kind == FLAG_TEXT || flag->kind == FLAG_LIST; }

Flag flag_section(const char *title);
Flag flag_switch(const char *name, bool *value, const char *help);
Flag flag_int(const char *name, int *value, int min, int max, const char *help);
Flag flag_double(const char *name, double *value, double min, double max, const char *help);  // max may be INFINITY
Flag flag_text(const char *name, const char *placeholder, const char **value, const char *help);
Flag flag_amount(const char *name, Amount *value, const char *help);
Flag flag_list(const char *name, const char *placeholder, const char **value, const char *help);  // text with commas
Flag flag_choice(const char *name, const char *choices, int *value, const char *help);  // the index in "a|b|c"
Flag flag_default_as(Flag flag, const char *words);

// Returns false, with nothing changed, if --help or -h is among the arguments. Of a repeated flag the last counts, but
// a list grows.
bool flags_parse(Flag *flags, int n_flags, int argc, char **argv);
void flag_set(Flag *flag, const char *text);                                 // as if given; `text` need not last
const Flag *flag_find(const Flag *flags, int n_flags, const char *name);     // or NULL
const char *flag_nearest(const Flag *flags, int n_flags, const char *name);  // for one that is misspelt
bool flag_given(const Flag *flags, int n_flags, const char *name);
bool flag_is_among(const char *name, const char *names);                  // " lr seed ", with a space at either end
char *flag_value_text(const Flag *flags, int n_flags, const char *name);  // as one would type it, or ""; to be freed

void flags_print_help(FILE *out, const Flag *flags, int n_flags);
void flags_write_json(FILE *out, const Flag *flags, int n_flags);  // {"weight-decay": 0, ...}, with no newline

END_C_LINKAGE
