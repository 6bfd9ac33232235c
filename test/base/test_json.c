#include <math.h>

#include "lib/base/json.h"
#include "test/check.h"

static Json *parse(const char *text) { return json_parse(text, strlen(text), "f.json"); }

static void json_values_are_read(void) {
    write_text("f.json",
               "{\"a\": [1, [], {\"b\": -2.5e-3}],\r\n\t\"max\": 9223372036854775807, \"odd\": 9007199254740993,\n"
               "\"yes\": true, \"no\": false, \"none\": null, \"limit\": [-Infinity, NaN], \"a\\u0000\": 7,\n"
               "\"text\": \"\\\"\\\\\\/\\b\\f\\n\\r\\t \\u00e9\\u20AC\\ud83d\\ude00 \xc3\xa9\"}\n");
    Json *root = json_read_file("f.json");
    const Json *a = json_array(json_get(root, "a"));
    CHECK(a->count == 3 && json_int(&a->items[0], 1, 1) == 1 && json_array(&a->items[1])->count == 0);
    CHECK(json_double_or(&a->items[2], "b", 0) == -2.5e-3);
    CHECK(json_int(json_get(root, "max"), 0, INT64_MAX) == INT64_MAX);
    CHECK(json_int_or(root, "odd", 0, INT64_MAX, 0) == 9007199254740993);
    CHECK(json_bool_or(root, "yes", false) && !json_bool_or(root, "no", true) && json_bool_or(root, "none", true));
    CHECK(!json_find(root, "absent") && !json_find(NULL, "a") && json_int_or(root, "absent", 0, 1, 5) == 5);
    CHECK_TEXT(json_string_or(root, "text", ""), "\"\\/\b\f\n\r\t \xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80 \xc3\xa9");
    CHECK(json_get(root, "text")->line == 4);
    json_free(root);
}

static void json_mismatches_name_file_line_and_key(void) {
    Json *root = parse(
        "{\"size\": \"big\",\n\"half\": 0.5, \"huge\": 9223372036854775808,\n"
        "\"list\": [3], \"inf\": Infinity, \"zero\": \"a\\u0000b\"}");
    const Json *list = json_get(root, "list");
    CHECK_REFUSED(json_int_or(root, "size", 1, 9, 1),
                  "f.json, line 1: \"size\": expected a whole number from 1 to 9, found \"big\".");
    CHECK_REFUSED(json_int_or(root, "half", 0, 9, 1), "f.json, line 2: \"half\": *found 0.5.");
    CHECK_REFUSED(json_int_or(root, "huge", 0, INT64_MAX, 1), "*found 9223372036854775808.");
    CHECK_REFUSED(json_int(&list->items[0], 0, 2), "f.json, line 3: \"list\": *from 0 to 2, found 3.");
    CHECK_REFUSED(json_int(&list->items[0], 4, 5), "*from 4 to 5, found 3.");
    CHECK_REFUSED(json_int(list, 0, 2), "*found a list.");
    CHECK_REFUSED(json_double_or(root, "inf", 0), "*expected a finite number, found Infinity.");
    CHECK_REFUSED(json_string_or(root, "zero", ""), "*zero byte*");
    CHECK_REFUSED(json_string(list), "*expected a string, found a list.");
    CHECK_REFUSED(json_bool(root), "f.json, line 1: expected true or false, found an object.");
    CHECK_REFUSED(json_find(list, "a"), "*expected an object, found a list.");
    CHECK_REFUSED(json_get(root, "absent"), "f.json, line 1: expected a value for \"absent\", found none.");
    json_free(root);
}

static void json_syntax_is_strict(void) {
    const char *bad[] = {"",    "[1,]",   "{\"a\":1,}", "[1 2]", "{a:1}",   "{\"a\" 1}", "01",   "1.",         ".5",
                         "+1",  "1e",     "-",          "-NaN",  "tru",     "nulls",     "[1]]", "[,1]",       "'a'",
                         "\"a", "\"\n\"", "\"\\",       "[1}",   "\"\\x\"", "// a",      "{",    "\"\\u12g4\""};
    for (int i = 0; i < COUNT_OF(bad); i++) CHECK_REFUSED(parse(bad[i]), "f.json, line 1: expected *, found *");
    const char *not_utf8[] = {"\"\x80\"", "\"\xc0\xaf\"", "\"\xed\xa0\x80\"", "\"\xf4\x90\x80\x80\"", "\"\xe2\x82"};
    for (int i = 0; i < COUNT_OF(not_utf8); i++) CHECK_REFUSED(parse(not_utf8[i]), "*expected UTF-8, found byte*");
    CHECK_REFUSED(parse("\"\\ud83d\""), "*half of a surrogate pair*");
    CHECK_REFUSED(parse("\"\\ude00\\ude00\""), "*half of a surrogate pair*");
    CHECK_REFUSED(json_parse("\"\\\0\"", 4, "f.json"), "*an escape*");
    CHECK_REFUSED(parse("{\"a\": 1,\n\"b\": 2\n\"c\": 3}"), "f.json, line 3: expected ',' or '}', found '\"'.");
    CHECK_REFUSED(parse("{\"a\": 1, \"b\": 2, \"\\u0061\": 3}"), "*\"a\": this key is given twice.");
}

static void json_limits_hold(void) {
    char *text = allocate(JSON_MAX_BYTES + 1, 1);
    memset(text, '[', JSON_MAX_DEPTH + 1);
    memset(text + JSON_MAX_DEPTH + 1, ']', JSON_MAX_DEPTH + 1);
    json_free(json_parse(text + 1, 2 * (size_t)JSON_MAX_DEPTH, "f.json"));
    CHECK_REFUSED(parse(text), "*nested more than 64 deep.");
    CHECK_REFUSED(json_parse(text, JSON_MAX_BYTES + 1, "f.json"), "*at most 104,857,600 bytes*");
    for (int i = 1; i <= 2 * JSON_MAX_VALUES; i++) text[i] = i % 2 ? '0' : ',';
    CHECK_REFUSED(parse(text), "*more than 8,388,608 JSON values.");
    free(text);
}

static void json_is_written(void) {
    CHECK_PRINTS(json_write_string(out, "a\"\\\n\xc3\xa9\xff"), "\"a\\\"\\\\\\n\xc3\xa9\\ufffd\"");
    CHECK_PRINTS(json_write_double(out, 1e-5), "1e-05");
    CHECK_PRINTS(json_write_double(out, 0.1 + 0.2), "0.30000000000000004");
    CHECK_PRINTS(json_write_double(out, NAN), "null");
}

int main(void) {
    RUN(json_values_are_read);
    RUN(json_mismatches_name_file_line_and_key);
    RUN(json_syntax_is_strict);
    RUN(json_limits_hold);
    RUN(json_is_written);
    return tests_exit_status();
}
