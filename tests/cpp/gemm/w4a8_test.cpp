// 4-bit weights with 8-bit activations, and activations that a kernel quantizes, on every kernel.
#include "quantgemm/quantize.hpp"
#include "support/support.hpp"

namespace quantgemm::test {
namespace {

QG_SUITE_ON(W4A8, cpu, first_gpu);

/// Row m selects column m, so the output is the transposed weights, each as it was decoded.
void expect_exact_weights(const char* activation_format, const Tensor& weights) {
  const int64_t k = weights.values.columns;
  const HostDeviceTensor identity =
      make_encoded(parse_format(activation_format), {k, k}, weights.values.device,
                   [](int64_t m, int64_t column) { return m == column; });
  const Values decoded = read_dequantized(weights);
  expect_exactly({identity.device(), weights}, Type::f32,
                 [&](int64_t m, int64_t n) { return decoded(n, m); });
}

TEST_P(W4A8, DecodesEveryInt4CodeUnderEveryZeroPoint) {
  const Values elements = [](int64_t n, int64_t k) { return (k * 7 + k / 16 + n / 16) % 16 - 8; };
  const Values scales = [](int64_t n, int64_t group) { return double(n % 5 - 2 * group) - 0.5; };
  for (const char* format :
       {"int4", "int4:1x32:f16", "int4:f32:asymmetric", "int4:1x64:asymmetric"}) {
    SCOPED_TRACE(format);
    const HostDeviceTensor weights =
        make_encoded(parse_format(format), {48, 160}, device(), elements, scales);
    if (weights.host().zero_points)
      fill_values(weights.zero_points,
                  [](int64_t n, int64_t group) { return (n + group) % 16 - 8; });
    for (const char* activations : {"int8", "fp8"})
      expect_exact_weights(activations, weights.device());
  }
}

TEST_P(W4A8, MxScalesAreExactWhetherOrNotTheyFoldIntoE4m3) {
  const Values elements = [](int64_t n, int64_t k) {
    return decode(Type::e2m1, (k * 7 + k / 16 + n) % 16);
  };
  // Eleven binades fold, and twelve do not. One row's span must not affect its neighbors.
  for (const int span : {0, 11, 12, 15, 120}) {
    SCOPED_TRACE(span);
    const Values scales = [&](int64_t n, int64_t block) {
      const bool is_lowest = (n == 70 || span <= 11) && block == n % 4;
      return std::ldexp(1, int(n % 9) + span / 2 - (is_lowest ? span : 0));
    };
    expect_exact_weights(
        "fp8", make_encoded(formats::mxfp4, {136, 160}, device(), elements, scales).device());
  }
}

TEST_P(W4A8, ANanMxScaleReachesOnlyItsChannel) {
  HostDeviceTensor weights = make_encoded(formats::mxfp4, {16, 256}, device(), make_constant(1));
  fill_codes(weights.scales,
             [](int64_t n, int64_t block) { return n == 3 || (n == 9 && block == 5) ? 255 : 127; });
  const HostDeviceTensor x = make_encoded(formats::fp8, {70, 256}, device(), make_constant(1));
  expect_exactly({x.device(), weights.device()}, Type::f32,
                 [](int64_t, int64_t n) { return n == 3 || n == 9 ? not_a_number : 256; });
}

TEST_P(W4A8, MatchesTheReferenceAtEachInstructionWidth) {
  unsigned seed = 0;
  for (const auto& [a, b] : {std::pair{"int8", "int4"},
                             {"int8", "int4:1x256:f16:asymmetric"},
                             {"int8", "int4:1x32:f32:asymmetric"},
                             {"fp8", "int4:1xall:f16"},
                             {"fp8", "int4:1x64"},
                             {"fp8", "mxfp4"}}) {
    for (const int64_t m : {5, 30, 45, 90, 200}) {
      ++seed;
      expect_verified({.a = parse_format(a),
                       .b = parse_format(b),
                       .d = seed % 3 == 0 ? formats::bf16 : formats::f32,
                       .m = m,
                       .n = 200,
                       .k = 672,
                       .input = seed % 2 == 0 ? Type::bf16 : Type::none,
                       .prepared = true,
                       .seed = seed,
                       .static_scales = seed % 4 == 0},
                      device(), 3);
    }
  }
}

TEST_P(W4A8, EveryKernelUsesTheCodesOfTheSeparateQuantizer) {
  const int64_t k = 512;
  for (const char* name : {"int8", "fp8", "fp8-block", "int4-a8", "mxfp4-a8"}) {
    const Scheme& scheme = find_scheme(name);
    const Format format = scheme.activations.value_or(Format{});
    const HostDeviceTensor identity = make_encoded(
        scheme.weights, {k, k}, device(), [](int64_t n, int64_t column) { return n == column; });
    for (const int64_t m : {1, 4, 9}) {
      SCOPED_TRACE(std::format("{} with M = {}", name, m));
      const HostDeviceBuffer x = make_buffer(Type::bf16, {m, k}, device(), make_noise(3));
      const OwnedTensor codes = allocate(format, m, k, device());
      quantize(x.device(), codes);
      expect_exactly({{format, x.device()}, identity.device()}, Type::f32, read_dequantized(codes));
    }
  }
}

}  // namespace
}  // namespace quantgemm::test
