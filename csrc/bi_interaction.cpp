#include "bi_interaction.h"

#include "memory.h"
#include "pair_sum.h"
#include "threads.h"
#include "tile.h"

namespace fastfm {
namespace {

constexpr int64_t kBytesAhead = 8192;  // The hardware prefetcher stops at each page.

// Calls fn(sample, first field's row, tile, sums) once the tile's fields are summed.
template <class T, class Tile, class Fn>
void for_each_pair_sum(const Fields& fields, Fn fn) {
  parallel_for(fields.batch, fields.per_task(), [&](int64_t b0, int64_t b1) {
    const Fields x = fields;
    for (int64_t b = b0; b < b1; ++b) {
      const T* sample = static_cast<const T*>(x.data) + b * x.sample_stride;
      for (int64_t column = 0; column < x.dim; column += Tile::kWidth) {
        const Tile tile(column, x.dim);
        PairSum<typename Tile::Values> sums;
        for (int64_t f = 0; f < x.count; ++f) {
          const T* field = sample + f * x.field_stride;
          tile.prefetch(offset_by(field, kBytesAhead / sizeof(T)));
          sums.add(tile.load(field));
        }
        fn(b, sample, tile, sums);
      }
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
