// Lets fit_costs.py evaluate the cost models, under any constants, on a sweep's candidates.
#include <functional>
#include <map>

#include "cuda/streaming/cost_model.hpp"
#include "cuda/wgmma/cost_model.hpp"
#include "dispatch/json.hpp"

namespace {

using namespace quantgemm;
using namespace quantgemm::cuda;

/// Python passes the members as an array.
struct AllCosts {
  wgmma::Costs hopper;
  streaming::StreamingCosts small_m;
};

using Estimator = std::function<double(const AllCosts&)>;

std::shared_ptr<const wgmma::Machine> machine;
std::vector<Estimator> estimators;

Estimator make_estimator(const std::shared_ptr<const Problem>& problem, const std::string& kernel,
                         const Schedule& schedule) {
  if (kernel.starts_with("streaming")) {
    static std::map<std::string, streaming::Variant> variants;
    if (!variants.contains(kernel)) variants[kernel] = streaming::find_variant(kernel);
    return [=, variant = variants[kernel],
            target = Target{machine->device, 90}](const AllCosts& costs) {
      return estimate_us(variant, *problem, schedule, target, costs.small_m);
    };
  }
  static std::map<std::string, wgmma::Config> configs;
  if (!configs.contains(kernel)) configs[kernel] = wgmma::find_config(kernel);
  return [=, config = configs[kernel], gpu = machine,
          launch = make_launch_config(configs[kernel], *problem, schedule, *machine)](
             const AllCosts& costs) {
    return estimate_us(config, *problem, launch, *gpu, costs.hopper);
  };
}

}  // namespace

extern "C" {

/// Takes a line of a sweep's log: the machine, or a problem with its candidates.
void add_log_line(const char* text) {
  const Json line = Json::parse(text);
  if (line.contains("clusters")) {
    machine = std::make_shared<wgmma::Machine>(
        DeviceInfo{.processors = line["processors"],
                   .shared_bytes = line["shared_bytes"],
                   .bytes_per_second = line["bytes_per_second"],
                   .clock_hertz = line["clock_hertz"]},
        line["clusters"].get<decltype(wgmma::Machine::clusters)>());
    return;
  }
  const auto problem = std::make_shared<const Problem>(line["problem"].get<Problem>());
  for (const Json& row : line["candidates"])
    estimators.push_back(make_estimator(problem, row[0], {row[1], row[2], row[3], row[4]}));
}

void estimate_launches(const AllCosts* costs, double* estimates) {
  for (const Estimator& estimate : estimators) *estimates++ = estimate(*costs);
}
}
