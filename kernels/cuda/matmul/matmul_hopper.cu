// The product on Hopper, in bf16, FP8 and INT8, with its addend and its epilogue.
//
// One block stays on each SM and takes one 128 x 256 tile of the result after another. Its warps have three jobs:
//
//     1 warp    loads: the copy engine brings 128 bytes of the sum at a time into a ring of stages
//     8 warps   multiply: two warpgroups, each with 64 rows of the tile in its registers
//     3 warps   finish the tile before: see hopper_epilogues.cuh
//
// Two blocks form a cluster, one above the other. They need the same columns of b, so each loads half of them for both.
//
// The experts' products are the same kernel on another list of tiles: see hopper_tiles.cuh. An expert has few rows, and
// tall clusters would be a quarter empty. So there the blocks lie side by side, and each loads half of a for both.
#include <dlfcn.h>

#include "kernels/cuda/matmul/hopper_tiles.cuh"
#include "kernels/cuda/matmul/own_products.cuh"

static constexpr int STAGES = 3, THREADS = (9 + FINISHING_WARPS) * WARP;

// That cover 128 rows or columns. Unless they are strided, two panels are one box for the copy engine.
HOST_DEVICE constexpr int boxes_in_half(bool strided) { return strided ? 2 : 1; }

struct Stage {
    char a[TILE_M / PANEL][PANEL_BYTES], b[TILE_N / PANEL][PANEL_BYTES];
};

struct TileScales {
    float of_columns[TILE_N], of_rows[PANEL];
};

static constexpr size_t SHARED_BYTES =
    STAGES * sizeof(Stage) + TILE_M * TILE_N * sizeof(bf16) + 4 * sizeof(TileScales) + 64;
static constexpr size_t TABLE_BYTES = 2 * (MAX_EXPERTS + 1) * sizeof(int);

#if HOPPER_INSTRUCTIONS

struct Shared {
    Stage stages[STAGES];
    FinishedTile finished;
    TileScales scales[2][2];  // of each warpgroup, for even and odd tiles
    Barrier loaded[STAGES], used[STAGES], tile_stored, tile_taken;
    ExpertTable table;  // a dense product is launched without it
};
static_assert(offsetof(Shared, table) == SHARED_BYTES && sizeof(ExpertTable) == TABLE_BYTES);

struct Ring {
    int stage = 0, parity = 0;
    DEVICE void next() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

template <bool STRIDED>
DEVICE int2 corner_of(int first, int turn, int first_line) {
    return STRIDED ? int2{first * (int)sizeof(bf16), first_line + turn * PANEL}
                   : int2{turn * LINE_BYTES, first_line + first};
}

template <bool A_STRIDED, bool B_STRIDED, Grouping GROUPING>
DEVICE void load_operands(Shared &s, Ring &ring, const Operands &operands, const Tiles<GROUPING> &tile, int turns,
                          bool backwards) {
    const int half = blockIdx.x % CLUSTER;
    const int b_line = GROUPING == GROUPED_ROWS ? tile.expert * operands.b_lines : tile.first_line;
    for (int i = 0; i < turns; i++, ring.next()) {
        const int turn = backwards ? turns - 1 - i : i;
        Stage &stage = s.stages[ring.stage];
        Barrier *loaded = &s.loaded[ring.stage];
        auto a_corner = [&](int panel) {
            return corner_of<A_STRIDED>(tile.top + panel * PANEL, turn, tile.first_line);
        };
        auto b_corner = [&](int of_half, int p) {
            return corner_of<B_STRIDED>(tile.column_of(of_half) + p * PANEL, turn, b_line);
        };
        s.used[ring.stage].wait(ring.parity ^ 1);
        loaded->arrive_and_announce(sizeof(Stage));
        if constexpr (GROUPING == GROUPED_ROWS) {
            copy_box<true>(stage.a[half], &operands.a, a_corner(half), loaded);
            UNROLLED for (int p = 0; p < 4; p += 2 / boxes_in_half(B_STRIDED)) {
                copy_box<false>(stage.b[p], &operands.b, b_corner(p / 2, p % 2), loaded);
            }
        } else {
            UNROLLED for (int p = 0; p < boxes_in_half(A_STRIDED); p++) {
                copy_box<false>(stage.a[p], &operands.a, a_corner(p), loaded);
            }
            UNROLLED for (int p = 0; p < boxes_in_half(B_STRIDED); p++) {
                copy_box<true>(stage.b[2 * half + p], &operands.b, b_corner(half, p), loaded);
            }
        }
    }
}

// Of 128-byte swizzled panels, at a step of the sum. Its fields count in 16 bytes.
template <bool STRIDED>
DEVICE uint64_t describe(const void *panels, int step) {
    const uint32_t start = shared_address(panels) / 16 % 0x4000 + step * (STRIDED ? 16 * LINE_BYTES : STEP_BYTES) / 16;
    return (uint64_t)(1u << 30 | 8 * LINE_BYTES / 16) << 32 | (start + (PANEL_BYTES / 16 << 16));
}

// A warpgroup, and its 64 x 256 sums.
struct Multiplier {
    Shared &s;
    const int group, thread;
    Ring ring;
    uint32_t d[128];

    DEVICE void release(int stage) {
        if (thread < CLUSTER) s.used[stage].arrive_in_block(thread);
    }

    template <Format FORMAT, bool A_STRIDED, bool B_STRIDED>
    DEVICE void step(int number, bool add) {
        Stage &stage = s.stages[ring.stage];
        wide_wgmma<FORMAT, A_STRIDED, B_STRIDED>(d, describe<A_STRIDED>(stage.a[group], number),
                                                 describe<B_STRIDED>(stage.b, number), add);
    }

    DEVICE void settle() {
        wgmma_wait<0>();
        UNROLLED for (uint32_t &sum : d) pin(sum);
    }

    // One stage's products stay in flight while the next one's are started. The tensor cores wait for whatever is done
    // between two tiles, so other work goes under the first stage's products and under the last one's.
    template <Format FORMAT, bool A_STRIDED, bool B_STRIDED, typename First, typename Last>
    DEVICE void multiply(int turns, First under_first, Last under_last) {
        auto start_stage = [&](bool add) {
            s.loaded[ring.stage].wait(ring.parity);
            wgmma_fence();
            UNROLLED for (int i = 0; i < LINE_BYTES / STEP_BYTES; i++)
                step<FORMAT, A_STRIDED, B_STRIDED>(i, add || i > 0);
            wgmma_commit();
        };
        start_stage(false);
        under_first();
        for (int turn = 1; turn < turns; turn++) {
            const int before = ring.stage;
            ring.next();
            start_stage(true);
            wgmma_wait<1>();
            release(before);
        }
        under_last();
        settle();
        release(ring.stage);
        ring.next();
    }

    // Where the warpgroup's part of a tile is empty. No product keeps its warps in step then, so only those threads
    // that release a stage wait for it, and the others wait for them.
    DEVICE void skip(int turns) {
        for (int turn = 0; turn < turns; turn++, ring.next()) {
            if (thread < CLUSTER) s.loaded[ring.stage].wait(ring.parity);
            __syncwarp();
            release(ring.stage);
        }
        __syncwarp();
        barrier_wait(1 + group, 128);
        UNROLLED for (uint32_t &sum : d) sum = 0, pin(sum);
    }

    // An addend's sum is short, so it takes only the steps that it needs.
    template <bool B_STRIDED>
    DEVICE void add(int steps) {
        constexpr int PER_STAGE = LINE_BYTES / STEP_BYTES;
#pragma unroll 1
        for (int i = 0; i < steps; i++) {
            if (i % PER_STAGE == 0) s.loaded[ring.stage].wait(ring.parity);
            wgmma_fence();
            step<FORMAT_FLOATX, false, B_STRIDED>(i % PER_STAGE, true);
            wgmma_commit();
            settle();
            if (i % PER_STAGE == PER_STAGE - 1 || i == steps - 1) release(ring.stage), ring.next();
        }
    }

    template <Grouping GROUPING>
    DEVICE void start_loading_scales(const Tiles<GROUPING> &tile) {
        const Job &job = tile.job;
        TileScales &scales = s.scales[group][tile.parity];
        UNROLLED for (int half = 0; half < 2; half++) {
            copy_async<4>(&scales.of_columns[half * 128 + thread],
                          job.b_scales + tile.expert * job.n + min(tile.column_of(half) + thread, job.n - 1), true);
        }
        if (thread < PANEL)
            copy_async<4>(&scales.of_rows[thread], job.a_scales + min(tile.top + group * PANEL + thread, job.m - 1),
                          true);
        commit_copies();
    }

    DEVICE void await_scales() {
        wait_copies();
        barrier_wait(1 + group, 128);
    }

    // Sums 4 j to 4 j + 3 are at columns 8 j + 2 (lane % 4) and the next, of the warp's rows lane / 4 and 8 below.
    DEVICE void scale_integers(int parity) {
        const TileScales &scales = s.scales[group][parity];
        const int row = thread / WARP * 16 + thread % WARP / 4;
        const float of_rows[] = {scales.of_rows[row], scales.of_rows[row + 8]};
        UNROLLED for (int j = 0; j < TILE_N / 8; j++) {
            const float2 of_columns = *(const float2 *)&scales.of_columns[8 * j + thread % 4 * 2];
            UNROLLED for (int i = 0; i < 4; i++) {
                uint32_t &sum = d[4 * j + i];
                sum = __float_as_uint((float)(int)sum * of_rows[i / 2] * (i % 2 ? of_columns.y : of_columns.x));
                pin(sum);
            }
        }
    }

    DEVICE void store(int parity) {
        const int lane = thread % WARP, row = group * PANEL + thread / WARP * 16 + lane % 16;
        uint32_t pairs[TILE_N / 4];
        UNROLLED for (int i = 0; i < TILE_N / 4; i++) {
            pairs[i] = pack_pair(__uint_as_float(d[2 * i]), __uint_as_float(d[2 * i + 1])), pin(pairs[i]);
        }
        s.tile_taken.wait(parity ^ 1);
        // The permutation repeats every 8 vectors, so four addresses serve all, and save registers.
        UNROLLED for (int j = 0; j < TILE_N / 16; j++) {
            store_matrices(&s.finished.at(row, j % 4 * 2 + lane / 16) + j / 4 * 8, pairs + 4 * j);
        }
        __syncwarp();
        if (lane == 0) s.tile_stored.arrive();
    }
};

// The registers are shared out anew: 176 for a thread that multiplies, and 128 for the others.
template <Format FORMAT, Direction DIRECTION, Grouping GROUPING>
static __global__ __cluster_dims__(CLUSTER) __maxnreg__(160) void product_kernel(const __grid_constant__ Job job) {
    constexpr bool ADDEND_STRIDED = DIRECTION == PRODUCT_D_INPUT;
    constexpr bool A_STRIDED = FORMAT == FORMAT_FLOATX && DIRECTION == PRODUCT_D_WEIGHT;
    constexpr bool B_STRIDED = FORMAT == FORMAT_FLOATX && DIRECTION != PRODUCT_FORWARD;
    Shared &s = shared_memory<Shared>();
    const int warp = __shfl_sync(~0u, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; stage++) s.loaded[stage].start(1), s.used[stage].start(2 * CLUSTER);
        s.tile_stored.start(8), s.tile_taken.start(FINISHING_WARPS);
        publish_barriers();
    }
    if constexpr (GROUPING != DENSE) s.table.fill<GROUPING>(job.experts);
    cluster_sync();

    if (warp < 8) {
        raise_registers_to<176>();
        Multiplier multiplier = {s, warp / 4, (int)threadIdx.x % 128, {}, {}};
        const float scale = FORMAT == FORMAT_E4M3 ? *job.a_scales * *job.b_scales : 1;
        Tiles<GROUPING> tile = {job, s.table};
        bool exists = tile.exist();
        auto look_ahead = [&] { tile.next(), exists = tile.exist(); };
        auto load_scales = [&] {
            if constexpr (FORMAT == FORMAT_INT8) multiplier.start_loading_scales(tile);
        };
        while (exists) {
            const int parity = tile.parity;
            const bool in_result = tile.top + multiplier.group * PANEL < tile.bottom && tile.left < job.ending.columns;
            if (GROUPING == DENSE || __shfl_sync(~0u, in_result && tile.turns > 0, 0)) {
                multiplier.multiply<FORMAT, A_STRIDED, B_STRIDED>(tile.turns, load_scales, [&] {
                    if constexpr (FORMAT == FORMAT_INT8) multiplier.await_scales();
                    look_ahead();
                });
                if constexpr (FORMAT == FORMAT_INT8) multiplier.scale_integers(parity);
            } else {
                multiplier.skip(tile.turns);
                look_ahead();
            }
            if constexpr (FORMAT == FORMAT_E4M3) {
                UNROLLED for (uint32_t &sum : multiplier.d) sum = __float_as_uint(__uint_as_float(sum) * scale),
                                                            pin(sum);
            }
            if constexpr (DIRECTION != PRODUCT_D_WEIGHT) multiplier.add<ADDEND_STRIDED>(job.addend.steps);
            multiplier.store(parity);
        }
    } else {
        lower_registers_to<128>();
        if (warp > 8) {
            Finisher<FORMAT, GROUPING == GROUPED_ROWS> finisher = {job.ending, s.finished, warp - 9, lane, {}, {}, 0};
            for (Tiles<GROUPING> tile = {job, s.table}; tile.exist(); tile.next()) {
                s.tile_stored.wait(tile.parity);
                finisher.finish(tile.rows_before() + tile.top, tile.left, tile.rows_before() + tile.bottom);
                __syncwarp();
                if (lane == 0) s.tile_taken.arrive();
            }
            finisher.of_out.raise(job.ending.out_maximum);
            finisher.of_gradient.raise(job.ending.gradient_maximum);
        } else if (lane == 0 || GROUPING == GROUPED_ROWS) {
            Ring ring;
            for (Tiles<GROUPING> tile = {job, s.table}; tile.exist(); tile.next()) {
                if (lane > 0) continue;  // they only help to find the tile's expert
                // Integers add up alike in any order, so every other tile starts at the end that is still in L2.
                load_operands<A_STRIDED, B_STRIDED>(s, ring, job.main, tile, tile.turns,
                                                    GROUPING == DENSE && FORMAT == FORMAT_INT8 && tile.parity);
                load_operands<false, ADDEND_STRIDED>(s, ring, job.addend, tile, job.addend.stages(), false);
            }
        }
    }
    __syncwarp();
    cluster_sync();  // the other block may still signal this one's barriers
}

#else

template <Format, Direction, Grouping>
static __global__ void product_kernel(const __grid_constant__ Job) {}

#endif

// ---------------------------------------------------------------------------------------------------------------
// The host's side

static size_t element_bytes(Operand x) { return x.format == FORMAT_FLOATX ? sizeof(bf16) : 1; }

// The driver's function, found at run time so that the program starts, and says what it lacks, without a driver.
static CUtensorMap panels_of(Operand x, size_t across, size_t k, bool strided, int matrices, uint32_t box_panels) {
    const size_t lines = matrices * (strided ? k : across), line_bytes = (strided ? across : k) * element_bytes(x);
    static auto encode =
        (decltype(&cuTensorMapEncodeTiled))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled");
    const uint64_t sizes[] = {line_bytes, lines};
    const uint32_t box[] = {LINE_BYTES, box_panels * PANEL}, steps[] = {1, 1};
    CUtensorMap map;
    if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, x.data, sizes, &sizes[0], box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
        fail_run("the driver cannot describe a matrix of %zu x %zu bytes to the copy engine.", lines, line_bytes);
    }
    return map;
}

static Grouping grouping_of(const Product &p) {
    return p.experts.count == 0 ? DENSE : p.direction == PRODUCT_D_WEIGHT ? GROUPED_SUM : GROUPED_ROWS;
}

// A box of b may reach into the next expert's matrix. Those lines meet zeros in a, or columns that are not stored.
static Operands operands_of(const Product &p, Operand a, Operand b, int k) {
    const bool plain = a.format == FORMAT_FLOATX, stacked = grouping_of(p) == GROUPED_ROWS;
    const bool a_strided = plain && p.direction == PRODUCT_D_WEIGHT,
               b_strided = plain && p.direction != PRODUCT_FORWARD;
    return {panels_of(a, p.m, k, a_strided, 1, stacked ? 1 : 2 / boxes_in_half(a_strided)),
            panels_of(b, p.n, k, b_strided, stacked ? p.experts.count : 1, 2 / boxes_in_half(b_strided)),
            (int)CEIL_DIV(k * element_bytes(a), STEP_BYTES), b_strided ? k : p.n};
}

// Also marks what will be ready.
static Ending ending_of(const Product &p) {
    const Result &result = p.result;
    Ending ending = {result.kind, p.n, result.product->plain, nullptr, nullptr, nullptr, {}, result.weights};
    result.product->ready = FORM_PLAIN;
    if (result.kind == EPILOGUE_SWIGLU) {
        const Tensor hidden = to_fill(result.out);
        ending.columns = p.n / 2, ending.out = hidden.plain, ending.out_maximum = hidden.maximum;
        ending.gate_up = kept_form(result.product);
        if (ending.gate_up.format != FORMAT_FLOATX) result.product->ready = FORM_BY_ROWS;
    } else if (result.kind == EPILOGUE_D_SWIGLU) {
        const Tensor gradient = to_fill(result.out);
        ending.d_gate_up = gradient.plain, ending.gradient_maximum = gradient.maximum;
        ending.out_maximum = to_fill(result.product).maximum;
        ending.gate_up = kept_form(result.in);
    }
    return ending;
}

bool hopper_takes(const Product &p) {
#ifdef PORTABLE_KERNELS
    const bool has_kernel = false;
#else
    const bool has_kernel = gpu_properties().major == 9;
#endif
    // The copy engine wants each line of an operand at a multiple of 16 bytes, and so does a vector of the result.
    const size_t addresses =
        (size_t)p.a.data | (size_t)p.b.data | (size_t)p.addend.a | (size_t)p.addend.b | (size_t)p.result.product->plain;
    const int widths = p.n | p.addend.k | (p.direction == PRODUCT_D_WEIGHT ? p.m : p.k);
    return has_kernel && addresses % 16 == 0 && widths % VECTOR == 0;
}

template <Format FORMAT>
static auto kernel_for(const Product &p) {
    if constexpr (FORMAT != FORMAT_E4M3) {
        if (grouping_of(p) == GROUPED_SUM) return product_kernel<FORMAT_FLOATX, PRODUCT_D_WEIGHT, GROUPED_SUM>;
        if (grouping_of(p) == GROUPED_ROWS) {
            return p.direction == PRODUCT_FORWARD ? product_kernel<FORMAT, PRODUCT_FORWARD, GROUPED_ROWS>
                                                  : product_kernel<FORMAT, PRODUCT_D_INPUT, GROUPED_ROWS>;
        }
    }
    // In 8 bits the directions differ only in how an addend lies. A weight's gradient has none, and that is faster.
    const Direction direction = FORMAT != FORMAT_FLOATX && p.addend.k == 0 ? PRODUCT_D_WEIGHT : p.direction;
    return direction == PRODUCT_FORWARD   ? product_kernel<FORMAT, PRODUCT_FORWARD, DENSE>
           : direction == PRODUCT_D_INPUT ? product_kernel<FORMAT, PRODUCT_D_INPUT, DENSE>
                                          : product_kernel<FORMAT, PRODUCT_D_WEIGHT, DENSE>;
}

void hopper_product(const Product &p, int sms) {
    const Grouping grouping = grouping_of(p);
    Job job = {};
    job.main = operands_of(p, p.a, p.b, p.k);
    if (p.addend.k > 0) job.addend = operands_of(p, plain_operand(p.addend.a), plain_operand(p.addend.b), p.addend.k);
    job.a_scales = p.a.scales, job.b_scales = p.b.scales, job.m = p.m, job.n = p.n, job.experts = p.experts;
    job.ending = ending_of(p);
    job.tiles_down = CEIL_DIV(p.m, (grouping == GROUPED_ROWS ? 1 : CLUSTER) * TILE_M);
    job.tiles_across =
        CEIL_DIV(job.ending.columns, (grouping == GROUPED_ROWS ? CLUSTER : 1) * job.ending.tile_columns());

    const long tiles = (long)job.tiles_down * job.tiles_across * (grouping == GROUPED_SUM ? p.experts.count : 1);
    auto kernel = p.a.format == FORMAT_FLOATX ? kernel_for<FORMAT_FLOATX>(p)
                  : p.a.format == FORMAT_E4M3 ? kernel_for<FORMAT_E4M3>(p)
                                              : kernel_for<FORMAT_INT8>(p);
    launch(kernel, (int)MIN(tiles, MAX(sms / CLUSTER, 1)) * CLUSTER, THREADS,
           SHARED_BYTES + (grouping == DENSE ? 0 : TABLE_BYTES), job);
}
