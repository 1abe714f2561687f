// The Hopper planner and cost model, which are host code and need no GPU.
#include <gmock/gmock.h>

#include <set>

#include "cuda/wgmma/cost_model.hpp"
#include "cuda/wgmma/instances.hpp"
#include "support/support.hpp"

namespace quantgemm::test {
namespace {

using namespace cuda::wgmma;

template <class... Lists>
std::vector<Config> join_configs() {
  std::vector<Config> configs;
  (configs.insert(configs.end(), Lists::configs.begin(), Lists::configs.end()), ...);
  return configs;
}

std::vector<Config> list_configs() {
  using enum Type;
  return join_configs<IntegerTiles, OutlierTiles, PromotingTiles, FloatingTiles<bf16>,
                      FloatingTiles<f16>, Nvfp4Tiles<bf16>, Nvfp4Tiles<f16>, Mxfp4Tiles<bf16>,
                      Mxfp4Tiles<f16>, EightBitTiles<bf16, i8>, EightBitTiles<f16, i8>,
                      EightBitTiles<bf16, e4m3>, EightBitTiles<f16, e4m3>, E5m2Tiles,
                      Int4Tiles<bf16>, Int4Tiles<f16>, ByteTiles<i8, i4>, ByteTiles<e4m3, i4>,
                      ByteTiles<e4m3, e2m1, ue8m0, 32>, FusedTiles>();
}

/// The kernels of release 0.1.0, as each arithmetic with each of its tiles.
std::vector<std::string> list_released_names() {
  using Names = std::vector<std::string>;
  const std::vector<std::pair<Names, Names>> table{
      {{"bf16", "f16"},
       {"16x64x128_w1_swapped", "64x128x64_w2_swapped", "128x128x64_w2", "128x256x64_w2"}},
      {{"e2m1_e4m3_bf16", "e2m1_e4m3_f16", "e2m1_ue8m0_bf16", "e2m1_ue8m0_f16"},
       {"8x64x256_w2_swapped", "8x128x256_w2_swapped", "16x64x256_w1_swapped",
        "16x64x256_w2_swapped", "16x128x256_w2_swapped", "32x64x256_w2_swapped",
        "32x128x128_w2_swapped", "64x64x128_w2_swapped", "64x128x256_w2_swapped",
        "96x128x128_w2_swapped", "128x128x128_w2_swapped", "192x128x64_w2_swapped",
        "256x128x64_w2_swapped"}},
      {{"e4m3_bf16", "e4m3_f16", "i8_bf16", "i8_f16"},
       {"16x64x128_w1_swapped", "32x64x128_w2_swapped", "64x64x128_w2_swapped",
        "64x128x128_w2_swapped", "96x128x128_w2_swapped", "128x128x128_w2_swapped",
        "144x128x128_w2_swapped", "192x128x64_w2_swapped", "256x128x64_w2_swapped"}},
      {{"e5m2_bf16"}, {"16x64x128_w1_swapped", "64x128x128_w2_swapped", "256x128x64_w2_swapped"}},
      {{"integer"}, {"8x64x256_w1_swapped",    "16x64x256_w1_swapped",   "32x64x256_w1_swapped",
                     "32x128x128_w2_swapped",  "48x64x256_w1_swapped",   "64x32x256_w1",
                     "64x64x128_w1_swapped",   "64x64x256_w1",           "64x96x128_w1",
                     "80x64x128_w1_swapped",   "96x128x128_w2_swapped",  "128x64x128_w1_swapped",
                     "128x96x128_w2",          "128x128x128_w2",         "128x160x128_w2",
                     "128x192x128_w2",         "128x224x128_w2",         "128x256x128_w2",
                     "144x128x128_w2_swapped", "192x128x128_w2_swapped", "256x128x128_w2_swapped"}},
      {{"outliers"},
       {"16x64x256_w1_swapped", "32x64x256_w1_swapped", "64x64x128_w1_swapped",
        "64x128x128_w2_swapped", "80x64x128_w1_swapped", "96x128x128_w2_swapped",
        "128x64x128_w1_swapped", "128x128x128_w2_swapped", "160x128x128_w2_swapped",
        "176x128x128_w2_swapped", "208x128x128_w2_swapped", "256x128x128_w2_swapped"}},
      {{"promoting"},
       {"8x64x256_w1_swapped", "16x64x256_w1_swapped", "32x64x256_w1_swapped",
        "48x64x256_w1_swapped", "64x32x256_w1", "64x64x128_w1", "64x64x256_w1", "128x64x128_w2",
        "128x96x128_w2", "128x128x128_w2", "128x160x128_w2", "128x192x128_w2", "192x64x128_w3",
        "192x96x128_w3", "192x128x128_w3", "256x128x128_w2"}},
  };
  Names names;
  for (const auto& [arithmetics, tiles] : table) {
    for (const std::string& arithmetic : arithmetics) {
      for (const std::string& tile : tiles)
        names.push_back(std::format("wgmma_{}_{}", arithmetic, tile));
    }
  }
  return names;
}

Machine make_h100() {
  Machine machine{{.capability = 90,
                   .processors = 132,
                   .shared_bytes = 232448,
                   .bytes_per_second = 3.06e12,
                   .clock_hertz = 1.98e9}};
  machine.clusters = {0, 132, 66, 39, 32, 22, 17, 15, 15};
  return machine;
}

Problem make_problem(const Format& a, const Format& b, Size size) {
  return {.m = size.m,
          .n = size.n,
          .k = size.k,
          .a = a,
          .b = b,
          .d = formats::bf16,
          .input = a.element,
          .preparation = {.settled = true, .packed = b.bits() == 4}};
}

/// Infinite if no kernel supports the problem.
double estimate_best_us(const Problem& problem, const Machine& machine) {
  double best = std::numeric_limits<double>::infinity();
  for (const Config& config : list_configs()) {
    if (check_support(config, problem) != nullptr) continue;
    for (const Schedule& schedule : list_schedules(config, problem, machine)) {
      const LaunchConfig launch = make_launch_config(config, problem, schedule, machine);
      best = std::min(best, estimate_us(config, problem, launch, machine));
    }
  }
  return best;
}

// Tuning tables store the names.
TEST(HopperKernels, KeepTheirReleasedNames) {
  std::set<std::string> names;
  for (const Config& config : list_configs())
    EXPECT_TRUE(names.insert(get_kernel_name(config)).second) << get_kernel_name(config);
  EXPECT_EQ(list_released_names().size(), 148);
  EXPECT_THAT(list_released_names(), testing::IsSubsetOf(names));
  if (devices().size() < 2 || catalogue(first_gpu, "wgmma_*").empty()) return;
  std::vector<std::string> registered;
  for (const KernelDescription& kernel : catalogue(first_gpu, "wgmma_*"))
    registered.push_back(kernel.name);
  EXPECT_THAT(registered, testing::UnorderedElementsAreArray(names));
}

TEST(HopperPlanner, KeepsThePersistentGridAndTmaStoresForAnyEpilogue) {
  const Problem plain = make_problem(formats::int8, formats::int8, {4096, 4096, 4096});
  std::vector<Problem> problems(4, plain);
  problems[0].has_c = true;
  problems[1].has_zero_points = true;
  problems[2].activation = Activation::geglu;
  problems[3].d = formats::f32;
  for (const Format& output : {formats::i32, formats::nvfp4, formats::mxfp4, formats::mxfp8})
    problems.emplace_back(plain).d = output;
  const Config config = make_unswapped_config({Type::i8}, 2, 128, 128);
  for (const Problem& problem : problems) {
    const LaunchConfig launch = make_launch_config(config, problem, {.stages = 4}, make_h100());
    EXPECT_TRUE(supports_tma_stores(problem)) << problem.d;
    EXPECT_TRUE(launch.stages_output()) << problem.d;
    EXPECT_EQ(launch.clusters, 132) << problem.d;
  }
}

TEST(HopperPlanner, OffersTheSameSchedulesForBlockScaledAndFp32Outputs) {
  const Machine machine = make_h100();
  for (const Config& config : join_configs<IntegerTiles, PromotingTiles>()) {
    Problem problem = make_problem(formats::int8, formats::int8, {4096, 4096, 4096});
    problem.d = formats::f32;
    const std::vector<Schedule> expected = list_schedules(config, problem, machine);
    for (const Format& output : {formats::f32, formats::nvfp4, formats::mxfp6, formats::mxfp8}) {
      for (const bool is_aligned : {false, true}) {
        problem.d = output;
        problem.d_aligned = is_aligned;
        EXPECT_EQ(list_schedules(config, problem, machine), expected) << get_kernel_name(config);
        for (const Schedule& schedule : expected)
          EXPECT_GT(make_launch_config(config, problem, schedule, machine).ctas_per_sm, 0);
      }
    }
  }
}

TEST(HopperPlanner, SupportsInt4GroupsOfAPowerOfTwoOrARow) {
  const auto is_supported = [](const char* a, const char* b) {
    const Problem problem = make_problem(parse_format(a), parse_format(b), {64, 256, 384});
    return std::isfinite(estimate_best_us(problem, make_h100()));
  };
  for (const char* a : {"bf16", "f16"}) {
    for (const char* b : {"int4", "int4:1x32:f16:asymmetric", "int4:1x64:f32", "int4:1xall",
                          "int4:1x256", "int4:1x384"})
      EXPECT_TRUE(is_supported(a, b)) << a << " x " << b;
  }
  EXPECT_FALSE(is_supported("bf16", "int4:1x96"));
  EXPECT_TRUE(is_supported("int8", "int4"));
  EXPECT_FALSE(is_supported("int8:1x128", "int4"));
  EXPECT_FALSE(is_supported("fp8", "int4:1x128:f16:asymmetric"));
  EXPECT_FALSE(is_supported("bf16", "int8:1x128:f16"));
  EXPECT_FALSE(is_supported("int8:1x128", "int8:1x128:asymmetric"));
}

TEST(HopperCostModel, ScalesWithBandwidthClockAndSmCount) {
  const Machine h100 = make_h100();
  Machine more_bandwidth = h100;
  more_bandwidth.device.bytes_per_second *= 1.4;
  Machine half_clock = h100;
  half_clock.device.clock_hertz /= 2;
  Machine half_sms = h100;
  half_sms.device.processors /= 2;
  for (int& count : half_sms.clusters) count /= 2;
  for (const Grouping grouping : {Grouping::none, Grouping::offsets}) {
    const auto get_ratio = [&](int64_t m, const Machine& machine) {
      Problem problem = make_problem(formats::int8, formats::int8, {m, 28672, 8192});
      problem.grouping = grouping;
      problem.groups = grouping == Grouping::none ? 0 : 4;
      problem.expected_rows = grouping == Grouping::none ? 0 : m;
      return estimate_best_us(problem, machine) / estimate_best_us(problem, h100);
    };
    EXPECT_LT(get_ratio(16, more_bandwidth), 0.9);
    EXPECT_GT(get_ratio(16, more_bandwidth), 1 / 1.4);
    EXPECT_NEAR(get_ratio(8192, more_bandwidth), 1, 0.05);
    EXPECT_NEAR(get_ratio(8192, half_clock), 2, 0.1);
    EXPECT_NEAR(get_ratio(8192, half_sms), 2, 0.15);
  }
}

}  // namespace
}  // namespace quantgemm::test
