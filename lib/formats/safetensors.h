// Reads the tensors of a checkpoint folder piece by piece, and writes the header of a new safetensors file.
#pragma once

#include "lib/base/files.h"

BEGIN_C_LINKAGE

#define TENSOR_MAX_DIMS 8

// Tensors of the other dtypes are listed, and can be copied, but not converted.
typedef enum { DTYPE_OTHER, DTYPE_BF16, DTYPE_F16, DTYPE_F32, DTYPE_I8 } Dtype;

typedef struct {
    const char *name;
    const char *dtype_name;  // as the file spells it
    Dtype dtype;
    int n_dims;
    int64_t shape[TENSOR_MAX_DIMS];
    uint64_t elements, bytes;
    int file;         // in Safetensors.files
    uint64_t offset;  // of its first byte, from the start of that file
} StoredTensor;

typedef struct {
    char *name;           // within the folder
    File file;            // open for reading
    uint64_t data_start;  // the bytes before it are the header; the tensors cover the rest without a gap
    int first_tensor, n_tensors;
} TensorFile;

typedef struct {
    TensorFile *files;      // in name order
    StoredTensor *tensors;  // by file, then by offset
    int n_files, n_tensors;
    bool has_index;  // the files came from model.safetensors.index.json
    const StoredTensor **by_name;
} Safetensors;

// Both read and check the headers only. A folder holds model.safetensors, or else an index and the files it names.
Safetensors safetensors_open(const char *folder);
Safetensors safetensors_open_file(const char *path);
void safetensors_close(Safetensors *checkpoint);

const StoredTensor *safetensors_find(const Safetensors *checkpoint, const char *name);  // NULL if there is none

// Elements [first, first + count) as fp32. It reads those bytes of the file and no others.
void safetensors_read(float *out, const Safetensors *checkpoint, const StoredTensor *tensor, uint64_t first,
                      size_t count);

// These three take any dtype but DTYPE_OTHER; I8 saturates. `out` and `in` may be the same buffer.
size_t dtype_bytes(Dtype dtype);
void floats_from_dtype(float *out, const void *in, size_t count, Dtype dtype);
void floats_to_dtype(void *out, const float *in, size_t count, Dtype dtype);  // to nearest, ties to even

// The caller sets each tensor's name, dtype, n_dims and shape. This sets the rest, placing the tensors in the order
// given, writes the header unless `file` is NULL, and returns the size of the whole file. The caller writes the data.
uint64_t safetensors_write_header(const File *file, StoredTensor *tensors, int n_tensors);

// "[5120, 17408]", valid to the end of the statement.
typedef struct {
    char text[TENSOR_MAX_DIMS * 22 + 3];
} ShapeText;
ShapeText shape_text(const int64_t *shape, int n_dims);

END_C_LINKAGE
