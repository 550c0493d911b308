// The Python module, built once for each instruction set. The callers in fastfm/ops have checked
// shapes, dtypes and devices, and made contiguous whatever is read here without a stride.
#include <pybind11/stl.h>

#include <functional>

#include "bi_interaction.h"
#include "field_attention.h"
#include "gate.h"
#include "lookup.h"
#include "memory.h"
#include "pair_attention.h"
#include "pair_products.h"
#include "perceptron.h"
#include "pooled_model.h"
#include "row_merge.h"
#include "tensor.h"
#include "threads.h"
#include "update.h"

namespace fastfm {
namespace {

using py::handle;

py::list supported_isas() {
  py::list names;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
  }
  if (avx2) names.append("avx2");
#endif
  names.append("baseline");
  return names;
}

Fields read_fields(Tensor x) {
  return {x.data(), x.float_dtype(), x.size(0), x.size(1), x.size(2), x.stride(0), x.stride(1)};
}

// `inputs` is a LookupInputs, from fastfm/ops/lookup/inputs.py.
Lookup read_lookup(const py::tuple& inputs, Tensor saved) {
  const Tensor ids(inputs[0]), weight(inputs[1]), values(inputs[2]), offsets(inputs[3]);
  const Tensor linear(inputs[4]), field_starts(inputs[5]);
  const auto pooling = inputs[7].cast<std::string_view>();

  Bags bags{};
  bags.ids = ids.data();
  bags.wide_ids = ids.itemsize() == 8;
  bags.entries = ids.numel();
  bags.offsets = offsets.data<int64_t>();
  bags.field_starts = field_starts.data<int64_t>();
  bags.table_rows = weight.size(0);
  bags.padding_row = inputs[6].cast<int64_t>();
  if (offsets) {
    bags.count = offsets.numel() - 1;
    bags.fields = field_starts ? field_starts.numel() - 1 : 0;
  } else {
    bags.fields = ids.size(1);
    bags.size = pooling == "none" ? 1 : bags.fields;
    bags.count = pooling == "none" ? bags.entries : ids.size(0);
  }
  bags.check();

  Lookup lookup{};
  lookup.bags = bags;
  lookup.pooling = pooling == "pairs"            ? Pooling::Pairs
                   : pooling == "mean"           ? Pooling::Mean
                   : pooling == "sum"            ? Pooling::Sum
                   : pooling == "field_products" ? Pooling::FieldProducts
                   : pooling == "field_sum"      ? Pooling::FieldSum
                                                 : Pooling::None;
  lookup.dtype = weight.float_dtype();
  lookup.weight = weight.data();
  lookup.dim = weight.size(1);
  lookup.row_stride = weight.stride(0);
  lookup.values = values.data();
  lookup.linear = linear.data();
  lookup.linear_stride = linear ? linear.stride(0) : 0;
  lookup.saved = saved.data();
  return lookup;
}

void* data(handle tensor) { return Tensor(tensor).data(); }

// The gradient of input i, in a list that is None in a forward.
void* gradient(handle gradients, size_t i) {
  return gradients.is_none() ? nullptr : data(py::reinterpret_borrow<py::list>(gradients)[i]);
}

// `inputs` is a GateInputs, from fastfm/ops/gate/inputs.py.
Gate read_gate(const py::tuple& inputs, handle gradients) {
  Layers layers;
  for (size_t i = 1; i <= 3 && !inputs[i].is_none(); ++i) {
    const Tensor w(inputs[i]);
    layers.push_back(
        {w.data(), nullptr, w.size(0), w.size(1), i < 3, gradient(gradients, i), nullptr});
  }
  return {read_fields(Tensor(inputs[0])), layers, data(inputs[4]), data(inputs[5]),
          inputs[6].cast<bool>()};
}

// `tensors` is [x, wq, wk, wv, wr].
FieldAttention read_field_attention(const py::list& tensors, int64_t heads, double scale) {
  return {read_fields(Tensor(tensors[0])),
          {data(tensors[1]), data(tensors[2]), data(tensors[3]), data(tensors[4])},
          heads,
          Tensor(tensors[1]).size(1) / heads,
          scale};
}

// `tensors` is [x, w, b, h].
PairAttention read_pair_attention(const py::list& tensors) {
  return {read_fields(Tensor(tensors[0])), data(tensors[1]), data(tensors[2]), data(tensors[3]),
          Tensor(tensors[1]).size(1)};
}

// `parameters` holds each layer's weight and bias.
Layers read_layers(const py::list& parameters, handle gradients) {
  Layers layers;
  for (size_t i = 0; i < parameters.size(); i += 2) {
    const Tensor w(parameters[i]);
    layers.push_back({w.data(), data(parameters[i + 1]), w.size(0), w.size(1),
                      i + 2 < parameters.size(), gradient(gradients, i),
                      gradient(gradients, i + 1)});
  }
  return layers;
}

Perceptron read_perceptron(Tensor x, const py::list& parameters, handle saved, handle gradients) {
  return {x.float_dtype(), x.data(), x.size(0), read_layers(parameters, gradients), data(saved)};
}

// `inputs` is an Update, from fastfm/optim/inputs.py.
Update read_update(const py::tuple& inputs) {
  const auto rule = inputs[0].cast<std::string_view>();
  const Tensor weight(inputs[1]), grad(inputs[3]), rows(inputs[4]), step(inputs[6]);
  const auto state = inputs[5].cast<py::list>();
  const auto s = inputs[7].cast<std::array<double, 8>>();

  Update update{};
  update.rule = rule == "sgd"       ? Rule::SGD
                : rule == "adagrad" ? Rule::Adagrad
                : rule == "rowwise" ? Rule::RowwiseAdagrad
                                    : Rule::Adam;
  update.settings = {s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]};
  update.step = step.data<float>();
  update.grad_scale = inputs[8].is_none() ? 1 : inputs[8].cast<double>();
  update.dtype = weight.float_dtype();
  update.weight = weight.data();
  for (size_t i = 0; i < state.size(); ++i) update.state[i] = Tensor(state[i]).data();
  update.grad = grad.data();
  update.rows = rows.data<int64_t>();
  update.dim = inputs[2].cast<int64_t>();
  update.merge = inputs[9].cast<const RowMerge*>();
  update.count = rows ? rows.numel() : update.dim ? grad.numel() / update.dim : 0;
  return update;
}

// Arguments are read first, with the GIL.
template <class Kernel, class... Args>
auto without_gil(Kernel kernel, const Args&... args) {
  const py::gil_scoped_release released;
  return std::invoke(kernel, args...);
}

// The number of entries is known only after the merge, so allocate(count) is a callback. It gives
// the tensors (rows, grad_weight, grad_linear), which this returns filled.
py::tuple sparse_backward(const py::tuple& inputs, handle saved, handle grad_out, handle grad_first,
                          const py::function& allocate) {
  const Lookup lookup = read_lookup(inputs, Tensor(saved));
  const std::vector<MergedBags> runs = without_gil(merge_for_sparse_backward, lookup);
  int64_t count = 0;
  for (const MergedBags& run : runs) count += run.slot_count;
  const py::tuple target = allocate(count);
  without_gil(lookup_sparse_backward, lookup, Upstream{data(grad_out), data(grad_first)}, runs,
              Tensor(target[0]).data<int64_t>(), TableGradients{data(target[1]), data(target[2])});
  return target;
}

}  // namespace

PYBIND11_MODULE(FASTFM_MODULE, m) {
  Tensor::bind_to_torch();
  m.def("supported_isas", supported_isas);
  m.def("use_torch_threads", use_torch_threads);
  m.def("prefer_huge_pages",
        [](handle tensor, int64_t bytes) { prefer_huge_pages(data(tensor), bytes); });

  m.def("bi_interaction_forward", [](handle x, handle out) {
    without_gil(bi_interaction_forward, read_fields(Tensor(x)), data(out));
  });
  m.def("bi_interaction_backward", [](handle x, handle grad_out, handle grad_x) {
    without_gil(bi_interaction_backward, read_fields(Tensor(x)), data(grad_out), data(grad_x));
  });

  m.def("gate_forward", [](const py::tuple& inputs, handle out, handle gate) {
    without_gil(gate_forward, read_gate(inputs, py::none()), data(out), data(gate));
  });
  m.def("gate_backward",
        [](const py::tuple& inputs, handle grad_out, handle grad_gate, const py::list& grads) {
          without_gil(gate_backward, read_gate(inputs, grads), data(grad_out), data(grad_gate),
                      GateGradients{gradient(grads, 0), gradient(grads, 4), gradient(grads, 5)});
        });

  m.def("field_attention_forward", [](const py::list& tensors, int64_t heads, double scale,
                                      handle out) {
    without_gil(field_attention_forward, read_field_attention(tensors, heads, scale), data(out));
  });
  m.def("field_attention_backward", [](const py::list& tensors, int64_t heads, double scale,
                                       handle grad_out, const py::list& grads) {
    without_gil(
        field_attention_backward, read_field_attention(tensors, heads, scale), data(grad_out),
        FieldAttentionGradients{data(grads[0]),
                                {data(grads[1]), data(grads[2]), data(grads[3]), data(grads[4])}});
  });

  m.def("pair_attention_forward", [](const py::list& tensors, handle out) {
    without_gil(pair_attention_forward, read_pair_attention(tensors), data(out));
  });
  m.def("pair_attention_backward",
        [](const py::list& tensors, handle grad_out, const py::list& grads) {
          without_gil(pair_attention_backward, read_pair_attention(tensors), data(grad_out),
                      PairAttentionGradients{data(grads[0]), data(grads[1]), data(grads[2]),
                                             data(grads[3])});
        });

  m.def("pair_products_forward", [](handle x, handle out) {
    without_gil(pair_products_forward, read_fields(Tensor(x)), data(out));
  });
  m.def("pair_products_backward", [](handle x, handle grad_out, handle grad_x) {
    without_gil(pair_products_backward, read_fields(Tensor(x)), data(grad_out), data(grad_x));
  });

  m.def("perceptron_forward", [](handle x, const py::list& parameters, handle saved, handle out) {
    without_gil(perceptron_forward, read_perceptron(Tensor(x), parameters, saved, py::none()),
                data(out));
  });
  m.def("perceptron_backward", [](handle x, const py::list& parameters, handle saved,
                                  handle grad_out, handle grad_x, const py::list& grads) {
    without_gil(perceptron_backward, read_perceptron(Tensor(x), parameters, saved, grads),
                data(grad_out), data(grad_x));
  });

  m.def("pooled_model_forward", [](const py::tuple& inputs, const std::optional<py::tuple>& context,
                                   const py::list& parameters, double bias, handle out) {
    const py::none none;
    std::optional<Lookup> shared;
    if (context) shared = read_lookup(*context, Tensor(none));
    without_gil(pooled_model_forward, read_lookup(inputs, Tensor(none)), shared,
                read_layers(parameters, none), bias, data(out));
  });

  m.def("lookup_forward", [](const py::tuple& inputs, handle out, handle first, handle saved) {
    without_gil(lookup_forward, read_lookup(inputs, Tensor(saved)), data(out), data(first));
  });
  m.def("lookup_values_backward", [](const py::tuple& inputs, handle saved, handle grad_out,
                                     handle grad_first, handle grad_values) {
    without_gil(lookup_values_backward, read_lookup(inputs, Tensor(saved)),
                Upstream{data(grad_out), data(grad_first)}, data(grad_values));
  });
  m.def("lookup_dense_backward", [](const py::tuple& inputs, handle saved, handle grad_out,
                                    handle grad_first, handle grad_weight, handle grad_linear) {
    without_gil(lookup_dense_backward, read_lookup(inputs, Tensor(saved)),
                Upstream{data(grad_out), data(grad_first)},
                TableGradients{data(grad_weight), data(grad_linear)});
  });
  m.def("lookup_sparse_backward", sparse_backward);

  // Local, since each instruction set's module has a class of this name.
  py::class_<RowMerge>(m, "RowMerge", py::module_local())
      .def_property_readonly("row_count", &RowMerge::row_count)
      .def("list_rows", [](const RowMerge& merge,
                           handle rows) { merge.list_rows(Tensor(rows).data<int64_t>()); })
      .def("number_entries",
           [](const RowMerge& merge, handle numbers) {
             merge.number_entries(Tensor(numbers).data<int64_t>());
           })
      .def("sum", [](const RowMerge& merge, handle values, handle sums) {
        const Tensor source(values);
        without_gil(&RowMerge::sum, merge, source.float_dtype(), source.data(), source.size(1),
                    data(sums));
      });
  m.def("merge_rows", [](handle entry_rows, int64_t table_rows) {
    const Tensor rows(entry_rows);
    return without_gil([](auto... arguments) { return RowMerge(arguments...); },
                       rows.data<int64_t>(), rows.numel(), table_rows);
  });
  m.def("apply_updates", [](const std::vector<py::tuple>& inputs) {
    std::vector<Update> updates;
    for (const py::tuple& update : inputs) updates.push_back(read_update(update));
    without_gil(apply_updates, updates);
  });
}

}  // namespace fastfm
