// The harness's arrays: guards, random values, and the twin's copies.
#include <algorithm>

#include "dev/kernel_check/internal.cuh"

static constexpr size_t GUARD_BYTES = 4096;
static constexpr char GUARD = -2;  // read as a number of any format it is huge, so a stray read shows as well

View View::rows(size_t first_row, size_t count) const {
    if (first_row + count > n_rows) fail_run("%s has only %zu rows", name.c_str(), n_rows);
    return {storage, name, first + first_row * stride, count, n_columns, stride};
}

View View::columns(size_t first_column, size_t count, const char *new_name) const {
    if (first_column + count > n_columns) fail_run("%s has only %zu columns", name.c_str(), n_columns);
    return {storage, new_name ? new_name : name, first + first_column, n_rows, count, stride};
}

View new_array(const char *name, Type type, size_t element_bytes, size_t rows, size_t columns) {
    size_t bytes = rows * columns * element_bytes;
    char *memory;
    CUDA_CHECK(cudaMalloc(&memory, bytes + 2 * GUARD_BYTES));
    set_bytes(memory, GUARD, bytes + 2 * GUARD_BYTES);
    set_bytes(memory + GUARD_BYTES, 0xff, bytes);
    arrays.push_back(new Storage{name, type, element_bytes, bytes, memory + GUARD_BYTES, nullptr, {}, nullptr, {}});
    return {arrays.back(), name, 0, rows, columns, columns};
}

static void drop_twin_copy(Storage *storage) {
    if (storage->twin) free(storage->twin - GUARD_BYTES);
    storage->twin = nullptr;
}

void share_gpu_values(const View &array) { drop_twin_copy(array.storage); }

void free_arrays() {
    for (Storage *storage : arrays) {
        device_free(storage->gpu - GUARD_BYTES);
        drop_twin_copy(storage);
        delete storage;
    }
    arrays.clear();
}

void *data_on_this_side(Storage *storage) {
    if (on_twin && !storage->twin) {
        char *memory = (char *)malloc(storage->bytes + 2 * GUARD_BYTES);
        if (!memory) fail_run("out of host memory for %s", storage->name.c_str());
        device_download(memory, storage->gpu - GUARD_BYTES, storage->bytes + 2 * GUARD_BYTES);
        storage->twin = memory + GUARD_BYTES;
    }
    if (on_twin) storage->twin_on_gpu.reset();
    return on_twin ? storage->twin : storage->gpu;
}

Tensor *tensor_on_this_side(const View &array) {
    Storage *storage = array.storage;
    Tensor *tensor = &storage->tensors[on_twin];
    *tensor = plain_tensor((floatX *)data_on_this_side(storage), array.n_rows, array.n_columns);
    if (storage->maximum) tensor->maximum = (float *)data_on_this_side(storage->maximum);
    return tensor;
}

void add_maximum(const View &array, float start) {
    array.storage->maximum = from_values<float>((array.name + "'s maximum").c_str(), 1, 1, {start}).storage;
}

void check_guards() {
    auto intact = [](const char *guard) { return std::count(guard, guard + GUARD_BYTES, GUARD) == GUARD_BYTES; };
    for (const Storage *storage : arrays) {
        for (ptrdiff_t offset : {-(ptrdiff_t)GUARD_BYTES, (ptrdiff_t)storage->bytes}) {
            char guard[GUARD_BYTES];
            device_download(guard, storage->gpu + offset, GUARD_BYTES);
            std::string place = (offset < 0 ? "before " : "after ") + storage->name;
            expect(intact(guard), "the GPU wrote " + place);
            expect(!storage->twin || intact(storage->twin + offset), "the twin wrote " + place);
        }
    }
}

void write_array(Storage *storage, const void *values, size_t bytes) {
    if (bytes != storage->bytes) fail_run("%s has %zu bytes, not %zu", storage->name.c_str(), storage->bytes, bytes);
    device_upload(storage->gpu, values, bytes);
    drop_twin_copy(storage);
}

void read_array(void *values, Storage *storage, bool twin) {
    if (!twin) return device_download(values, storage->gpu, storage->bytes);
    if (!storage->twin) fail_run("the twin has not used %s", storage->name.c_str());
    memcpy(values, storage->twin, storage->bytes);
}

View copy_of(const View &view) {
    size_t size = view.storage->element_bytes, row_bytes = view.n_columns * size;
    View copy = new_array(view.name.c_str(), view.storage->type, size, view.n_rows, view.n_columns);
    CUDA_CHECK(cudaMemcpy2DAsync(copy.storage->gpu, row_bytes, view.storage->gpu + view.first * size,
                                 view.stride * size, row_bytes, view.n_rows, cudaMemcpyDeviceToDevice,
                                 cuda_stream(STREAM_COMPUTE)));
    return copy;
}

static __global__ void fill_kernel(char *data, Type type, size_t rows, size_t columns, size_t stride, bool is_normal,
                                   float scale, float shift, uint32_t seed) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < rows * columns; i += gridDim.x * blockDim.x) {
        float unit = random_signed_unit(seed, i);
        float value = shift + scale * (is_normal ? sqrtf(2) * erfinvf(unit) : unit);
        size_t at = i / columns * stride + i % columns;
        if (type == Type::BF16) ((bf16 *)data)[at] = bf16_nearest(value);
        if (type == Type::F32) ((float *)data)[at] = value;
        if (type == Type::F64) ((double *)data)[at] = value;
        if (type == Type::BYTES) ((int8_t *)data)[at] = (int8_t)floorf(value);
    }
}

static int blocks_for(size_t elements) { return (int)MIN(elements / 1024 + 1, (size_t)2048); }

static void fill(const View &view, bool is_normal, float scale, float shift) {
    Storage *storage = view.storage;
    if (storage->type == Type::BYTES && storage->element_bytes != 1) fail_run("cannot fill %s", view.name.c_str());
    launch(fill_kernel, blocks_for(view.n_rows * view.n_columns), 256, 0,
           storage->gpu + view.first * storage->element_bytes, storage->type, view.n_rows, view.n_columns, view.stride,
           is_normal, scale, shift, random_bits(0, next_seed++));
    drop_twin_copy(storage);
}

void fill_normal(const View &view, float deviation, float mean) { fill(view, true, deviation, mean); }
void fill_uniform(const View &view, float low, float high) { fill(view, false, (high - low) / 2, (high + low) / 2); }

static __global__ void hash_kernel(unsigned long long *hash, const uint32_t *words, size_t n) {
    unsigned long long sum = 0;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        sum += random_bits(words[i], i);
    }
    atomicAdd(hash, sum);
}

uint64_t hash_of_gpu_values(const Storage *storage) {
    static auto *device_hash = (unsigned long long *)device_allocate(sizeof(uint64_t));
    size_t words = CEIL_DIV(storage->bytes, 4);  // the last may reach into the guard
    set_bytes(device_hash, 0, sizeof(uint64_t));
    launch(hash_kernel, blocks_for(words), 256, 0, device_hash, (const uint32_t *)storage->gpu, words);
    uint64_t hash;
    device_download(&hash, device_hash, sizeof hash);
    return hash;
}

Pack::Pack(const std::vector<int> &lengths) : rows(0), n_tiles(0) {
    for (int length : lengths) rows += length, n_tiles += CEIL_DIV(length, TILE_ROWS);
    if (rows % ROW_MULTIPLE != 0) fail_run("a pack has %d rows, which is no multiple of %d", rows, ROW_MULTIPLE);
    Array<char> memory = poisoned<char>("the pack's layout", 1, pack_layout_bytes(rows, n_tiles));
    std::vector<int> position_ids;
    for (int length : lengths) {
        for (int position = 0; position < length; position++) position_ids.push_back(position);
    }
    for (bool side : {true, false}) {
        on_twin = side;
        (side ? twin : gpu) = OP(pack_layout_upload)(memory, position_ids.data(), rows);
    }
}

Pack::operator const PackLayout *() const { return on_twin ? &twin : &gpu; }
