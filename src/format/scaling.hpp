// The quantizers' arithmetic, shared by the host and the device so that both give the same bytes.
#pragma once

#include "format/access.hpp"

namespace quantgemm {

/// The divisor that makes a tensor's largest value the largest that NVFP4 can code.
QG_HD float choose_global_scale(const Format& format, float maximum) {
  const float range = info(format.scale).max * info(format.element).max;
  // Keeps the scale and its reciprocal finite for a tensor of zeros or tiny values.
  const float bounded = fmaxf(maximum, 0x1p-100F);
  return format.global_divides ? range / bounded : bounded / range;
}

/// The factor by which values are multiplied before their blocks are scaled.
QG_HD float get_gain(const Format& format, float global) {
  return format.global_divides ? global : 1 / global;
}

QG_HD float load_global_gain(const Tensor& tensor, int64_t batch, int64_t row) {
  return get_gain(tensor.format, value_or(tensor.global_scale, batch, row, 0, 1.F));
}

QG_HD uint32_t choose_mx_scale(const Format& format, uint32_t maximum) {
  const uint32_t largest = float_to_bits(info(format.element).max);
  const uint32_t fraction = maximum & 0x7FFFFF;
  const bool up = format.mx_rule == MxRule::ceil   ? fraction > (largest & 0x7FFFFF)
                  : format.mx_rule == MxRule::even ? fraction >= 0x600000
                                                   : false;
  const int code = int(maximum >> 23) - int(largest >> 23) + 127 + int(up);
  return code < 0 ? 0 : code;
}

/// The scale code of a block, from the `magnitude_bits` of its largest value.
QG_HD uint32_t choose_scale(const Format& format, uint32_t maximum, float gain) {
  const bool finite = maximum < infinity_bits;
  if (format.has_exponent_scales()) {
    return finite ? choose_mx_scale(format, float_to_bits(bits_to_float(maximum) * gain)) : 255;
  }
  const float scale =
      finite ? bits_to_float(maximum) / info(format.element).max * gain : bits_to_float(nan_bits);
  if (format.scale == Type::f32) return finite ? float_to_bits(scale) : nan_bits;
  return encode(format.scale, scale);
}

/// Whether quantizing to `format` can turn a NaN into a finite value: the elements have no code for
/// it, and the scale may be static, absent or shared by all rows.
constexpr bool can_lose_nan(const Format& format) {
  return is_quantized(format.element) && !is_fp8(format.element) && !format.blocked();
}

/// A row's given `scale`, or NaN if the `magnitude_bits` of its largest value are those of a NaN.
QG_HD float propagate_nan(float scale, uint32_t maximum) {
  return maximum > infinity_bits ? bits_to_float(nan_bits) : scale;
}

struct GroupParameters {
  uint32_t scale_code;
  int zero_point;
};

/// The scale and zero point of an integer group whose values, and zero, lie in [low, high].
QG_HD GroupParameters choose_group_parameters(const Format& format, float low, float high) {
  const float max_code = info(format.element).max;
  const float steps = 2 * max_code + 1;
  const float exact =
      format.has_zero_points() ? high / steps - low / steps : fmaxf(high, fabsf(low)) / (steps / 2);
  const float bounded = format.scale == Type::f16 ? fminf(exact, info(Type::f16).max) : exact;
  // Rounding the scale up keeps every value within half a step of a code.
  uint32_t code = encode_float(format.scale, bounded);
  if (decode(format.scale, code) < bounded) ++code;
  const float scale = decode(format.scale, code);
  if (!format.has_zero_points() || scale == 0) return {code, 0};
  return {code, int(fminf(rintf(-low / scale), steps) - max_code - 1)};
}

/// Divides the values of one block by its scale.
class Scaler {
 public:
  QG_HD Scaler(float scale, float gain) : divisor_(gain == 1 ? scale : scale / gain) {
#ifdef __CUDA_ARCH__
    // Keeps the reciprocal and the remainder normal.
    prescale_ = fabsf(divisor_) < 0x1p-60F ? 0x1p64F : fabsf(divisor_) > 0x1p60F ? 0x1p-64F : 1;
    divisor_ *= prescale_;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal_) : "f"(divisor_));
    reciprocal_ = fmaf(fmaf(-divisor_, reciprocal_, 1), reciprocal_, reciprocal_);
#endif
  }

  /// A block whose scale is zero or NaN gets zero codes.
  QG_HD bool usable() const { return fabsf(divisor_) > 0; }

  /// `bounded` promises a finite quotient.
  template <bool bounded = false>
  QG_HD float divide(float value) const {
#ifdef __CUDA_ARCH__
    // One correction gives the IEEE quotient, without the branch that each `/` compiles to.
    value *= prescale_;
    const float estimate = value * reciprocal_;
    const float quotient = fmaf(-fmaf(estimate, divisor_, -value), reciprocal_, estimate);
    return bounded || fabsf(estimate) < 0x1p20F ? quotient : estimate;
#else
    return value / divisor_;
#endif
  }

 private:
  float divisor_;
  [[maybe_unused]] float prescale_ = 1;
  [[maybe_unused]] float reciprocal_ = 0;
};

/// An integer code before saturation. NaN, and anything under an unusable scale, stands for zero.
QG_HD float add_zero_point(const Scaler& scaler, float value, float zero_point) {
  const float quotient = scaler.divide(value);
  return (scaler.usable() && quotient == quotient ? rintf(quotient) : 0) + zero_point;
}

/// The codes of `count` values, as `store_codes` takes them.
template <int count>
QG_HD std::uint64_t encode_vector(Type type, const float* values, const Scaler& scaler) {
  std::uint64_t codes = 0;
  for (int i = 0; i < count; ++i) {
    codes |= std::uint64_t{encode(type, scaler.divide(values[i]))} << i * info(type).bits;
  }
  return scaler.usable() ? codes : 0;
}

}  // namespace quantgemm
