#include "lib/base/json.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/error.h"
#include "lib/base/files.h"
#include "lib/base/utf8.h"

// ---------------------------------------------------------------------------------------------------------------------
// Parsing

// A document is one allocation: its values, then their text. The items of containers that are still open form a stack
// at the front of `values`; a container that closes moves its items, side by side, to the back. The root stays first.
typedef struct {
    const char *at, *end;
    const char *file;
    int line;
    Json *values;
    int n_open, first_closed;
    char *text_end;
} Parser;

static NO_RETURN void fail_syntax(const Parser *p, const char *expected) {
    if (p->at == p->end) fail_input("%s, line %d: expected %s, found the end of the JSON.", p->file, p->line, expected);
    int byte = (uint8_t)*p->at;
    fail_input(isprint(byte) ? "%s, line %d: expected %s, found '%c'." : "%s, line %d: expected %s, found byte 0x%02x.",
               p->file, p->line, expected, byte);
}

static int peek(const Parser *p) { return p->at < p->end ? (uint8_t)*p->at : EOF; }

static bool take(Parser *p, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(p->end - p->at) < length || memcmp(p->at, word, length) != 0) return false;
    p->at += length;
    return true;
}

static void skip_space(Parser *p) {
    for (int c = peek(p); c == ' ' || c == '\n' || c == '\t' || c == '\r'; c = peek(p)) {
        p->line += c == '\n';
        p->at++;
    }
}

static void parse_digits(Parser *p) {
    if (!isdigit(peek(p))) fail_syntax(p, "a digit");
    while (isdigit(peek(p))) p->at++;
}

static void parse_number(Parser *p) {
    if (take(p, "NaN")) return;
    bool negative = take(p, "-");
    if (take(p, "Infinity")) return;
    if (!negative && !isdigit(peek(p))) fail_syntax(p, "a JSON value");
    if (!take(p, "0")) parse_digits(p);
    if (take(p, ".")) parse_digits(p);
    if (take(p, "e") || take(p, "E")) {
        if (!take(p, "+")) take(p, "-");
        parse_digits(p);
    }
}

static uint32_t parse_four_hex_digits(Parser *p) {
    uint32_t code = 0;
    for (int i = 0; i < 4; i++, p->at++) {
        int c = peek(p);
        if (!isxdigit(c)) fail_syntax(p, "a hexadecimal digit");
        code = code * 16 + (isdigit(c) ? c - '0' : tolower(c) - 'a' + 10);
    }
    return code;
}

static uint32_t parse_escape(Parser *p) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = peek(p) > 0 ? strchr(letters, peek(p)) : NULL;
    if (letter) {
        p->at++;
        return meanings[letter - letters];
    }
    if (!take(p, "u")) fail_syntax(p, "an escape after the backslash");
    uint32_t high = parse_four_hex_digits(p);
    if (high < 0xd800 || high >= 0xe000) return high;
    uint32_t low = high < 0xdc00 && take(p, "\\u") ? parse_four_hex_digits(p) : 0;
    if (low < 0xdc00 || low >= 0xe000) {
        fail_input("%s, line %d: \\u%04x is half of a surrogate pair, not a character.", p->file, p->line, high);
    }
    return 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00);
}

// After the opening quote.
static const char *parse_string(Parser *p, int *bytes) {
    char *text = p->text_end;
    while (!take(p, "\"")) {
        uint32_t character = 0;
        if (peek(p) < ' ') fail_syntax(p, "the string's closing quote");
        if (take(p, "\\")) {
            character = parse_escape(p);
        } else {
            int length = utf8_decode(&character, p->at, p->end - p->at);
            if (length == 0) fail_syntax(p, "UTF-8");
            p->at += length;
        }
        p->text_end += utf8_encode(p->text_end, character);
    }
    *bytes = (int)(p->text_end++ - text);
    return text;
}

static int compare_keys(const void *a, const void *b) {
    const Json *x = *(const Json *const *)a, *y = *(const Json *const *)b;
    return x->key_bytes != y->key_bytes ? x->key_bytes - y->key_bytes : memcmp(x->key, y->key, x->key_bytes);
}

static void check_keys_differ(const Json *object) {
    const Json **sorted = allocate(object->count, sizeof(const Json *));
    for (int i = 0; i < object->count; i++) sorted[i] = &object->items[i];
    qsort(sorted, object->count, sizeof(const Json *), compare_keys);
    for (int i = 1; i < object->count; i++) {
        if (compare_keys(&sorted[i - 1], &sorted[i]) == 0) json_fail(sorted[i], "this key is given twice.");
    }
    free(sorted);
}

static void parse_value(Parser *p, const char *key, int key_bytes, int depth);

// After the opening bracket.
static void parse_items(Parser *p, Json *container, int depth) {
    if (depth > JSON_MAX_DEPTH) {
        fail_input("%s, line %d: the JSON is nested more than %d deep.", p->file, p->line, JSON_MAX_DEPTH);
    }
    bool is_object = container->type == JSON_OBJECT;
    for (skip_space(p); !take(p, is_object ? "}" : "]"); container->count++) {
        if (container->count > 0 && !take(p, ",")) fail_syntax(p, is_object ? "',' or '}'" : "',' or ']'");
        const char *key = container->key;
        int key_bytes = container->key_bytes;
        if (is_object) {
            skip_space(p);
            if (!take(p, "\"")) fail_syntax(p, "a key in double quotes");
            key = parse_string(p, &key_bytes);
            skip_space(p);
            if (!take(p, ":")) fail_syntax(p, "':'");
        }
        parse_value(p, key, key_bytes, depth);
    }
    p->n_open -= container->count;
    p->first_closed -= container->count;
    container->items = memmove(p->values + p->first_closed, p->values + p->n_open, container->count * sizeof(Json));
    if (is_object) check_keys_differ(container);
}

// With the space around it.
static void parse_value(Parser *p, const char *key, int key_bytes, int depth) {
    skip_space(p);
    if (p->n_open == p->first_closed) {
        fail_input("%s, line %d: more than %s JSON values.", p->file, p->line, with_commas(JSON_MAX_VALUES).text);
    }
    Json *value = &p->values[p->n_open++];
    *value = (Json){.line = p->line, .key = key, .key_bytes = key_bytes, .file = p->file, .text = ""};
    const char *start = p->at;
    if (take(p, "\"")) {
        value->type = JSON_STRING;
        value->text = parse_string(p, &value->count);
    } else if (take(p, "{") || take(p, "[")) {
        value->type = *start == '{' ? JSON_OBJECT : JSON_ARRAY;
        parse_items(p, value, depth + 1);
    } else {
        value->type = take(p, "null") ? JSON_NULL : take(p, "true") || take(p, "false") ? JSON_BOOL : JSON_NUMBER;
        if (value->type == JSON_NUMBER) parse_number(p);
        value->text = memcpy(p->text_end, start, p->at - start);
        p->text_end += p->at - start + 1;
    }
    skip_space(p);
}

Json *json_parse(const char *text, size_t bytes, const char *file) {
    if (bytes > JSON_MAX_BYTES) {
        fail_input("%s: expected at most %s bytes of JSON, found %s.", file, with_commas(JSON_MAX_BYTES).text,
                   with_commas(bytes).text);
    }
    // Every value but the root follows a comma or an opening bracket. No text grows, if its zero byte is counted
    // against the quote or separator after it.
    int max_values = 1;
    for (size_t i = 0; i < bytes; i++) max_values += text[i] == ',' || text[i] == '[' || text[i] == '{';
    max_values = MIN(max_values, JSON_MAX_VALUES);
    size_t name_bytes = strlen(file) + 1;
    Json *values = allocate(max_values * sizeof(Json) + name_bytes + bytes + 1, 1);
    char *name = memcpy(values + max_values, file, name_bytes);

    Parser parser = {.at = text,
                     .end = text + bytes,
                     .file = name,
                     .line = 1,
                     .values = values,
                     .first_closed = max_values,
                     .text_end = name + name_bytes};
    parse_value(&parser, NULL, 0, 0);
    if (parser.at != parser.end) fail_syntax(&parser, "the end of the JSON");
    return values;
}

Json *json_read_file(const char *path) {
    size_t bytes = 0;
    char *text = read_whole_file(path, JSON_MAX_BYTES, &bytes);
    Json *root = json_parse(text, bytes, path);
    free(text);
    return root;
}

void json_free(Json *root) { free(root); }

// ---------------------------------------------------------------------------------------------------------------------
// Reading values

void json_fail(const Json *value, const char *format, ...) {
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (!value->key) fail_input("%s, line %d: %s", value->file, value->line, message);
    fail_input("%s, line %d: \"%.200s\": %s", value->file, value->line, value->key, message);
}

static NO_RETURN void fail_mismatch(const Json *value, const char *expected) {
    if (value->type == JSON_STRING) json_fail(value, "expected %s, found \"%.80s\".", expected, value->text);
    const char *found = value->type == JSON_ARRAY ? "a list" : value->type == JSON_OBJECT ? "an object" : value->text;
    json_fail(value, "expected %s, found %.80s.", expected, found);
}

const Json *json_array(const Json *value) {
    if (value->type != JSON_ARRAY) fail_mismatch(value, "a list");
    return value;
}

const Json *json_object(const Json *value) {
    if (value->type != JSON_OBJECT) fail_mismatch(value, "an object");
    return value;
}

bool json_bool(const Json *value) {
    if (value->type != JSON_BOOL) fail_mismatch(value, "true or false");
    return value->text[0] == 't';
}

int64_t json_int(const Json *value, int64_t min, int64_t max) {
    char *end = NULL;
    errno = 0;
    int64_t number = strtoll(value->text, &end, 10);
    if (value->type != JSON_NUMBER || *end || errno || number < min || number > max) {
        char expected[80];
        snprintf(expected, sizeof expected, "a whole number from %" PRId64 " to %" PRId64, min, max);
        fail_mismatch(value, expected);
    }
    return number;
}

double json_double(const Json *value) {
    double number = value->type == JSON_NUMBER ? strtod(value->text, NULL) : NAN;
    if (!isfinite(number)) fail_mismatch(value, "a finite number");
    return number;
}

const char *json_string(const Json *value) {
    if (value->type != JSON_STRING) fail_mismatch(value, "a string");
    if (strlen(value->text) != (size_t)value->count) json_fail(value, "the string holds a zero byte.");
    return value->text;
}

const Json *json_find(const Json *object, const char *key) {
    if (!object) return NULL;
    size_t key_bytes = strlen(key);
    for (int i = 0; i < json_object(object)->count; i++) {
        const Json *member = &object->items[i];
        if ((size_t)member->key_bytes == key_bytes && memcmp(member->key, key, key_bytes) == 0) {
            return member->type == JSON_NULL ? NULL : member;
        }
    }
    return NULL;
}

const Json *json_get(const Json *object, const char *key) {
    const Json *member = json_find(json_object(object), key);
    if (!member) json_fail(object, "expected a value for \"%s\", found none.", key);
    return member;
}

bool json_bool_or(const Json *object, const char *key, bool fallback) {
    const Json *member = json_find(object, key);
    return member ? json_bool(member) : fallback;
}

int64_t json_int_or(const Json *object, const char *key, int64_t min, int64_t max, int64_t fallback) {
    const Json *member = json_find(object, key);
    return member ? json_int(member, min, max) : fallback;
}

double json_double_or(const Json *object, const char *key, double fallback) {
    const Json *member = json_find(object, key);
    return member ? json_double(member) : fallback;
}

double json_positive_or(const Json *object, const char *key, double fallback) {
    double value = json_double_or(object, key, fallback);
    if (value < 1e-30 || value > 1e30) {
        json_fail(json_get(object, key), "expected a number from 1e-30 to 1e30, found %g.", value);
    }
    return value;
}

const char *json_string_or(const Json *object, const char *key, const char *fallback) {
    const Json *member = json_find(object, key);
    return member ? json_string(member) : fallback;
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

static void write_quoted(FILE *out, const char *text, size_t bytes) {
    fputc('"', out);
    for (const char *end = text + bytes; text < end;) {
        uint32_t character = 0xfffd;  // stands in for a byte that is not UTF-8, as a path may hold
        int length = utf8_decode(&character, text, end - text);
        if (character == '\n') {
            fputs("\\n", out);
        } else if (length == 0 || character < ' ') {
            fprintf(out, "\\u%04x", character);
        } else {
            fprintf(out, "%s%.*s", character == '"' || character == '\\' ? "\\" : "", length, text);
        }
        text += MAX(length, 1);
    }
    fputc('"', out);
}

void json_write_string(FILE *out, const char *text) { write_quoted(out, text, strlen(text)); }

static void write_value(FILE *out, const Json *value, int indent) {
    if (value->type == JSON_STRING) {
        write_quoted(out, value->text, value->count);
    } else if (value->type == JSON_ARRAY || value->type == JSON_OBJECT) {
        bool is_object = value->type == JSON_OBJECT;
        fputc(is_object ? '{' : '[', out);
        for (int i = 0; i < value->count; i++) {
            fprintf(out, "%s\n%*s", i > 0 ? "," : "", indent + 2, "");
            if (is_object) {
                write_quoted(out, value->items[i].key, value->items[i].key_bytes);
                fputs(": ", out);
            }
            write_value(out, &value->items[i], indent + 2);
        }
        if (value->count > 0) fprintf(out, "\n%*s", indent, "");
        fputc(is_object ? '}' : ']', out);
    } else {
        fputs(value->type == JSON_NULL ? "null" : value->text, out);
    }
}

char *json_text(const Json *value) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (out) write_value(out, value, 0);
    if (!out || fclose(out) != 0) fail_run("out of memory while writing JSON.");
    return text;
}

void json_write_double(FILE *out, double number) {
    char text[32] = "null";
    for (int digits = 15; isfinite(number) && digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, number);
        if (strtod(text, NULL) == number) break;
    }
    fputs(text, out);
}
