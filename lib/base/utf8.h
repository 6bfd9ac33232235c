// UTF-8, one character at a time.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Returns the character's bytes, or 0 if `text` does not start with a whole, well-formed one. `bytes` is at least 1.
static inline int utf8_decode(uint32_t *character, const char *text, size_t bytes) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    uint32_t code = (uint8_t)text[0];
    int length = code < 0x80 ? 1 : code < 0xc0 ? 0 : code < 0xe0 ? 2 : code < 0xf0 ? 3 : code < 0xf8 ? 4 : 0;
    if (length == 0 || (size_t)length > bytes) return 0;
    if (length > 1) code &= 0x7fu >> length;
    for (int i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80) return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    if (code < smallest[length] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return 0;
    *character = code;
    return length;
}

// Returns the bytes written, 1 to 4.
static inline int utf8_encode(char *out, uint32_t character) {
    static const uint8_t lead[] = {0, 0, 0xc0, 0xe0, 0xf0};
    int length = character < 0x80 ? 1 : character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
    for (int i = length - 1; i > 0; i--, character >>= 6) out[i] = (char)(0x80 | (character & 0x3f));
    out[0] = (char)(lead[length] | character);
    return length;
}
