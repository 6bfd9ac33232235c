#include "lib/state/activations.h"

void activations_begin_common(ActivationTable *table, Arena *arena, int max_rows, Format format, bool trains) {
    *table = (ActivationTable){arena, NULL, max_rows, NEVER_KEPT, format, .trains = trains};
}

void activations_begin_layer(ActivationTable *table, const ActivationTable *common, Keep keep) {
    *table = (ActivationTable){common->arena, common, common->max_rows, keep, common->format, .trains = common->trains};
}

void activations_begin_sorted(ActivationTable *table, const ActivationTable *layer, RouterShape shape) {
    activations_begin_layer(table, layer, layer->keep);
    table->sorts = shape, table->trains = false;
}

// A buffer that is live at some time when `wanted` is, and has some of its bytes; or NULL.
static const Pooled *first_clash(const ActivationTable *table, const Pooled *wanted) {
    for (; table; table = table->common) {
        for (const Pooled *other = table->pooled; other < table->pooled + table->n_pooled; other++) {
            bool overlaps =
                other->offset < wanted->offset + wanted->bytes && wanted->offset < other->offset + other->bytes;
            if (overlaps && (other->life & wanted->life)) return other;
        }
    }
    return NULL;
}

// Memory of its own if the layer keeps it, else the lowest free place in the pool.
static void *take(ActivationTable *table, Pooled wanted, Keep kept_by) {
    if (table->common && table->keep == KEEP_NOTHING) wanted.life &= ~IN_BACKWARD;
    if (!wanted.life || !wanted.bytes) return NULL;
    if (table->keep & kept_by) return arena_take(table->arena, PART_KEPT, wanted.bytes);
    if (table->n_pooled == MAX_BUFFERS) fail_run("a table has too many buffers. This is a bug in train_qwen.");
    wanted.bytes = ROUND_UP(wanted.bytes, ARENA_ALIGNMENT);
    for (const Pooled *other; (other = first_clash(table, &wanted));) wanted.offset = other->offset + other->bytes;
    table->pooled[table->n_pooled++] = wanted;
    return arena_take_at(table->arena, PART_SCRATCH, wanted.offset, wanted.bytes);
}

static bool is_of_mlp(Phases life) { return life && !(life & ~IN_BOTH_MLP); }

static int rows_of_all_bands(const ActivationTable *table) {
    const int full_bands = (table->max_rows - 1) / BAND_ROWS;
    return full_bands * rows_in_table(table, BAND_ROWS) +
           rows_in_table(table, table->max_rows - full_bands * BAND_ROWS);
}

static size_t rows_of_form(const ActivationTable *table, const Tensor *tensor, Keep kept_by) {
    return table->keep & kept_by ? rows_of_all_bands(table) : tensor->rows;
}

static void *take_form(ActivationTable *table, Tensor *tensor, unsigned form, Phases life, Keep kept_by) {
    const size_t element_bytes = form == FORM_PLAIN ? table->arena->floatx_bytes : 1;
    const size_t bytes = rows_of_form(table, tensor, kept_by) * tensor->columns * element_bytes;
    return take(table, (Pooled){0, bytes, life, tensor, form}, kept_by);
}

static Operand take_copy(ActivationTable *table, Tensor *tensor, unsigned form, Phases life, float *fp8_scale) {
    void *bytes = take_form(table, tensor, form, life, NEVER_KEPT);
    if (table->format == FORMAT_E4M3) return operand_in(FORMAT_E4M3, bytes, fp8_scale);
    const size_t scale_bytes = (form == FORM_BY_ROWS ? tensor->rows : tensor->columns) * sizeof(float);
    return operand_in(table->format, bytes, take(table, (Pooled){.bytes = scale_bytes, .life = life}, NEVER_KEPT));
}

static void add_copies(ActivationTable *table, const TensorRow *row) {
    Tensor *tensor = row->tensor;
    float *fp8_scale = NULL;
    if (table->format == FORMAT_E4M3) {
        // The maximum outlasts the layer's forward pass, so that a backward op can cast by it at once.
        tensor->maximum = arena_take_floats(table->arena, PART_SMALL, 1);
        fp8_scale = arena_take_floats(table->arena, PART_SMALL, 1);
    }
    tensor->by_rows = take_copy(table, tensor, FORM_BY_ROWS, row->by_rows, fp8_scale);
    tensor->by_columns = take_copy(table, tensor, FORM_BY_COLUMNS, table->trains ? row->by_columns : 0, fp8_scale);
}

void activations_add_tensors(ActivationTable *table, const TensorRow *rows, int count) {
    for (const TensorRow *row = rows; row < rows + count; row++) {
        if (table->n_tensors == MAX_BUFFERS) fail_run("a table has too many tensors. This is a bug in train_qwen.");
        const bool of_mlp = table->is_of_mlp[table->n_tensors] = is_of_mlp(row->plain | row->by_rows | row->by_columns);
        const int max_rows = of_mlp ? rows_in_table(table, largest_band(table)) : rows_of_all_bands(table);
        Tensor *tensor = table->tensors[table->n_tensors++] = row->tensor;
        *tensor = (Tensor){.rows = max_rows, .columns = row->columns};
        tensor->plain = take_form(table, tensor, FORM_PLAIN, row->plain, row->kept_by);
        if (table->format != FORMAT_FLOATX && (row->by_rows || row->by_columns)) add_copies(table, row);
    }
}

void activations_add_buffers(ActivationTable *table, const BufferRow *rows, int count) {
    for (const BufferRow *row = rows; row < rows + count; row++) {
        size_t bytes = row->bytes;
        if (is_of_mlp(row->life) && (table->keep & row->kept_by)) {
            BufferRow *kept = &table->kept_by_band[table->n_kept_by_band++];
            *kept = *row, kept->bytes = ROUND_UP(bytes, ARENA_ALIGNMENT);
            bytes = kept->bytes * CEIL_DIV(table->max_rows, BAND_ROWS);
        }
        void *memory = take(table, (Pooled){.bytes = bytes, .life = row->life}, row->kept_by);
        memcpy(row->address, &memory, sizeof memory);  // the pointer may have any type
    }
}

void activations_add_rounded(ActivationTable *table, Tensor *tensor, Format format, Phases life, Keep kept_by) {
    const size_t n_scales = rows_of_form(table, tensor, kept_by) * kept_scales_a_row(tensor, format);
    void *bytes = take_form(table, tensor, FORM_BY_ROWS, life, kept_by);
    float *scales = take(table, (Pooled){.bytes = n_scales * kept_scale_bytes(format), .life = life}, kept_by);
    tensor->by_rows = operand_in(format, bytes, scales);
}

static void forget(Tensor *tensor, unsigned form) {
    tensor->ready &= ~form;
    if (form == FORM_PLAIN) device_forget(tensor->plain, elements_of(tensor) * sizeof(floatX));
    if (form == FORM_BY_ROWS) device_forget(tensor->by_rows.data, elements_of(tensor));
    if (form == FORM_BY_COLUMNS) device_forget(tensor->by_columns.data, elements_of(tensor));
}

void activations_enter(const ActivationTable *table, Phases phase, int rows) {
    const Phases before = phase == IN_HEAD ? 0 : phase >> 1;
    if (table->band.rows > 0) rows = table->band.rows;
    for (; table; table = table->common) {
        for (int t = 0; t < table->n_tensors; t++) table->tensors[t]->rows = rows_in_table(table, rows);
        for (const Pooled *buffer = table->pooled; buffer < table->pooled + table->n_pooled; buffer++) {
            bool begins = (buffer->life & phase) && !(buffer->life & before) && buffer->life != ALWAYS;
            if (begins && buffer->tensor) forget(buffer->tensor, buffer->form);
        }
    }
}
