// Measures the autotuner and the cost model on the first GPU. docs/tuning.md gives the commands.
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <random>

#include "autotune/device_benchmarker.hpp"
#include "autotune/session.hpp"
#include "backend/kernel.hpp"
#include "base/require.hpp"
#include "cuda/wgmma/planner.hpp"
#include "dispatch/json.hpp"
#include "dispatch/registry.hpp"
#include "random_problems.hpp"

namespace {

using namespace quantgemm;
using namespace quantgemm::tuning;
using std::int64_t;

constexpr Device gpu{0};

std::vector<double> time_each(Benchmarker& benchmarker, const std::vector<Candidate>& list,
                              int call_count) {
  std::vector<double> times;
  for (std::size_t first = 0; first < list.size(); first += 16) {
    std::vector<const Candidate*> chunk;
    for (std::size_t i = first; i < std::min(first + 16, list.size()); ++i)
      chunk.push_back(&list[i]);
    for (const double us : benchmarker.time_candidates(chunk, call_count)) times.push_back(us);
  }
  return times;
}

/// The tuner against timing every one of cuBLASLt's INT8 candidates `runs` times.
void compare_with_exhaustive(int64_t m, int64_t n, int64_t k, int runs, std::ostream& log) {
  const Problem problem = paddle_problems({{.n = n, .k = k}}, m, m, gpu).at(0);
  DeviceBenchmarker benchmarker;
  benchmarker.load_problem(problem);
  const auto neighbors = [&](const Candidate& center) {
    return list_library_neighbors(problem, center, default_cublaslt_workspace);
  };
  const auto run_timed_search = [&] {
    const double start = benchmarker.get_seconds();
    const SearchSpace space{cublaslt_candidates(problem, Search::heuristic), neighbors};
    const Tuned result = search_candidates(problem, space, benchmarker, INFINITY).value();
    return std::pair{result, benchmarker.get_seconds() - start};
  };
  // The first search loads some of cuBLASLt's kernels, so the exhaustive one does not pay for that.
  const auto [first, first_seconds] = run_timed_search();
  const auto [second, second_seconds] = run_timed_search();

  const double start = benchmarker.get_seconds();
  const std::vector<Candidate> list = cublaslt_candidates(problem, Search::full);
  const double listing_seconds = benchmarker.get_seconds() - start;
  const std::vector<double> times = time_each(benchmarker, list, runs);
  const double seconds = benchmarker.get_seconds() - start;
  double gpu_seconds = 0;
  for (const double us : times) gpu_seconds += std::isfinite(us) ? 1e-6 * us * runs : 0;
  const Candidate& best = list[std::ranges::min_element(times) - times.begin()];
  const std::vector<double> us =
      measure_candidates({best, first.choice, second.choice, list[0]}, benchmarker);
  for (std::size_t i = 0; i < list.size(); ++i) log << Json{m, n, k, list[i], times[i]} << '\n';
  std::cout << Json{{"m", m},
                    {"n", n},
                    {"k", k},
                    {"candidates", list.size()},
                    {"listing_seconds", listing_seconds},
                    {"exhaustive_seconds", seconds},
                    {"of_which_gpu_seconds", gpu_seconds},
                    {"search_seconds", {first_seconds, second_seconds}},
                    {"timed", {first.timed, second.timed}},
                    {"wrong", first.wrong.size()},
                    {"best", to_string(best)},
                    {"pick", to_string(first.choice)},
                    {"best_us", us[0]},
                    {"pick_us", {us[1], us[2]}},
                    {"heuristic_us", us[3]}}
            << '\n'
            << std::flush;
}

/// Tunes Llama-3-8B, then times the resulting plans at a random M of each bucket.
void tune_llama(const Scheme& scheme) {
  const auto layers = paired_layers({4096, 4096, 4096, 14336}, {6144, 4096, 28672, 4096});
  DeviceBenchmarker benchmarker;
  const double start = benchmarker.get_seconds();
  const std::vector<Tuned> results = tune(layer_problems(scheme, layers, 1, 4096, gpu));
  const double seconds = benchmarker.get_seconds() - start;
  std::cerr << to_string(results);

  std::mt19937 random;
  double worst = 1;
  double log_sum = 0;
  int count = 0;
  for (const Tuned& result : results) {
    int64_t min_m = result.problem.m;
    while (token_bucket(min_m - 1) == result.problem.m) --min_m;
    for (const int64_t m :
         {result.problem.m, std::uniform_int_distribution(min_m, result.problem.m)(random)}) {
      Problem problem = result.problem;
      problem.m = m;
      ++count;
      const std::vector<Candidate> pair{candidates(problem).front(), choose(problem)};
      if (is_same_launch(pair[0], pair[1])) continue;
      benchmarker.load_problem(problem);
      const std::vector<double> us = measure_candidates(pair, benchmarker);
      if (us[1] > us[0])
        std::cerr << std::format("{}: {} -> {}\n", describe(problem), us[0], us[1]);
      worst = std::max(worst, us[1] / us[0]);
      log_sum += std::log(us[0] / us[1]);
    }
  }
  std::cout << Json{{"scheme", scheme.name},
                    {"problems", results.size()},
                    {"seconds", seconds},
                    {"mean_speed_up", std::exp(log_sum / count)},
                    {"worst_tuned_over_default", worst}}
            << '\n'
            << std::flush;
}

/// Times the plausible candidates, the faster of them again and for longer.
Json sweep(const Problem& problem, Benchmarker& benchmarker) {
  std::vector<Candidate> list = candidates(problem);
  std::erase_if(list, [limit = 1.7 * list[0].estimated_us + 1](const Candidate& c) {
    return c.estimated_us > limit || c.kernel.starts_with("mma");
  });
  const double estimate = list[0].estimated_us;
  list.resize(std::min<std::size_t>(list.size(), estimate > 400 ? 24 : estimate > 100 ? 48 : 128));
  const auto get_call_count = [&](double us, int max_calls) {
    return std::clamp(int(us / estimate), 1, max_calls);
  };
  std::vector<double> times = time_each(benchmarker, list, get_call_count(200, 6));
  std::vector<std::size_t> order(list.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return i == 0 ? 0 : times[i]; });
  order.resize(std::min<std::size_t>(order.size(), estimate > 100 ? 8 : 20));
  std::vector<Candidate> faster;
  faster.reserve(order.size());
  for (const std::size_t i : order) faster.push_back(list[i]);
  const std::vector<double> longer =
      time_each(benchmarker, faster, std::max(2, get_call_count(700, 24)));
  Json rows = Json::array();
  for (std::size_t i = 0; i < list.size(); ++i) {
    const Schedule& s = list[i].schedule;
    rows.push_back({list[i].kernel, s.split_k, s.cluster_m, s.cluster_n, s.stages, times[i]});
  }
  for (std::size_t i = 0; i < order.size(); ++i) rows[order[i]].push_back(longer[i]);
  return rows;
}

using Names = std::span<const std::string>;

bool is_selected(Names names, const std::string& name) {
  return names.empty() || std::ranges::contains(names, name);
}

void log_machine(std::ostream& log) {
  const cuda::wgmma::Machine& machine = cuda::wgmma::get_machine(gpu);
  log << Json{{"processors", machine.device.processors},
              {"shared_bytes", machine.device.shared_bytes},
              {"bytes_per_second", machine.device.bytes_per_second},
              {"clock_hertz", machine.device.clock_hertz},
              {"clusters", machine.clusters}}
      << '\n';
}

/// Logs sweeps of Llama-3-8B, and of Llama-3-70B split eight ways. Random layers seldom have their
/// round sizes, which have their own wave quantization.
void sweep_llama(Names scheme_names, std::ostream& log) {
  log_machine(log);
  DeviceBenchmarker benchmarker;
  for (const char* name : {"int8", "fp8", "fp8-block", "llm.int8", "nvfp4-a16", "mxfp4-a16",
                           "nvfp4", "int8-a16", "fp8-a16", "int4-a16", "int4-a8", "mxfp4-a8"}) {
    if (!is_selected(scheme_names, name)) continue;
    for (const LayerShape& layer :
         paired_layers({4096, 4096, 4096, 14336, 8192, 1024, 8192, 3584},
                       {6144, 4096, 28672, 4096, 1280, 8192, 7168, 8192})) {
      for (const int64_t m : {1, 16, 64, 256, 1024, 4096}) {
        Problem problem = layer_problem(find_scheme(name), layer, m, gpu);
        const bool has_quantized_form =
            is_float(problem.a.scale) && !problem.splits_outliers && problem.b.bits() == 8;
        for (int form = 0; form < (has_quantized_form ? 2 : 1); ++form) {
          benchmarker.load_problem(problem);
          log << Json{{"family", "llama"},
                      {"problem", problem},
                      {"candidates", sweep(problem, benchmarker)}}
              << '\n'
              << std::flush;
          problem.input = problem.a.element;
        }
      }
    }
  }
}

/// Likewise for the experts of Qwen3-30B-A3B, Mixtral-8x7B, gpt-oss-20b and a DeepSeek-V3 shard,
/// which are larger than the random ones.
void sweep_experts(Names scheme_names, std::ostream& log) {
  log_machine(log);
  DeviceBenchmarker benchmarker;
  const std::vector<LayerShape> layers{{"", 1536, 2048, 128, 8}, {"", 1536, 2048, 128, 8, true},
                                       {"", 2048, 768, 128, 8},  {"", 28672, 4096, 8, 2, true},
                                       {"", 4096, 14336, 8, 2},  {"", 5760, 2880, 32, 4, true},
                                       {"", 2880, 2880, 32, 4},  {"", 4096, 7168, 32, 1}};
  for (const char* name :
       {"int8", "fp8", "fp8-block", "nvfp4-a16", "mxfp4-a16", "int4-a16", "int4-a8", "mxfp4-a8"}) {
    if (!is_selected(scheme_names, name)) continue;
    for (const LayerShape& layer : layers) {
      for (const int64_t tokens : {1, 4, 64, 1024, 8192}) {
        Problem problem = layer_problem(find_scheme(name), layer, tokens, gpu);
        problem.input = problem.a.element;
        benchmarker.load_problem(problem);
        log << Json{{"family", "experts"},
                    {"problem", problem},
                    {"candidates", sweep(problem, benchmarker)}}
            << '\n'
            << std::flush;
      }
    }
  }
}

/// Logs a sweep of each random problem for the fit, or compares its default with its tuned plan.
void evaluate_cost_model(bool sweeps, int count, unsigned seed, Names family_names,
                         std::ostream& log) {
  log_machine(log);
  RandomProblems random(seed, gpu);
  DeviceBenchmarker benchmarker;
  std::map<std::string, std::vector<double>> ratios;
  for (int i = 0; i < count; ++i) {
    for (const Family& family : families) {
      if (!is_selected(family_names, family.name)) continue;
      for (const Problem& problem : random.draw_layer_problems(family)) {
        Json line{{"family", family.name}, {"problem", problem}};
        if (sweeps) {
          benchmarker.load_problem(problem);
          line["candidates"] = sweep(problem, benchmarker);
        } else {
          const Tuned result =
              start_tuning(benchmarker, {problem}, {.kernels = "[ws]*", .save = false})
                  .tune_problems({})
                  .at(0);
          ratios[family.name].push_back(result.default_us / result.us);
          line["result"] = result;
        }
        log << line << '\n' << std::flush;
      }
    }
  }
  for (const auto& [family, family_ratios] : ratios) {
    double log_sum = 0;
    for (const double ratio : family_ratios) log_sum += std::log(ratio);
    std::cout << Json{{"family", family},
                      {"mean_default_over_tuned", std::exp(log_sum / double(family_ratios.size()))},
                      {"worst", std::ranges::max(family_ratios)}}
              << '\n'
              << std::flush;
  }
}

void run(const std::vector<std::string>& arguments) {
  const auto is_command = [&](const char* command, std::size_t argument_count) {
    return arguments.size() > argument_count && arguments[0] == command;
  };
  const auto parse_integer = [&](std::size_t i) { return std::stoi(arguments[i]); };
  if (is_command("llama", 1)) return tune_llama(find_scheme(arguments[1]));
  if (is_command("sweep-llama", 1) || is_command("sweep-experts", 1)) {
    std::ofstream log(arguments[1]);
    return (arguments[0] == "sweep-llama" ? sweep_llama : sweep_experts)(
        Names(arguments).subspan(2), log);
  }
  const bool evaluates = is_command("model", 3) || is_command("sweep", 3);
  require(
      evaluates ||
          (arguments.size() >= 6 && arguments.size() % 3 == 0 && arguments[0] == "exhaustive"),
      "usage: judge_tuner exhaustive LOG RUNS {{M N K}}... | llama SCHEME | "
      "{{sweep-llama|sweep-experts}} LOG [SCHEME]... | {{model|sweep}} LOG COUNT SEED [FAMILY]...");
  std::ofstream log(arguments[1]);
  if (evaluates)
    return evaluate_cost_model(arguments[0] == "sweep", parse_integer(2), parse_integer(3),
                               Names(arguments).subspan(4), log);
  // Starting cuBLASLt takes a few tenths of a second once, whichever search comes first.
  tune_paddle_csv(paddle_problems({{.n = 256, .k = 256}}, 8, 8, gpu), {}, {.save = false});
  for (std::size_t i = 3; i < arguments.size(); i += 3)
    compare_with_exhaustive(parse_integer(i), parse_integer(i + 1), parse_integer(i + 2),
                            parse_integer(2), log);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
