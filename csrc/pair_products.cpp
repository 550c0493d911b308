#include "pair_products.h"

#include "scratch.h"

namespace fastfm {
namespace {

constexpr int64_t kRowsAtOnce = 16;  // Each such band of products starts at the diagonal.

int64_t result_width(const Fields& x) { return x.count * x.dim + x.count * (x.count - 1) / 2; }

template <class A>
Matrix<A> sample_of(const Fields& x, int64_t b) {
  return {static_cast<const A*>(x.data) + b * x.sample_stride, x.count, x.dim, x.field_stride};
}

}  // namespace

void pair_products_forward(const Fields& x, void* out) {
  with_wide_dtype(x.dtype, [&](auto element) {
    using A = decltype(element);
    const int64_t fields = x.count, width = result_width(x);
    prefer_huge_pages(out, x.batch * width * sizeof(A));
    parallel_for(x.batch, x.grain(1 << 15, width), [&](int64_t begin, int64_t end) {
      Scratch<A> columns(x.dim, fields, kRowsAtOnce), band(kRowsAtOnce, fields);
      for (int64_t b = begin; b < end; ++b) {
        const Matrix<A> e = sample_of<A>(x, b);
        A* target = static_cast<A*>(out) + b * width;
        write_rows(e, target, {x.dtype, 0, x.dim});
        target += fields * x.dim;
        transpose(e, columns.at());
        for (int64_t first = 0; first + 1 < fields; first += kRowsAtOnce) {
          const int64_t rest = fields - first, rows = std::min(kRowsAtOnce, rest - 1);
          multiply<A>({e.row(first), rows, e.stride, 1},
                      whole_vectors(columns.part(0, x.dim, first, rest)), band.at());
          for (int64_t i = 0; i < rows; ++i)
            target = std::copy(band.row(i) + i + 1, band.row(i) + rest, target);
        }
      }
    });
  });
}

void pair_products_backward(const Fields& x, const void* grad_out, void* grad_x) {
  with_wide_dtype(x.dtype, [&](auto element) {
    using A = decltype(element);
    const int64_t fields = x.count, width = result_width(x), size = fields * x.dim;
    prefer_huge_pages(grad_x, x.batch * size * sizeof(A));
    parallel_for(x.batch, x.grain(1 << 15, width), [&](int64_t begin, int64_t end) {
      Scratch<A> upper(fields, fields);  // The rest stays 0.
      for (int64_t b = begin; b < end; ++b) {
        const A* const grad = static_cast<const A*>(grad_out) + b * width;
        const A* pair = grad + size;
        for (int64_t i = 0; i < fields; pair += fields - ++i)
          std::copy_n(pair, fields - i - 1, upper.row(i) + i + 1);
        const Target<A> target{static_cast<A*>(grad_x) + b * size, x.dim};
        multiply<A>(upper.all(), sample_of<A>(x, b), target, {grad, x.dim});
        add_product(upper.all().transposed(), sample_of<A>(x, b), target);
      }
    });
  });
}

}  // namespace fastfm
