#include "update.h"

#include <cmath>

#include "threads.h"
#include "tile.h"

namespace fastfm {
namespace {

constexpr int64_t kMinTaskElements = 1 << 14;
constexpr int64_t kMinTaskRows = 1024;
constexpr int64_t kLinesAhead = 64;
constexpr int64_t kDenseRow = 1024;

// The numbers that one step shares among all elements.
template <class A>
struct Factors {
  explicit Factors(const Update& update) {
    const Settings& s = update.settings;
    const double step = update.step ? *update.step : 1;
    const bool adam = update.rule == Rule::Adam;
    const double root = adam ? std::sqrt(1 - std::pow(s.beta2, step)) : 1;
    const double divisor = adam ? 1 - std::pow(s.beta1, step) : 1 + (step - 1) * s.lr_decay;
    grad_scale = s.sign * update.grad_scale;
    decay = s.decay;
    shrink = 1 - s.lr * s.decoupled_decay;
    rate = s.lr * root / divisor;
    eps = s.eps * root;
    new1 = 1 - s.beta1;
    new2 = 1 - s.beta2;
    beta2 = s.beta2;
  }

  A grad_scale, decay, shrink, rate, eps, new1, new2, beta2;
};

// Updates rows [begin, end) of the gradient, whose elements are G. `sums` may say where each is.
template <Rule rule, class T, class G, class Tile>
void update_rows(const Update update, const void* const* sums, int64_t begin, int64_t end) {
  using A = Acc<T>;
  using Values = typename Tile::Values;
  const Factors<A> f(update);
  const int64_t dim = update.dim, ahead = ceil_div(kLinesAhead, ceil_div(dim, 16) * 2);
  T* const weights = static_cast<T*>(update.weight);
  A *const first = static_cast<A*>(update.state[0]), *const second =
                                                         static_cast<A*>(update.state[1]);

  for (int64_t i = begin; i < end; ++i) {
    const int64_t row = update.rows ? update.rows[i] : i, at = row * dim;
    const int64_t later = update.rows ? update.rows[std::min(i + ahead, end - 1)] : row;
    const G* const source =
        sums ? static_cast<const G*>(sums[i]) : static_cast<const G*>(update.grad) + i * dim;
    const auto gradient = [&](const Tile& tile, const Values& weight) FASTFM_INLINE {
      if (sums) tile.prefetch(static_cast<const G*>(sums[std::min(i + ahead, end - 1)]));
      const Values grad = tile.load(source) * f.grad_scale;
      return f.decay != 0 ? grad + weight * f.decay : grad;
    };

    A rate = f.rate;
    if constexpr (rule == Rule::RowwiseAdagrad) {
      A squares = 0;
      for (int64_t column = 0; column < dim; column += Tile::kWidth) {
        const Tile tile(column, dim);
        const Values grad = gradient(tile, tile.load(weights + at));
        squares += tile.sum(grad * grad);
      }
      __builtin_prefetch(first + later);
      rate /= std::sqrt(first[row] += squares / dim) + f.eps;
    }

    for (int64_t column = 0; column < dim; column += Tile::kWidth) {
      const Tile tile(column, dim);
      const Values weight = tile.load(weights + at), grad = gradient(tile, weight);
      // Replaces a row's tile by next(tile), and returns that.
      const auto change = [&](auto* tensor, auto next) FASTFM_INLINE {
        tile.prefetch(tensor + later * dim);
        const Values before = tile.load(tensor + at), after = next(before);
        tile.store(tensor + at, tile.own_columns(after, before));
        return after;
      };
      Values direction = grad;
      if constexpr (rule == Rule::Adagrad) {
        const Values sum =
            change(first, [&](Values old) FASTFM_INLINE { return old + grad * grad; });
        direction = grad / (sum.sqrt() + f.eps);
      } else if constexpr (rule == Rule::Adam) {
        const Values mean =
            change(first, [&](Values old) FASTFM_INLINE { return old + (grad - old) * f.new1; });
        const Values square = change(
            second, [&](Values old) FASTFM_INLINE { return old * f.beta2 + grad * grad * f.new2; });
        direction = mean / (square.sqrt() + f.eps);
      }
      change(weights, [&](Values old) FASTFM_INLINE { return old * f.shrink - direction * rate; });
    }
  }
}

template <class T, class G>
void update_all_rows(const Update& update) {
  if (update.count == 0 || update.dim == 0) return;
  RowMerge::Located located;
  if (update.merge) located = update.merge->locate(update.dtype, update.grad, update.dim);
  const void* const* sums = update.merge ? located.sums.data() : nullptr;
  with_tile<Acc<T>>(update.dim, [&](auto tag) {
    using Tile = typename decltype(tag)::type;
    const auto kernel = update.rule == Rule::SGD       ? update_rows<Rule::SGD, T, G, Tile>
                        : update.rule == Rule::Adagrad ? update_rows<Rule::Adagrad, T, G, Tile>
                        : update.rule == Rule::Adam ? update_rows<Rule::Adam, T, G, Tile>
                                                    : update_rows<Rule::RowwiseAdagrad, T, G, Tile>;
    const int64_t least = std::min(kMinTaskRows, ceil_div(kMinTaskElements, update.dim));
    parallel_for(update.count, grain_for(update.count, least),
                 [&](int64_t begin, int64_t end) { kernel(update, sums, begin, end); });
  });
}

// Where rows do not matter, the elements are cut into long ones, and a last short one.
template <class T>
void update_elements(Update update) {
  const int64_t elements = update.count * update.dim, whole = elements / kDenseRow * kDenseRow;
  update.count = elements / kDenseRow;
  update.dim = kDenseRow;
  update_all_rows<T, T>(update);

  update.weight = static_cast<T*>(update.weight) + whole;
  update.grad = static_cast<const T*>(update.grad) + whole;
  for (void*& state : update.state) state = state ? static_cast<Acc<T>*>(state) + whole : nullptr;
  update.count = 1;
  update.dim = elements - whole;
  update_all_rows<T, T>(update);
}

}  // namespace

void apply_updates(const std::vector<Update>& updates) {
  for (const Update& update : updates) {
    if (update.step) ++*update.step;
    with_dtype(update.dtype, [&](auto element) {
      using T = decltype(element);
      if (update.rows) return update_all_rows<T, Acc<T>>(update);
      if (update.rule == Rule::RowwiseAdagrad) return update_all_rows<T, T>(update);
      update_elements<T>(update);
    });
  }
}

}  // namespace fastfm
