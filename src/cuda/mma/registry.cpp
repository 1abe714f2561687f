// The `mma.sync` kernels as registry entries: their names, workspaces and launches.
#include <cmath>

#include "backend/backend.hpp"
#include "base/require.hpp"
#include "cuda/common/kernels.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/mma/params.hpp"
#include "cuda/mma/planner.hpp"
#include "cuda/quantize/upconvert.hpp"

namespace quantgemm::cuda {
namespace mma {
namespace {

constexpr const char* no_code_reason = "this build holds no code for the GPU";

KernelDescription describe(const std::string& name, std::string architecture, std::string formats,
                           std::string scale_blocks, TileShape tile) {
  return {.name = "mma_" + name,
          .family = "mma",
          .architecture = std::move(architecture),
          .formats = std::move(formats),
          .scale_blocks = std::move(scale_blocks),
          .groupings = "dense, batched, offsets, row_ids, masked, general",
          .tile_m = tile.tokens,
          .tile_n = tile.channels,
          .tile_k = tile.tile_k};
}

std::string describe_architectures(const Config& c) {
  const auto is_compiled_for = [&](int capability) {
    return Config{c, c, capability}.is_compiled();
  };
  return std::format("{}{}", is_compiled_for(75) ? "sm75" : "sm80",
                     !is_compiled_for(89)    ? "-86"
                     : !is_compiled_for(90)  ? "-89"
                     : !is_compiled_for(100) ? "-90, sm120"
                                             : "+");
}

KernelDescription describe(const Config& c) {
  std::string name =
      c.width_ratio() == 1 ? std::format("{}", c.math) : std::format("{}_{}", c.weights, c.math);
  std::string blocks = is_half(c.weights) ? "none" : "row, tensor";
  if (c.promotes()) {
    name += "_promoting";
    blocks += ", 128 of K";
  } else if (c.has_groups()) {
    name = std::format("{}_groups_{}", c.weights, c.math);
    blocks = std::format("f16, bf16 or f32 per multiple of {}, zero points", group_block_k);
  } else if (c.has_fp4_weights()) {
    name = std::format("{}_{}_{}", c.weights, c.scales, c.math);
    blocks = std::format("{} per {}", c.scales, c.scale_block());
  } else if (c.decodes_scales()) {
    blocks += std::format(", {} per {}", c.scales, c.scale_block());
  }
  return describe(std::format("{}_{}x{}{}", name, c.tokens, c.channels,
                              c.is_large() && c.slices > 1 ? "_sliced" : ""),
                  describe_architectures(c), std::format("{} x {}", c.math, c.weights), blocks,
                  c.tile());
}

/// CTAs loop over further tiles if there are more than estimated, or `max_processors` is set.
struct MmaLaunchState final : LaunchState {
  KernelFunction function;
  Launch shape;
  Scheduler scheduler;

  MmaLaunchState(KernelFunction function, Launch cta, TileShape tile, const Problem& problem,
                 const Schedule& schedule)
      : function(function), shape(cta), scheduler(problem, tile, schedule) {
    const int limit = schedule.launch.max_processors;
    const double cta_count = limit > 0 ? limit
                                       : std::max(2.0 * device_info(problem.device).processors,
                                                  1.25 * estimate_tile_count(problem, tile));
    shape.grid = dim3(unsigned(std::min(cta_count, double(scheduler.units()))));
  }
};

/// Completes `params`, and launches the plan's kernel.
void launch_tiles(Params& params, const KernelArguments& arguments) {
  const auto& state = static_cast<const MmaLaunchState&>(*arguments.launch_state);
  params.scheduler = state.scheduler;
  params.table = arguments.table;
  params.outliers = arguments.outliers;
  params.terms = EpilogueParams(params.op);
  arguments.list_segments(state.scheduler);
  launch(state.function, state.shape, params, arguments.context);
}

class TunedKernel final : public Kernel {
 public:
  explicit TunedKernel(const Config& config) : Kernel(describe(config)), config_(config) {}

  bool is_fallback(Device device) const override { return device_info(device).capability == 90; }

  const char* check_support(const Problem& problem) const override {
    const Target target = get_target(problem.device);
    return target.capability == 0 ? no_code_reason
                                  : mma::check_support(get_config(problem.device), problem, target);
  }

  void add_candidates(const Problem& problem, std::vector<Candidate>& list) const override {
    const Target target = get_target(problem.device);
    const Config c = get_config(problem.device);
    for (const Schedule& schedule : list_schedules(c, target))
      list.push_back({name(), schedule, estimate_us(c, problem, schedule.stages, target)});
  }

  bool quantizes_input(const Problem& problem) const override {
    return upconverts_activations(config_, problem) && problem.k > 0 &&
           upconverts_from_floats(problem);
  }

  std::size_t scratch_bytes(const Problem& problem, const Candidate& /*choice*/) const override {
    Arena arena(nullptr, problem.device);
    if (upconverts_activations(config_, problem))
      UpconvertedActivations::partition_workspace(problem, config_.math, arena);
    return arena.used();
  }

  std::unique_ptr<const LaunchState> make_launch_state(const Problem& problem,
                                                       const Candidate& choice) const override {
    const Config c = get_config(problem.device);
    const KernelFunction function = get_tuned_function(c);
    set_max_shared_bytes(reinterpret_cast<const void*>(function),
                         get_target(problem.device).shared_bytes(), problem.device);
    return std::make_unique<MmaLaunchState>(
        function, Launch{{}, dim3(c.threads()), c.shared_bytes(choice.schedule.stages)}, c.tile(),
        problem, choice.schedule);
  }

  void run(const KernelArguments& arguments) const override {
    Params params{.arithmetic = arithmetic_index_,
                  .stages = arguments.choice.schedule.stages,
                  .op = arguments.operands};
    if (upconverts_activations(config_, arguments.problem))
      upconvert_operands(arguments, params.op);
    params.sources = Sources(params.op);
    launch_tiles(params, arguments);
  }

 private:
  Config get_config(Device device) const {
    return {config_, config_, get_compiled_capability(device)};
  }

  void upconvert_operands(const KernelArguments& arguments, Operands& op) const {
    Arena arena(arguments.scratch, arguments.problem.device);
    const Tensor a = op.a;
    // FP32 scales would round in 16 bits, so they stay for the mainloop.
    if (config_.promotes()) op.a = plain(a.values);
    const View upconverted =
        UpconvertedActivations::partition_workspace(arguments.problem, config_.math, arena)
            .fill(arguments, op);
    if (config_.promotes()) op.a = a;
    op.a.values = upconverted;
    op.a.values.type = config_.math;
    if (upconverted.type != config_.math)  // Turing needs f16 instead of the pass's bf16.
      get_backend(upconverted.device)
          .run(DequantizeOp{plain(upconverted), op.a.values}, arguments.context);
    if (op.a.format.blocked() && !config_.promotes()) {
      op.a.format.scale = Type::none;
      op.a.scales = {};
    }
  }

  Config config_;
  int arithmetic_index_ =
      int(std::ranges::find(arithmetics, Arithmetic(config_)) - arithmetics.begin());
};

/// Runs the problems that no tuned kernel supports.
class GeneralKernel final : public Kernel {
 public:
  explicit GeneralKernel(Type math)
      : Kernel(describe(std::format("general_{}", math), math == Type::bf16 ? "sm80+" : "sm75+",
                        std::format("any that are exact in {}", math), "any", general_tile)),
        math_(math) {}

  bool is_fallback(Device device) const override { return device_info(device).capability == 90; }

  const char* check_support(const Problem& problem) const override {
    const Target target = get_target(problem.device);
    if (target.capability == 0) return no_code_reason;
    for (const Config& c : list_configs(target.capability)) {
      if (mma::check_support(c, problem, target) == nullptr)
        return "a tuned kernel takes the problem";
    }
    return select_math(problem, target) == math_ ? nullptr
                                                 : "these element types need another instruction";
  }

  void add_candidates(const Problem& problem, std::vector<Candidate>& list) const override {
    // A step takes about a microsecond, which puts it behind every other family.
    const double waves = std::ceil(estimate_tile_count(problem, general_tile) /
                                   device_info(problem.device).processors);
    list.push_back({name(), {}, 10 + waves * double(ceil_div(problem.k, general_tile.tile_k))});
  }

  std::unique_ptr<const LaunchState> make_launch_state(const Problem& problem,
                                                       const Candidate& choice) const override {
    return std::make_unique<MmaLaunchState>(get_general_function(math_),
                                            Launch{{}, general_threads}, general_tile, problem,
                                            choice.schedule);
  }

  void run(const KernelArguments& arguments) const override {
    Params params{.op = arguments.operands};
    launch_tiles(params, arguments);
  }

 private:
  /// The narrowest instruction that takes both operands exactly.
  static Type select_math(const Problem& problem, const Target& target) {
    const auto fits = [&](Type math) {
      return (is_quantized(problem.a.element) || problem.a.element == math) &&
             (is_quantized(problem.b.element) || problem.b.element == math);
    };
    if (fits(Type::f16)) return Type::f16;
    return fits(Type::bf16) && target.capability >= 80 ? Type::bf16 : Type::f32;
  }

  Type math_;
};

}  // namespace
}  // namespace mma

void add_mma_kernels(KernelRegistry& registry) {
  for (const mma::Config& config : mma::list_configs(80))
    registry.push_back(std::make_unique<mma::TunedKernel>(config));
  for (const Type math : {Type::f16, Type::bf16, Type::f32})
    registry.push_back(std::make_unique<mma::GeneralKernel>(math));
}

}  // namespace quantgemm::cuda
