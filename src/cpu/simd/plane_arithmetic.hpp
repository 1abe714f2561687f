// Dot products of unsigned and signed bytes, for the plane kernel.
#pragma once

#include "cpu/simd/codec.hpp"

namespace quantgemm::simd {
namespace {

#if QG_LANES == 16

struct PlaneArithmetic {
  using Sums = Words;
  static constexpr int max_range_k = plane_step_k;

  QG_INLINE static Sums add_dot_product(Words weights, Words bytes, Sums sums) {
    return Sums(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(bytes)));
  }
  QG_INLINE static Floats convert_sums(Sums sums) {
    return __builtin_convertvector(Ints(sums), Floats);
  }
  /// The factors that multiply each lane's sums by `values`.
  QG_INLINE static Words make_factors(Words values) { return values; }
  QG_INLINE static Words look_up_bytes(Words table, Words indices) {
    return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
  }
};

#elif QG_LANES == 8

/// A lane has two 16-bit sums, which may wrap around until the end of a range. Each then holds 16
/// products of magnitude at most 15 * 128.
struct PlaneArithmetic {
  using Sums [[gnu::vector_size(vector_bytes)]] = std::uint16_t;
  static constexpr int max_range_k = 32;

  QG_INLINE static Sums add_dot_product(Words weights, Words bytes, Sums sums) {
    return sums + Sums(_mm256_maddubs_epi16(__m256i(weights), __m256i(bytes)));
  }
  QG_INLINE static Floats convert_sums(Sums sums) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
  }
  QG_INLINE static Words make_factors(Words values) { return values << 16 | values; }
  QG_INLINE static Words look_up_bytes(Words table, Words indices) {
    return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
  }
};

#endif

}  // namespace
}  // namespace quantgemm::simd
