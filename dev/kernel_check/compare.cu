// The harness's comparisons, row by row on the GPU.
#include <cmath>

#include "dev/kernel_check/internal.cuh"

struct RowDifference {
    double error_squares, reference_squares;
    unsigned long long different, first_different;  // elements whose bits differ, and the first one's column
    unsigned largest;                               // magnitude_bits() of the values found
};

struct Rows {
    const char *data;
    size_t stride_bytes;
};

static __device__ double value_at(const char *element, Type type) {
    if (type == Type::BF16) return bf16_to_float(*(const bf16 *)element);
    if (type == Type::F32) return *(const float *)element;
    return type == Type::F64 ? *(const double *)element : 0;
}

// One warp a row.
static __global__ void compare_kernel(RowDifference *out, Rows found, Rows reference, size_t columns, Type type,
                                      size_t element_bytes) {
    RowDifference row = {0, 0, 0, columns, 0};
    for (size_t column = threadIdx.x; column < columns; column += 32) {
        const char *a = found.data + blockIdx.x * found.stride_bytes + column * element_bytes;
        const char *b = reference.data + blockIdx.x * reference.stride_bytes + column * element_bytes;
        double expected = value_at(b, type), error = value_at(a, type) - expected;
        row.error_squares += error * error;
        row.reference_squares += expected * expected;
        row.largest = max(row.largest, magnitude_bits(value_at(a, type)));
        bool differs = false;
        for (size_t i = 0; i < element_bytes; i++) differs |= a[i] != b[i];
        if (differs && row.different++ == 0) row.first_different = column;
    }
    for (int distance = 16; distance > 0; distance /= 2) {
        row.error_squares += __shfl_xor_sync(~0u, row.error_squares, distance);
        row.reference_squares += __shfl_xor_sync(~0u, row.reference_squares, distance);
        row.different += __shfl_xor_sync(~0u, row.different, distance);
        row.first_different = min(row.first_different, __shfl_xor_sync(~0u, row.first_different, distance));
    }
    row.largest = __reduce_max_sync(~0u, row.largest);
    if (threadIdx.x == 0) out[blockIdx.x] = row;
}

static Rows rows_of(const View &view, const char *array) {
    return {array + view.first * view.storage->element_bytes, view.stride * view.storage->element_bytes};
}

static std::vector<RowDifference> differences(const View &view, Rows reference) {
    if (view.n_rows * view.n_columns == 0) fail_run("%s is empty, so comparing it shows nothing", view.name.c_str());
    std::vector<RowDifference> rows(view.n_rows);
    Temporary out(rows.size() * sizeof(RowDifference));
    launch(compare_kernel, view.n_rows, 32, 0, (RowDifference *)out.data, rows_of(view, view.storage->gpu), reference,
           view.n_columns, view.storage->type, view.storage->element_bytes);
    device_download(rows.data(), out.data, rows.size() * sizeof(RowDifference));
    return rows;
}

static std::vector<RowDifference> differences(const View &view, const View &reference) {
    if (view.n_rows != reference.n_rows || view.n_columns != reference.n_columns ||
        view.storage->type != reference.storage->type) {
        fail_run("%s and %s differ in shape or type", view.name.c_str(), reference.name.c_str());
    }
    return differences(view, rows_of(reference, reference.storage->gpu));
}

static std::vector<RowDifference> differences_from_twin(const View &view) {
    if (!view.storage->twin) fail_run("the twin has not used %s", view.name.c_str());
    Storage *storage = view.storage;
    if (!storage->twin_on_gpu) {
        storage->twin_on_gpu = std::make_unique<Temporary>(storage->bytes);
        device_upload(storage->twin_on_gpu->data, storage->twin, storage->bytes);
    }
    return differences(view, rows_of(view, storage->twin_on_gpu->data));
}

// "3-7, 64 (6 of 128)": the rows for which `is_bad` holds, or "" if there is none.
static std::string list_rows(size_t n_rows, const std::function<bool(size_t)> &is_bad) {
    std::string list;
    size_t count = 0;
    for (size_t row = 0, runs = 0; row < n_rows; row++) {
        if (!is_bad(row)) continue;
        size_t first = row;
        while (row + 1 < n_rows && is_bad(row + 1)) row++;
        count += row - first + 1;
        if (++runs <= 8)
            list += (runs > 1 ? ", " : "") + (first == row ? text("%zu", row) : text("%zu-%zu", first, row));
    }
    return count ? list + text(" (%zu of %zu)", count, n_rows) : "";
}

static void judge_errors(const View &view, const std::vector<RowDifference> &rows, Limits limits) {
    if (view.storage->type == Type::BYTES) fail_run("%s has no number format", view.name.c_str());
    auto relative = [](double error, double reference) { return error == 0 ? 0 : sqrt(error / reference); };
    double error_squares = 0, reference_squares = 0, worst = 0;
    for (const RowDifference &row : rows) {
        error_squares += row.error_squares;
        reference_squares += row.reference_squares;
    }
    double floor = limits.row_floor * limits.row_floor * reference_squares / rows.size();
    auto row_error = [&](size_t i) { return relative(rows[i].error_squares, fmax(rows[i].reference_squares, floor)); };
    for (size_t i = 0; i < rows.size(); i++) worst = fmax(worst, row_error(i));

    double overall = relative(error_squares, reference_squares);
    std::string bad_rows = list_rows(rows.size(), [&](size_t i) { return !(row_error(i) <= limits.worst_row); });
    const char *name = view.name.c_str();
    note_error(view.name, overall, rows.size() > 1 ? worst : NAN);
    expect(std::isfinite(reference_squares), text("%s: the reference is not finite", name));
    expect(overall <= limits.overall, text("%s: error %.2e is over %.1e", name, overall, limits.overall));
    expect(bad_rows.empty(), text("%s: over %.1e in rows %s", name, limits.worst_row, bad_rows.c_str()));
}

static void judge_bits(const View &view, const std::vector<RowDifference> &rows, const std::string &reference) {
    unsigned long long different = 0, first_column = 0;
    for (const RowDifference &row : rows) {
        if (different == 0) first_column = row.first_different;
        different += row.different;
    }
    std::string bad_rows = list_rows(rows.size(), [&](size_t i) { return rows[i].different > 0; });
    expect(different == 0, text("%s: %llu elements differ from %s, the first in column %llu; rows %s",
                                view.name.c_str(), different, reference.c_str(), first_column, bad_rows.c_str()));
}

void expect_close(const View &view, Limits limits) { judge_errors(view, differences_from_twin(view), limits); }

void expect_close(const View &view, const View &reference, Limits limits) {
    judge_errors(view, differences(view, reference), limits);
}

void expect_twin_bits(const View &view) { judge_bits(view, differences_from_twin(view), "the twin's"); }

void expect_same_bits(const View &view, const View &reference) {
    judge_bits(view, differences(view, reference), reference.name);
}

void expect_maximum(const View &array, const std::vector<View> &written, float at_least) {
    if (!array.storage->maximum) fail_run("%s has no maximum", array.name.c_str());
    uint32_t expected = magnitude_bits(at_least);
    for (const View &part : written) {
        for (const RowDifference &row : differences(part, part)) expected = MAX(expected, row.largest);
    }
    float found, largest = float_of_bits(expected);
    read_array(&found, array.storage->maximum, false);
    expect(found == largest || (std::isnan(found) && std::isnan(largest)),
           text("%s: its maximum reads %g, and is %g", array.name.c_str(), found, largest));
}

void expect_maximum(const View &written) { expect_maximum(written, {written}); }

void expect_poisoned(const View &view) {
    size_t row_bytes = view.n_columns * view.storage->element_bytes;
    Temporary poison(row_bytes);
    set_bytes(poison.data, 0xff, row_bytes);
    judge_bits(view, differences(view, Rows{poison.data, 0}), "the poison");
}
