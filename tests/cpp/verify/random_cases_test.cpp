// Random cases against the reference. QUANTGEMM_TEST_CASES and QUANTGEMM_TEST_FIRST_CASE choose
// which; a case's number decides all of it.
#include <iostream>

#include "format/limits.hpp"
#include "gemm/group_index.hpp"
#include "support/general_groups.hpp"

namespace quantgemm::test {
namespace {

QG_SUITE_ON(Differential, cpu, first_gpu);

unsigned read_setting(const char* name, unsigned default_value) {
  const char* text = std::getenv(name);
  return text == nullptr ? default_value : std::stoul(text);
}

/// The host's time for generating and checking a case.
int64_t estimate_host_nanoseconds(const verify::Case& c) {
  const int64_t rows = is_contiguous(c.grouping) ? c.m : c.batches * c.m;
  const int64_t channels = c.shared_weights ? c.n : c.batches * c.n;
  return rows * c.n * (c.k + 100) + 30 * (rows + channels) * c.k;
}

/// Large cases take nearly all the time, so most of them are replaced by smaller ones.
verify::Case draw_small_case(std::mt19937& random) {
  const verify::Family& family = verify::get_families()[random() % verify::get_families().size()];
  const int64_t limit = random() % 32 == 0 ? 400'000'000 : 8'000'000;
  for (;;) {
    verify::Case c = verify::draw_case(family, random());
    if (estimate_host_nanoseconds(c) <= limit) return c;
  }
}

/// A few groups of at most the case's size.
std::vector<Size> draw_group_sizes(const verify::Case& c, std::mt19937& random) {
  const auto draw_extent = [&](int64_t extent) {
    const auto any = int64_t(random() % (extent + 1));
    return extent % 16 == 0 ? any / 32 * 32 : any;
  };
  std::vector<Size> sizes{{c.m, c.n, c.k}};
  while (random() % 3 != 0 && sizes.size() < 5)
    sizes.push_back(
        {draw_extent(c.m), draw_extent(c.n), round_up(draw_extent(c.k), get_row_multiple(c.b))});
  std::ranges::shuffle(sizes, random);
  return sizes;
}

/// The default plan, and any kernel on any of its schedules.
template <class Test>
void run_two_plans(Test&& differential, const verify::Case& c, std::mt19937& random,
                   verify::Report& report) {
  std::map<std::string, std::vector<Candidate>> by_kernel;
  const std::vector<Candidate> all = candidates(differential.problem());
  require(!all.empty(), "no kernel supports it");
  for (const Candidate& candidate : all) by_kernel[candidate.kernel].push_back(candidate);
  const auto& schedules = std::next(by_kernel.begin(), int(random() % by_kernel.size()))->second;
  Candidate forced = schedules[random() % schedules.size()];
  forced.schedule.launch = c.launch;
  for (const Candidate& candidate : {all.front(), forced}) {
    ++report.run_counts[candidate.kernel];
    const std::string failure = differential.run(candidate);
    require(failure.empty(), "{}: {}", to_string(candidate), failure);
  }
}

void run_case(unsigned number, Device device, verify::Report& report) {
  std::mt19937 random(number);
  verify::Case c = draw_small_case(random);
  c.exact_allocations = read_setting("QUANTGEMM_TEST_EXACT_ALLOCATIONS", 0) != 0;
  const bool general = c.outlier_columns < 0 && random() % 16 == 0;
  try {
    if (general) {
      const Device arrays_on = random() % 2 == 0 ? cpu : device;
      run_two_plans(GeneralGroupsTest(c, draw_group_sizes(c, random), device, arrays_on), c, random,
                    report);
    } else {
      run_two_plans(verify::DifferentialTest(c, device), c, random, report);
    }
  } catch (const Error& error) {
    report.failures.push_back(std::format("case {}, {}{}: {}", number,
                                          general ? "as general groups, " : "", to_string(c),
                                          error.what()));
  }
}

// For a GPU, each core makes and checks cases of its own, all on one stream.
TEST_P(Differential, RandomCasesMatchTheReference) {
  const unsigned first = read_setting("QUANTGEMM_TEST_FIRST_CASE", 0);
  const unsigned count = read_setting("QUANTGEMM_TEST_CASES", 1000);
  verify::Report total;
#pragma omp parallel if (device().is_gpu())
  {
    verify::Report local;
#pragma omp for schedule(dynamic)
    for (unsigned number = first; number < first + count; ++number) {
      if (local.failures.size() < 10) run_case(number, device(), local);
    }
#pragma omp critical
    {
      for (const auto& [kernel, runs] : local.run_counts) total.run_counts[kernel] += runs;
      total.failures.insert(total.failures.end(), local.failures.begin(), local.failures.end());
    }
  }
  int runs = 0;
  for (const auto& [kernel, local] : total.run_counts) runs += local;
  std::cout << std::format("{} cases, {} runs on {} kernels, {} failures\n", count, runs,
                           total.run_counts.size(), total.failures.size());
  for (const std::string& failure : total.failures) ADD_FAILURE() << failure;
  EXPECT_EQ(runs, 2 * count);
}

}  // namespace
}  // namespace quantgemm::test
