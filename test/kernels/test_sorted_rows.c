#include <sys/mman.h>

#include "kernels/experts.h"
#include "test/kernels/arrays.h"

// With 131,072 tokens of the 35B, the last sorted rows lie past element 2^31. One token is sent there by hand, and no
// expert has rows to pad, so only two pages of the tensor ever exist.
static void a_row_past_32_bits_comes_back(void) {
    enum { WIDTH = 2048, TOKENS = 1 << 17, CHOSEN = 8 };
    const RouterShape shape = {256, CHOSEN, true};
    const int rows = sorted_rows(shape, TOKENS), last = rows - 1;
    CHECK((size_t)last * WIDTH > INT32_MAX);
    Routing routing = routing_in(zeros(routing_bytes(shape, TOKENS), 1), shape, 1);
    for (int j = 0; j < CHOSEN; j++) routing.rows[j] = j == 0 ? last : -1;

    const size_t bytes = (size_t)rows * WIDTH * sizeof(floatX);
    floatX *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) fail_run("cannot reserve the addresses");
    Tensor x = plain_tensor(random_floatx(WIDTH, 1, 1), 1, WIDTH),
           back = plain_tensor(random_floatx(WIDTH, 1, 2), 1, WIDTH);
    Tensor sorted = plain_tensor(memory, rows, WIDTH);
    copy_to_experts(&sorted, &x, FORM_PLAIN, &routing);
    sum_from_experts(&back, memory, &routing, false);
    for (size_t i = 0; i < WIDTH; i++) {
        CHECK(to_float(memory[(size_t)last * WIDTH + i]) == to_float(x.plain[i]));
        CHECK(to_float(back.plain[i]) == to_float(x.plain[i]));
    }
    munmap(memory, bytes);
    free_arrays();
}

int main(void) {
    RUN(a_row_past_32_bits_comes_back);
    return tests_exit_status();
}
