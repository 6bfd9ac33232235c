#include "lib/state/bands.h"

// A wide tensor's form has every row of the pack only if it is kept. Else all bands use the same bytes.
static void *moved(const Arena *arena, void *form, bool is_wide, ptrdiff_t bytes) {
    const bool is_kept = (uintptr_t)form - (uintptr_t)arena->base[PART_KEPT] < arena->size[PART_KEPT];
    return form && (is_kept || !is_wide) ? (char *)form + bytes : form;
}

// A copy by columns is transposed, so it cannot move. Each band that needs one makes its own.
static void move_down(const Arena *arena, Tensor *tensor, bool is_wide, ptrdiff_t rows) {
    Operand *copy = &tensor->by_rows;
    const size_t scale_bytes = copy->format == FORMAT_INT8_BLOCKS
                                   ? kept_scales_a_row(tensor, copy->format) * kept_scale_bytes(copy->format)
                                   : sizeof(float);
    tensor->plain = moved(arena, tensor->plain, is_wide, rows * tensor->columns * (ptrdiff_t)sizeof(floatX));
    copy->data = moved(arena, copy->data, is_wide, rows * tensor->columns);
    copy->scales = moved(arena, copy->scales, is_wide, rows * (ptrdiff_t)scale_bytes);
    tensor->ready &= ~FORM_BY_COLUMNS;
}

bool next_band(ActivationTable *table, int rows) {
    Band *band = &table->band;
    const int end = band->first + band->rows, most = table->band_rows ? table->band_rows : rows;
    const int first = end < rows ? end : 0, step = first - band->first;
    band->first = first, band->rows = MIN(most, rows - end);
    if (rows <= most) return band->rows > 0;

    // Every band finds the same forms ready, and leaves the same.
    unsigned *ready = band->ready;
    for (const ActivationTable *each = table; each; each = each->common) {
        for (int t = 0; t < each->n_tensors; t++, ready++) {
            Tensor *tensor = each->tensors[t];
            if (end == 0) *ready = tensor->ready;
            if (band->rows > 0) tensor->ready = *ready;
            tensor->rows = band->rows > 0 ? band->rows : rows;
            move_down(table->arena, tensor, each->is_wide[t], step);
        }
    }
    return band->rows > 0;
}
