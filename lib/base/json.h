// A small, strict reader of JSON (RFC 8259). It also takes NaN, Infinity and -Infinity, which Python writes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

#define JSON_MAX_BYTES (100 << 20)
#define JSON_MAX_VALUES (1 << 23)  // a tokenizer of 250,000 tokens has a million
#define JSON_MAX_DEPTH 64

typedef enum { JSON_NULL, JSON_BOOL, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonType;

typedef struct Json {
    JsonType type;
    int line;
    int count;        // items of an array, members of an object, bytes of a string
    int key_bytes;    // a key or a string may hold zero bytes; one more always follows it
    const char *key;  // of a member; an array's items carry the array's key, for messages
    const char *file;
    const char *text;          // a string's UTF-8; a number or a bool as it was written
    const struct Json *items;  // (count) of an array or an object, in the file's order
} Json;

// Both return the root, for json_free(). `file` names the text in messages. A key given twice is an error.
Json *json_read_file(const char *path);
Json *json_parse(const char *text, size_t bytes, const char *file);
void json_free(Json *root);

// json_find() gives NULL if `object` is NULL, or if the member is absent or null; json_get() fails instead.
const Json *json_find(const Json *object, const char *key);
const Json *json_get(const Json *object, const char *key);

// A value of another type fails with its file, line and key: json_int(json_get(config, "hidden_size"), 1, 1 << 20).
bool json_bool(const Json *value);
int64_t json_int(const Json *value, int64_t min, int64_t max);  // exact
double json_double(const Json *value);                          // finite
const char *json_string(const Json *value);
const Json *json_array(const Json *value);
const Json *json_object(const Json *value);

// The member `key`, or `fallback` where json_find() finds none.
bool json_bool_or(const Json *object, const char *key, bool fallback);
int64_t json_int_or(const Json *object, const char *key, int64_t min, int64_t max, int64_t fallback);
double json_double_or(const Json *object, const char *key, double fallback);
double json_positive_or(const Json *object, const char *key, double fallback);  // and far inside fp32's range
const char *json_string_or(const Json *object, const char *key, const char *fallback);

// fail_input() with the value's place in front: `config.json, line 7: "hidden_act": ...`.
NO_RETURN void json_fail(const Json *value, const char *format, ...) PRINTF_LIKE(2);

char *json_text(const Json *value);                   // indented; to be freed
void json_write_string(FILE *out, const char *text);  // with its quotes
void json_write_double(FILE *out, double number);     // reads back to the same bits; null if it is not finite

END_C_LINKAGE
