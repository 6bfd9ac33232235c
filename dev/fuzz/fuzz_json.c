// The input is a JSON text. Its strings must survive being written and read again.
#include "dev/fuzz/harness.h"
#include "lib/base/json.h"

static void check_string_round_trip(const char *text) {
    char *quoted = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&quoted, &bytes);
    json_write_string(out, text);
    fclose(out);
    Json *again = json_parse(quoted, bytes, "quoted");
    REQUIRE(strcmp(json_string(again), text) == 0);
    json_free(again);
    free(quoted);
}

static void visit(const Json *value) {
    if (value->type == JSON_STRING) {
        REQUIRE(value->text[value->count] == 0);
        check_string_round_trip(value->text);
    } else if (value->type == JSON_NUMBER) {
        json_write_double(
            discard, strpbrk(value->text, ".eEI") ? json_double(value) : (double)json_int(value, INT64_MIN, INT64_MAX));
    }
    for (int i = 0; value->items && i < value->count; i++) {
        const Json *item = &value->items[i];
        if (value->type == JSON_OBJECT && strlen(item->key) == (size_t)item->key_bytes) {
            REQUIRE(json_find(value, item->key) == (item->type == JSON_NULL ? NULL : item));
        }
        visit(item);
    }
}

static void fuzz(char *data, size_t bytes) {
    Json *root = json_parse(data, bytes, "input");
    visit(root);
    json_free(root);
}
