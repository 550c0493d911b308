// The optimisers' update rules, on all of a parameter or on some of its rows.
#pragma once

#include <vector>

#include "row_merge.h"

namespace fastfm {

enum class Rule { SGD, Adagrad, RowwiseAdagrad, Adam };

// fastfm/optim/inputs.py describes these.
struct Settings {
  double lr, lr_decay, eps, decay, decoupled_decay, beta1, beta2, sign;
};

struct Update {
  Rule rule;
  Settings settings;
  float* step;  // counted up first; null if the rule has no use for it
  double grad_scale;
  DType dtype;
  void* weight;           // [V, dim]
  void* state[2];         // in the dtype of sums: [V, dim], or [V] if row-wise; null if unused
  const void* grad;       // [count, dim]: with rows in the dtype of sums, and else in the weight's
  const int64_t* rows;    // [count], distinct; null for all rows
  const RowMerge* merge;  // if not null, `grad` has the entries that this sums into `rows`
  int64_t count, dim;
};

void apply_updates(const std::vector<Update>& updates);

}  // namespace fastfm
