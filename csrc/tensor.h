// A torch tensor, or None, read through its Python methods. Including no torch header keeps the
// build short and lets it outlive a torch upgrade. Every method needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>

#include "dtype.h"

namespace fastfm {

namespace py = pybind11;

class Tensor {
 public:
  // Call once, when the module loads. The objects are never freed: statics outlive Python.
  static void bind_to_torch() {
    for (auto [name, text] : {std::pair{&data_ptr_, "data_ptr"},
                              {&numel_, "numel"},
                              {&element_size_, "element_size"},
                              {&shape_, "shape"},
                              {&stride_, "stride"},
                              {&dtype_, "dtype"}}) {
      *name = PyUnicode_InternFromString(text);
    }
    bfloat16_ = py::getattr(py::module_::import("torch"), "bfloat16").release();
  }

  explicit Tensor(py::handle object) : object_(object) {}

  explicit operator bool() const { return !object_.is_none(); }

  template <class T = void>
  T* data() const {
    if (!*this) return nullptr;
    const auto address = call(data_ptr_).cast<uintptr_t>();
    if (!address && numel()) throw std::invalid_argument("a tensor has no memory of its own");
    return reinterpret_cast<T*>(address);
  }

  int64_t numel() const { return call(numel_).cast<int64_t>(); }
  int64_t itemsize() const { return call(element_size_).cast<int64_t>(); }
  int64_t size(int axis) const { return item(object_.attr(shape_), axis); }
  int64_t stride(int axis) const { return item(call(stride_), axis); }

  // The Python side has already refused any dtype but these four.
  DType float_dtype() const {
    const int64_t bytes = itemsize();
    if (bytes > 2) return bytes == 4 ? DType::Float32 : DType::Float64;
    const bool brain = py::getattr(object_, dtype_).is(bfloat16_);
    return brain ? DType::BFloat16 : DType::Float16;
  }

 private:
  py::object call(py::handle method) const {
    PyObject* result = PyObject_CallMethodNoArgs(object_.ptr(), method.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static int64_t item(py::tuple sizes, int axis) { return sizes[axis].cast<int64_t>(); }

  static inline py::handle data_ptr_, numel_, element_size_, shape_, stride_, dtype_, bfloat16_;
  py::handle object_;
};

}  // namespace fastfm
