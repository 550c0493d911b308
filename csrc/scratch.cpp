#include "scratch.h"

namespace fastfm {
namespace {

// Calls fn(T{}, tile) for each tile of a row, where T is a dtype that is summed in A.
template <class A, class Fn>
void for_each_tile_of(DType dtype, int64_t columns, const Fn& fn) {
  with_dtype(dtype, [&](auto element) {
    if constexpr (std::is_same_v<Acc<decltype(element)>, A>) {
      for_each_tile<A>(columns, [=](auto tile) FASTFM_INLINE { fn(element, tile); });
    }
  });
}

}  // namespace

template <class A>
void read_rows(const void* tensor, Place place, int64_t rows, int64_t columns, Target<A> out) {
  for_each_tile_of<A>(place.dtype, columns, [=](auto element, auto tile) FASTFM_INLINE {
    const auto* const source = static_cast<const decltype(element)*>(tensor) + place.start;
    for (int64_t r = 0; r < rows; ++r) tile.store(out.row(r), tile.load(source + r * place.stride));
  });
}

template <class A>
void write_rows(const Matrix<A>& matrix, void* tensor, Place place) {
  for_each_tile_of<A>(place.dtype, matrix.columns, [=](auto element, auto tile) FASTFM_INLINE {
    auto* const target = static_cast<decltype(element)*>(tensor) + place.start;
    for (int64_t r = 0; r < matrix.rows; ++r)
      tile.store(target + r * place.stride, tile.load(matrix.row(r)));
  });
}

#define FASTFM_INSTANTIATE(A)                                               \
  template void read_rows(const void*, Place, int64_t, int64_t, Target<A>); \
  template void write_rows(const Matrix<A>&, void*, Place);
FASTFM_INSTANTIATE(float)
FASTFM_INSTANTIATE(double)

}  // namespace fastfm
