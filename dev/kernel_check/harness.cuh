// Checks and times CUDA ops against their CPU twins. A case is written once and runs on both sides: inside run_both(),
// OP(name) is that side's function, and an Array or a Pack converts to that side's pointer.
#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/product.h"

// ---------------------------------------------------------------------------------------------------------------
// Cases

enum Size { SMALL, LARGE };  // --quick runs only the small ones, once, without timing
using Action = std::function<void()>;

void add_case(Size size, const std::string &name, Action body);
std::string text(const char *format, ...) PRINTF_LIKE(1);

// CASES { add_case(...); ... }, once in a file.
#define CASES                                                             \
    static void add_cases();                                              \
    [[maybe_unused]] static const bool cases_added = (add_cases(), true); \
    static void add_cases()

// ---------------------------------------------------------------------------------------------------------------
// Arrays. They lie between guard bytes and last until their case ends. The twin's copy is taken from the GPU's when
// the twin first uses it; from then on each side keeps its own results.

enum class Type { BYTES, BF16, F32, F64 };  // BYTES can only be compared by their bits
struct Storage;

// A rectangle of an array, for comparisons.
struct View {
    Storage *storage;
    std::string name;
    size_t first, n_rows, n_columns, stride;  // in elements

    View rows(size_t first_row, size_t count) const;
    View columns(size_t first_column, size_t count, const char *new_name = nullptr) const;
};

View new_array(const char *name, Type type, size_t element_bytes, size_t rows, size_t columns);
void *data_on_this_side(Storage *storage);
Tensor *tensor_on_this_side(const View &array);
void fill_normal(const View &view, float deviation, float mean);  // the fills and write_array() set both sides
void fill_uniform(const View &view, float low, float high);
void write_array(Storage *storage, const void *values, size_t bytes);
void read_array(void *values, Storage *storage, bool twin);

template <typename T>
struct Array : View {
    operator T *() const { return (T *)data_on_this_side(storage); }
    Tensor *tensor() const { return tensor_on_this_side(*this); }
    void write(const std::vector<T> &values) const { write_array(storage, values.data(), values.size() * sizeof(T)); }
    std::vector<T> read(bool twin = false) const {
        std::vector<T> values(n_rows * n_columns);
        read_array(values.data(), storage, twin);
        return values;
    }
};

// For outputs and scratch: every byte is 0xff, which is a NaN in each format.
template <typename T = floatX>
Array<T> poisoned(const char *name, size_t rows, size_t columns) {
    Type type = std::is_same_v<T, bf16>     ? Type::BF16
                : std::is_same_v<T, float>  ? Type::F32
                : std::is_same_v<T, double> ? Type::F64
                                            : Type::BYTES;
    return {new_array(name, type, sizeof(T), rows, columns)};
}

// Random values depend on the case's name and on how many fills came before in it.
template <typename T = floatX>
Array<T> normal(const char *name, size_t rows, size_t columns, float deviation = 1, float mean = 0) {
    Array<T> array = poisoned<T>(name, rows, columns);
    fill_normal(array, deviation, mean);
    return array;
}

template <typename T>
Array<T> from_values(const char *name, size_t rows, size_t columns, const std::vector<T> &values) {
    Array<T> array = poisoned<T>(name, rows, columns);
    array.write(values);
    return array;
}

View copy_of(const View &view);  // the GPU's present values, in a new array

template <typename T>
Array<T> copy_of(const Array<T> &array) {
    return {copy_of((const View &)array)};
}

// From now on the array's tensor has a maximum, which starts at `start`: a NaN, unless the op only raises it.
void add_maximum(const View &array, float start = NAN);
void expect_maximum(const View &written);  // the GPU's is that of the values in this part of its array
void expect_maximum(const View &array, const std::vector<View> &written, float at_least = 0);

// Room for the FP8 copies of an op that casts its own result. They must have the bits of cast_e4m3().
struct Copies {
    Copies(size_t rows, size_t columns, bool with_rows = false);
    Tensor tensor() const;
    void take_maximum_of(Array<floatX> values) const;  // as a forward op would leave it
    void expect_cast_of(Array<floatX> values) const;   // the GPU's

    bool with_rows;
    Array<uint8_t> by_rows, by_columns;
    Array<float> scale, maximum;
};

// A tensor with INT8 copies, and `plain` as its ready form.
struct Int8Copies {
    explicit Int8Copies(Array<floatX> plain);
    Tensor tensor() const;
    void expect_same_as(const Int8Copies &other, unsigned forms) const;  // both the GPU's
    void expect_twins(unsigned forms) const;                             // but for the order of a rotation's sums

    Array<floatX> plain;
    Array<int8_t> by_rows, by_columns;
    Array<float> row_scales, column_scales;
};

// Room for gate_up in a format for keeping; none in FORMAT_FLOATX.
struct KeptGateUp {
    KeptGateUp(Array<floatX> plain, Format format);
    Tensor tensor() const;

    Array<floatX> plain;
    Format format;
    Array<uint8_t> bytes, scales;
};

void free_arrays();                        // all of them, before their case ends
void share_gpu_values(const View &array);  // the twin goes on from the GPU's values of this whole array

struct Pack {
    explicit Pack(const std::vector<int> &lengths);  // in row order; they add up to a multiple of ROW_MULTIPLE
    operator const PackLayout *() const;
    int rows, n_tiles;
    PackLayout gpu, twin;
};

inline const std::vector<int> TYPICAL_LENGTHS = {1243, 1557, 906, 2035, 831, 866, 309, 445};  // 8,192 rows

// ---------------------------------------------------------------------------------------------------------------
// Running

void *function_on_this_side(const char *name, void *cuda_function);
#define OP(name) ((decltype(&name))function_on_this_side(#name, (void *)&name))

// Runs `ops` on the GPU twice from the same state, with the workspace poisoned. The case fails if the two runs differ
// in any bit of any array, or if a guard is damaged.
void run_gpu(const Action &ops);
void run_both(const Action &ops);  // on the twin, then run_gpu()

// Adds the median time to the case's line, with the rate from the ops' own OpScope. L2 is flushed before each of the
// many runs, which change the arrays: compare first. Does nothing in a small case.
void time_gpu(const char *label, const Action &ops);

// ---------------------------------------------------------------------------------------------------------------
// Expectations. A NaN or an infinity on either side is never close.

// Relative L2 errors. A row whose norm is under `row_floor` times the typical row's is measured against that instead.
struct Limits {
    double overall, worst_row, row_floor = 0.1;
};

// Both sides compute in fp32 and round once, so a bf16 result differs by one last place, and rarely.
constexpr Limits ROUNDED_ONCE = {5e-4, 3e-3};
constexpr Limits FP32_SUM = {2e-5, 1e-4};

void expect_close(const View &view, Limits limits);                         // the GPU's values against the twin's
void expect_close(const View &view, const View &reference, Limits limits);  // both the GPU's
void expect_twin_bits(const View &view);
void expect_same_bits(const View &view, const View &reference);  // both the GPU's
void expect_poisoned(const View &view);                          // nothing wrote here
void expect(bool condition, const std::string &complaint);
void note(const std::string &words);  // adds to the case's line
