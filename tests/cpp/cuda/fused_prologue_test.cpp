// The kernels that quantize a few rows inside the GEMM.
#include "support/support.hpp"

namespace quantgemm::test {
namespace {

struct FusedFormats {
  const char* name;
  const char* a;
  const char* b;
};

std::ostream& operator<<(std::ostream& out, const FusedFormats& formats) {
  return out << formats.name;
}

bool is_fused(const Candidate& candidate) { return candidate.kernel.ends_with("_fused"); }

class FusedPrologue : public testing::TestWithParam<FusedFormats> {
 protected:
  void SetUp() override {
    if (devices().size() < 2) GTEST_SKIP() << "needs a GPU";
    const Scheme& scheme = find_scheme(parse_format(GetParam().b).bits() == 4 ? "int4-a8" : "int8");
    if (std::ranges::none_of(candidates(layer_problem(scheme, {.n = 64, .k = 512}, 1, first_gpu)),
                             is_fused))
      GTEST_SKIP() << "needs code for compute capability 8.0, or for 8-bit weights 9.0";
  }

  static verify::Case make_case(int64_t m, int64_t k, Type input) {
    return {.a = parse_format(GetParam().a),
            .b = parse_format(GetParam().b),
            .d = formats::f32,
            .m = m,
            .n = 136,
            .k = k,
            .input = input,
            .prepared = true,
            .exact_allocations = true};
  }

  /// The reference multiplies the separate quantizer's codes, and one other code would exceed the
  /// bound of the FP32 output for all but FP8 instructions.
  static void expect_all_schedules_match(const verify::Case& c) {
    verify::DifferentialTest differential(c, first_gpu);
    int run_count = 0;
    for (Candidate candidate : candidates(differential.problem())) {
      if (!is_fused(candidate)) continue;
      candidate.schedule.launch = c.launch;
      ASSERT_EQ(differential.run(candidate), "") << to_string(candidate) << " on " << to_string(c);
      ++run_count;
    }
    EXPECT_GT(run_count, 0) << to_string(c);
  }
};

TEST_P(FusedPrologue, TakesEachRowCountAndAPartialLastStep) {
  for (const int64_t m : {1, 2, 3, 4})
    expect_all_schedules_match(make_case(m, 544, m % 2 == 0 ? Type::f16 : Type::bf16));
}

TEST_P(FusedPrologue, IsTheDefaultForOneShortRow) {
  const Scheme scheme{"", parse_format(GetParam().b), parse_format(GetParam().a)};
  EXPECT_TRUE(is_fused(choose(layer_problem(scheme, {.n = 4096, .k = 4096}, 1, first_gpu))));
}

TEST_P(FusedPrologue, LoadsLongRowsInSeveralRounds) {
  expect_all_schedules_match(make_case(3, 8800, Type::bf16));
}

TEST_P(FusedPrologue, TakesStaticScalesAndTheGeneralEpilogue) {
  verify::Case c = make_case(2, 640, Type::bf16);
  c.static_scales = !c.a.blocked();
  c.bias = Type::bf16;
  c.c = Type::f32;
  c.launch.max_processors = 8;
  expect_all_schedules_match(c);
}

INSTANTIATE_TEST_SUITE_P(, FusedPrologue,
                         testing::Values(FusedFormats{"int8", "int8", "int8"},
                                         FusedFormats{"fp8", "fp8", "fp8"},
                                         FusedFormats{"fp8_block", "fp8:1x128", "fp8:128x128"},
                                         FusedFormats{"int4_a8", "int8", "int4:asymmetric"},
                                         FusedFormats{"mxfp4_a8", "fp8", "mxfp4"}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace quantgemm::test
