// RoPE's angles. Where D dimensions turn, pair i turns by position * theta^(-2 i / D). A model that was stretched to
// longer texts divides these frequencies by a factor: all of them, or the slow ones, with a ramp up to the fast ones.
#pragma once

#include "lib/base/json.h"

BEGIN_C_LINKAGE

typedef enum { ROPE_DEFAULT, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN } RopeKind;

typedef struct {
    RopeKind kind;
    double theta;
    double share;  // of a head's dimensions that turn
    double factor;
    double original_positions;      // the length that it was stretched from
    double slow_turns, fast_turns;  // the ramp lies between the pairs that turn this often in that length
    bool truncates;                 // YaRN's ramp starts and ends at whole pairs
    double amplitude;               // of the cosines and sines
    const char *warning;            // of settings that do nothing, here and in transformers; or NULL
} Rope;

// `text` is the text_config of the config `root`, or else `root` itself.
Rope rope_read(const Json *root, const Json *text, double default_share);

// The `rope` of qk_norm_rope_forward(), to be freed.
float *rope_table(const Rope *rope, int rotary_size, int positions);

END_C_LINKAGE
