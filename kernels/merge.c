#include "kernels/merge.h"

#define STRIP 512  // columns of A at a time, which then stay in the cache for all the rows

void merge_on_host(MergeRows m) {
    for (size_t first = 0; first < (size_t)m.columns; first += STRIP) {
        size_t width = MIN(STRIP, m.columns - first);
        for (size_t row = 0; row < (size_t)m.rows; row++) {
            float sum[STRIP] = {0};
            for (size_t r = 0; r < (size_t)m.rank; r++) {
                for (size_t j = 0; j < width; j++) sum[j] += m.b[row * m.rank + r] * m.a[r * m.columns + first + j];
            }
            for (size_t j = 0; j < width; j++) add_to_weight(&m, row * m.columns + first + j, m.scale * sum[j]);
        }
    }
}
