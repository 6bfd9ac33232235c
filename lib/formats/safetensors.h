// Reads the tensors of a checkpoint folder piece by piece, and writes the header of a new safetensors file.
#pragma once

#include "lib/base/files.h"

BEGIN_C_LINKAGE

#define TENSOR_MAX_DIMS 8
#define SAFETENSORS_INDEX "model.safetensors.index.json"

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
bool is_float_tensor(const StoredTensor *tensor);                                       // BF16, F16 or F32
bool has_shape(const StoredTensor *tensor, const int64_t *shape, int n_dims);

// Elements [first, first + count), as they are stored or as fp32. They read those bytes of the file and no others.
void safetensors_read_stored(void *out, const Safetensors *checkpoint, const StoredTensor *tensor, uint64_t first,
                             size_t count);
void safetensors_read(float *out, const Safetensors *checkpoint, const StoredTensor *tensor, uint64_t first,
                      size_t count);

// These three take any dtype but DTYPE_OTHER; I8 saturates. `out` and `in` may be the same buffer.
size_t dtype_bytes(Dtype dtype);
void floats_from_dtype(float *out, const void *in, size_t count, Dtype dtype);
void floats_to_dtype(void *out, const float *in, size_t count, Dtype dtype);  // to nearest, ties to even

bool all_finite(const void *values, size_t count, Dtype dtype);  // of BF16, F16 or F32

typedef struct {
    char *data;  // to be freed
    uint64_t bytes, file_bytes;
} TensorHeader;

// The start of a new file. The caller sets each tensor's name, dtype, n_dims and shape, and this sets the rest, placing
// the tensors in the order given. One of DTYPE_OTHER keeps its dtype_name and bytes. `content`, unless NULL, is a word
// in the metadata by which the file is known again.
TensorHeader safetensors_header(StoredTensor *tensors, int n_tensors, const char *content);
bool safetensors_has_content(const File *file, const char *content);

// "[5120, 17408]", valid to the end of the statement.
typedef struct {
    char text[TENSOR_MAX_DIMS * 22 + 3];
} ShapeText;
ShapeText shape_text(const int64_t *shape, int n_dims);

END_C_LINKAGE
