// The small-M kernels as registry entries: their names, the problems they take, and their launches.
#include <format>

#include "base/require.hpp"
#include "cuda/common/kernels.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/quantize/upconvert.hpp"
#include "cuda/streaming/cost_model.hpp"

namespace quantgemm::cuda {
namespace streaming {
namespace {

KernelDescription describe(const Config& c, int tile_channels) {
  constexpr std::array names{"int4", "int4_g32", "nvfp4", "mxfp4"};
  constexpr std::array scale_blocks{"row, a multiple of 128", "a multiple of 32", "e4m3 per 16",
                                    "ue8m0 per 32"};
  const auto index = std::size_t(c.decoder);
  const char* math = info(c.math).name;
  return {.name = std::format("streaming_{}_{}_{}x{}{}", names.at(index), math, c.tokens(),
                              tile_channels, c.fuses_prologue ? "_fused" : ""),
          .family = "streaming",
          .architecture = "sm80+",
          .formats = std::format("{} x {}", math, c.decodes_integers() ? "i4" : "e2m1"),
          .scale_blocks = scale_blocks.at(index),
          .groupings = c.fuses_prologue ? "dense" : "dense, batched, offsets, row_ids, masked",
          .tile_m = c.tokens(),
          .tile_n = tile_channels,
          .tile_k = tile_k};
}

struct StreamingLaunchState final : LaunchState {
  explicit StreamingLaunchState(const LaunchConfig& launch) : launch(launch) {}

  LaunchConfig launch;
};

class StreamingKernel final : public Kernel {
 public:
  StreamingKernel(const Instance& instance, int tile_channels)
      : Kernel(describe(instance.config, tile_channels)),
        instance_(instance),
        variant_{instance.config, tile_channels} {}

  const char* check_support(const Problem& problem) const override {
    return streaming::check_support(variant_, problem, get_target(problem.device));
  }

  void add_candidates(const Problem& problem, std::vector<Candidate>& list) const override {
    const Target target = get_target(problem.device);
    const double saved_us = variant_.config.fuses_prologue ? saved_launch_us : 0;
    for (const Schedule& schedule : list_schedules(variant_, problem, target))
      list.push_back(
          {name(), schedule, estimate_us(variant_, problem, schedule, target) - saved_us});
  }

  bool quantizes_input(const Problem& problem) const override {
    return variant_.config.fuses_prologue ||
           (upconverts_activations(variant_.config, problem) && upconverts_from_floats(problem));
  }

  std::size_t scratch_bytes(const Problem& problem, const Candidate& /*choice*/) const override {
    Arena arena(nullptr, problem.device);
    if (upconverts_activations(variant_.config, problem))
      UpconvertedActivations::partition_workspace(problem, variant_.config.math, arena);
    return arena.used();
  }

  std::unique_ptr<const LaunchState> make_launch_state(const Problem& problem,
                                                       const Candidate& choice) const override {
    const Target target = get_target(problem.device);
    for (const auto function : {instance_.scaling_function, instance_.general_function})
      set_max_shared_bytes(reinterpret_cast<const void*>(function), target.shared_bytes(),
                           problem.device);
    return std::make_unique<StreamingLaunchState>(
        make_launch_config(variant_, problem, choice.schedule, target));
  }

  void run(const KernelArguments& arguments) const override {
    const LaunchConfig& config =
        static_cast<const StreamingLaunchState&>(*arguments.launch_state).launch;
    if (!config.lists_segments) arguments.list_segments(config.scheduler);
    Operands op = arguments.operands;
    View activations = op.a.values;
    if (upconverts_activations(variant_.config, arguments.problem)) {
      Arena arena(arguments.scratch, arguments.problem.device);
      activations = UpconvertedActivations::partition_workspace(arguments.problem,
                                                                variant_.config.math, arena)
                        .fill(arguments, op);
    }
    const Params params = make_params(variant_.config, config, arguments.problem, op, activations,
                                      arguments.table.segments);
    launch(params.scaled_output.data != nullptr ? instance_.scaling_function
                                                : instance_.general_function,
           {.grid = dim3(config.cta_count),
            .threads = dim3(32 * config.warps),
            .shared_bytes = config.shared_bytes,
            .carveout = cudaSharedmemCarveoutMaxShared},
           params, arguments.context);
  }

 private:
  Instance instance_;
  Variant variant_;
};

/// Each instance at both of its tile widths.
std::vector<std::pair<Instance, int>> list_variants() {
  std::vector<Instance> instances;
  add_int4_instances(instances);
  add_fp4_instances(instances);
  add_w4a8_instances(instances);
  std::vector<std::pair<Instance, int>> variants;
  for (const Instance& instance : instances) {
    variants.emplace_back(instance, instance.config.channels() - mma_rows);
    variants.emplace_back(instance, instance.config.channels());
  }
  return variants;
}

}  // namespace

Variant find_variant(const std::string& kernel_name) {
  for (const auto& [instance, channels] : list_variants()) {
    if (describe(instance.config, channels).name == kernel_name) return {instance.config, channels};
  }
  fail("kernel is '{}'; no small-M kernel has that name", kernel_name);
}

}  // namespace streaming

void add_streaming_kernels(KernelRegistry& registry) {
  for (const auto& [instance, channels] : streaming::list_variants())
    registry.push_back(std::make_unique<streaming::StreamingKernel>(instance, channels));
}

}  // namespace quantgemm::cuda
