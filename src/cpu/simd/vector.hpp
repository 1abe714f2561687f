// The compiler's vector types at the instruction set's width, and the operations that it lacks.
#pragma once

#include "cpu/simd/target.hpp"

namespace quantgemm::simd {
namespace {

inline constexpr int lanes = QG_LANES;
inline constexpr int vector_bytes = 4 * lanes;
#if QG_LANES == 16 || defined(__aarch64__)
inline constexpr int vector_registers = 32;
#else
inline constexpr int vector_registers = 16;
#endif

using Floats [[gnu::vector_size(vector_bytes)]] = float;
using Words [[gnu::vector_size(vector_bytes)]] = uint32_t;
using Ints [[gnu::vector_size(vector_bytes)]] = std::int32_t;
using Shorts [[gnu::vector_size(vector_bytes)]] = std::int16_t;
using WordPairs [[gnu::vector_size(vector_bytes)]] = std::uint64_t;
/// One element for each lane.
using Halves [[gnu::vector_size(2 * lanes)]] = std::uint16_t;
using Bytes [[gnu::vector_size(lanes)]] = std::uint8_t;

template <class Vector = Words>
QG_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <int count = lanes, class Vector>
QG_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector * count / lanes);
}

/// The first `bytes` of a vector, then zeros.
QG_INLINE Words load_first(const void* from, int64_t bytes) {
  if (bytes >= vector_bytes) return load(from);
#if QG_LANES == 16
  return Words(_mm512_maskz_loadu_epi8((std::uint64_t{1} << bytes) - 1, from));
#else
  Words words{};
  std::memcpy(&words, from, bytes);
  return words;
#endif
}

template <class Narrow>
QG_INLINE Words widen(Narrow narrow) {
#if QG_LANES == 16
  // GCC would convert each half of the vector separately.
  if constexpr (sizeof narrow == 16) return Words(_mm512_cvtepu8_epi32(__m128i(narrow)));
  if constexpr (sizeof narrow == 32) return Words(_mm512_cvtepu16_epi32(__m256i(narrow)));
#elif QG_LANES == 8
  if constexpr (sizeof narrow == 8)
    return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(std::bit_cast<std::int64_t>(narrow))));
  if constexpr (sizeof narrow == 16) return Words(_mm256_cvtepu16_epi32(__m128i(narrow)));
#else
  return __builtin_convertvector(narrow, Words);
#endif
}

/// The low byte of each lane.
QG_INLINE Bytes narrow_to_bytes(Words words) {
#if QG_LANES == 16
  return Bytes(_mm512_cvtepi32_epi8(__m512i(words)));
#elif QG_LANES == 8
  const __m256i halves = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0C080400));
  return std::bit_cast<Bytes>(_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1))));
#else
  return __builtin_convertvector(words, Bytes);
#endif
}

/// Loads an element of `size` bytes into the top of each lane.
template <int size>
QG_INLINE Words load_into_top_bits(const void* from) {
  if constexpr (size == 1) return widen(load<Bytes>(from)) << 24;
  if constexpr (size == 2) return widen(load<Halves>(from)) << 16;
  if constexpr (size == 4) return load(from);
}

QG_INLINE Words get_lane_indices() {
  Words indices;
  QG_UNROLLED for (int i = 0; i < lanes; ++i) indices[i] = i;
  return indices;
}

/// Lane i of the result is float `indices[i]` of `table`. The indices are below `lanes` / 2.
QG_INLINE Floats look_up(const void* table, Words indices) {
#if QG_LANES == 16
  return _mm512_permutexvar_ps(__m512i(indices), load<Floats>(table));
#elif QG_LANES == 8
  return _mm256_permutevar_ps(_mm256_broadcast_ps(static_cast<const __m128*>(table)),
                              __m256i(indices));
#else
  const auto values = load<Floats>(table);
  return Floats{values[indices[0]], values[indices[1]], values[indices[2]], values[indices[3]]};
#endif
}

/// GCC would reload a vector for each instruction that overwrites it, which lowers the memory
/// bandwidth by a quarter.
QG_INLINE Words keep_in_register(Words words) {
#if QG_LANES == 16
  asm("" : "+v"(words));
#endif
  return words;
}

/// The compiler would otherwise hoist the addresses that derive from `pointer` out of a loop, and
/// spill them.
template <class T>
QG_INLINE T* hide_provenance(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

QG_INLINE Words broadcast(uint32_t word) { return Words{} + word; }
QG_INLINE Floats broadcast(float value) { return Floats(broadcast(float_to_bits(value))); }

/// These return `other` if either is NaN.
template <class Vector>
QG_INLINE Vector min(Vector one, Vector other) {
  return one < other ? one : other;
}

template <class Vector>
QG_INLINE Vector max(Vector one, Vector other) {
  return one > other ? one : other;
}

inline constexpr uint32_t sign_bit = 0x80000000;

QG_INLINE Floats abs(Floats values) { return Floats(Words(values) & ~sign_bit); }

/// Lane i of the result is lane `source(i)` of the concatenated vectors.
template <auto source, int... i>
QG_INLINE Words shuffle(Words one, Words other, std::integer_sequence<int, i...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(one, other, source(i)...);
#else
  return __builtin_shuffle(one, other, Words{source(i)...});
#endif
}

template <auto source>
QG_INLINE Words shuffle(Words one, Words other) {
  return shuffle<source>(one, other, std::make_integer_sequence<int, lanes>());
}

template <int distance>
constexpr int get_butterfly_lane(int i) {
  return i ^ distance;
}

template <int distance = lanes / 2>
QG_INLINE uint32_t reduce_max(Words words) {
  if constexpr (distance == 0) {
    return words[0];
  } else {
    return reduce_max<distance / 2>(
        max(words, shuffle<get_butterfly_lane<distance>>(words, words)));
  }
}

template <int distance = lanes / 2, class Vector>
QG_INLINE Vector reduce_sum(Vector vector) {
  if constexpr (distance == 0) {
    return vector;
  } else {
    const auto words = Words(vector);
    return reduce_sum<distance / 2>(vector +
                                    Vector(shuffle<get_butterfly_lane<distance>>(words, words)));
  }
}

/// A bit for each of the first `count` lanes that is not zero.
QG_INLINE uint32_t get_lane_mask(Words words, int count) {
#if QG_LANES == 16
  const uint32_t mask = _mm512_test_epi32_mask(__m512i(words), __m512i(words));
#elif QG_LANES == 8
  const uint32_t mask = ~_mm256_movemask_ps(Floats(words == 0));
#else
  const uint32_t mask = reduce_sum(words != 0 ? broadcast(1U) << get_lane_indices() : Words{})[0];
#endif
  return mask & ((1U << count) - 1);
}

/// Interleaves the low or high halves of each 16 bytes.
template <int half>
constexpr int get_zip_source(int i) {
  return i / 4 * 4 + half * 2 + i % 4 / 2 + i % 2 * lanes;
}

/// Takes every other 16 bytes.
template <int parity>
constexpr int get_unzip_source(int i) {
  return (i / 4 * 2 + parity) * 4 + i % 4;
}

QG_INLINE void transpose(Words (&rows)[lanes]) {
  QG_UNROLLED for (int first = 0; first < lanes; first += 4) {
    Words* r = rows + first;
    QG_UNROLLED for (int round = 0; round < 2; ++round) {
      const Words old[4] = {r[0], r[1], r[2], r[3]};
      QG_UNROLLED for (int i = 0; i < 2; ++i) {
        r[2 * i] = shuffle<get_zip_source<0>>(old[i], old[i + 2]);
        r[2 * i + 1] = shuffle<get_zip_source<1>>(old[i], old[i + 2]);
      }
    }
  }
  constexpr int groups = lanes / 4;
  QG_UNROLLED for (int j = 0; j < 4; ++j) {
    QG_UNROLLED for (int round = 1; round < groups; round *= 2) {
      Words old[groups];
      QG_UNROLLED for (int i = 0; i < groups; ++i) old[i] = rows[4 * i + j];
      QG_UNROLLED for (int i = 0; i < groups / 2; ++i) {
        rows[4 * i + j] = shuffle<get_unzip_source<0>>(old[2 * i], old[2 * i + 1]);
        rows[4 * (i + groups / 2) + j] = shuffle<get_unzip_source<1>>(old[2 * i], old[2 * i + 1]);
      }
    }
  }
}

/// Fused where the instruction set has it.
QG_INLINE Floats multiply_add(Floats one, Floats other, Floats sum) {
#if QG_LANES == 16
  return _mm512_fmadd_ps(one, other, sum);
#elif QG_LANES == 8
  return _mm256_fmadd_ps(one, other, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, one, other);
#else
  return one * other + sum;
#endif
}

}  // namespace
}  // namespace quantgemm::simd
