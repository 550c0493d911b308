// Pairs go through the hidden layer a chunk at a time, with a lane for each pair, so that no sum
// crosses a vector and no lane idles, whatever the number of units.
#include "pair_attention.h"

#include <limits>
#include <numeric>
#include <optional>

#include "pair_list.h"
#include "softmax.h"

namespace fastfm {
namespace {

// Takes a block of samples at a time, on one thread.
template <class A>
class Forward {
 protected:
  static constexpr int64_t kChunk = PairList<A>::kChunk;

 public:
  // The hidden layer has room for `kept_chunks`.
  Forward(const PairAttention& attention, const PairList<A>& list, int64_t kept_chunks = 1)
      : attention_(attention),
        list_(list),
        dim_(attention.x.dim),
        units_(attention.units),
        x_(list.rows(), dim_),
        products_(kChunk, dim_),
        transposed_(padded<A>(dim_), kChunk),
        hidden_(kept_chunks * units_, kChunk),
        weights_(1, list.size()),
        pooled_(list.samples(), dim_) {}

  void run(int64_t b, int64_t samples, void* out) {
    read_samples(attention_.x, b, samples, x_);
    for (int64_t start = 0; start < list_.size(); start += kChunk) score(start, 0);
    weigh();
    list_.pool(x_, weights_.row(0), pooled_);
    write_rows(pooled_.rows(0, samples), out, {attention_.x.dtype, b * dim_, dim_});
  }

 protected:
  const A* bias() const { return static_cast<const A*>(attention_.b); }

  // Leaves the products of the chunk from pair `start` in transposed_, its hidden layer before the
  // bias in hidden_ from `hidden_row` on, and its scores in weights_.
  void score(int64_t start, int64_t hidden_row) {
    const int64_t size = list_.chunk_size(start);
    transpose(list_.multiply(x_, start, products_), transposed_.at());
    const Matrix<A> w{static_cast<const A*>(attention_.w), dim_, units_};
    multiply(w.transposed(), transposed_.part(0, dim_, 0, size), hidden_.at(hidden_row));

    const Matrix<A> hidden = hidden_.rows(hidden_row, units_);
    const A *const b = bias(), *const h = static_cast<const A*>(attention_.h);
    A* const scores = weights_.row(0) + start;
    for_each_tile<A>(size, [=](auto tile) {
      typename decltype(tile)::Values sum{};
      for (int64_t u = 0; u < hidden.rows; ++u)
        sum.add_product((tile.load(hidden.row(u)) + b[u]).relu(), h[u]);
      tile.store(scores, sum);
    });
  }

  // Turns the scores into weights.
  void weigh() {
    A* const scores = weights_.row(0);
    const int64_t pairs = pair_count(attention_.x);
    if (list_.samples() > 1) return softmax_columns<A>({scores, kChunk}, pairs, kChunk);
    std::fill(scores + pairs, scores + list_.size(), -std::numeric_limits<A>::infinity());
    softmax(scores, list_.size());
  }

  const PairAttention& attention_;
  const PairList<A>& list_;
  const int64_t dim_, units_;
  Scratch<A> x_, products_, transposed_, hidden_, weights_, pooled_;
};

// Let u be the scores' gradient where a unit is open, [units, pairs]. The gradients of w, b and h
// all follow from u @ products and the sums of u's rows.
template <class A>
struct Share {
  explicit Share(const PairAttention& attention)
      : product_sums(attention.units, attention.x.dim),
        row_sums(attention.units, PairList<A>::kChunk) {}

  Scratch<A> product_sums, row_sums;
};

template <class A>
class Backward : Forward<A> {
  using Base = Forward<A>;
  using Base::attention_, Base::dim_, Base::hidden_, Base::kChunk, Base::list_, Base::products_,
      Base::units_, Base::weights_, Base::x_;

 public:
  // `paths` [units, K] is h w^T: what an open unit passes from a score to its pair's product.
  Backward(const PairAttention& attention, const PairList<A>& list, const Scratch<A>& paths,
           Share<A>& share)
      : Base(attention, list, ceil_div(list.size(), kChunk)), paths_(paths), share_(share) {}

  void run(int64_t b, int64_t samples, const void* grad_out, void* grad_x) {
    const Fields& x = attention_.x;
    read_block(b, samples, grad_out);
    for (int64_t start = 0, row = 0; start < list_.size(); start += kChunk, row += units_) {
      this->score(start, row);
      dot_with_upstream(start);
    }
    this->weigh();
    if (list_.samples() > 1) {
      softmax_columns_backward<A>({weights_.row(0), pair_count(x), kChunk}, grad_scores_.row(0));
    } else {
      softmax_backward(weights_.row(0), grad_scores_.row(0), list_.size());
    }

    grad_x_.clear();
    for (int64_t start = 0, row = 0; start < list_.size(); start += kChunk, row += units_) {
      const Matrix<A> u = through_relu(start, row);
      add_product<A>(u, list_.multiply(x_, start, products_), share_.product_sums.at());
      if (!grad_x) continue;
      multiply(u.transposed(), whole_vectors(paths_.all()), products_.at());
      list_.add_to_fields(x_, start, products_, weights_.row(0), upstream_, grad_x_);
    }
    if (grad_x)
      write_rows(grad_x_.rows(0, samples * x.count), grad_x, {x.dtype, b * x.count * dim_, dim_});
  }

 private:
  // Each place in a chunk gets the upstream gradient of its sample.
  void read_block(int64_t b, int64_t samples, const void* grad_out) {
    if (samples < list_.samples()) upstream_.clear();
    read_samples(attention_.x, b, samples, x_);
    const bool one = list_.samples() == 1;
    const Matrix<A> upstream = whole_vectors(upstream_.rows(0, list_.chunk_size(0)));
    read_rows(grad_out, {attention_.x.dtype, b * dim_, one ? 0 : dim_},
              one ? upstream.rows : samples, dim_, upstream_.at());
    transpose(upstream, transposed_upstream_.at());
  }

  // The gradient of the chunk's weights.
  void dot_with_upstream(int64_t start) {
    const Matrix<A> products = this->transposed_.rows(0, dim_),
                    upstream = transposed_upstream_.all();
    A* const out = grad_scores_.row(0) + start;
    for_each_tile<A>(list_.chunk_size(start), [=](auto tile) {
      typename decltype(tile)::Values sum{};
      for (int64_t k = 0; k < products.rows; ++k)
        sum.add_product(tile.load(products.row(k)), tile.load(upstream.row(k)));
      tile.store(out, sum);
    });
  }

  // u for one chunk.
  Matrix<A> through_relu(int64_t start, int64_t hidden_row) {
    const int64_t size = list_.chunk_size(start);
    const Matrix<A> hidden = hidden_.rows(hidden_row, units_);
    const A *const b = this->bias(), *const grad_scores = grad_scores_.row(0) + start;
    const Target<A> out = opened_.at(), sums = share_.row_sums.at();
    for_each_tile<A>(size, [=](auto tile) {
      const auto grad = tile.load(grad_scores);
      for (int64_t u = 0; u < hidden.rows; ++u) {
        const auto passed = grad.where_open(tile.load(hidden.row(u)) + b[u]);
        tile.store(out.row(u), passed);
        tile.store(sums.row(u), tile.load(sums.row(u)) + passed);
      }
    });
    return opened_.part(0, units_, 0, size);
  }

  const Scratch<A>& paths_;
  Share<A>& share_;
  Scratch<A> upstream_{kChunk, dim_}, transposed_upstream_{padded<A>(dim_), kChunk};
  Scratch<A> grad_scores_{1, list_.size()}, opened_{units_, kChunk}, grad_x_{list_.rows(), dim_};
};

template <class A>
void write_weight_gradients(const PairAttention& attention, Share<A>& total,
                            const PairAttentionGradients& gradients) {
  const A* const w = static_cast<const A*>(attention.w);
  const A* const b = static_cast<const A*>(attention.b);
  const A* const h = static_cast<const A*>(attention.h);
  const auto set = [](void* gradient, int64_t at, A value) {
    if (gradient) static_cast<A*>(gradient)[at] = value;
  };
  for (int64_t u = 0; u < attention.units; ++u) {
    const A *const product_sums = total.product_sums.row(u), *const lanes = total.row_sums.row(u);
    const A row_sum = std::accumulate(lanes, lanes + PairList<A>::kChunk, A(0));
    A grad_h = b[u] * row_sum;
    for (int64_t k = 0, at = u; k < attention.x.dim; ++k, at += attention.units) {
      set(gradients.w, at, h[u] * product_sums[k]);
      grad_h += w[at] * product_sums[k];
    }
    set(gradients.b, u, h[u] * row_sum);
    set(gradients.h, u, grad_h);
  }
}

// In whole blocks, since a part of one takes as long.
template <class A>
int64_t samples_per_task(const PairAttention& attention, const PairList<A>& list, int passes) {
  const Fields& x = attention.x;
  // The margins stand for the work on each pair beside its products.
  const int64_t multiplies = pair_count(x) * (x.dim + 16) * (attention.units + 4);
  return ceil_div(x.per_task(passes * multiplies), list.samples()) * list.samples();
}

template <class A>
void backward(const PairAttention& attention, const void* grad_out,
              const PairAttentionGradients& gradients) {
  const Fields& x = attention.x;
  const PairList<A> list(x);
  Scratch<A> w(attention.units, x.dim), paths = w;
  transpose<A>({static_cast<const A*>(attention.w), x.dim, attention.units}, w.at());
  scale_rows(w.all(), static_cast<const A*>(attention.h), paths.row(0));

  const int64_t grain = samples_per_task(attention, list, 3);
  std::vector<std::optional<Share<A>>> shares(ceil_div(x.batch, grain));
  parallel_for(x.batch, grain, [&](int64_t begin, int64_t end) {
    Backward<A> slice(attention, list, paths, shares[begin / grain].emplace(attention));
    for (int64_t b = begin; b < end; b += list.samples())
      slice.run(b, std::min(list.samples(), end - b), grad_out, gradients.x);
  });

  // In order, so that the bits do not depend on the threads' timing.
  Share<A> total(attention);
  for (const auto& share : shares) {
    total.product_sums += share->product_sums;
    total.row_sums += share->row_sums;
  }
  write_weight_gradients(attention, total, gradients);
}

}  // namespace

void pair_attention_forward(const PairAttention& attention, void* out) {
  const Fields& x = attention.x;
  with_wide_dtype(x.dtype, [&](auto sum) {
    using A = decltype(sum);
    const PairList<A> list(x);
    parallel_for(x.batch, samples_per_task(attention, list, 1), [&](int64_t begin, int64_t end) {
      Forward<A> slice(attention, list);
      for (int64_t b = begin; b < end; b += list.samples())
        slice.run(b, std::min(list.samples(), end - b), out);
    });
  });
}

void pair_attention_backward(const PairAttention& attention, const void* grad_out,
                             const PairAttentionGradients& gradients) {
  const Fields& x = attention.x;
  if (gradients.x)
    prefer_huge_pages(gradients.x, x.batch * x.count * x.dim * element_size(x.dtype));
  with_wide_dtype(x.dtype,
                  [&](auto sum) { backward<decltype(sum)>(attention, grad_out, gradients); });
}

}  // namespace fastfm
