// The element types of tensors, and the type that each is summed in.
#pragma once

#include <cstdint>
#include <type_traits>

namespace fastfm {

// Compilers' own 16-bit float types are missing or convert one element at a time.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

enum class DType { Float32, Float64, BFloat16, Float16 };

// Calls fn(T{}) with the element type that `dtype` names.
template <class Fn>
void with_dtype(DType dtype, Fn&& fn) {
  switch (dtype) {
    case DType::Float32:
      return fn(float{});
    case DType::Float64:
      return fn(double{});
    case DType::BFloat16:
      return fn(BFloat16{});
    case DType::Float16:
      return fn(Float16{});
  }
}

// The same, with the type that `dtype` is summed in.
template <class Fn>
void with_wide_dtype(DType dtype, Fn&& fn) {
  dtype == DType::Float64 ? fn(double{}) : fn(float{});
}

constexpr int64_t element_size(DType dtype) {
  return dtype == DType::Float64 ? 8 : dtype == DType::Float32 ? 4 : 2;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int bit_width(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

}  // namespace fastfm
