// gated_fm, se_reweight and se_fm: one kernel each way, with stages switched on or off. The gate is
// the excitation plus a bias, of which one may be absent. It weighs the fields of x.
//
// Only x, the results, and the gradients of both have x's dtype. The rest has that of its sums.
#pragma once

#include "fields.h"
#include "network.h"

namespace fastfm {

struct Gate {
  Fields x;
  Layers excitation;         // w1, w2 and perhaps project; or none
  const void *bias, *first;  // [B, F], or null
  bool pooled;               // The result is the FM, [B], rather than the reweighted x.
};

// Each may be null, if it is not wanted.
struct GateGradients {
  void *x, *bias, *first;
};

// gate_out is [B, F], or null.
void gate_forward(const Gate& gate, void* out, void* gate_out);

// Computes the gate again, which costs less than to read it. Also fills the excitation's gradients.
// grad_gate_out may be null.
void gate_backward(const Gate& gate, const void* grad_out, const void* grad_gate_out,
                   const GateGradients& gradients);

}  // namespace fastfm
