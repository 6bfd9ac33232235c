// LoRA: a second table of parameters, trained in place of the model's. A module with weight W (out, in) gets A (rank,
// in) and B (out, rank), and acts as W + alpha / rank * B A.
//
// Each expert has an A and a B of its own. They lie as PEFT has them: A is (experts * rank, in), with expert e's row j
// at e * rank + j, and B is (out, rank * experts), with its column j at j * experts + e.
#pragma once

#include "kernels/linear.h"
#include "lib/state/source.h"

BEGIN_C_LINKAGE

#define MAX_LORA_RANK 1024

typedef struct {
    int rank;  // 0: every weight is trained
    double alpha;
    const char *modules;  // a list such as "q_proj,v_proj"; NULL for all
} LoraOptions;

typedef struct {
    const ParameterTable *base;
    ParameterTable table;  // a unit for each of the base's that has adapters: all its A's, then all its B's
    int rank;              // 0 without LoRA
    double alpha;
    uint32_t seed;
    int *a, *b;   // (base parameters) in `table`, or -1
    int *unit;    // (base units) likewise
    int *module;  // (parameters of `table`) in the base
} Adapters;

// Prints how many modules each name matched. What is frozen already gets no adapter, and then all the base is.
void adapters_declare(Adapters *adapters, ParameterTable *base, const LoraOptions *lora, uint32_t seed);

// The joined adapter of the base's matrices [first, first + count), within its unit's `weights` and `gradient` (or
// NULL). Its hidden buffers are left to the caller.
Adapter adapters_join(const Adapters *adapters, int first, int count, floatX *weights, floatX *gradient);
int adapters_joined_width(const Adapters *adapters, int first, int count);  // of those buffers

// A matrix's A or B as PEFT has it. The name is to be freed. PEFT wraps the experts' module once for each of its two
// parameters that it adapts, and the first one's factors then lie a level deeper.
void adapters_factor_shape(int64_t shape[2], const Parameter *matrix, int rank, bool is_a);
char *adapters_factor_name(const Parameter *matrix, bool is_a, bool is_wrapped_again);

// As PEFT starts: A uniform within 1 / sqrt(in) of zero, and B zero.
Source adapters_fresh(const Adapters *adapters);

// The modules that `chosen` (base parameters) marks, as a list for --lora-modules: by their short name where that is
// exact, else one by one. To be freed.
char *adapters_module_list(const ParameterTable *base, const bool *chosen);

END_C_LINKAGE
