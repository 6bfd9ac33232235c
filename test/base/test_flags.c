#include <limits.h>
#include <math.h>

#include "lib/base/flags.h"
#include "test/check.h"

typedef struct {
    const char *data, *dump;
    int batch, schedule;
    double lr, decay;
    bool fp8;
} Options;

static Options options;
static Flag flags[9];

static bool parse(char **argv) {
    options = (Options){.data = "data", .schedule = 2, .lr = 1e-5};
    Flag table[] = {
        flag_section("Data"),
        flag_text("data", "DIR", &options.data, "shards"),
        flag_text("dump-grads", "FILE", &options.dump, "gradients"),
        flag_default_as(flag_int("batch", &options.batch, 1, INT_MAX, "packs"), "the rank count"),
        flag_section("Optimizer"),
        flag_choice("schedule", "constant|linear|cosine", &options.schedule, "decay"),
        flag_double("lr", &options.lr, 0, INFINITY, "rate"),
        flag_double("weight-decay", &options.decay, -1, 1, "AdamW's"),
        flag_switch("fp8", &options.fp8, "products"),
    };
    memcpy(flags, table, sizeof table);
    int argc = 0;
    while (argv[argc]) argc++;
    return flags_parse(flags, COUNT_OF(flags), argc, argv);
}

#define PARSE(...) parse((char *[]){"program", __VA_ARGS__, NULL})

static void flags_take_both_spellings(void) {
    CHECK(PARSE("--batch", "2", "--fp8", "--data=a=\"b", "--weight-decay", "-0.5", "--schedule=linear", "--batch=1e3"));
    CHECK(options.batch == 1000 && options.fp8 && options.decay == -0.5 && options.schedule == 1 && options.lr == 1e-5);
    CHECK(flag_given(flags, COUNT_OF(flags), "batch") && !flag_given(flags, COUNT_OF(flags), "lr"));
    CHECK_FAILS(flag_given(flags, COUNT_OF(flags), "bach"), EXIT_RUN_FAILED, "*--bach");
    CHECK_PRINTS(flags_write_json(out, flags, COUNT_OF(flags)),
                 "{\"data\": \"a=\\\"b\", \"dump-grads\": null, \"batch\": 1000, \"schedule\": \"linear\", "
                 "\"lr\": 1e-05, \"weight-decay\": -0.5, \"fp8\": true}");
}

static void a_word_may_have_any_letter_case(void) {
    CHECK(PARSE("--schedule", "Linear", "--fp8=True") && options.schedule == 1 && options.fp8);
    CHECK(PARSE("--fp8", "--fp8=FALSE") && !options.fp8);
}

static void a_flag_gives_its_value_as_text(void) {
    CHECK(PARSE("--batch=1e3", "--data", "a \"b\""));
    const char *expected[][2] = {{"batch", "1000"}, {"data", "a \"b\""},    {"dump-grads", ""},
                                 {"lr", "1e-05"},   {"schedule", "cosine"}, {"fp8", "false"}};
    for (int i = 0; i < COUNT_OF(expected); i++) {
        char *text = flag_value_text(flags, COUNT_OF(flags), expected[i][0]);
        CHECK(strcmp(text, expected[i][1]) == 0);
        free(text);
    }
}

static void help_shows_the_defaults(void) {
    CHECK(!PARSE("--lr", "3", "--nonsense", "--help") && !PARSE("-h"));
    CHECK_PRINTS(flags_print_help(out, flags, COUNT_OF(flags)),
                 "\nData\n"
                 "  --data DIR                shards (default: data)\n"
                 "  --dump-grads FILE         gradients (default: none)\n"
                 "  --batch N                 packs (default: the rank count)\n"
                 "\nOptimizer\n"
                 "  --schedule constant|linear|cosine\n"
                 "                            decay (default: cosine)\n"
                 "  --lr X                    rate (default: 1e-05)\n"
                 "  --weight-decay X          AdamW's (default: 0)\n"
                 "  --fp8                     products\n");
}

static void an_unknown_flag_gets_the_nearest_name(void) {
    CHECK_REFUSED(PARSE("--weight_decay=0.1"), "unknown flag --weight_decay. Did you mean --weight-decay?*");
    CHECK_REFUSED(PARSE("--dump", "a"), "*Did you mean --dump-grads?*");
    CHECK_REFUSED(PARSE("--batch-size", "4"), "*Did you mean --batch?*");
    CHECK_REFUSED(PARSE("--shedule", "linear"), "*Did you mean --schedule?*");
    CHECK_REFUSED(PARSE("-lr", "1"), "unknown flag -lr. Did you mean --lr?*");
    CHECK_REFUSED(PARSE("--"), "unknown flag --.*");
    CHECK_REFUSED(PARSE("--fp8", "true"), "expected a flag, found \"true\"*");
}

static void a_bad_value_names_its_flag(void) {
    char *not_counts[] = {"0", "-1", "1.5", "8k", "nan", " "};
    for (int i = 0; i < COUNT_OF(not_counts); i++) {
        CHECK_REFUSED(PARSE("--batch", not_counts[i]), "--batch: expected a whole number of at least 1, found *");
    }
    CHECK_REFUSED(PARSE("--batch", "2147483648"), "--batch: expected a whole number from 1 to 2147483647, *");
    CHECK_REFUSED(PARSE("--lr", "inf"), "--lr: expected a number of at least 0, found \"inf\".");
    CHECK_REFUSED(PARSE("--weight-decay", "1.5"), "--weight-decay: expected a number from -1 to 1, found \"1.5\".");
    CHECK_REFUSED(PARSE("--schedule", "cos"), "--schedule: expected constant|linear|cosine, found \"cos\".");
    CHECK_REFUSED(PARSE("--fp8=maybe"), "--fp8 takes no value*");
    CHECK_REFUSED(PARSE("--data"), "--data needs a value: --data DIR.");
    CHECK_REFUSED(PARSE("--data="), "--data needs a value*");
    CHECK_REFUSED(PARSE("--data", "--fp8"), "--data needs a value*");
}

int main(void) {
    RUN(flags_take_both_spellings);
    RUN(a_word_may_have_any_letter_case);
    RUN(a_flag_gives_its_value_as_text);
    RUN(help_shows_the_defaults);
    RUN(an_unknown_flag_gets_the_nearest_name);
    RUN(a_bad_value_names_its_flag);
    return tests_exit_status();
}
