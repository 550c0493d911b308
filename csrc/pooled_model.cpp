#include "pooled_model.h"

#include "perceptron.h"
#include "threads.h"

namespace fastfm {

void pooled_model_forward(Lookup lookup, std::optional<Lookup> context, const Layers& layers,
                          double bias, void* out) {
  with_wide_dtype(lookup.dtype, [&](auto element) {
    using A = decltype(element);
    const int64_t batch = lookup.bags.count, dim = lookup.dim;
    const std::unique_ptr<A[]> pairs(new A[batch * (dim + 1)]);
    A* const logits = static_cast<A*>(out);
    std::vector<A> shared(context ? 3 * dim : 0);
    A shared_first = 0;
    if (context) {
      context->saved = &shared[dim];
      lookup_forward(*context, shared.data(), &shared_first);
      lookup.shared = shared.data();
    }
    lookup_forward(lookup, pairs.get(), logits);
    if (layers.empty()) {
      const std::vector<A> ones(dim, 1);
      parallel_for(batch, ceil_div(1 << 16, dim), [&](int64_t begin, int64_t end) {
        add_row_dots<A>({&pairs[begin * dim], end - begin, dim}, ones.data(), 0, logits + begin);
      });
    } else {
      A* const heads = pairs.get() + batch * dim;
      perceptron_forward({lookup.dtype, pairs.get(), batch, layers, nullptr}, heads);
      for (int64_t b = 0; b < batch; ++b) logits[b] += heads[b];
    }
    for (int64_t b = 0; b < batch; ++b) logits[b] += shared_first + A(bias);
  });
}

}  // namespace fastfm
