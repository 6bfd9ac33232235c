#include "test/check.h"
#include "tokenizer.h"

static Tokenizer open_tokenizer(const char *type, const char *decoder, const char *vocabulary) {
    char *text = format_text(
        "{\"added_tokens\": [{\"id\": 8, \"content\": \"<end \\u00e9>\"}], \"decoder\": %s,"
        "\"model\": {\"type\": \"%s\", \"vocab\": {%s}}}",
        decoder, type, vocabulary);
    write_text("tokenizer.json", text);
    free(text);
    return tokenizer_open(".");
}

#define BYTE_LEVEL "{\"type\": \"ByteLevel\"}"
// "Hi", " there", a newline, the two halves of an e with an accent, an escape, a zero byte, and plain text.
#define VOCABULARY                                                                                     \
    "\"Hi\": 0, \"\\u0120there\": 1, \"\\u010a\": 2, \"\\u00c3\": 3, \"\\u00a9\": 4, \"\\u011b\": 5, " \
    "\"\\u0100\": 6, \"a b\": 7"

static void the_alphabet_spells_each_byte_once(void) {
    uint32_t next_stand_in = 0x100;
    int n_letters = 0;
    for (int byte = 0; byte < 256; byte++) {
        bool visible = (byte >= '!' && byte <= '~') || (byte >= 0xa1 && byte <= 0xac) || byte >= 0xae;
        CHECK(byte_of_character(visible ? (uint32_t)byte : next_stand_in++) == byte);
    }
    for (uint32_t character = 0; character < 0x1000; character++) n_letters += byte_of_character(character) >= 0;
    CHECK(n_letters == 256);
}

static void tokens_print_as_text(void) {
    write_text("tokenizer_config.json",
               "{\"added_tokens_decoder\": {\"8\": {\"content\": \"other\"}, \"10\": {\"content\": \"<think>\"}}}");
    Tokenizer tokenizer = open_tokenizer("BPE", BYTE_LEVEL, VOCABULARY);
    const int text[] = {0, 1, 2, 3, 4, 7, 8, 10}, odd[] = {3, 0, 5, 6, 9, 11, -1, 3};
    CHECK_PRINTS(tokenizer_print(out, &tokenizer, text, 8), "Hi there\n\u00e9a b<end \u00e9><think>");
    CHECK_PRINTS(tokenizer_print(out, &tokenizer, odd, 8), "\\xc3Hi\\x1b\\x00<id 9><id 11><id -1>\\xc3");
    CHECK(tokenizer.n_ids == 11);
    tokenizer_free(&tokenizer);
}

static void other_tokenizers_are_refused_by_name(void) {
    CHECK_REFUSED(tokenizer_open("."), "./tokenizer.json: cannot open*");
    CHECK_REFUSED(open_tokenizer("Unigram", BYTE_LEVEL, ""), "*expected byte-level BPE, found the model Unigram*");
    CHECK_REFUSED(open_tokenizer("BPE", "{\"type\": \"Metaspace\"}", ""), "*with the decoder Metaspace*");
    CHECK_REFUSED(open_tokenizer("BPE", "null", ""), "*with the decoder none*");
    CHECK_REFUSED(open_tokenizer("BPE", BYTE_LEVEL, "\"a\": 4194304"), "*\"a\": *from 0 to 4194303*");
    write_text("tokenizer_config.json", "{\"added_tokens_decoder\": {\"-1\": {\"content\": \"a\"}}}");
    CHECK_REFUSED(open_tokenizer("BPE", BYTE_LEVEL, ""), "./tokenizer_config.json, line 1: \"-1\": *a token id*");
}

static void a_pack_shows_boundaries_and_targets(void) {
    Tokenizer tokenizer = open_tokenizer("BPE", "{\"type\": \"Sequence\", \"decoders\": [" BYTE_LEVEL "]}", VOCABULARY);
    const uint32_t stored[] = {0, 1 | TOKEN_IS_TARGET, 7 | TOKEN_IS_TARGET, 2, 0 | TOKEN_IS_TARGET};
    Pack pack = pack_create(ROW_MULTIPLE);
    pack_append(&pack, stored, 5);
    pack_append(&pack, stored + 1, 1);
    pack_finish(&pack);
    for (int colour = 0; colour < 2; colour++) {
        const char *on = colour ? "\033[32m" : "[[", *off = colour ? "\033[0m" : "]]";
        char *expected = format_text(
            "pack of 128 rows: 6 tokens, 3 of them %stargets%s\n"
            "--- example 1: rows 0 to 4, positions 0 to 4, 3 targets\n"
            "Hi%s therea b%s\n%sHi%s\n"
            "--- example 2: rows 5 to 5, positions 0 to 0, 0 targets\n"
            " there\n"
            "--- padding: rows 6 to 127\n",
            on, off, on, off, on, off);
        CHECK_PRINTS(tokenizer_print_pack(out, &tokenizer, &pack, colour), expected);
        free(expected);
    }
    pack_free(&pack);
    tokenizer_free(&tokenizer);
}

int main(void) {
    RUN(the_alphabet_spells_each_byte_once);
    RUN(tokens_print_as_text);
    RUN(other_tokenizers_are_refused_by_name);
    RUN(a_pack_shows_boundaries_and_targets);
    return tests_exit_status();
}
