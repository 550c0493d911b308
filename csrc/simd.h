// Vectors of any width, and loads and stores that convert 16-bit floats. This is the only file
// that knows about instruction sets.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#include "dtype.h"

#if defined(__F16C__) || defined(__FMA__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Kernels are written as small functions and lambdas, whose vectors must stay in registers.
#define FASTFM_INLINE __attribute__((always_inline))

namespace fastfm {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <class T, int Lanes>
using Vec = typename VectorOf<T, Lanes>::type;

template <class To>
FASTFM_INLINE inline To read_as(const void* source) {
  To result;
  std::memcpy(&result, source, sizeof result);
  return result;
}

// GCC 12 converts between widths half a vector at a time, so x86 gets its single instructions.
template <int Lanes>
FASTFM_INLINE inline Vec<uint32_t, Lanes> to_words(Vec<uint16_t, Lanes> halves) {
  using Words = Vec<uint32_t, Lanes>;
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#endif
#if defined(__AVX2__)
  if constexpr (Lanes == 8) return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
  if constexpr (Lanes == 4) return (Words)_mm_cvtepu16_epi32(_mm_loadu_si64(&halves));
#endif
  return __builtin_convertvector(halves, Words);
}

// Each word must be below 2^16.
template <int Lanes>
FASTFM_INLINE inline Vec<uint16_t, Lanes> to_halves(Vec<uint32_t, Lanes> words) {
  using Halves = Vec<uint16_t, Lanes>;
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) return (Halves)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)words);
#endif
#if defined(__AVX2__)
  if constexpr (Lanes == 8) {
    const __m256i both = (__m256i)words;
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(both),
                                    _mm256_extracti128_si256(both, 1));
  }
#endif
  return __builtin_convertvector(words, Halves);
}

template <int Lanes>
FASTFM_INLINE inline Vec<float, Lanes> widen(Vec<uint16_t, Lanes> bits, BFloat16) {
  return (Vec<float, Lanes>)(to_words<Lanes>(bits) << 16);
}

template <int Lanes>
FASTFM_INLINE inline Vec<uint16_t, Lanes> narrow(Vec<float, Lanes> x, BFloat16) {
  using Bits = Vec<uint32_t, Lanes>;
  const Bits bits = (Bits)x;
  const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return to_halves<Lanes>(x != x ? Bits{} + 0x7fc0 : nearest_even);
}

template <int Lanes>
FASTFM_INLINE inline Vec<float, Lanes> widen(Vec<uint16_t, Lanes> half, Float16) {
  using Floats = Vec<float, Lanes>;
  using Bits = Vec<uint32_t, Lanes>;
#if defined(__AVX512F__)
  if constexpr (Lanes == 16) return (Floats)_mm512_maskz_cvtph_ps(0xffff, (__m256i)half);
#endif
#if defined(__F16C__)
  if constexpr (Lanes == 8) return (Floats)_mm256_cvtph_ps((__m128i)half);
  if constexpr (Lanes <= 4) {
    int64_t padded = 0;
    std::memcpy(&padded, &half, sizeof half);
    const __m128 floats = _mm_cvtph_ps(_mm_cvtsi64_si128(padded));
    return read_as<Floats>(&floats);
  }
#endif
  const Bits bits = to_words<Lanes>(half);
  const Bits size = bits & 0x7fff;
  const Bits normal = (size << 13) + ((127 - 15) << 23);
  // In 0.5, the last bit is worth 2^-24, as it is in a subnormal half.
  const Bits subnormal = (Bits)((Floats)(size | 0x3f000000) - 0.5f);
  const Bits finite = size < 0x400 ? subnormal : normal;
  return (Floats)((size >= 0x7c00 ? normal | 0x7f800000 : finite) | ((bits & 0x8000) << 16));
}

template <int Lanes>
FASTFM_INLINE inline Vec<uint16_t, Lanes> narrow(Vec<float, Lanes> x, Float16) {
  using Halves [[maybe_unused]] = Vec<uint16_t, Lanes>;
  using Bits = Vec<uint32_t, Lanes>;
#if defined(__AVX512F__)
  if constexpr (Lanes == 16)
    return (Halves)_mm512_maskz_cvtps_ph(0xffff, (__m512)x, _MM_FROUND_TO_NEAREST_INT);
#endif
#if defined(__F16C__)
  if constexpr (Lanes == 8) return (Halves)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT);
  if constexpr (Lanes == 4) {
    const __m128i halves = _mm_cvtps_ph((__m128)x, _MM_FROUND_TO_NEAREST_INT);
    return read_as<Halves>(&halves);
  }
#endif
  const Bits size = (Bits)x & 0x7fffffff;
  const Bits normal = (size - ((127 - 15) << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const Bits subnormal = (Bits)((Vec<float, Lanes>)size + 0.5f) - 0x3f000000;
  const Bits finite = size < ((127 - 14) << 23) ? subnormal : normal;
  const Bits overflow = x != x ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits half = size >= ((127 + 16) << 23) ? overflow : finite;
  return to_halves<Lanes>(half | (((Bits)x >> 16) & 0x8000));
}

template <int Lanes, class T>
FASTFM_INLINE inline Vec<Acc<T>, Lanes> load(const T* source) {
  if constexpr (std::is_floating_point_v<T>) {
    return read_as<Vec<T, Lanes>>(source);
  } else {
    return widen<Lanes>(read_as<Vec<uint16_t, Lanes>>(source), T{});
  }
}

template <int Lanes, class T>
FASTFM_INLINE inline void store(T* target, Vec<Acc<T>, Lanes> x) {
  if constexpr (std::is_floating_point_v<T>) {
    std::memcpy(target, &x, sizeof x);
  } else {
    const auto bits = narrow<Lanes>(x, T{});
    std::memcpy(target, &bits, sizeof bits);
  }
}

template <class T>
FASTFM_INLINE inline Acc<T> load_one(const T* source) {
  if constexpr (std::is_floating_point_v<T>) return *source;
  return load<1>(source)[0];
}

template <class T>
FASTFM_INLINE inline void store_one(T* target, Acc<T> x) {
  store<1>(target, Vec<Acc<T>, 1>{x});
}

template <class T, int Lanes>
FASTFM_INLINE inline T sum_lanes(Vec<T, Lanes> x) {
  if constexpr (Lanes == 1) {
    return x[0];
  } else {
    using Half = Vec<T, Lanes / 2>;
    const char* bytes = reinterpret_cast<const char*>(&x);
    return sum_lanes<T, Lanes / 2>(read_as<Half>(bytes) + read_as<Half>(bytes + sizeof(Half)));
  }
}

// Lane l is lane l ^ SwapA of a or, where l has bit Bit set, lane l ^ SwapB of b.
template <int Bit, int SwapA, int SwapB, class V, int... Lane>
FASTFM_INLINE inline V interleave(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int kLanes = sizeof...(Lane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Lane & Bit ? (Lane ^ SwapB) + kLanes : Lane ^ SwapA)...);
#else
  return __builtin_shuffle(
      a, b, decltype(a < b){(Lane & Bit ? (Lane ^ SwapB) + kLanes : Lane ^ SwapA)...});
#endif
}

// Lane l is the sum of the lanes of vector(first + l), or 0 from `end` on. The calls come in order.
// It takes three instructions a vector, where sum_lanes takes two for each halving.
template <class T, int Lanes, int Count = Lanes, class Fn>
FASTFM_INLINE inline Vec<T, Lanes> sum_each(int64_t first, int64_t end, const Fn& vector) {
  if constexpr (Count == 1) {
    return vector(first);
  } else {
    constexpr int kHalf = Count / 2;
    constexpr std::make_integer_sequence<int, Lanes> lanes;
    const Vec<T, Lanes> a = sum_each<T, Lanes, kHalf>(first, end, vector);
    Vec<T, Lanes> b{};
    if (first + kHalf < end) b = sum_each<T, Lanes, kHalf>(first + kHalf, end, vector);
    return interleave<kHalf, 0, 0>(a, b, lanes) + interleave<kHalf, kHalf, kHalf>(a, b, lanes);
  }
}

// Each element of the square is Width neighbouring lanes.
template <int Lanes, int Width = 1, int Bit = Lanes / 2, class V>
FASTFM_INLINE inline void transpose_square(V (&rows)[Lanes / Width]) {
  if constexpr (Bit >= Width) {
    constexpr std::make_integer_sequence<int, Lanes> lanes;
    constexpr int kStep = Bit / Width;
#pragma GCC unroll 16
    for (int r = 0; r < Lanes / Width; ++r) {
      if (r & kStep) continue;
      const V a = rows[r], b = rows[r + kStep];
      rows[r] = interleave<Bit, 0, Bit>(a, b, lanes);
      rows[r + kStep] = interleave<Bit, Bit, 0>(a, b, lanes);
    }
    transpose_square<Lanes, Width, Bit / 2>(rows);
  }
}

// One instruction, since the build does not ask for errno.
template <class V>
FASTFM_INLINE inline V square_root(V x) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::sqrt(x);
  } else {
    for (unsigned l = 0; l < sizeof(V) / sizeof(x[0]); ++l) x[l] = std::sqrt(x[l]);
    return x;
  }
}

// a * b + c. The build never fuses these by itself; pair_sum.h says why.
template <class V>
FASTFM_INLINE inline V multiply_add(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double, 8>>) return _mm512_fmadd_pd(a, b, c);
#endif
#if defined(__FMA__)
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double, 4>>) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Vec<float, 4>>)
    return (V)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
  if constexpr (std::is_same_v<V, Vec<double, 2>>)
    return (V)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
#endif
  return a * b + c;
}

}  // namespace fastfm
