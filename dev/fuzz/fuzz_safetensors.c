// The input is model.safetensors, an index, and two files that the index may name.
#include "dev/fuzz/harness.h"
#include "lib/formats/safetensors.h"

static void fuzz(char *data, size_t bytes) {
    const char *names[] = {"model.safetensors", "model.safetensors.index.json", "a", "b"};
    Piece files[COUNT_OF(names)] = {0};
    split_input(files, COUNT_OF(names), data, bytes);
    for (int i = 0; i < COUNT_OF(names); i++) repair_safetensors_header(files[i]);
    write_pieces(names, files, COUNT_OF(names));

    Safetensors checkpoint = safetensors_open(".");
    for (int i = 0; i < checkpoint.n_tensors; i++) {
        const StoredTensor *tensor = &checkpoint.tensors[i];
        const TensorFile *file = &checkpoint.files[tensor->file];
        REQUIRE(safetensors_find(&checkpoint, tensor->name) == tensor);
        REQUIRE(tensor->offset >= file->data_start && tensor->offset <= file->file.bytes);
        REQUIRE(tensor->bytes <= file->file.bytes - tensor->offset);
        fputs(shape_text(tensor->shape, tensor->n_dims).text, discard);
        if (tensor->dtype == DTYPE_OTHER) continue;
        float *values = allocate(tensor->elements, sizeof *values);
        safetensors_read(values, &checkpoint, tensor, 0, tensor->elements);
        floats_to_dtype(values, values, tensor->elements, tensor->dtype);
        free(values);
    }
    safetensors_close(&checkpoint);
}
