// One product projects a block of samples for one head: each field gets a row [q | k | v | r].
// Scores are held transposed, a column for each query, so that softmax runs down the columns.
#include "field_attention.h"

#include <optional>

#include "lookahead.h"
#include "scratch.h"
#include "softmax.h"

namespace fastfm {
namespace {

enum Part { kQuery, kKey, kValue, kResidual };

// Enough for the projections to run at full rate, and few enough to stay in the first cache.
constexpr int64_t kBlockRows = 48;

int64_t part_count(const FieldAttention& attention) { return attention.weights[kResidual] ? 4 : 3; }

int64_t multiplies_per_sample(const FieldAttention& attention) {
  const Fields& x = attention.x;
  return x.count * attention.heads * attention.head_dim *
         (part_count(attention) * x.dim + 2 * x.count);
}

// A row [wq | wk | wv | wr] for each head and each of x's columns: the weights, or their gradient.
template <class A>
Scratch<A> empty_weights(const FieldAttention& attention) {
  return {attention.heads * attention.x.dim, part_count(attention) * attention.head_dim};
}

// Calls fn(part, place, target) for each head's share of each weight, and its place in `packed`.
template <class A, class Fn>
void for_each_weight(const FieldAttention& attention, Scratch<A>& packed, const Fn& fn) {
  const DType dtype = std::is_same_v<A, double> ? DType::Float64 : DType::Float32;
  const int64_t width = attention.head_dim;
  for (int64_t head = 0; head < attention.heads; ++head) {
    for (int part = 0; part < part_count(attention); ++part) {
      fn(part, Place{dtype, head * width, attention.heads * width},
         packed.at(head * attention.x.dim, part * width));
    }
  }
}

template <class A>
void scale_queries(const FieldAttention& attention, Scratch<A>& packed) {
  const A scale = attention.scale;
  for (int64_t r = 0; r < attention.heads * attention.x.dim; ++r) {
    A* const row = packed.row(r);
    for (int64_t d = 0; d < attention.head_dim; ++d) row[d] *= scale;
  }
}

template <class A>
Scratch<A> pack_weights(const FieldAttention& attention) {
  Scratch<A> packed = empty_weights<A>(attention);
  for_each_weight(attention, packed, [&](int part, Place place, Target<A> target) {
    read_rows(attention.weights[part], place, attention.x.dim, attention.head_dim, target);
  });
  scale_queries(attention, packed);
  return packed;
}

// Takes a slice of the batch block by block, on one thread.
template <class A>
class Forward {
 public:
  Forward(const FieldAttention& attention, const Scratch<A>& weights, int64_t begin, int64_t end)
      : attention_(attention),
        weights_(weights),
        begin_(begin),
        end_(end),
        fields_(attention.x.count),
        dim_(attention.x.dim),
        head_dim_(attention.head_dim),
        block_(std::clamp<int64_t>(kBlockRows / std::max<int64_t>(1, fields_), 1, end - begin)),
        x_(block_ * fields_, dim_),
        projected_(per_field()),
        transposed_(head_dim_, fields_),
        scores_(fields_, fields_),
        result_(fields_, head_dim_) {}

  void run(void* out) {
    for (int64_t b = begin_; b < end_; b += block_) {
      const int64_t samples = start_block(b, out, nullptr);
      for (int64_t head = 0; head < attention_.heads; ++head) {
        project(head, samples);
        for (int64_t s = 0; s < samples; ++s) {
          attend(s);
          write_rows(result_.all(), out, result_place(b + s, head));
        }
      }
    }
  }

 protected:
  // The slack lets the last part, too, be taken in whole vectors.
  Scratch<A> per_field() const {
    return {block_ * fields_, part_count(attention_) * head_dim_, padded<A>(head_dim_) - head_dim_};
  }

  Matrix<A> part(Part which, int64_t s) const {
    return projected_.part(s * fields_, fields_, which * head_dim_, head_dim_);
  }

  Place result_place(int64_t b, int64_t head) const {
    const int64_t width = attention_.heads * head_dim_;
    return {attention_.x.dtype, b * fields_ * width + head * head_dim_, width};
  }

  // Reads the block from sample b, and plans to fetch the next one of x and of the other tensors.
  int64_t start_block(int64_t b, const void* like_result, const void* like_x) {
    const Fields& x = attention_.x;
    const int64_t next = std::min(b + block_, end_), last = std::min(next + block_, end_);
    lookahead_.plan(3 * block_ * attention_.heads);
    with_dtype(x.dtype, [&](auto element) {
      using T = decltype(element);
      if (x.sample_stride == fields_ * dim_)
        lookahead_.add(static_cast<const T*>(x.data), next, last, fields_ * dim_);
      lookahead_.add(static_cast<const T*>(like_x), next, last, fields_ * dim_);
      lookahead_.add(static_cast<const T*>(like_result), next, last,
                     fields_ * attention_.heads * head_dim_);
    });
    read_samples(x, b, next - b, x_);
    return next - b;
  }

  void project(int64_t head, int64_t samples) {
    multiply<A>(x_.rows(0, samples * fields_), whole_vectors(weights_.rows(head * dim_, dim_)),
                projected_.at());
  }

  // out[j, i] = <keys[j], queries[i]>.
  void dot_pairs(const Matrix<A>& keys, const Matrix<A>& queries, Scratch<A>& out) {
    transpose(queries, transposed_.at());
    multiply<A>(keys, whole_vectors(transposed_.all()), out.at());
  }

  // Leaves sample s's attention weights in scores_, and this head's output in result_.
  void attend(int64_t s) {
    lookahead_.step();
    dot_pairs(part(kKey, s), part(kQuery, s), scores_);
    lookahead_.step();
    softmax_columns(scores_.at(), fields_, padded<A>(fields_));
    lookahead_.step();
    const Matrix<A> values = whole_vectors(part(kValue, s));
    const A* const residual = attention_.weights[kResidual] ? part(kResidual, s).data : nullptr;
    multiply(scores_.all().transposed(), values, result_.at(), {residual, values.stride, true});
  }

  const FieldAttention& attention_;
  const Scratch<A>& weights_;
  const int64_t begin_, end_, fields_, dim_, head_dim_, block_;
  Scratch<A> x_, projected_, transposed_, scores_, result_;
  Lookahead lookahead_;
};

template <class A>
class Backward : Forward<A> {
  using Base = Forward<A>;
  using Base::attention_, Base::block_, Base::dim_, Base::fields_, Base::head_dim_, Base::result_,
      Base::scores_;

 public:
  using Base::Base;

  // `transposed_weights` has a row for each head and projected column. `share` may be null.
  void run(const void* grad_out, const Scratch<A>& transposed_weights, void* grad_x,
           Scratch<A>* share) {
    const int64_t width = part_count(attention_) * head_dim_;
    for (int64_t b = this->begin_; b < this->end_; b += block_) {
      const int64_t samples = this->start_block(b, grad_out, grad_x), rows = samples * fields_;
      grad_x_.clear();
      for (int64_t head = 0; head < attention_.heads; ++head) {
        this->project(head, samples);
        for (int64_t s = 0; s < samples; ++s) {
          this->attend(s);
          read_rows(grad_out, this->result_place(b + s, head), fields_, head_dim_, upstream_.at());
          attend_backward(s);
        }
        const Matrix<A> grad = grad_projected_.rows(0, rows);
        if (grad_x)
          add_product<A>(grad, whole_vectors(transposed_weights.rows(head * width, width)),
                         grad_x_.at());
        if (share)
          add_product(this->x_.rows(0, rows).transposed(), whole_vectors(grad),
                      share->at(head * dim_));
      }
      if (grad_x)
        write_rows(grad_x_.rows(0, rows), grad_x, {attention_.x.dtype, b * fields_ * dim_, dim_});
    }
  }

 private:
  void attend_backward(int64_t s) {
    through_relu(upstream_.at());
    this->dot_pairs(this->part(kValue, s), upstream_.all(), grad_scores_);
    softmax_columns_backward(whole_vectors(scores_.all()), grad_scores_.row(0));
    // In the parts' order, since the last vector of each may run into the next.
    const auto grad = [&](Part which) {
      return grad_projected_.at(s * fields_, which * head_dim_);
    };
    multiply(grad_scores_.all().transposed(), whole_vectors(this->part(kKey, s)), grad(kQuery));
    multiply<A>(grad_scores_.all(), whole_vectors(this->part(kQuery, s)), grad(kKey));
    multiply<A>(scores_.all(), whole_vectors(upstream_.all()), grad(kValue));
    if (attention_.weights[kResidual]) through_relu(grad(kResidual));
  }

  // The upstream gradient, less what the ReLU stops.
  void through_relu(Target<A> out) {
    for_each_tile<A>(
        padded<A>(head_dim_), [out, upstream = upstream_.all(), result = result_.all()](auto tile) {
          for (int64_t r = 0; r < result.rows; ++r) {
            tile.store(out.row(r), tile.load(upstream.row(r)).where_open(tile.load(result.row(r))));
          }
        });
  }

  Scratch<A> upstream_{fields_, head_dim_}, grad_scores_{fields_, fields_};
  Scratch<A> grad_projected_ = this->per_field(), grad_x_{block_ * fields_, dim_};
};

template <class A>
void backward(const FieldAttention& attention, const void* grad_out,
              const FieldAttentionGradients& gradients) {
  const Fields& x = attention.x;
  const Scratch<A> weights = pack_weights<A>(attention);
  const int64_t width = part_count(attention) * attention.head_dim;
  Scratch<A> transposed(attention.heads * width, x.dim);
  for (int64_t head = 0; head < attention.heads; ++head)
    transpose(weights.rows(head * x.dim, x.dim), transposed.at(head * width));

  const bool learns = gradients.weights != decltype(gradients.weights){};
  const int64_t grain = x.per_task(3 * multiplies_per_sample(attention));
  std::vector<std::optional<Scratch<A>>> shares(learns ? ceil_div(x.batch, grain) : 0);
  parallel_for(x.batch, grain, [&](int64_t begin, int64_t end) {
    Scratch<A>* const share =
        learns ? &shares[begin / grain].emplace(empty_weights<A>(attention)) : nullptr;
    Backward<A>(attention, weights, begin, end).run(grad_out, transposed, gradients.x, share);
  });

  // In order, so that the bits do not depend on the threads' timing.
  Scratch<A> total = empty_weights<A>(attention);
  for (const auto& share : shares) total += *share;
  scale_queries(attention, total);
  for_each_weight(attention, total, [&](int part, Place place, Target<A> sum) {
    void* const gradient = gradients.weights[part];
    if (gradient) write_rows<A>({sum.data, x.dim, attention.head_dim, sum.stride}, gradient, place);
  });
}

}  // namespace

void field_attention_forward(const FieldAttention& attention, void* out) {
  const Fields& x = attention.x;
  prefer_huge_pages(
      out, x.batch * x.count * attention.heads * attention.head_dim * element_size(x.dtype));
  with_wide_dtype(x.dtype, [&](auto sum) {
    using A = decltype(sum);
    const Scratch<A> weights = pack_weights<A>(attention);
    parallel_for(
        x.batch, x.per_task(multiplies_per_sample(attention)),
        [&](int64_t begin, int64_t end) { Forward<A>(attention, weights, begin, end).run(out); });
  });
}

void field_attention_backward(const FieldAttention& attention, const void* grad_out,
                              const FieldAttentionGradients& gradients) {
  const Fields& x = attention.x;
  if (gradients.x)
    prefer_huge_pages(gradients.x, x.batch * x.count * x.dim * element_size(x.dtype));
  with_wide_dtype(x.dtype,
                  [&](auto sum) { backward<decltype(sum)>(attention, grad_out, gradients); });
}

}  // namespace fastfm
