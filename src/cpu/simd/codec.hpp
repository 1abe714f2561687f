// The conversions of format/codec.hpp, a vector at a time and with the same results.
#pragma once

#include "cpu/simd/vector.hpp"

namespace quantgemm::simd {
namespace {

/// Decodes f16 and the narrower floats. No operand is subnormal, which would cost many
/// processors a hundred cycles.
class Minifloat {
 public:
  QG_INLINE explicit Minifloat(Type type) {
    const TypeInfo t = info(type);
    fields_ = ~0U << (32 - t.bits) & ~sign_bit;
    shift_ = 9 + t.mantissa_bits - t.bits;
    rebias_ = uint32_t(127 - t.exponent_bias) << 23;
    min_normal_ = power_of_two(1 - t.exponent_bias);
    max_ = t.max;
  }

  /// The codes are in the top bits of their lanes. The other bits are ignored.
  QG_INLINE Floats operator()(Words codes) const {
    const auto as_normal = Floats(((codes & fields_) >> shift_) + rebias_);
    const auto magnitude =
        Words(min(as_normal, multiply_add(as_normal, broadcast(2.F), broadcast(-min_normal_))));
    return Floats((as_normal > max_ ? magnitude | infinity_bits : magnitude) | (codes & sign_bit));
  }

 private:
  uint32_t fields_;
  int shift_;
  uint32_t rebias_;
  float min_normal_;
  float max_;
};

#if QG_LANES >= 8

QG_INLINE Floats load_f16(const void* from) {
#if QG_LANES == 16
  return _mm512_cvtph_ps(load<__m256i>(from));
#else
  return _mm256_cvtph_ps(load<__m128i>(from));
#endif
}

QG_INLINE Shorts load_bytes_as_shorts(const void* from) {
#if QG_LANES == 16
  return Shorts(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#else
  return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#endif
}

/// Takes sign-extended 16-bit E4M3 codes, shifted left by 7. Returns f16 values 2^-8 times theirs.
/// Bit 14, a copy of the sign, must be set only in NaN, whose increment alone carries into it.
QG_INLINE Words complete_e4m3(Words shifted) {
  using UnsignedShorts [[gnu::vector_size(vector_bytes)]] = std::uint16_t;
  return shifted ^ (Words(UnsignedShorts(shifted) + 0x80) & 0x40004000);
}

#endif

/// Decodes scales of any type, whose codes are in the top bits of their lanes.
QG_INLINE Floats decode_scales(Type type, Words codes) {
  if (type == Type::f32 || type == Type::bf16) return Floats(codes);
  if (type == Type::f16) return Minifloat(Type::f16)(codes);
  if (type == Type::e4m3) return Minifloat(Type::e4m3)(codes);
  const Words bits = codes >> 24 << 23;
  return Floats(bits == infinity_bits ? broadcast(nan_bits) : max(bits, broadcast(1U << 22)));
}

QG_INLINE Words round_minifloat(const TypeInfo& t, Floats magnitude) {
  const uint32_t min_normal = uint32_t(128 - t.exponent_bias) << 23;
  const int spare_bits = 23 - t.mantissa_bits;
  const Words binade = max(Words(magnitude) & infinity_bits, broadcast(min_normal));
  const Words rounding_bias = binade + (spare_bits << 23);
  return ((binade - min_normal) >> spare_bits) + Words(magnitude + Floats(rounding_bias)) -
         rounding_bias;
}

/// To any type but f32 and i32. `t` is its `info`.
QG_INLINE Words encode(Type type, const TypeInfo& t, Floats values) {
  const auto bits = Words(values);
  const Ints is_number = values == values;  // NOLINT(misc-redundant-expression)
  if (t.kind == TypeKind::integer_code) {
    const Floats clamped = min(max(values, broadcast(-t.max - 1)), broadcast(t.max));
    const Words integers = is_number ? Words(clamped + 0x1.8p23F) : Words{};
    return (integers + (t.bits == 4 ? int4_offset : 0)) & ((1U << t.bits) - 1);
  }
  const Words nan = broadcast((1U << (t.bits - 1)) - 1);
  if (type == Type::bf16) return is_number ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : nan;
  const Floats magnitude = min(abs(values), broadcast(type == Type::f16 ? 65536 : t.max));
  return is_number ? bits >> 31 << (t.bits - 1) | round_minifloat(t, magnitude) : nan;
}

/// One row of a view of f32, f16 or bf16 values, or of codes to be written.
class Row {
 public:
  QG_INLINE Row(const View& view, int64_t batch, int64_t row)
      : view_(view),
        type_(view.type),
        info_(info(view.type)),
        contiguous_(view.column_stride == 1),
        offset_(view.columns == 0 ? 0 : get_offset(view, batch, row, 0)),
        bytes_(static_cast<std::uint8_t*>(view.data) + offset_ * info_.bits / 8) {}

  /// Lanes from `count` on are zero.
  QG_INLINE Floats read(int64_t column, int64_t count) const {
    const Words codes = count < lanes || !contiguous_
                            ? load_lanes(view_, get_column_offset(column), count)
                        : type_ == Type::f32 ? load(bytes_ + 4 * column)
                                             : widen(load<Halves>(bytes_ + 2 * column));
    if (type_ == Type::f32) return Floats(codes);
    return type_ == Type::bf16 ? Floats(codes << 16) : Minifloat(Type::f16)(codes << 16);
  }

  /// Rounds and stores the first `count` values. i32 takes their bits.
  QG_INLINE void write(int64_t column, int64_t count, Floats values) const {
    const Words codes = info_.bits == 32 ? Words(values) : encode(type_, info_, values);
    if (count < lanes || !contiguous_ || info_.bits == 6) {
      store_lanes(view_, get_column_offset(column), count, codes);
    } else if (info_.bits == 16) {
      store(bytes_ + 2 * column, __builtin_convertvector(codes, Halves));
    } else if (info_.bits == 8) {
      store(bytes_ + column, narrow_to_bytes(codes));
    } else if (info_.bits == 4) {
      using Nibbles [[gnu::vector_size(lanes / 2)]] = std::uint8_t;
      const auto pairs = WordPairs(codes);
      store(bytes_ + column / 2, __builtin_convertvector(pairs | pairs >> 28, Nibbles));
    } else {
      store(bytes_ + 4 * column, codes);
    }
  }

 private:
  QG_INLINE int64_t get_column_offset(int64_t column) const {
    return offset_ + column * view_.column_stride;
  }

  [[gnu::noinline]] static Words load_lanes(const View& view, int64_t offset, int64_t count) {
    Words codes{};
    for (int i = 0; i < std::min<int64_t>(count, lanes); ++i)
      codes[i] = load_code(view, offset + i * view.column_stride);
    return codes;
  }

  [[gnu::noinline]] static void store_lanes(const View& view, int64_t offset, int64_t count,
                                            Words codes) {
    const int bits = info(view.type).bits;
    const int length = int(std::min<int64_t>(count, lanes));
    if (bits >= 8) {
      for (int i = 0; i < length; ++i) store_code(view, offset + i * view.column_stride, codes[i]);
      return;
    }
    for (int i = 0; i < length; i += 4) {
      uint32_t packed = 0;
      for (int j = 0; j < 4; ++j) packed |= codes[i + j] << j * bits;
      store_codes(view, offset + i, bits, std::min(4, length - i), packed);
    }
  }

  const View& view_;
  Type type_;
  TypeInfo info_;
  bool contiguous_;
  int64_t offset_;
  std::uint8_t* bytes_;
};

}  // namespace
}  // namespace quantgemm::simd
