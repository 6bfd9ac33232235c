#include "kernels/numbers.h"
#include "lib/base/crc32.h"
#include "test/check.h"

static uint32_t bit_by_bit(const uint8_t *data, size_t bytes) {
    uint32_t crc = ~0u;
    for (size_t bit = 0; bit < 8 * bytes; bit++) {
        crc = (crc >> 1) ^ ((crc ^ (data[bit / 8] >> bit % 8)) & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

static void crc32_has_the_standard_check_value(void) {
    CHECK(crc32_update(0, "123456789", 9) == 0xcbf43926);
    CHECK(crc32_update(0, NULL, 0) == 0);
}

static void crc32_is_the_same_however_the_bytes_are_split(void) {
    uint8_t data[1000];
    for (int i = 0; i < COUNT_OF(data); i++) data[i] = (uint8_t)random_bits(1, i);
    uint32_t whole = bit_by_bit(data, sizeof data);
    for (size_t cut = 0; cut <= sizeof data; cut++) {
        size_t rest = sizeof data - cut;
        uint32_t front = crc32_update(0, data, cut);
        CHECK(front == bit_by_bit(data, cut));
        CHECK(crc32_update(front, data + cut, rest) == whole);
        CHECK((crc32_of_block(data, cut, rest) ^ crc32_of_block(data + cut, rest, 0)) == whole);
    }
}

int main(void) {
    RUN(crc32_has_the_standard_check_value);
    RUN(crc32_is_the_same_however_the_bytes_are_split);
    return tests_exit_status();
}
