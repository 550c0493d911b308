// Looks bags of ids up in a table and pools each bag: embedding (bags of one), embedding_bag,
// lookup_bi_interaction and the field-aware ops. Arrays marked "wide" hold Acc<T>; other floats
// have the table's dtype.
#pragma once

#include <algorithm>

#include "bags.h"
#include "memory.h"
#include "merge.h"
#include "simd.h"

namespace fastfm {

enum class Pooling { None, Sum, Mean, Pairs, FieldProducts, FieldSum };

struct Lookup {
  Bags bags;
  Pooling pooling;
  DType dtype;
  const void* weight;  // [V, K]
  int64_t dim, row_stride;
  const void* values;  // [N] wide, or null for ones
  const void* linear;  // [V], or null; only with Pairs and FieldSum
  int64_t linear_stride;
  // What the forward leaves for the backward, wide, or null if none will follow:
  // with Pairs each bag's Total [B, 2, K], and with Mean one over its count [B].
  void* saved;
  // With Pairs and nothing saved: the pair sum and the total [2, K], wide, of terms that every bag
  // has beside its own. Or null.
  const void* shared;

  bool is_field_aware() const {
    return pooling == Pooling::FieldProducts || pooling == Pooling::FieldSum;
  }
};

struct Upstream {
  const void* out;    // like the forward's
  const void* first;  // [B], or null

  template <class T>
  Acc<T> first_of(int64_t bag) const {
    return first ? load_one(static_cast<const T*>(first) + bag) : 0;
  }
};

// Wide arrays of [height, K] and [height]. Either may be null.
struct TableGradients {
  void* weight;
  void* linear;
};

// out: [B, K], or as field_aware.h says; first: [B], or null without `linear`.
void lookup_forward(const Lookup& lookup, void* out, void* first);

// grad_values: [N] wide.
void lookup_values_backward(const Lookup& lookup, const Upstream& grad, void* grad_values);

// Fills gradients as tall as the tables.
void lookup_dense_backward(const Lookup& lookup, const Upstream& grad,
                           const TableGradients& target);

// The entries of a sparse gradient are the slots of these runs, end to end.
std::vector<MergedBags> merge_for_sparse_backward(const Lookup& lookup);

void lookup_sparse_backward(const Lookup& lookup, const Upstream& grad,
                            const std::vector<MergedBags>& runs, int64_t* rows,
                            const TableGradients& target);

// A table's rows and the entries' values, typed. Kernels keep a copy, so that it is in registers.
template <class T>
struct Terms {
  static constexpr Acc<T> kOne = 1;

  explicit Terms(const Lookup& lookup)
      : weight(static_cast<const T*>(lookup.weight)),
        linear(static_cast<const T*>(lookup.linear)),
        values(lookup.values ? static_cast<const Acc<T>*>(lookup.values) : &kOne),
        row_stride(lookup.row_stride),
        linear_stride(lookup.linear_stride),
        value_stride(lookup.values != nullptr),
        lookahead(rows_to_prefetch(lookup.bags.table_rows, lookup.dim * sizeof(T))) {}

  FASTFM_INLINE const T* row(int64_t index) const { return offset_by(weight, index * row_stride); }
  FASTFM_INLINE const T* linear_row(int64_t index) const {
    return offset_by(linear, index * linear_stride);
  }
  FASTFM_INLINE Acc<T> value(int64_t entry) const { return values[entry * value_stride]; }

  const T* weight;
  const T* linear;
  const Acc<T>* values;
  int64_t row_stride, linear_stride, value_stride;
  int64_t lookahead;  // How many entries ahead to prefetch, or 0 not to.

 private:
  // A small table stays in the cache. Of a large one, what is on its way must fit in the first
  // level.
  static int64_t rows_to_prefetch(int64_t rows, int64_t row_bytes) {
    if (rows < (2 << 20) / row_bytes) return 0;
    return std::clamp<int64_t>((16 << 10) / row_bytes, 8, RowReader::kLookahead);
  }
};

}  // namespace fastfm
