// Which problems a small-M kernel supports, and how it is launched.
#pragma once

#include <vector>

#include "cuda/common/target.hpp"
#include "cuda/streaming/params.hpp"

namespace quantgemm::cuda::streaming {

/// An instance at one of its two tile widths.
struct Variant {
  Config config;
  int tile_channels;
};

constexpr bool upconverts_activations(const Config& c, const Problem& p) {
  return is_quantized(p.a.element) && !c.multiplies_bytes() && !c.fuses_prologue;
}

Variant find_variant(const std::string& kernel_name);

const char* check_support(const Variant& variant, const Problem& problem, const Target& target);

/// A schedule's `split_k` counts the warps of a CTA.
std::vector<Schedule> list_schedules(const Variant& variant, const Problem& problem,
                                     const Target& target);
LaunchConfig make_launch_config(const Variant& variant, const Problem& problem,
                                const Schedule& schedule, const Target& target);
/// The CTAs that fit on one SM together. 0 if none does.
int count_resident_ctas(const Config& config, const LaunchConfig& launch, const Target& target);

}  // namespace quantgemm::cuda::streaming
