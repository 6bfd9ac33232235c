// From token ids back to text, for samples and for showing packs. Encoding is left to scripts/tokenize.sh.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataloader.h"
#include "lib/base/error.h"
#include "lib/base/files.h"
#include "lib/base/json.h"
#include "lib/base/utf8.h"

#define TOKENIZER_MAX_ID ((1 << 22) - 1)

typedef struct {
    char *bytes;  // NULL for an id without an entry; a token may hold zero bytes, or part of a character
    int length;
} TokenText;

typedef struct {
    TokenText *tokens;  // (n_ids)
    int n_ids;          // a model's vocabulary is often padded beyond this
} Tokenizer;

// ---------------------------------------------------------------------------------------------------------------------
// Reading tokenizer.json

// A byte-level vocabulary spells each byte as one visible character. Bytes that are visible in Latin-1 stand for
// themselves, and the other 68 take U+0100 onwards, in order. Returns -1 for any other character.
static inline int byte_of_character(uint32_t character) {
    if ((character > 0x20 && character < 0x7f) || (character > 0xa0 && character < 0x100 && character != 0xad)) {
        return (int)character;
    }
    if (character < 0x100 || character >= 0x100 + 68) return -1;
    int index = (int)character - 0x100;
    return index <= 0x20 ? index : index < 67 ? 0x7f + (index - 0x21) : 0xad;
}

// Returns the bytes written, or -1 if `spelling` is not in that alphabet.
static inline int bytes_of_spelling(char *out, const char *spelling, int spelling_bytes) {
    int length = 0;
    for (int at = 0; at < spelling_bytes;) {
        uint32_t character = 0;
        at += utf8_decode(&character, spelling + at, spelling_bytes - at);
        int byte = byte_of_character(character);
        if (byte < 0) return -1;
        out[length++] = (char)byte;
    }
    return length;
}

// An added token is plain text, and so is an entry of the vocabulary that is not in the byte alphabet.
static inline void tokenizer_set(Tokenizer *tokenizer, int id, const char *text, int text_bytes, bool is_added) {
    if (!tokenizer->tokens || id >= tokenizer->n_ids) {
        int n_ids = MIN(MAX(id + 1, 2 * tokenizer->n_ids), TOKENIZER_MAX_ID + 1);
        tokenizer->tokens = (TokenText *)reallocate(tokenizer->tokens, n_ids, sizeof(TokenText));
        memset(tokenizer->tokens + tokenizer->n_ids, 0, (n_ids - tokenizer->n_ids) * sizeof(TokenText));
        tokenizer->n_ids = n_ids;
    }
    TokenText *token = &tokenizer->tokens[id];
    free(token->bytes);
    token->bytes = (char *)allocate(text_bytes, 1);
    token->length = is_added ? -1 : bytes_of_spelling(token->bytes, text, text_bytes);
    if (token->length < 0) {
        memcpy(token->bytes, text, text_bytes);
        token->length = text_bytes;
    }
}

static inline bool tokenizer_has(const Tokenizer *tokenizer, int id) {
    return id >= 0 && id < tokenizer->n_ids && tokenizer->tokens[id].bytes;
}

static inline void tokenizer_add(Tokenizer *tokenizer, int id, const Json *entry) {
    const Json *content = json_get(entry, "content");
    tokenizer_set(tokenizer, id, json_string(content), content->count, true);
}

static inline void check_is_byte_level_bpe(const Json *root) {
    const Json *model = json_get(root, "model"), *decoder = json_find(root, "decoder");
    const char *model_type = json_string_or(model, "type", "BPE");  // older files leave it out
    const Json *steps = json_find(decoder, "decoders");
    if (steps && json_array(steps)->count == 1) decoder = &steps->items[0];
    const char *decoder_type = json_string_or(decoder, "type", "none");
    if (strcmp(model_type, "BPE") != 0 || strcmp(decoder_type, "ByteLevel") != 0) {
        fail_input(
            "%s: expected byte-level BPE, found the model %.40s with the decoder %.40s. Its tokens cannot be "
            "shown as text.",
            root->file, model_type, decoder_type);
    }
}

// Some checkpoints list their last added tokens only here.
static inline void add_tokens_of_config(Tokenizer *tokenizer, const char *path) {
    Json *config = json_read_file(path);
    const Json *added = json_find(config, "added_tokens_decoder");
    for (int i = 0; added && i < json_object(added)->count; i++) {
        const Json *entry = &added->items[i];
        char *end = NULL;
        long id = strtol(entry->key, &end, 10);
        if (end == entry->key || *end || id < 0 || id > TOKENIZER_MAX_ID) {
            json_fail(entry, "expected a token id from 0 to %d as the key.", TOKENIZER_MAX_ID);
        }
        if (!tokenizer_has(tokenizer, (int)id)) tokenizer_add(tokenizer, (int)id, entry);
    }
    json_free(config);
}

static inline Tokenizer tokenizer_open(const char *model_folder) {
    char *path = format_text("%s/tokenizer.json", model_folder);
    Json *root = json_read_file(path);
    free(path);
    check_is_byte_level_bpe(root);

    Tokenizer tokenizer = {NULL, 0};
    const Json *vocabulary = json_object(json_get(json_get(root, "model"), "vocab"));
    for (int i = 0; i < vocabulary->count; i++) {
        const Json *entry = &vocabulary->items[i];
        tokenizer_set(&tokenizer, (int)json_int(entry, 0, TOKENIZER_MAX_ID), entry->key, entry->key_bytes, false);
    }
    const Json *added = json_find(root, "added_tokens");
    for (int i = 0; added && i < json_array(added)->count; i++) {
        const Json *entry = &added->items[i];
        tokenizer_add(&tokenizer, (int)json_int(json_get(entry, "id"), 0, TOKENIZER_MAX_ID), entry);
    }
    json_free(root);

    path = format_text("%s/tokenizer_config.json", model_folder);
    if (path_exists(path)) add_tokens_of_config(&tokenizer, path);
    free(path);
    while (tokenizer.n_ids > 0 && !tokenizer_has(&tokenizer, tokenizer.n_ids - 1)) tokenizer.n_ids--;
    return tokenizer;
}

static inline void tokenizer_free(Tokenizer *tokenizer) {
    for (int id = 0; id < tokenizer->n_ids; id++) free(tokenizer->tokens[id].bytes);
    free(tokenizer->tokens);
    memset(tokenizer, 0, sizeof *tokenizer);
}

// ---------------------------------------------------------------------------------------------------------------------
// Printing

// The tokens' bytes, to be freed. An id without an entry gives "<id 248100>".
static inline char *tokenizer_decode(const Tokenizer *tokenizer, const int *ids, int count, size_t *bytes) {
    char *text = NULL;
    FILE *stream = open_memstream(&text, bytes);
    if (!stream) fail_run("out of host memory");
    for (int i = 0; i < count; i++) {
        if (tokenizer_has(tokenizer, ids[i])) {
            fwrite(tokenizer->tokens[ids[i]].bytes, 1, tokenizer->tokens[ids[i]].length, stream);
        } else {
            fprintf(stream, "<id %d>", ids[i]);
        }
    }
    if (fclose(stream) != 0) fail_run("out of host memory");
    return text;
}

// Bytes that are not UTF-8, and control characters that would steer the terminal, print as \xNN.
static inline void tokenizer_print(FILE *out, const Tokenizer *tokenizer, const int *ids, int count) {
    size_t bytes = 0;
    char *text = tokenizer_decode(tokenizer, ids, count, &bytes);
    for (size_t at = 0; at < bytes;) {
        uint32_t character = 0;
        int length = utf8_decode(&character, text + at, bytes - at);
        if (character == '\n' || character == '\t' || (character >= ' ' && character < 0x7f) || character >= 0xa0) {
            fwrite(text + at, 1, length, out);
            at += length;
        } else {
            fprintf(out, "\\x%02x", (uint8_t)text[at++]);
        }
    }
    free(text);
}

// A token is marked if the row before it has it as its target: this shows the very arrays that the model reads.
static inline bool is_predicted(const Pack *pack, int row) {
    return row > 0 && pack->targets[row - 1] == pack->tokens[row];
}

static inline void tokenizer_print_pack(FILE *out, const Tokenizer *tokenizer, const Pack *pack, bool colour) {
    const char *mark = colour ? "\033[32m" : "[[", *unmark = colour ? "\033[0m" : "]]";
    fprintf(out, "pack of %d rows: %d tokens, %d of them %stargets%s\n", pack->rows, pack->n_tokens, pack->n_supervised,
            mark, unmark);
    for (int example = 0, start = 0, n_shown = 0; example < pack->n_examples; start += pack->lengths[example++]) {
        int end = start + pack->lengths[example], n_targets = 0;
        if (pack->is_padding[example]) {
            fprintf(out, "--- padding: rows %d to %d\n", start, end - 1);
            continue;
        }
        for (int row = start; row < end; row++) n_targets += pack->targets[row] >= 0;
        if (pack->n_pairs > 0) {
            fprintf(out, "--- pair %d, %s", n_shown / 2 + 1, n_shown % 2 == 0 ? "chosen" : "rejected");
        } else {
            fprintf(out, "--- example %d", n_shown + 1);
        }
        n_shown++;
        fprintf(out, ": rows %d to %d, positions %d to %d, %d targets\n", start, end - 1, pack->position_ids[start],
                pack->position_ids[end - 1], n_targets);
        for (int first = start, last = start; first < end; first = last) {
            bool marked = is_predicted(pack, first);
            while (last < end && is_predicted(pack, last) == marked) last++;
            if (marked) fputs(mark, out);
            tokenizer_print(out, tokenizer, pack->tokens + first, last - first);
            if (marked) fputs(unmark, out);
        }
        fputc('\n', out);
    }
}
