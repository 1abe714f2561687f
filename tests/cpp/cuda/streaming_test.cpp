// The small-M kernels: every instance and schedule against the reference, and their planner.
#include "cuda/streaming/planner.hpp"
#include "support/support.hpp"

namespace quantgemm::test {
namespace {

using namespace cuda::streaming;

struct FormatPair {
  const char* name;
  const char* a;
  const char* b;
};

std::ostream& operator<<(std::ostream& out, const FormatPair& pair) { return out << pair.name; }

class Streaming : public testing::TestWithParam<FormatPair> {
 protected:
  void SetUp() override {
    if (devices().size() < 2) GTEST_SKIP() << "needs a GPU";
    if (std::ranges::none_of(candidates(make_problem()), [](const Candidate& candidate) {
          return candidate.kernel.starts_with("streaming");
        }))
      GTEST_SKIP() << "needs code for compute capability 8.0 or later";
  }

  static Problem make_problem() {
    return layer_problem(find_scheme("int4-a16"), {.n = 64, .k = 128}, 1, first_gpu);
  }

  static verify::Case make_case(int64_t m, int64_t n, int64_t k) {
    return {.a = parse_format(GetParam().a),
            .b = parse_format(GetParam().b),
            .m = m,
            .n = n,
            .k = k,
            .prepared = true,
            .exact_allocations = true,
            .negative_scales = parse_format(GetParam().b).has_integer_groups()};
  }

  static void expect_all_schedules_match(const verify::Case& c) {
    verify::DifferentialTest differential(c, first_gpu);
    int run_count = 0;
    for (Candidate candidate : candidates(differential.problem())) {
      if (!candidate.kernel.starts_with("streaming")) continue;
      candidate.schedule.launch = c.launch;
      ASSERT_EQ(differential.run(candidate), "") << to_string(candidate) << " on " << to_string(c);
      ++run_count;
    }
    EXPECT_GT(run_count, 0) << to_string(c);
  }
};

// 35 k-steps refill both stages of 16 warps, and the last one is partial.
TEST_P(Streaming, RefillsItsPipeline) {
  expect_all_schedules_match(make_case(13, 72, 34 * 128 + 96));
}

TEST_P(Streaming, TakesRaggedTiles) {
  for (const int64_t m : {1, 2, 3, 8, 17}) expect_all_schedules_match(make_case(m, 131, 160));
}

TEST_P(Streaming, AppliesEveryEpilogue) {
  verify::Case c = make_case(9, 96, 384);
  c.d = formats::f32;
  expect_all_schedules_match(c);
  c.bias = Type::bf16;
  c.c = Type::f32;
  c.d = formats::mxfp8;
  expect_all_schedules_match(c);
  c.c = Type::none;
  c.d = formats::f16;
  c.activation = Activation::swiglu;
  expect_all_schedules_match(c);
}

TEST_P(Streaming, TakesSeveralTilesInACta) {
  verify::Case c = make_case(20, 128, 384);
  c.batches = 2;
  c.launch.max_processors = 3;
  expect_all_schedules_match(c);
}

TEST_P(Streaming, TakesEachGrouping) {
  verify::Case c = make_case(22, 80, 256);
  c.batches = 4;
  c.grouping = Grouping::offsets;
  c.index = {0, 19, 19, 21};
  expect_all_schedules_match(c);
  c.settled_index = true;
  c.launch.max_processors = 2;
  expect_all_schedules_match(c);
  c.grouping = Grouping::masked;
  expect_all_schedules_match(c);
  c.grouping = Grouping::row_ids;
  c.m = 6;
  c.index = {2, 2, -1, 0, 3, 2};
  expect_all_schedules_match(c);
}

INSTANTIATE_TEST_SUITE_P(
    , Streaming,
    testing::Values(FormatPair{"int4", "bf16", "int4"},
                    FormatPair{"int4_f16", "f16", "int4:f16:asymmetric"},
                    FormatPair{"int4_rows", "bf16", "int4:1xall:f32:asymmetric"},
                    FormatPair{"int4_32", "bf16", "int4:1x32:f16:asymmetric"},
                    FormatPair{"int4_64", "f16", "int4:1x64"}, FormatPair{"nvfp4", "bf16", "nvfp4"},
                    FormatPair{"nvfp4_f16", "f16", "nvfp4"}, FormatPair{"mxfp4", "bf16", "mxfp4"},
                    FormatPair{"mxfp4_f16", "f16", "mxfp4"},
                    FormatPair{"nvfp4_both", "nvfp4", "nvfp4"},
                    FormatPair{"int4_int8", "int8", "int4"},
                    FormatPair{"int4_rows_int8", "int8:tensor", "int4:1xall:f32:asymmetric"},
                    FormatPair{"int4_32_int8", "int8", "int4:1x32:f16:asymmetric"},
                    FormatPair{"mxfp4_fp8", "fp8", "mxfp4"}),
    testing::PrintToStringParamName());

TEST(StreamingPlanner, FitsEveryArchitecture) {
  for (const auto& [capability, limit] :
       {std::pair{80, 166912}, {86, 101376}, {90, 232448}, {120, 101376}}) {
    const cuda::Target target{{first_gpu, "", capability, 80, 232448, 1e12, 1.98e9}, capability};
    const Problem problem{.m = 64,
                          .n = 4096,
                          .k = 8192,
                          .a = formats::bf16,
                          .b = formats::int4,
                          .grouping = Grouping::offsets,
                          .groups = 512,
                          .expected_rows = 64};
    for (const int fragments : {2, 4}) {
      const Variant variant{{Decoder::int4, Type::bf16, fragments, 2}, fragments * mma_rows};
      const std::vector<Schedule> schedules = list_schedules(variant, problem, target);
      EXPECT_FALSE(schedules.empty());
      for (const Schedule& schedule : schedules) {
        const LaunchConfig launch = make_launch_config(variant, problem, schedule, target);
        EXPECT_LE(launch.shared_bytes, limit);
        EXPECT_LE(launch.warps * 32 * variant.config.max_registers(), 65536);
        EXPECT_GT(launch.cta_count, 0);
      }
    }
  }
}

}  // namespace
}  // namespace quantgemm::test
