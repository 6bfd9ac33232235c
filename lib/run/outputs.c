#include "lib/run/outputs.h"

#include <stdlib.h>

#include "lib/hf/export.h"
#include "lib/hf/peft.h"
#include "lib/ranks/ranks.h"

#define MERGE_COLUMNS 512  // of A at a time, which then stay in the cache for all the rows

uint64_t outputs_bytes(const Outputs *outputs) {
    const ParameterTable *adapters = &outputs->adapters->table;
    uint64_t bytes = adapters->total_elements * sizeof(float) + (uint64_t)adapters->n_parameters * 256;
    return bytes + (outputs->options->no_merge ? 0 : export_bytes(outputs->options->out, outputs->source));
}

static void write_trained(const char *path, const Outputs *outputs, Array array, Source trained) {
    const ModelFiles *source = outputs->source;
    bool adapts = outputs->adapters->rank > 0;
    const ParameterTable *table = adapts ? &outputs->adapters->table : source->table;
    char **names = adapts ? peft_tensor_names(outputs->adapters, source) : allocate(table->n_parameters, sizeof *names);
    for (int p = 0; !adapts && p < table->n_parameters; p++) names[p] = format_text("%s", source->tensors[p]->name);
    export_tensors(path, table, (const char *const *)names, array, trained);
    for (int p = 0; p < table->n_parameters; p++) free(names[p]);
    free(names);
}

void outputs_dump_gradients(const Outputs *outputs, Source trained) {
    write_trained(outputs->options->dump_grads, outputs, ARRAY_GRADIENT, trained);
}

// ---------------------------------------------------------------------------------------------------------------
// Merging starts from the source's own weights, whatever form they were held in while training.

typedef struct {
    const Outputs *outputs;
    Source trained;
} Merge;

// out holds the elements `range` of a matrix with `columns` columns; out += scale * B A.
static void add_product(float *out, Range range, size_t columns, const float *b, const float *a, int rank,
                        float scale) {
    size_t first_row = range.first / columns, end_row = CEIL_DIV(range.first + range.count, columns);
    for (size_t first_column = 0; first_column < columns; first_column += MERGE_COLUMNS) {
        size_t width = MIN(MERGE_COLUMNS, columns - first_column);
        for (size_t row = first_row; row < end_row; row++) {
            float sum[MERGE_COLUMNS] = {0};
            for (int r = 0; r < rank; r++) {
                for (size_t j = 0; j < width; j++)
                    sum[j] += b[(row - first_row) * rank + r] * a[r * columns + first_column + j];
            }
            size_t start = row * columns + first_column;
            for (size_t i = MAX(start, range.first); i < MIN(start + width, range.first + range.count); i++) {
                if (sum[i - start] != 0) out[i - range.first] += scale * sum[i - start];  // -0 stays -0
            }
        }
    }
}

static void read_merged(float *out, const void *context, const Parameter *matrix, Array array, Range range) {
    const Merge *merge = context;
    const Adapters *adapters = merge->outputs->adapters;
    Source original = model_files_as_source(merge->outputs->source);
    if (this_rank() == 0) original.read(out, original.context, matrix, array, range);
    int p = (int)(matrix - adapters->base->parameters);
    if (adapters->a[p] < 0) return;

    const Parameter *a = &adapters->table.parameters[adapters->a[p]], *b = &adapters->table.parameters[adapters->b[p]];
    size_t columns = matrix->shape[1], first_row = range.first / columns;
    Range of_b = {first_row * adapters->rank,
                  (CEIL_DIV(range.first + range.count, columns) - first_row) * adapters->rank};
    float *a_values = allocate(a->elements + of_b.count, sizeof *a_values), *b_values = a_values + a->elements;
    merge->trained.read(a_values, merge->trained.context, a, ARRAY_WEIGHT, (Range){0, a->elements});
    merge->trained.read(b_values, merge->trained.context, b, ARRAY_WEIGHT, of_b);
    if (this_rank() == 0) {
        add_product(out, range, columns, b_values, a_values, adapters->rank, (float)(adapters->alpha / adapters->rank));
    }
    free(a_values);
}

void outputs_write(const Outputs *outputs, Source trained) {
    const char *out = outputs->options->out;
    if (outputs->adapters->rank == 0) {
        export_model(out, outputs->source, trained);
        return;
    }
    char *folder = export_begin_folder(out, "adapter"), *path = format_text("%s/adapter_model.safetensors", folder);
    write_trained(path, outputs, ARRAY_WEIGHT, trained);
    if (this_rank() == 0) peft_write_config(folder, outputs->adapters, outputs->source);
    export_publish_folder(out, "adapter");
    say("wrote %s/adapter", out);
    free(folder), free(path);

    Merge merge = {outputs, trained};
    if (!outputs->options->no_merge) export_model(out, outputs->source, (Source){read_merged, &merge});
}
