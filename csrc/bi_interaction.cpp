#include "bi_interaction.h"

#include "memory.h"
#include "pair_sum.h"
#include "threads.h"
#include "tile.h"

namespace fastfm {
namespace {

constexpr int64_t kBytesAhead = 8192;  // The hardware prefetcher stops at each page.

// Calls fn(sample, first field's row, tile, sums) once the tile's fields are summed.
template <int Together, class T, class Tile, class Fn>
FASTFM_INLINE inline void sum_samples(const Fields& x, int64_t b, const Fn& fn) {
  const T* const sample = static_cast<const T*>(x.data) + b * x.sample_stride;
  for (int64_t column = 0; column < x.dim; column += Tile::kWidth) {
    const Tile tile(column, x.dim);
    PairSum<typename Tile::Values> sums[Together];
    for (int64_t f = 0; f < x.count; ++f) {
      tile.prefetch(offset_by(sample, Together * f * x.field_stride + kBytesAhead / sizeof(T)));
#pragma GCC unroll 4
      for (int s = 0; s < Together; ++s)
        sums[s].add(tile.load(sample + s * x.sample_stride + f * x.field_stride));
    }
#pragma GCC unroll 4
    for (int s = 0; s < Together; ++s) fn(b + s, sample + s * x.sample_stride, tile, sums[s]);
  }
}

template <class T, class Tile, class Fn>
void for_each_pair_sum(const Fields& fields, Fn fn) {
  // Each addition waits for the one before, so short rows go several samples at a time.
  constexpr int kTogether = Tile::kWidth * sizeof(T) <= 16 ? 4 : 1;
  parallel_for(fields.batch, fields.per_task(), [&](int64_t b, int64_t end) {
    const Fields x = fields;
    for (; b + kTogether <= end; b += kTogether) sum_samples<kTogether, T, Tile>(x, b, fn);
    if constexpr (kTogether > 1) {
      for (; b < end; ++b) sum_samples<1, T, Tile>(x, b, fn);
    }
  });
}

}  // namespace

void bi_interaction_forward(const Fields& x, void* out) {
  with_row_type(x.dtype, x.dim, [&](auto element, auto tag) {
    using T = decltype(element);
    for_each_pair_sum<T, typename decltype(tag)::type>(
        x, [=](int64_t b, const T*, const auto& tile, const auto& sums)
               FASTFM_INLINE { tile.store(static_cast<T*>(out) + b * x.dim, sums.pairs); });
  });
}

void bi_interaction_backward(const Fields& x, const void* grad_out, void* grad_x) {
  with_row_type(x.dtype, x.dim, [&](auto element, auto tag) {
    using T = decltype(element);
    prefer_huge_pages(grad_x, x.batch * x.count * x.dim * sizeof(T));
    for_each_pair_sum<T, typename decltype(tag)::type>(
        x, [=](int64_t b, const T* field, const auto& tile, const auto& sums) FASTFM_INLINE {
          const int64_t count = x.count, dim = x.dim, stride = x.field_stride;
          const auto grad = tile.load(static_cast<const T*>(grad_out) + b * dim);
          T* target = static_cast<T*>(grad_x) + b * count * dim;
          for (int64_t f = 0; f < count; ++f, field += stride, target += dim) {
            tile.store(target, grad * sums.total.without(tile.load(field)));
          }
        });
  });
}

}  // namespace fastfm
