#include <math.h>

#include "lib/state/activations.h"
#include "test/check.h"

enum { ROWS = 128, WIDTH = 16, BYTES = sizeof(floatX) * ROWS * WIDTH };

typedef struct {
    ActivationTable common, layer;
    Tensor always, head, forward, backward, whole, kept;
} Tables;

static void lay_out(Tables *t, Arena *arena, Keep keep) {
    const TensorRow common[] = {{&t->always, WIDTH, ALWAYS, 0, 0, NEVER_KEPT},
                                {&t->head, WIDTH, IN_HEAD, 0, 0, NEVER_KEPT}};
    const TensorRow layer[] = {{&t->forward, WIDTH, IN_FORWARD, 0, 0, NEVER_KEPT},
                               {&t->backward, WIDTH, IN_BACKWARD, 0, 0, NEVER_KEPT},
                               {&t->whole, WIDTH, IN_LAYER, 0, 0, KEEP_MIXING},
                               {&t->kept, WIDTH, IN_LAYER, 0, 0, KEEP_MIXER}};
    activations_begin_common(&t->common, arena, ROWS, FORMAT_FLOATX, true);
    activations_add_tensors(&t->common, common, COUNT_OF(common));
    activations_begin_layer(&t->layer, &t->common, keep);
    activations_add_tensors(&t->layer, layer, COUNT_OF(layer));
}

static void buffers_share_bytes_only_if_their_lives_never_meet(void) {
    Tables t;
    Arena counted = arena_for_counting(sizeof(floatX));
    lay_out(&t, &counted, KEEP_MIXER);
    CHECK(counted.size[PART_SCRATCH] == 3 * (size_t)BYTES && counted.size[PART_KEPT] == BYTES);
    Arena arena = arena_allocate(&counted, NULL);
    lay_out(&t, &arena, KEEP_MIXER);
    CHECK(t.head.plain == t.forward.plain && t.forward.plain == t.backward.plain);
    CHECK(t.always.plain != t.forward.plain && t.whole.plain != t.forward.plain && t.whole.plain != t.always.plain);
}

static void a_life_begins_with_nan(void) {
    Tables t;
    Arena counted = arena_for_counting(sizeof(floatX));
    lay_out(&t, &counted, KEEP_MIXER);
    Arena arena = arena_allocate(&counted, NULL);
    lay_out(&t, &arena, KEEP_MIXER);
    Tensor *written[] = {&t.always, &t.kept, &t.whole, &t.backward};
    for (int i = 0; i < COUNT_OF(written); i++) written[i]->plain[0] = to_floatX(1), written[i]->ready = FORM_PLAIN;

    activations_enter(&t.layer, IN_MLP_BACKWARD, ROWS / 2);
    CHECK(isnan(to_float(t.backward.plain[0])) && !t.backward.ready && t.backward.rows == ROWS / 2);
    CHECK(to_float(t.whole.plain[0]) == 1 && t.whole.ready);
    activations_enter(&t.layer, IN_MIXER, ROWS);
    CHECK(isnan(to_float(t.whole.plain[0])) && to_float(t.always.plain[0]) == 1 && to_float(t.kept.plain[0]) == 1);
}

int main(void) {
    RUN(buffers_share_bytes_only_if_their_lives_never_meet);
    RUN(a_life_begins_with_nan);
    return tests_exit_status();
}
