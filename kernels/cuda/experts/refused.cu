// The experts' ops that have no CUDA kernel.
#include "kernels/experts.h"

NO_RETURN static void refuse() { fail_input("mixtures of experts train only in the CPU build."); }

void route(const Routing *, float *, const floatX *, const floatX *, const float *, const int *, int) { refuse(); }
void add_expert_load(float *, float *, const Routing *, const float *) { refuse(); }
void route_backward(floatX *, const float *, int, const float *, const float *, const Routing *) { refuse(); }
void copy_to_experts(Tensor *, const Tensor *, unsigned, const Routing *) { refuse(); }
void sum_from_experts(Tensor *, const floatX *, const Routing *, bool) { refuse(); }
void multiply_grouped(floatX *, Operand, Operand, int, int, int, Direction, bool, Experts) { refuse(); }
void cast_experts_by_columns(Tensor *, int) { refuse(); }
void weighted_swiglu_forward(Tensor *, Tensor *, const float *) { refuse(); }
void weighted_swiglu_backward(Tensor *, Tensor *, RowWeights, const floatX *, const Tensor *) { refuse(); }
