// The field-aware poolings of lookup.h. A row holds one vector for each field of a bag, and the
// product of fields i and j is value_i value_j <row_i[j], row_j[i]>.
#pragma once

#include "lookup.h"

namespace fastfm {

// out: [B, pairs] in the order of triu_indices, or with FieldSum [B].
void field_aware_forward(const Lookup& lookup, void* out, void* first);

void field_aware_values_backward(const Lookup& lookup, const Upstream& grad, void* grad_values);

// Sums the run's gradients into its slots: weight [slots, F * K] and linear [slots], or null.
template <class A>
void field_aware_slot_gradients(Lookup lookup, Upstream grad, const MergedBags& run, A* weight,
                                A* linear);

}  // namespace fastfm
