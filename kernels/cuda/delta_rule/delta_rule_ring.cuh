// Loads a kernel's next steps into shared memory while two warpgroups compute the present one.
//
// A thread that starts copies stalls whenever memory is busy. So on Hopper a third warpgroup does nothing else, and the
// two that compute no longer wait for each other. Other GPUs cannot hand that warpgroup's registers to the rest, and
// there every thread both loads and computes.
#pragma once

#include "kernels/cuda/common/tiles.cuh"

namespace delta {

constexpr int WORKERS = 2 * WARPGROUP;  // the threads that compute
constexpr int LOADERS = HOPPER_INSTRUCTIONS ? WARPGROUP : WORKERS;
constexpr int BLOCK_THREADS = HOPPER_INSTRUCTIONS ? WORKERS + LOADERS : WORKERS;
constexpr int MAX_STAGES = 3;

// Warpgroups that compute. With a loading warpgroup, a block may be launched with one fewer.
DEVICE int worker_groups() { return HOPPER_INSTRUCTIONS ? blockDim.x / WARPGROUP - 1 : WORKERS / WARPGROUP; }

DEVICE bool is_loader() { return !HOPPER_INSTRUCTIONS || warpgroup_index() == worker_groups(); }

enum Barrier {
    ALL_WORKERS = 1,
    ONE_WARPGROUP,                         // + warpgroup
    STAGE_FREE = ONE_WARPGROUP + 2,        // + stage
    STAGE_FULL = STAGE_FREE + MAX_STAGES,  // + 2 stage + warpgroup
};

// load(stage, step) starts the copies of one step; LOADERS threads share them. For each step in turn, the workers call
// acquire(), use the stage, and call release().
template <typename Stage, typename Load>
class Ring {
   public:
    DEVICE Ring(Stage *stages, int n_stages, int steps, Load load)
        : stages(stages), n_stages(n_stages), steps(steps), load(load) {}

#if HOPPER_INSTRUCTIONS
    // Every thread calls it first. Returns false in those whose work is then done. Needs two stages or more.
    DEVICE bool start() {
        if (!is_loader()) {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
            return true;
        }
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
#pragma unroll 1
        while (used.step < steps) {
            if (filled.step >= n_stages && filled.step < steps) barrier_wait(STAGE_FREE + filled.stage, blockDim.x);
            fill();
            if (filled.step == 1) continue;
            wait_copies<1>();
            publish_tiles();
            barrier_arrive(STAGE_FULL + 2 * used.stage, LOADERS + WARPGROUP);
            if (worker_groups() > 1) barrier_arrive(STAGE_FULL + 2 * used.stage + 1, LOADERS + WARPGROUP);
            advance(used);
        }
        return false;
    }

    DEVICE Stage &acquire() {
        barrier_wait(STAGE_FULL + 2 * used.stage + threadIdx.x / WARPGROUP, LOADERS + WARPGROUP);
        return stages[used.stage];
    }

    DEVICE void release() {
        if (used.step + n_stages < steps) barrier_arrive(STAGE_FREE + used.stage, blockDim.x);
        advance(used);
    }
#else
    DEVICE bool start() {
        if (n_stages > 1) fill();
        return true;
    }

    DEVICE Stage &acquire() {
        __syncthreads();
        fill();
        n_stages > 1 ? wait_copies<1>() : wait_copies();
        __syncthreads();
        return stages[used.stage];
    }

    DEVICE void release() { advance(used); }
#endif

   private:
    struct Cursor {
        int step = 0, stage = 0;
    };

    DEVICE void advance(Cursor &at) { at = {at.step + 1, at.stage + 1 == n_stages ? 0 : at.stage + 1}; }

    DEVICE void fill() {
        if (filled.step < steps) load(stages[filled.stage], filled.step);
        commit_copies();
        advance(filled);
    }

    Stage *stages;
    int n_stages, steps;
    Load load;
    Cursor filled, used;
};

}  // namespace delta
