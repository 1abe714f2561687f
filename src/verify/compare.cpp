#include "verify/compare.hpp"

#include "base/require.hpp"
#include "gemm/epilogue.hpp"
#include "verify/host_device_buffer.hpp"

namespace quantgemm::verify {
namespace {

bool is_close(const Problem& problem, double actual, const Expected& expected) {
  if (std::isnan(actual)) return std::isnan(expected.value);
  // f16 rounds to infinity what it would otherwise round to 2^16 or more.
  if (std::isinf(actual) && problem.d.element == Type::f16)
    actual = std::copysign(std::max(0x1p16, actual > 0 ? expected.value : -expected.value), actual);
  return std::abs(actual - expected.value) <= get_tolerance(problem, expected);
}

}  // namespace

double get_tolerance(const Problem& p, const Expected& expected) {
  if (p.d.element == Type::i32) return 0;
  // The epilogue rounds at most eight times. A float accumulator adds one truncation for each 16 of
  // K.
  const double roundings =
      8 + (accumulates_integers(p.a, p.b) && !p.splits_outliers ? 0 : 16 + double(p.k) / 8);
  // Between promotions, Hopper's FP8 accumulator keeps 14 bits.
  const bool decodes_to_fp8 = p.preparation.packed && !p.a.blocked() && !p.b.has_global_scale();
  const bool has_fp8_weights = is_fp8(p.b.element) && !p.b.has_exponent_scales();
  const bool has_short_accumulator =
      p.device.is_gpu() && is_fp8(p.a.element) && (has_fp8_weights || decodes_to_fp8);
  // A kernel may round each decoded weight of an integer group once to the activation type.
  const double weight_rounding = p.b.has_integer_groups() && is_half(p.a.element)
                                     ? std::ldexp(1, -info(p.a.element).mantissa_bits - 1)
                                     : 0;
  const double sum_error =
      expected.magnitude *
      (roundings * 0x1p-24 + (has_short_accumulator ? 0x1p-10 : 0) + weight_rounding);
  const TypeInfo out = info(p.d.element);
  const double min_normal = std::ldexp(1, 1 - out.exponent_bias);
  return sum_error + std::ldexp(std::max(std::abs(expected.value) + sum_error, min_normal),
                                -out.mantissa_bits - 1);
}

std::string find_mismatch(const Problem& problem, const View& d,
                          const std::vector<Expected>& expected) {
  std::string first;
  int64_t count = 0;
  for_each_element(d, [&](int64_t batch, int64_t row, int64_t column) {
    const Expected& element = expected[(batch * d.rows + row) * d.columns + column];
    const double actual = d.type == Type::i32 ? double(at<std::int32_t>(d, batch, row, column))
                                              : load_float(d, batch, row, column);
    if (element.written ? is_close(problem, actual, element) : is_poison(d, batch, row, column))
      return;
    if (count++ == 0)
      first = std::format("batch {}, element {} is {}, not {}", batch, Shape{row, column}, actual,
                          element.written ? std::format("{}", element.value) : "unwritten");
  });
  return count == 0 ? "" : std::format("{} ({} mismatches)", first, count);
}

bool is_poison(const View& view, int64_t batch, int64_t row, int64_t column) {
  return load_code(view, get_offset(view, batch, row, column)) ==
         ~0U >> (32 - info(view.type).bits);
}

}  // namespace quantgemm::verify
