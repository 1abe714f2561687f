// The kernel registry and the autotuner for python/quantgemm/tuning. None of it is called often, so
// arguments and results are passed as JSON. It never calls back into Python: a signal handler that
// raises inside a callback would unwind through C++.
#include <tvm/ffi/any.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <map>

#include "autotune/device_benchmarker.hpp"
#include "autotune/session.hpp"
#include "backend/kernel.hpp"
#include "base/require.hpp"
#include "dispatch/json.hpp"
#include "python/plan_cache.hpp"

namespace quantgemm::python {
namespace {

namespace ffi = tvm::ffi;

/// A call's named arguments.
struct Request {
  Json arguments;

  const Json& operator[](const char* name) const { return arguments.at(name); }
  Device get_device() const { return {(*this)["device"].get<int>()}; }
  std::string get_path() const { return (*this)["path"]; }
};

Json describe_as_json(const Problem& problem) { return {problem, describe(problem)}; }
Json describe_as_json(const Candidate& candidate) { return {candidate, to_string(candidate)}; }

template <class T>
Json describe_as_json(const std::vector<T>& list);

Json describe_as_json(const Tuned& r) {
  return {describe_as_json(r.problem),
          describe_as_json(r.choice),
          describe_as_json(r.default_choice),
          r.us,
          r.default_us,
          r.timed,
          describe_as_json(r.wrong)};
}

template <class T>
Json describe_as_json(const std::vector<T>& list) {
  Json json = Json::array();
  for (const T& item : list) json.push_back(describe_as_json(item));
  return json;
}

Json describe_table(const TableStatus& table) {
  return {table.path.string(), table.entries, table.damage};
}

TuneOptions read_tune_options(const Request& r) {
  TuneOptions options{
      .kernels = r["kernels"], .max_cublaslt_workspace = r["max_workspace"], .save = r["save"]};
  if (!r["budget"].is_null()) options.budget_seconds = r["budget"];
  return options;
}

/// Sets how this thread's calls are planned, and returns the problems recorded since the last time.
Json set_overrides(const Request& r) {
  PlanOverrides next{r["constraints"], {}, r["records"]};
  if (!r["forced"].is_null()) next.forced = r["forced"].get<Candidate>();
  return describe_as_json(std::exchange(get_plan_overrides(), next).recorded);
}

Json explain_with_overrides(const Request& r) {
  const PlanOverrides& current = get_plan_overrides();
  if (!current.forced) return explain(r["problem"], current.constraints);
  return std::format("The plan is forced: {}\n",
                     to_string(Plan(r["problem"], *current.forced).choice()));
}

Json list_candidates(const Request& r) {
  if (r["cublaslt"].is_null()) return describe_as_json(candidates(r["problem"]));
  require(r["cublaslt"] == "heuristic" || r["cublaslt"] == "full",
          "cublaslt is {}; it must be None, 'heuristic' or 'full'", r["cublaslt"].dump());
  return describe_as_json(cublaslt_candidates(
      r["problem"], r["cublaslt"] == "full" ? Search::full : Search::heuristic));
}

tuning::TuningSession start_session(tuning::Benchmarker& benchmarker, const Request& r) {
  const TuneOptions options = read_tune_options(r);
  if (r.arguments.contains("problems")) return start_tuning(benchmarker, r["problems"], options);
  const auto problems =
      paddle_problems(paired_layers(r["k"], r["n"]), r["first"], r["last"], r.get_device());
  const auto start = r["reads"] ? tuning::start_paddle_timing : tuning::start_paddle_tuning;
  return start(benchmarker, problems, r.get_path(), options);
}

/// One call of `tuning.tune` or `compat.tune_cublaslt_gemm`.
class TuningRun {
 public:
  explicit TuningRun(std::string arguments) : arguments_(std::move(arguments)) {}

  /// The next result and its progress line, or null at the end.
  Json tune_next_problem() {
    if (!session_) session_ = start_session(benchmarker_, Request{parse_json(arguments_)});
    const std::optional<Tuned> result = session_->tune_next_problem();
    if (!result) return nullptr;
    return {describe_as_json(*result),
            progress_line(*result, session_->get_done_count(), session_->get_problem_count())};
  }

 private:
  std::string arguments_;
  tuning::DeviceBenchmarker benchmarker_;
  std::optional<tuning::TuningSession> session_;
};

using Handler = Json (*)(const Request& r);

const std::map<std::string, Handler, std::less<>> handlers{
    {"set_overrides", set_overrides},
    {"explain", explain_with_overrides},
    {"candidates", list_candidates},
    {"catalogue", [](auto& r) -> Json { return catalogue(r.get_device(), r["pattern"]); }},
    {"kernels", [](auto& r) -> Json { return kernels(r["problem"]); }},
    {"choose",
     [](auto& r) {
       return describe_as_json(
           Plan(r["problem"], get_plan_overrides().select_candidate(r["problem"])).choice());
     }},
    {"measure", [](auto& r) -> Json { return measure(r["problem"], r["choices"]); }},
    {"paired_layers", [](auto& r) -> Json { return paired_layers(r["k"], r["n"]); }},
    {"model_layers",
     [](auto& r) -> Json { return model_layers(r.get_path(), r["parallel"], r["fused"]); }},
    {"layer_problems",
     [](const Request& r) {
       Scheme scheme = find_scheme(r["scheme"].get<std::string>());
       if (const auto name = r["input_format"].get<std::string>(); !name.empty())
         scheme.activations = parse_format(name);
       return describe_as_json(layer_problems(scheme, r["layers"], r["first"], r["last"],
                                              r.get_device(),
                                              parse_format(r["dtype"].get<std::string>()).element));
     }},
    {"report",
     [](const Request& r) -> Json { return to_string(r["results"].get<std::vector<Tuned>>()); }},
    {"table", [](auto& /*r*/) { return describe_table(tuning_table()); }},
    {"use_table", [](auto& r) { return describe_table(use_tuning_table(r.get_path())); }},
    {"read_csv", [](auto& r) -> Json { return read_paddle_csv(r.get_path()); }},
    {"write_csv",
     [](auto& r) {
       write_paddle_csv(r.get_path(), r["rows"]);
       return Json();
     }},
    {"find_row",
     [](auto& r) {
       const auto row = find_paddle_row(r["rows"], r["m"], r["k"], r["n"]);
       return row ? Json(*row) : Json();
     }},
};

/// The JSON text of an object with either "result" or "error".
ffi::String make_reply(const std::function<Json()>& compute_result) {
  Json reply;
  try {
    reply["result"] = compute_result();
  } catch (const Error& error) {
    reply["error"] = error.what();
  } catch (const Json::exception& error) {
    reply["error"] = std::format("an argument has the wrong type: {}", error.what());
  }
  return reply.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// Returns a reply, or for "start_tuning" a function that returns one for each problem.
ffi::Any handle_request(const ffi::String& operation, const ffi::String& arguments) {
  if (operation == "start_tuning") {
    return ffi::Function::FromTyped([run = std::make_shared<TuningRun>(std::string(arguments))] {
      return make_reply([&] { return run->tune_next_problem(); });
    });
  }
  return make_reply(
      [&] { return handlers.at(operation)(Request{parse_json(std::string(arguments))}); });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(tuning, handle_request)

}  // namespace quantgemm::python
