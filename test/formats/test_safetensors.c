#include <math.h>

#include "kernels/numbers.h"
#include "lib/formats/safetensors.h"
#include "test/check.h"

#define ENTRY(name, dtype, shape, offsets) \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" offsets "]}"

static void write_by_hand(const char *path, const char *header, size_t data_bytes) {
    uint64_t header_bytes = strlen(header);
    File file = file_create(path);
    file_write(&file, &header_bytes, 8, 0);
    file_write(&file, header, header_bytes, 8);
    CHECK(ftruncate(file.descriptor, (off_t)(8 + header_bytes + data_bytes)) == 0);
    file_close(&file);
}

static float from_half(uint16_t bits, Dtype dtype) {
    float x = 0;
    floats_from_dtype(&x, &bits, 1, dtype);
    return x;
}

static uint16_t to_half(float x, Dtype dtype) {
    uint16_t bits = 0;
    floats_to_dtype(&bits, &x, 1, dtype);
    return bits;
}

// Every finite value against its definition, and the rounding on either side of every tie.
static void check_half_format(Dtype dtype, int mantissa_bits, int bias) {
    int infinity = (2 * bias + 1) << mantissa_bits;
    for (int bits = 0; bits < infinity; bits++) {
        int exponent = bits >> mantissa_bits, mantissa = bits - (exponent << mantissa_bits);
        double step = ldexp(1, MAX(exponent, 1) - bias - mantissa_bits);
        float x = (float)((mantissa + (exponent ? 1 << mantissa_bits : 0)) * step), tie = (float)(x + step / 2);
        CHECK(from_half(bits, dtype) == x && bits_of_float(from_half(bits | 0x8000, dtype)) == bits_of_float(-x));
        CHECK(to_half(x, dtype) == bits && to_half(-x, dtype) == (bits | 0x8000));
        CHECK(to_half(tie, dtype) == bits + bits % 2);
        CHECK(to_half(nextafterf(tie, 0), dtype) == bits && to_half(nextafterf(tie, INFINITY), dtype) == bits + 1);
    }
    CHECK(from_half(infinity, dtype) == INFINITY && to_half(-INFINITY, dtype) == (infinity | 0x8000));
    CHECK(isnan(from_half(infinity + 1, dtype)) && isnan(from_half(to_half(NAN, dtype), dtype)));
}

static void half_formats_round_to_nearest_even(void) {
    check_half_format(DTYPE_F16, 10, 15);
    check_half_format(DTYPE_BF16, 7, 127);
}

static void i8_rounds_and_saturates(void) {
    float values[] = {-300, -128, -1.5f, 2.5f, 127, INFINITY};
    const float expected[] = {-128, -128, -2, 2, 127, 127};
    floats_to_dtype(values, values, COUNT_OF(values), DTYPE_I8);
    floats_from_dtype(values, values, COUNT_OF(values), DTYPE_I8);
    for (int i = 0; i < COUNT_OF(values); i++) CHECK(values[i] == expected[i]);
}

static void written_tensors_read_back_in_pieces(void) {
    enum { ROWS = 7, COLUMNS = 429, N = ROWS * COLUMNS };
    StoredTensor written[] = {{.name = "z", .dtype = DTYPE_F32, .n_dims = 2, .shape = {ROWS, COLUMNS}},
                              {.name = "a\"quoted", .dtype = DTYPE_BF16, .n_dims = 1, .shape = {N}},
                              {.name = "m", .dtype = DTYPE_F16, .n_dims = 3, .shape = {COLUMNS, 1, ROWS}},
                              {.name = "low", .dtype = DTYPE_I8, .n_dims = 1, .shape = {N}}};
    float values[N];
    File file = file_create("model.safetensors");
    TensorHeader header = safetensors_header(written, 4, NULL);
    uint64_t file_bytes = header.file_bytes;
    file_write(&file, header.data, header.bytes, 0);
    free(header.data);
    CHECK(written[0].offset == header.bytes && header.bytes % 8 == 0);
    for (int t = 0; t < 4; t++) {
        for (int i = 0; i < N; i++) values[i] = (float)(i % 101 - t);
        floats_to_dtype(values, values, N, written[t].dtype);
        file_write(&file, values, written[t].bytes, written[t].offset);
    }
    file_close(&file);

    Safetensors checkpoint = safetensors_open(".");
    CHECK(checkpoint.n_tensors == 4 && !checkpoint.has_index && checkpoint.files[0].file.bytes == file_bytes);
    CHECK(!safetensors_find(&checkpoint, "a"));
    CHECK_TEXT(shape_text(checkpoint.tensors[2].shape, checkpoint.tensors[2].n_dims).text, "[429, 1, 7]");
    for (int t = 0; t < 4; t++) {
        const StoredTensor *tensor = safetensors_find(&checkpoint, written[t].name);
        CHECK(tensor == &checkpoint.tensors[t] && tensor->offset == written[t].offset && tensor->elements == N);
        values[N - 10] = -99;
        safetensors_read(values, &checkpoint, tensor, 5, N - 10);
        for (int i = 0; i < N - 10; i++) CHECK(values[i] == (float)((i + 5) % 101 - t));
        CHECK(values[N - 10] == -99);
        CHECK_REFUSED(safetensors_read(values, &checkpoint, tensor, N - 1, 2), "*has 3,003 elements, too few*");
    }
    safetensors_close(&checkpoint);
}

static void offsets_beyond_4_gib_and_other_dtypes(void) {
    write_by_hand("f",
                  "{" ENTRY("last", "F32", "", "5000000000,5000000004") "," ENTRY(
                      "none", "F32", "0,3", "0,0") "," ENTRY("big", "F8_E4M3", "5000000000", "0,5000000000") "}",
                  5000000004);
    Safetensors checkpoint = safetensors_open_file("f");
    const StoredTensor *big = safetensors_find(&checkpoint, "big"), *last = safetensors_find(&checkpoint, "last");
    CHECK(big->bytes == 5000000000 && last->offset == checkpoint.files[0].data_start + big->bytes);
    float value = 1;
    safetensors_read(&value, &checkpoint, last, 0, 1);
    CHECK(value == 0);
    CHECK_REFUSED(safetensors_read(&value, &checkpoint, big, 0, 1), "f: big: *found F8_E4M3*quantised*");
    safetensors_close(&checkpoint);
}

static void damaged_headers_are_refused(void) {
    const struct {
        const char *header;
        size_t data_bytes;
        const char *message;
    } cases[] = {
        {"{" ENTRY("a", "F32", "2", "0,8") "}", 7, "f: expected 70 bytes, found 69*"},
        {"{" ENTRY("a", "F32", "2", "0,8") "}", 9, "f: expected 70 bytes, found 71*"},
        {"{" ENTRY("a", "F32", "3", "0,8") "}", 8, "*\"a\": expected 12 bytes for F32 ?3?, found 8."},
        {"{" ENTRY("a", "F32", "2", "4,12") "}", 12, "*leave a gap*"},
        {"{" ENTRY("a", "F32", "2", "0,8") "," ENTRY("b", "F32", "2", "4,12") "}", 12, "*b to start*overlap*"},
        {"{" ENTRY("a", "F32", "2", "8,0") "}", 8, "*data_offsets*from 8 to*found 0."},
        {"{" ENTRY("a", "F32", "2", "0") "}", 8, "*expected 2 data_offsets*"},
        {"{" ENTRY("a", "F32", "-2", "0,8") "}", 8, "*shape*found -2."},
        {"{" ENTRY("a", "F32", "4294967296,4294967296", "0,0") "}", 0, "*more elements than any file*"},
        {"{" ENTRY("a", "F32", "1,1,1,1,1,1,1,1,1", "0,4") "}", 4, "*at most 8 dimensions*"},
        {"{" ENTRY("a", "U8", "1", "0,9223372036854775807") "}", 1, "f: expected 9,223,372,*"},
        {"{" ENTRY("a\\u0000b", "F32", "1", "0,4") "}", 4, "*zero byte*"},
        {"{\"a\":{\"shape\":[]}}", 0, "*\"a\": expected a value for \"dtype\"*"},
        {"[]", 0, "f, line 1: expected an object*"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_by_hand("f", cases[i].header, cases[i].data_bytes);
        CHECK_REFUSED(safetensors_open_file("f"), cases[i].message);
    }
    CHECK(truncate("f", 9) == 0);
    CHECK_REFUSED(safetensors_open_file("f"), "f: expected at least 10 bytes, found 9*");
    write_text("f", "");
    CHECK_REFUSED(safetensors_open_file("f"), "f: expected at least 8 bytes, found 0*");
    write_text("f", "<!DOCTYPE html>");
    CHECK_REFUSED(safetensors_open_file("f"), "f: not a safetensors file*");
}

static Safetensors open_with_map(const char *weight_map) {
    char *index = format_text("{\"metadata\": {}, \"weight_map\": {%s}}", weight_map);
    write_text("model/model.safetensors.index.json", index);
    free(index);
    return safetensors_open("model");
}

static void an_index_names_files_of_its_folder(void) {
    make_directories("model");
    CHECK_REFUSED(safetensors_open("model"), "model: expected model.safetensors or *found neither*");
    write_by_hand("model/two", "{" ENTRY("a", "F32", "1", "0,4") "," ENTRY("c", "F16", "1", "4,6") "}", 6);
    write_by_hand("model/three", "{" ENTRY("a", "F32", "1", "0,4") "}", 4);
    write_by_hand("blob", "{" ENTRY("b", "BF16", "2", "0,4") "}", 4);
    CHECK(symlink("../blob", "model/one") == 0);

    Safetensors checkpoint = open_with_map("\"a\": \"two\", \"b\": \"one\", \"c\": \"two\"");
    CHECK(checkpoint.has_index && checkpoint.n_files == 2 && checkpoint.n_tensors == 3);
    CHECK(checkpoint.files[1].first_tensor == 1 && checkpoint.files[1].n_tensors == 2);
    CHECK_TEXT(checkpoint.files[safetensors_find(&checkpoint, "b")->file].name, "one");
    safetensors_close(&checkpoint);

    const char *outside[] = {"\"b\": \"../blob\"", "\"b\": \"/blob\"", "\"b\": \"..\"", "\"b\": \"\""};
    for (int i = 0; i < COUNT_OF(outside); i++) CHECK_REFUSED(open_with_map(outside[i]), "*a file in this folder*");
    CHECK_REFUSED(open_with_map("\"a\": \"four\""), "model/four: *missing*");
    CHECK_REFUSED(open_with_map("\"a\": \"one\""), "*\"a\": one has no such tensor*");
    CHECK_REFUSED(open_with_map("\"a\": \"one\", \"b\": \"two\""), "*\"a\": one has no such tensor*");
    CHECK_REFUSED(open_with_map("\"a\": \"three\", \"c\": \"two\""), "model/t*: a is also in t*");
    CHECK_REFUSED(open_with_map(""), "*names no tensor*");
}

int main(void) {
    RUN(half_formats_round_to_nearest_even);
    RUN(i8_rounds_and_saturates);
    RUN(written_tensors_read_back_in_pieces);
    RUN(offsets_beyond_4_gib_and_other_dtypes);
    RUN(damaged_headers_are_refused);
    RUN(an_index_names_files_of_its_folder);
    return tests_exit_status();
}
