// The input is tokenizer.json and tokenizer_config.json. What opens prints a pack of its first and last ids.
#include "dev/fuzz/harness.h"
#include "tokenizer.h"

static void fuzz(char *data, size_t bytes) {
    const char *names[] = {"tokenizer.json", "tokenizer_config.json"};
    Piece files[COUNT_OF(names)] = {0};
    split_input(files, COUNT_OF(names), data, bytes);
    write_pieces(names, files, COUNT_OF(names));

    Tokenizer tokenizer = tokenizer_open(".");
    uint32_t stored[32];
    for (int i = 0; i < COUNT_OF(stored); i++) {
        stored[i] = (i < 24 ? i : MAX(tokenizer.n_ids + 25 - i, 0)) | (i % 8 < 4 ? TOKEN_IS_TARGET : 0);
    }
    Pack pack = pack_create(ROW_MULTIPLE);
    pack_append(&pack, stored, COUNT_OF(stored));
    pack_finish(&pack);
    tokenizer_print_pack(discard, &tokenizer, &pack, false);
    pack_free(&pack);
    tokenizer_free(&tokenizer);
}
