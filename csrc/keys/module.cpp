// fastfm._keys: what a vocabulary needs. It has no vector code, so it is built only once.
#include <pybind11/numpy.h>

#include <mutex>
#include <shared_mutex>

#include "index.h"

namespace fastfm {
namespace {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// Calls run without the GIL, so one thread might add while another finds.
struct SharedIndex {
  KeyIndex index;
  std::shared_mutex mutex;
};

template <class Lock, class Method>
Array<int32_t> codes_of(SharedIndex& shared, Method method, const Array<uint64_t>& keys) {
  Array<int32_t> codes(keys.size());
  int32_t* const target = codes.mutable_data();
  {
    const py::gil_scoped_release released;
    const Lock lock(shared.mutex);
    (shared.index.*method)(keys.data(), keys.size(), target);
  }
  return codes;
}

// The texts are the buffers of an Arrow large_string array.
Array<uint64_t> hash_texts(const Array<int64_t>& offsets, const Array<uint8_t>& bytes) {
  const int64_t count = std::max<int64_t>(offsets.size() - 1, 0), *const starts = offsets.data();
  Array<uint64_t> keys(count);
  uint64_t* const target = keys.mutable_data();
  {
    const py::gil_scoped_release released;
    for (int64_t i = 0; i < count; ++i) {
      if (starts[i] < 0 || starts[i] > starts[i + 1] || starts[i + 1] > bytes.size()) {
        throw std::invalid_argument("offsets point outside the text");
      }
      target[i] = hash_text(bytes.data() + starts[i], starts[i + 1] - starts[i]);
    }
  }
  return keys;
}

}  // namespace

PYBIND11_MODULE(FASTFM_MODULE, m) {
  using Reading = std::shared_lock<std::shared_mutex>;
  using Writing = std::unique_lock<std::shared_mutex>;
  m.def("hash_texts", hash_texts);
  py::class_<SharedIndex>(m, "KeyIndex")
      .def(py::init())
      .def("find",
           [](SharedIndex& shared, const Array<uint64_t>& keys) {
             return codes_of<Reading>(shared, &KeyIndex::find, keys);
           })
      .def("add",
           [](SharedIndex& shared, const Array<uint64_t>& keys) {
             return codes_of<Writing>(shared, &KeyIndex::add, keys);
           })
      .def("__len__",
           [](SharedIndex& shared) {
             const Reading lock(shared.mutex);
             return shared.index.keys().size();
           })
      .def("keys", [](SharedIndex& shared) {
        const Reading lock(shared.mutex);
        return Array<uint64_t>(shared.index.keys().size(), shared.index.keys().data());
      });
}

}  // namespace fastfm
