// The Hopper kernels as registry entries: their descriptions, workspace and launches.
#include <mutex>

#include "base/require.hpp"
#include "cuda/common/kernels.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/quantize/upconvert.hpp"
#include "cuda/wgmma/cost_model.hpp"
#include "cuda/wgmma/instances.hpp"
#include "cuda/wgmma/params.hpp"
#include "cuda/wgmma/tensor_map.hpp"
#include "format/arena.hpp"
#include "quantgemm/quantize.hpp"

namespace quantgemm::cuda {
namespace wgmma {
namespace {

std::vector<Instance> list_instances() {
  std::vector<Instance> instances;
  add_integer_instances(instances);
  add_outlier_instances(instances);
  add_promoting_instances(instances);
  add_floating_instances(instances);
  add_fp4_instances(instances);
  add_8bit_instances(instances);
  add_int4_instances(instances);
  add_int4_byte_instances(instances);
  add_fp4_byte_instances(instances);
  add_fused_instances(instances);
  return instances;
}

void enable_shared_memory(const Instance& instance, Device device) {
  set_max_shared_bytes(reinterpret_cast<const void*>(instance.function),
                       device_info(device).shared_bytes, device);
}

/// A cluster lies within one GPC, and the GPCs' SM counts differ from card to card.
Machine query_cluster_occupancy(Device device) {
  Machine machine{device_info(device)};
  const Instance instance = list_instances().front();
  enable_shared_memory(instance, device);
  const DeviceGuard guard(device);
  machine.clusters[1] = machine.device.processors;
  for (unsigned size = 2; size <= max_cluster; ++size) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{dim3(size),
                                    dim3(instance.config.threads()),
                                    std::size_t(machine.device.shared_bytes),
                                    nullptr,
                                    &attribute,
                                    1};
    check(cudaOccupancyMaxActiveClusters(&machine.clusters.at(size),
                                         reinterpret_cast<const void*>(instance.function), &config),
          "query the cluster occupancy");
  }
  return machine;
}

KernelDescription describe_kernel(const Config& c) {
  KernelDescription description{
      .name = get_kernel_name(c),
      .family = "wgmma",
      .architecture = "sm90",
      .formats = std::format("{} x {}", c.mma, c.decodes() ? c.decoder.element : c.mma),
      .scale_blocks = "row, tensor",
      .groupings = "dense, batched, offsets, row_ids, masked",
      .tile_m = c.tokens(),
      .tile_n = c.channels(),
      .tile_k = c.tile_k,
      .max_cluster = max_cluster};
  if (c.outliers) {
    description.formats += " with 16-bit outliers";
    description.groupings = "dense";
  } else if (c.takes_fp32_block_scales()) {
    if (c.supports_all_8bit_types()) description.formats = "fp8 x fp8, i8 x i8";
    description.scale_blocks += ", 128 of K";
  } else if (c.decoder.has_integer_groups()) {
    description.scale_blocks = "groups of a power of two or a row";
  } else if (c.decodes()) {
    description.scale_blocks =
        std::format("{}{} per {}", c.decoder.is_4bit() ? "" : "row, tensor, ", c.decoder.scale,
                    c.decoder.block_k);
  } else if (is_float(c.mma)) {
    description.scale_blocks = "none";
  }
  if (c.fuses_prologue) description.groupings = "dense";
  return description;
}

/// A box for whole tiles and one for the last. With multicast, each CTA loads whole swizzle
/// patterns of 8 rows.
template <int count>
BoxHeights<count> fit_boxes(int64_t rows, int tile, int multicast_size) {
  const auto last = std::uint16_t(round_up((rows - 1) % tile + 1, multicast_size > 1 ? 16 : 1));
  if (rows <= tile || last == tile) return {{last}};
  return {{std::uint16_t(tile), last}};
}

BoxHeights<max_token_parts> fit_token_boxes(const Config& c, const Problem& problem,
                                            const LaunchConfig& launch) {
  if (problem.grouping == Grouping::none) {
    return fit_boxes<max_token_parts>(problem.m, launch.tile_tokens,
                                      launch.scheduler.schedule().cluster_n);
  }
  BoxHeights<max_token_parts> boxes{};
  for (int i = 0; i < c.token_parts(); ++i)
    boxes.rows[i] = c.tokens() / c.token_parts() * (c.token_parts() - i);
  return boxes;
}

template <int count>
void make_box_maps(CUtensorMap* maps, const BoxHeights<count>& boxes, const View& view,
                   int multicast_size, OperandLayout layout) {
  for (int i = 0; i < count && boxes.rows[i] != 0; ++i)
    maps[i] = make_tensor_map(view, boxes.rows[i] / multicast_size, layout.slab_row_bytes());
}

/// The operands that the decoding mainloop needs in another form than the caller's.
struct ConvertedOperands {
  UpconvertedActivations activations;
  View weight_scales;
  std::size_t bytes = 0;
};

struct HopperLaunchState final : LaunchState {
  PlanParams params;
  int64_t clusters;
  int shared_bytes;
  bool may_stage_residual;

  HopperLaunchState(const Config& c, const Problem& problem, const Schedule& schedule) {
    const Machine& machine = get_machine(problem.device);
    const LaunchConfig launch = make_launch_config(c, problem, schedule, machine);
    const int64_t max_clusters = schedule.launch.max_processors / launch.scheduler.cluster_size();
    clusters = schedule.launch.max_processors == 0 ? launch.clusters
                                                   : std::min(launch.clusters, max_clusters);
    shared_bytes = launch.shared_bytes;
    may_stage_residual = wgmma::may_stage_residual(problem, launch.store_path);
    params = {
        .scheduler = launch.scheduler,
        .clusters = FastDivmod(clusters),
        .channels = int(problem.n),
        .tile_tokens = launch.tile_tokens,
        .units = int(launch.scheduler.units()),
        .staging_offset = launch.staging_offset,
        .segments_offset = launch.segments_offset,
        .resident_rows_offset = launch.resident_rows_offset,
        .pacing = compute_pacing(c, problem, launch, machine),
        .store_path = launch.store_path,
        .tma_stores = launch.stages_output() && supports_tma_stores(problem),
        .early_weights = problem.preparation.settled &&
                         (problem.grouping == Grouping::none || launch.segments_offset != 0),
        .block_scales = problem.b.blocked(),
        .coarse_scales = has_coarse_scales(c, problem),
        .gated = problem.activation != Activation::none,
        .weight_boxes = fit_boxes<2>(problem.n, c.channels(), schedule.cluster_m),
        .token_boxes =
            c.fuses_prologue ? BoxHeights<max_token_parts>{} : fit_token_boxes(c, problem, launch),
        .staging = get_staging_layout(problem),
        .group_layout =
            c.decoder.has_integer_groups() ? GroupLayout(c, problem.b, problem.k) : GroupLayout(),
        .activation = GatedActivation(problem.activation),
    };
  }
};

class HopperKernel final : public Kernel {
 public:
  explicit HopperKernel(const Instance& instance)
      : Kernel(describe_kernel(instance.config)), instance_(instance), c_(instance.config) {}

  const char* check_support(const Problem& problem) const override {
    if (device_info(problem.device).capability != 90)
      return "it needs a GPU of compute capability 9.0";
    return wgmma::check_support(c_, problem);
  }

  void add_candidates(const Problem& problem, std::vector<Candidate>& list) const override {
    const Machine& machine = get_machine(problem.device);
    for (const Schedule& schedule : list_schedules(c_, problem, machine)) {
      const LaunchConfig launch = make_launch_config(c_, problem, schedule, machine);
      list.push_back(
          {name(), schedule,
           estimate_us(c_, problem, launch, machine) - (c_.fuses_prologue ? saved_launch_us : 0)});
    }
  }

  bool quantizes_input(const Problem& problem) const override {
    return c_.fuses_prologue || (c_.decodes() && upconverts_from_floats(problem));
  }

  std::size_t scratch_bytes(const Problem& problem, const Candidate& /*choice*/) const override {
    return partition_workspace(problem, nullptr).bytes;
  }

  std::unique_ptr<const LaunchState> make_launch_state(const Problem& problem,
                                                       const Candidate& choice) const override {
    enable_shared_memory(instance_, problem.device);
    return std::make_unique<HopperLaunchState>(c_, problem, choice.schedule);
  }

  void run(const KernelArguments& arguments) const override {
    const auto& state = static_cast<const HopperLaunchState&>(*arguments.launch_state);
    const Operands& op = arguments.operands;
    const Scheduler& scheduler = state.params.scheduler;
    require(state.clusters > 0, "max_processors is {}; the plan's clusters take {}",
            scheduler.schedule().launch.max_processors, scheduler.cluster_size());
    if (state.params.segments_offset == 0) arguments.list_segments(scheduler);
    Params params{state.params};
    params.early_weights &= op.groups.kind == Grouping::none || op.groups.settled;
    params.batched_weights = op.b.values.batches > 1;
    params.batched_activations = op.a.values.batches > 1;
    params.batched_output = op.d.values.batches > 1;
    params.batched_residual = op.c.batches > 1;
    params.batched_scales = op.b.scales.batches > 1;
    params.batched_zero_points = op.b.zero_points.batches > 1;
    if (state.may_stage_residual && op.c.type == op.d.values.type && is_aligned(op.c) &&
        op.beta != 0)
      params.store_path = StorePath::staged_residual;
    params.groups = GroupIndex(op);
    params.segments = arguments.table.segments;
    params.outliers = arguments.outliers;
    params.op = op;
    const View activations = c_.decodes() ? convert_operands(arguments, params) : op.a.values;
    if (c_.fuses_prologue)
      params.resident_rows = ResidentRowParams(arguments.problem, c_.mma, params.op.a);
    params.terms = EpilogueParams(params.op);

    const DeviceGuard guard(arguments.problem.device);
    make_tensor_maps(activations, params);
    launch_units(params, state, arguments.context);
  }

 private:
  void make_tensor_maps(const View& activations, Params& params) const {
    const Schedule& schedule = params.scheduler.schedule();
    const Tensor& b = params.op.b;
    make_box_maps(params.weights, params.weight_boxes, b.values, schedule.cluster_m,
                  c_.weight_layout());
    make_box_maps(params.activations, params.token_boxes, activations, schedule.cluster_n,
                  c_.activation_layout());
    if (c_.outliers) {
      make_box_maps(params.outlier_values, params.token_boxes, params.outliers.values,
                    schedule.cluster_n, c_.activation_layout());
    }
    if (c_.decoder.has_integer_groups()) {
      const Shape box{c_.channels(), params.group_layout.groups};
      params.group_maps = {
          make_column_major_tensor_map(b.scales, box),
          b.zero_points ? make_column_major_tensor_map(b.zero_points, box) : CUtensorMap{}};
    }
    if (params.tma_stores) {
      const OperandLayout box = params.staging.get_box_layout(c_);
      params.output = make_tensor_map(params.op.d.values, box.rows, box.slab_row_bytes(), 2);
      if (params.store_path == StorePath::staged_residual)
        params.residual = make_tensor_map(params.op.c, box.rows, box.slab_row_bytes(), 2);
    }
  }

  /// Under `max_processors`, a kernel that is not persistent takes several launches.
  void launch_units(Params& params, const HopperLaunchState& state, StreamContext context) const {
    const int cluster = params.scheduler.cluster_size();
    const int64_t units = params.units;
    const int64_t per_launch = params.staging_offset == 0 ? state.clusters : units;
    context.dependent_launch &= per_launch == units;
    for (int64_t first = 0; first < units; first += per_launch) {
      params.first_unit = int(first);
      params.units = int(std::min(units, first + per_launch));
      launch(instance_.function,
             {dim3(state.clusters * cluster), dim3(c_.threads()), state.shared_bytes, cluster},
             params, context);
    }
  }

  ConvertedOperands partition_workspace(const Problem& p, void* base) const {
    if (!c_.decodes()) return {};
    Arena arena(base, p.device);
    ConvertedOperands converted;
    if (upconverts_activations(c_, p))
      converted.activations = UpconvertedActivations::partition_workspace(p, c_.mma, arena);
    if (p.b.has_byte_scales() && !p.b.tiled_scales) {
      converted.weight_scales = arena.view(p.b.scale, p.weight_batches(),
                                           scale_shape(prepared_format(p.b, p.device), p.n, p.k));
    }
    converted.bytes = arena.used();
    return converted;
  }

  /// Enqueues the conversions and adjusts `params` to them. Returns the activations to multiply.
  View convert_operands(const KernelArguments& arguments, Params& params) const {
    const ConvertedOperands converted = partition_workspace(arguments.problem, arguments.scratch);
    Operands& op = params.op;
    op.alpha *= power_of_two(c_.get_headroom(c_.folds_gain(arguments.problem.preparation)));
    if (converted.weight_scales) {
      op.b.format.tiled_scales = true;
      op.b.scales = converted.weight_scales;
      op.b.scales.batches = op.b.values.batches;
      relayout(arguments.operands.b, op.b, arguments.context.stream);
      params.early_weights = false;
    }
    if (!converted.activations.values) return op.a.values;
    return converted.activations.fill(arguments, op);
  }

  Instance instance_;
  Config c_;
};

}  // namespace

const Machine& get_machine(Device device) {
  static std::vector<std::pair<std::once_flag, Machine>> machines(devices().size());
  auto& entry = machines[device.gpu];
  std::call_once(entry.first, [&] { entry.second = query_cluster_occupancy(device); });
  return entry.second;
}

Config find_config(const std::string& kernel_name) {
  for (const Instance& instance : list_instances()) {
    if (get_kernel_name(instance.config) == kernel_name) return instance.config;
  }
  fail("kernel is '{}'; no Hopper kernel has that name", kernel_name);
}

}  // namespace wgmma

void add_wgmma_kernels(KernelRegistry& registry) {
  for (const wgmma::Instance& instance : wgmma::list_instances())
    registry.push_back(std::make_unique<wgmma::HopperKernel>(instance));
}

}  // namespace quantgemm::cuda
