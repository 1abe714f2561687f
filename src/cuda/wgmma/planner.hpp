// Which problems a Hopper kernel supports, and how it is launched.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "cuda/common/target.hpp"
#include "cuda/wgmma/config.hpp"

namespace quantgemm::cuda::wgmma {

inline constexpr int max_cluster = 8;

/// The GPU to which the cost models are fitted: an H100 SXM.
inline constexpr double reference_bytes_per_second = 3.06e12;
inline constexpr double reference_clock_hertz = 1.98e9;
inline constexpr double reference_sm_count = 132;

struct Machine {
  DeviceInfo device;
  /// How many clusters of each size are resident at once, with one CTA on each SM.
  std::array<int, max_cluster + 1> clusters{};

  double relative_clock() const { return device.clock_hertz / reference_clock_hertz; }
  double relative_bandwidth() const { return device.bytes_per_second / reference_bytes_per_second; }
  double relative_sm_count() const { return device.processors / reference_sm_count; }
  double cycles_per_us() const { return get_cycles_per_us(device); }
};

struct LaunchConfig {
  Scheduler scheduler;
  int tile_tokens = 0;
  StorePath store_path = StorePath::buffered;
  int staging_offset = 0;  ///< Nonzero for a persistent kernel.
  int segments_offset = 0;
  int resident_rows_offset = 0;
  int shared_bytes = 0;
  int ctas_per_sm = 0;
  int64_t clusters = 0;

  bool stages_output() const { return store_path != StorePath::buffered; }
};

const Machine& get_machine(Device device);
Config find_config(const std::string& kernel_name);

/// Tuning tables store these names, so they never change.
std::string get_kernel_name(const Config& config);
/// Why `config` cannot run `problem`, or null.
const char* check_support(const Config& config, const Problem& problem);
bool supports_tma_stores(const Problem& problem);
/// Whether scales, a bias, `c` and a sigmoid gate into 16 bits are the epilogue's only arithmetic.
bool has_plain_arithmetic(const Problem& problem);
/// Whether a call can take `StorePath::staged_residual`, given a suitable `c`.
bool may_stage_residual(const Problem& problem, StorePath path);
StagingLayout get_staging_layout(const Problem& problem);
/// Whether the decoding mainloop needs the activations rewritten, in 16 bits or in its order.
bool upconverts_activations(const Config& config, const Problem& problem);
bool has_coarse_scales(const Config& config, const Problem& problem);
/// Whether a kernel over the activations precedes the GEMM.
bool has_prologue(const Config& config, const Problem& problem);
LaunchConfig make_launch_config(const Config& config, const Problem& problem,
                                const Schedule& schedule, const Machine& machine);
std::vector<Schedule> list_schedules(const Config& config, const Problem& problem,
                                     const Machine& machine);
Pacing compute_pacing(const Config& config, const Problem& problem, const LaunchConfig& launch,
                      const Machine& machine);

}  // namespace quantgemm::cuda::wgmma
