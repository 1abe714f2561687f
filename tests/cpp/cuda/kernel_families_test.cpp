// Each way in which a kernel family passes data between threads, at sizes small enough for
// compute-sanitizer. scripts/sanitize-gpu runs these under it.
#include "support/support.hpp"

namespace quantgemm::test {
namespace {

struct FamilyCase {
  const char* name;
  const char* kernel;  ///< A pattern.
  const char* a;
  const char* b;
  int outlier_columns = -1;
  bool can_persist = true;  ///< Whether a CTA can take several tiles.
};

std::ostream& operator<<(std::ostream& out, const FamilyCase& family) { return out << family.name; }

/// More than the deepest pipeline has stages.
constexpr int wrapping_steps = 18;

class KernelFamily : public testing::TestWithParam<FamilyCase> {
 protected:
  void SetUp() override {
    if (devices().size() < 2) GTEST_SKIP() << "needs a GPU";
    const std::vector<KernelDescription> matches = catalogue(first_gpu, GetParam().kernel);
    const bool needs_hopper = std::string_view(GetParam().kernel).starts_with("wgmma");
    if (needs_hopper &&
        (device_info(first_gpu).capability != 90 || catalogue(first_gpu, "wgmma_*").empty()))
      GTEST_SKIP() << "needs the Hopper kernels";
    ASSERT_FALSE(matches.empty()) << GetParam().kernel;
    kernel = matches.front();
  }

  /// The last tile along each axis is partial.
  verify::Case make_case(int64_t tiles_m, int64_t tiles_n, int64_t steps) const {
    const FamilyCase& family = GetParam();
    const Format b = parse_format(family.b);
    return {.a = parse_format(family.a),
            .b = b,
            .m = tiles_m * kernel.tile_m - 3,
            .n = tiles_n * kernel.tile_n - 16,
            .k = steps * kernel.tile_k,
            .input = family.outlier_columns < 0 ? Type::none : Type::bf16,
            .bias = Type::bf16,
            .outlier_columns = family.outlier_columns,
            .prepared = is_quantized(b.element),
            .exact_allocations = true};
  }

  /// Runs the deepest pipeline with the split-K and cluster of `required`, and at least its stages.
  /// Returns whether there is one.
  bool expect_correct(const verify::Case& c, Schedule required = {}) const {
    verify::DifferentialTest differential(c, first_gpu);
    std::optional<Candidate> deepest;
    for (const Candidate& candidate : candidates(differential.problem())) {
      Schedule deeper = required;
      deeper.stages = std::max(required.stages, candidate.schedule.stages);
      if (candidate.kernel != kernel.name || candidate.schedule != deeper) continue;
      deepest = candidate;
      required = deeper;
    }
    if (!deepest) return false;
    deepest->schedule.launch = c.launch;
    EXPECT_EQ(differential.run(*deepest), "") << to_string(*deepest) << " on " << to_string(c);
    return true;
  }

  /// Hopper offers more stages than a tile has steps only to persistent kernels.
  Schedule get_persistent_schedule() const {
    return {.stages = kernel.family == "wgmma" && GetParam().can_persist ? 3 : 0};
  }

  KernelDescription kernel;
};

TEST_P(KernelFamily, WrapsAroundItsPipeline) {
  EXPECT_TRUE(expect_correct(make_case(1, 1, wrapping_steps)));
}

TEST_P(KernelFamily, PassesAccumulatorsThroughSharedMemory) {
  verify::Case c = make_case(1, 1, 4);
  c.c = Type::f32;
  EXPECT_TRUE(expect_correct(c));
  c.c = Type::none;
  c.activation = Activation::swiglu;
  EXPECT_TRUE(expect_correct(c, {.split_k = kernel.max_cluster > 1 ? 2 : 1}));
}

TEST_P(KernelFamily, MulticastsLoadsInACluster) {
  EXPECT_EQ(expect_correct(make_case(2, 1, wrapping_steps), {.cluster_m = 2}),
            kernel.max_cluster > 1);
  EXPECT_EQ(expect_correct(make_case(1, 2, wrapping_steps), {.cluster_n = 2}),
            kernel.max_cluster > 1 && kernel.tile_m >= 64);
}

// Hopper's kernels are persistent only if there are more tiles than SMs.
TEST_P(KernelFamily, TakesSeveralTilesInOneCta) {
  const int count = kernel.family == "wgmma" ? device_info(first_gpu).processors + 1 : 4;
  verify::Case c = make_case(1, count, 1);
  c.launch.max_processors = count / 4;
  EXPECT_TRUE(expect_correct(c, get_persistent_schedule()));
  c.c = Type::bf16;
  EXPECT_TRUE(expect_correct(c));
  c.c = Type::none;
  c.n += 3;  // TMA cannot store such rows.
  EXPECT_TRUE(expect_correct(c, get_persistent_schedule()));
}

// Most groups are empty, and the others wrap a Hopper CTA's list of 32 tiles.
TEST_P(KernelFamily, TakesManyGroupsInOneCta) {
  if (GetParam().outlier_columns >= 0) GTEST_SKIP() << "LLM.int8 takes no groups";
  verify::Case c = make_case(1, 1, 1);
  const int nonempty_groups = kernel.family == "wgmma" ? 35 : 4;
  c.grouping = Grouping::offsets;
  c.batches = device_info(first_gpu).processors + 1;
  for (int group = 0; group < c.batches; ++group)
    c.index.push_back(3 * std::min(group, nonempty_groups));
  c.m = c.batches;
  c.launch.max_processors = 1;
  EXPECT_TRUE(expect_correct(c, get_persistent_schedule()));
}

INSTANTIATE_TEST_SUITE_P(
    , KernelFamily,
    testing::Values(
        FamilyCase{"integer_narrow", "wgmma_integer_16x64x*", "int8", "int8"},
        FamilyCase{"integer_wide", "wgmma_integer_128x64x*", "int8", "int8"},
        FamilyCase{"outliers_few", "wgmma_outliers_64x64x*", "int8", "int8", 70},
        FamilyCase{"outliers_all", "wgmma_outliers_64x128x*", "int8", "int8", 130},
        FamilyCase{"floating", "wgmma_bf16_64x128x*", "bf16", "bf16"},
        FamilyCase{"promoting_rows", "wgmma_promoting_128x64x*", "fp8", "fp8"},
        FamilyCase{"promoting_narrow", "wgmma_promoting_16x64x*", "fp8:1x128", "fp8:128x128"},
        FamilyCase{"promoting_wide", "wgmma_promoting_128x64x*", "fp8:1x128", "fp8:128x128"},
        FamilyCase{"decoding_4bit", "wgmma_e2m1_e4m3_bf16_64x128x*", "bf16", "nvfp4"},
        FamilyCase{"decoding_slices", "wgmma_e2m1_e4m3_bf16_16x64x*", "bf16", "nvfp4", -1, false},
        FamilyCase{"decoding_8bit", "wgmma_e4m3_bf16_64x128x*", "bf16", "mxfp8"},
        FamilyCase{"decoding_int4", "wgmma_i4_bf16_128x128x*", "bf16", "int4:1x32:asymmetric"},
        FamilyCase{"int4_to_int8", "wgmma_i4_i8_128x128x*", "int8", "int4:asymmetric"},
        FamilyCase{"mxfp4_to_e4m3", "wgmma_e2m1_ue8m0_e4m3_64x64x*", "fp8", "mxfp4"},
        FamilyCase{"mma_int4_to_int8", "mma_i4_groups_i8_32x*", "int8", "int4:asymmetric"},
        FamilyCase{"mma_integer", "mma_i8_16x*", "int8", "int8"},
        FamilyCase{"mma_outliers", "mma_i8_128x*", "int8", "int8", 70},
        FamilyCase{"mma_promoting", "mma_i8_promoting_*", "int8:1x128", "int8:128x128"},
        FamilyCase{"mma_decoding", "mma_e2m1_e4m3_f16_*", "f16", "nvfp4"},
        FamilyCase{"mma_general", "mma_general_f16", "mxfp6:e3m2", "mxfp6"}),
    testing::PrintToStringParamName());

QG_SUITE_ON(Passes, first_gpu);

void expect_default_correct(verify::Case c) {
  c.exact_allocations = true;
  verify::DifferentialTest differential(c, first_gpu);
  EXPECT_EQ(differential.run(choose(differential.problem())), "") << to_string(c);
}

TEST_P(Passes, QuantizeOrUpconvertEveryFormatOfActivations) {
  for (const verify::Family& family : verify::get_families()) {
    for (const auto& [a, b] : family.formats) {
      verify::Case c{.a = parse_format(a), .b = parse_format(b), .m = 3, .n = 16, .k = 96};
      if (family.outliers) c.outlier_columns = 5;
      if (is_quantized(c.a.element)) c.input = Type::bf16;
      expect_default_correct(c);
    }
  }
}

// One warp of the GEMM cannot list row ids, or so many groups.
TEST_P(Passes, ListTheRowsOfGroups) {
  for (const Grouping grouping : {Grouping::row_ids, Grouping::offsets}) {
    verify::Case c{.a = formats::nvfp4, .b = formats::nvfp4, .m = 1100, .n = 8, .k = 32};
    c.input = Type::bf16;
    c.batches = c.m;
    c.grouping = grouping;
    for (int i = 0; i < c.m; ++i)
      c.index.push_back(grouping == Grouping::offsets ? i / 500 : i % 500 == 0 ? i : -1);
    expect_default_correct(c);
  }
}

}  // namespace
}  // namespace quantgemm::test
