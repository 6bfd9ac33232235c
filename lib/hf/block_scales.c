#include "lib/hf/block_scales.h"

#include <stdlib.h>

#include "kernels/numbers.h"
#include "lib/base/error.h"

const StoredTensor *find_block_scales(const Safetensors *files, const StoredTensor *tensor) {
    if (strcmp(tensor->dtype_name, "F8_E4M3") != 0) return NULL;
    const char *path = files->files[tensor->file].file.path;
    char *name = format_text("%s" SCALES_SUFFIX, tensor->name);
    const StoredTensor *scales = safetensors_find(files, name);
    free(name);
    if (!scales) {
        fail_input("%s: %.200s is F8_E4M3, and has no " SCALES_SUFFIX
                   " beside it. This checkpoint is quantised in another way; train from its BF16 release.",
                   path, tensor->name);
    }
    const int n_dims = tensor->n_dims;
    if (n_dims < 2 || tensor->elements == 0 || tensor->bytes != tensor->elements) {
        fail_input("%s: %.200s: expected a matrix of one byte an element, found %s bytes of shape %s.", path,
                   tensor->name, with_commas(tensor->bytes).text, shape_text(tensor->shape, n_dims).text);
    }
    int64_t shape[TENSOR_MAX_DIMS];  // each of several experts starts its own blocks
    for (int d = 0; d < n_dims; d++) shape[d] = CEIL_DIV(tensor->shape[d], d < n_dims - 2 ? 1 : SCALED_BLOCK);
    if (!is_float_tensor(scales) || !has_shape(scales, shape, n_dims)) {
        fail_input("%s: %.200s: expected floats of shape %s, one for each block of %d x %d, found %.40s of shape %s.",
                   files->files[scales->file].file.path, scales->name, shape_text(shape, n_dims).text, SCALED_BLOCK,
                   SCALED_BLOCK, scales->dtype_name, shape_text(scales->shape, scales->n_dims).text);
    }
    return scales;
}

// Where the scales of an element's row start.
static uint64_t scales_of_row(const StoredTensor *tensor, uint64_t element) {
    const uint64_t rows = tensor->shape[tensor->n_dims - 2], columns = tensor->shape[tensor->n_dims - 1];
    const uint64_t matrix = element / columns / rows, row = element / columns % rows;
    return (matrix * CEIL_DIV(rows, SCALED_BLOCK) + row / SCALED_BLOCK) * CEIL_DIV(columns, SCALED_BLOCK);
}

void read_block_scaled(void *out, const Safetensors *files, const StoredTensor *tensor, const StoredTensor *scales,
                       uint64_t first, size_t count) {
    if (count == 0) return;
    const uint64_t columns = tensor->shape[tensor->n_dims - 1], first_scale = scales_of_row(tensor, first);
    const size_t n_scales = scales_of_row(tensor, first + count - 1) + CEIL_DIV(columns, SCALED_BLOCK) - first_scale;
    float *factors = reallocate(NULL, n_scales, sizeof *factors);
    uint8_t *bytes = reallocate(NULL, count, 1);
    safetensors_read(factors, files, scales, first_scale, n_scales);
    file_read(&files->files[tensor->file].file, bytes, count, tensor->offset + first);

    bf16 *values = out;
    for (size_t done = 0, n; done < count; done += n) {  // what one row has of one block
        const uint64_t column = (first + done) % columns;
        const float factor = factors[scales_of_row(tensor, first + done) + column / SCALED_BLOCK - first_scale];
        n = MIN(count - done, MIN(SCALED_BLOCK - column % SCALED_BLOCK, columns - column));
        for (size_t i = done; i < done + n; i++) values[i] = bf16_nearest(e4m3_to_float(bytes[i]) * factor);
    }
    free(factors), free(bytes);
}
