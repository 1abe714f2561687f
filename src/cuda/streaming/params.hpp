// The kernel's parameters, and its compiled instances.
#pragma once

#include <vector>

#include "cuda/quantize/resident_rows.hpp"
#include "cuda/streaming/config.hpp"
#include "gemm/epilogue.hpp"
#include "gemm/scheduler.hpp"

namespace quantgemm::cuda::streaming {

/// A view's address and strides in bytes. An extent of one has a stride of zero.
struct ByteView {
  char* data = nullptr;
  int64_t batch_bytes = 0;
  int64_t row_bytes = 0;
  int64_t column_bytes = 0;

  ByteView() = default;
  explicit ByteView(const View& view)
      : data(static_cast<char*>(view ? view.data : nullptr)),
        batch_bytes(get_offset(view, 1, 0, 0) * info(view.type).bits / 8),
        row_bytes(get_offset(view, 0, 1, 0) * info(view.type).bits / 8),
        column_bytes(get_offset(view, 0, 0, 1) * info(view.type).bits / 8) {}
};

/// What a plan fixes: everything but addresses.
struct LaunchConfig {
  SharedLayout layout;
  FastDivmod group_size;  ///< Of integer groups.
  int m = 0;
  int n = 0;
  int k = 0;
  int tile_channels = 0;
  int k_stride = 0;          ///< From a warp's k-step to its next.
  int scale_tile_count = 0;  ///< Of 128x4 tiles along K.
  int warps = 0;
  int cta_count = 0;
  int shared_bytes = 0;
  bool has_direct_tiles = false;  ///< CTA i takes channel tile i, without the scheduler.
  bool lists_segments = false;    ///< Each CTA lists the segments of the groups itself.
  Scheduler scheduler;
};

/// What a dense launch reads comes first, since each 64 bytes cost a constant cache miss.
struct Params {
  bool early_weights;  ///< The first weights may load before the PDL wait.
  bool early_terms;    ///< So may the epilogue's terms, which all belong to the weights.
  bool has_f16_scales;
  bool global_divides;
  Type output_type;
  int scale_bytes;
  float alpha;
  int global_scale_stride;
  /// With `scaled_output`, one for each batch of the weights, or null.
  const float* global_scale;
  /// Set if the epilogue is one factor, the token scales and aligned vector stores. A kernel
  /// without the code for `TileTerms` then runs, which saves half a microsecond.
  ByteView scaled_output;
  BroadcastVector token_scales;  ///< With `scaled_output`.
  ByteView weights;
  ByteView scales;
  ByteView zero_points;
  ByteView activations;
  LaunchConfig launch;
  ResidentRowParams resident_rows;
  GroupIndex groups;
  Segment* segments;
  EpilogueParams epilogue;
  Operands op;
};

/// `activations` have the math type, in aligned rows. `segments` is the table in the workspace, if
/// any.
inline Params make_params(const Config& c, const LaunchConfig& launch, const Problem& problem,
                          Operands op, const View& activations, Segment* segments) {
  const ResidentRowParams resident_rows =
      c.fuses_prologue ? ResidentRowParams(problem, c.math, op.a) : ResidentRowParams();
  op.alpha *= power_of_two(c.headroom());
  const RowScale token_scale(op.a);
  const View& d = op.d.values;
  const View& global_scale = op.b.global_scale;
  const bool has_further_terms = op.bias || op.device_alpha || token_scale.global;
  const bool only_scales =
      !has_further_terms && token_scale.block_rows <= 1 && !op.c &&
      op.activation == Activation::none && is_float(d.type) && is_aligned(d) &&
      d.columns % 4 == 0 &&
      (!global_scale || (c.decoder == Decoder::nvfp4 && global_scale.rows <= 1));
  return {.early_weights =
              op.groups.kind == Grouping::none || (op.groups.settled && launch.lists_segments),
          .early_terms = !has_further_terms && !token_scale.scale,
          .has_f16_scales = op.b.format.scale == Type::f16,
          .global_divides = op.b.format.global_divides,
          .output_type = d.type,
          .scale_bytes = info(op.b.format.scale).bits / 8,
          .alpha = op.alpha,
          .global_scale_stride = int(get_offset(global_scale, 1, 0, 0)),
          .global_scale =
              only_scales && global_scale ? static_cast<const float*>(global_scale.data) : nullptr,
          .scaled_output = ByteView(only_scales ? d : View{}),
          .token_scales = token_scale.scale,
          .weights = ByteView(op.b.values),
          .scales = ByteView(op.b.scales),
          .zero_points = ByteView(op.b.zero_points),
          .activations = ByteView(activations),
          .launch = launch,
          .resident_rows = resident_rows,
          .groups = GroupIndex(op),
          .segments = segments,
          .epilogue = EpilogueParams(op),
          .op = op};
}

struct Instance {
  Config config;
  void (*scaling_function)(Params);  ///< For a `scaled_output`.
  void (*general_function)(Params);
};

void add_int4_instances(std::vector<Instance>& instances);
void add_fp4_instances(std::vector<Instance>& instances);
void add_w4a8_instances(std::vector<Instance>& instances);

}  // namespace quantgemm::cuda::streaming
