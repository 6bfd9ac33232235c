#include "kernels/merge.h"

bool merge_on_device(MergeRows merge) {
    (void)merge;
    return false;
}
