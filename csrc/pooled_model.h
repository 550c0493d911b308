// FM or NFM from ids to logits, for calls that will have no backward.
#pragma once

#include "lookup.h"
#include "network.h"

namespace fastfm {

// out [B] = bias + the linear term + the layers' one output on the pair sums, or else their sum.
// `context` is one bag, whose ids every sample has beside its own. The dtype is float32 or float64.
void pooled_model_forward(Lookup lookup, std::optional<Lookup> context, const Layers& layers,
                          double bias, void* out);

}  // namespace fastfm
