#include "lib/state/bands.h"

// A form of one of the MLP's tensors has every band's rows only if it is kept. Else all bands use the same bytes.
static void *moved(const Arena *arena, void *form, bool is_of_mlp, ptrdiff_t bytes) {
    const bool is_kept = (uintptr_t)form - (uintptr_t)arena->base[PART_KEPT] < arena->size[PART_KEPT];
    return form && (is_kept || !is_of_mlp) ? (char *)form + bytes : form;
}

// A copy by columns is transposed, and FP8's have one scale for all rows. So those cannot move: each band that needs
// one makes its own, and so does the whole pack afterwards.
static void move_tensor(const Arena *arena, Tensor *tensor, bool is_of_mlp, ptrdiff_t rows) {
    Operand *copy = &tensor->by_rows;
    tensor->plain = moved(arena, tensor->plain, is_of_mlp, rows * tensor->columns * (ptrdiff_t)sizeof(floatX));
    tensor->ready &= ~FORM_BY_COLUMNS;
    if (tensor->maximum) tensor->ready |= MAXIMUM_IS_STALE;
    if (copy->format == FORMAT_E4M3) {
        tensor->ready &= ~FORM_BY_ROWS;
        return;
    }
    const size_t scale_bytes = copy->format == FORMAT_INT8
                                   ? sizeof(float)
                                   : kept_scales_a_row(tensor, copy->format) * kept_scale_bytes(copy->format);
    copy->data = moved(arena, copy->data, is_of_mlp, rows * tensor->columns);
    copy->scales = moved(arena, copy->scales, is_of_mlp, rows * (ptrdiff_t)scale_bytes);
}

static void move_buffer(const BufferRow *buffer, ptrdiff_t bands) {
    char *memory;
    memcpy(&memory, buffer->address, sizeof memory);  // the pointer may have any type
    if (memory) memory += bands * (ptrdiff_t)buffer->bytes;
    memcpy(buffer->address, &memory, sizeof memory);
}

bool next_band(ActivationTable *table, int rows) {
    Band *band = &table->band;
    const int end = band->first + band->rows, first = end < rows ? end : 0;
    const ptrdiff_t bands_down = (first - band->first) / BAND_ROWS;
    band->first = first, band->rows = MIN(BAND_ROWS, rows - end);
    if (rows <= BAND_ROWS) return band->rows > 0;

    // Every band finds the same forms ready, and leaves the same.
    unsigned *ready = band->ready;
    for (const ActivationTable *each = table; each; each = each->common) {
        for (int t = 0; t < each->n_tensors; t++, ready++) {
            Tensor *tensor = each->tensors[t];
            if (end == 0) *ready = tensor->ready;
            if (band->rows > 0) tensor->ready = *ready;
            tensor->rows = rows_in_table(each, band->rows > 0 ? band->rows : rows);
            move_tensor(table->arena, tensor, each->is_of_mlp[t], bands_down * rows_in_table(each, BAND_ROWS));
        }
        for (int b = 0; b < each->n_kept_by_band; b++) move_buffer(&each->kept_by_band[b], bands_down);
    }
    return band->rows > 0;
}
