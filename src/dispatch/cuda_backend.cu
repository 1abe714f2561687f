#include "backend/backend.hpp"

#include "backend/simulation.hpp"
#include "cuda/common/collectives.cuh"
#include "cuda/common/elementwise_kernel.cuh"
#include "cuda/common/kernels.hpp"
#include "cuda/quantize/quantize.hpp"
#include "cuda/quantize/route.hpp"
#include "quantgemm/error.hpp"

namespace quantgemm {
namespace cuda {
namespace {

constexpr int max_cta_threads = 1024;

__global__ __launch_bounds__(max_cta_threads) void list_segments_kernel(
    const __grid_constant__ ListSegmentsOp functor) {
  launch_dependent_grids();
  wait_grid_dependency();
  functor(CtaCollective{}, 0);
}

void launch_collective(const ListSegmentsOp& functor, StreamContext context) {
  const int64_t threads =
      round_up(std::clamp<int64_t>(functor.items(), 1, max_cta_threads), warp_size);
  launch(list_segments_kernel, {dim3(1), dim3(threads)}, functor, context);
}

template <class Id>
void launch_collective(const RouteOp<Id>& functor, StreamContext context) {
  route_pairs(functor, context);
}

/// Without the guard, `cudaFree` would create a context on GPU 0 for a thread that has none.
void free_memory(void* address, Device device) noexcept {
  try {
    const DeviceGuard guard(device);
    cudaFree(address);
  } catch (const Error&) {
    // The runtime is shutting down, which frees the memory.
  }
}

class CudaBackend final : public Backend {
 public:
  std::vector<DeviceInfo> devices() const override {
    if (get_simulated_capability() != 0) return {get_simulated_gpu()};
    int count = 0;
    // Without a driver, the CPU back end is still usable.
    if (cudaGetDeviceCount(&count) != cudaSuccess) return {};
    std::vector<DeviceInfo> list;
    for (int gpu = 0; gpu < count; ++gpu) {
      cudaDeviceProp properties{};
      int memory_khz = 0;
      int clock_khz = 0;
      check(cudaDeviceGetAttribute(&clock_khz, cudaDevAttrClockRate, gpu), "describe a device");
      check(cudaGetDeviceProperties(&properties, gpu), "describe a device");
      check(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, gpu),
            "describe a device");
      constexpr double sustained_fraction = 0.913;  // 3.06 of the nominal 3.35 TB/s on an H100.
      list.push_back({.device = {gpu},
                      .name = properties.name,
                      .capability = properties.major * 10 + properties.minor,
                      .processors = properties.multiProcessorCount,
                      .shared_bytes = int(properties.sharedMemPerBlockOptin),
                      .bytes_per_second =
                          sustained_fraction * 2e3 * memory_khz * properties.memoryBusWidth / 8,
                      .clock_hertz = 1e3 * clock_khz,
                      .l2_bytes = properties.l2CacheSize});
    }
    return list;
  }

  std::shared_ptr<void> allocate(std::size_t bytes, Device device) const override {
    const DeviceGuard guard(device);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), ("allocate " + std::to_string(bytes) + " bytes").c_str());
    return {memory, [device](void* address) { free_memory(address, device); }};
  }

  void copy(void* to, const void* from, std::size_t bytes, Device device) const override {
    const DeviceGuard guard(device);
    check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copy memory");
    synchronize({device});
  }

  void synchronize(StreamContext context) const override {
    const DeviceGuard guard(context.device);
    check(cudaStreamSynchronize(context.stream), "finish the stream's work");
  }

  const KernelRegistry& kernels() const override {
    static const KernelRegistry registry = [] {
      KernelRegistry list;
#if QUANTGEMM_WITH_WGMMA
      add_wgmma_kernels(list);
#endif
      add_streaming_kernels(list);
      add_mma_kernels(list);
      add_blackwell_kernels(list);
      return list;
    }();
    return registry;
  }

  void run(const ElementwiseOp& functor, StreamContext context) const override {
    std::visit([&](const auto& functor) { launch_elementwise(functor, context); }, functor);
  }

  void run(const CollectiveOp& functor, StreamContext context) const override {
    std::visit([&](const auto& functor) { launch_collective(functor, context); }, functor);
  }

  void run(const BindGroupsOp& functor, StreamContext context) const override {
    launch_elementwise(functor, context);
  }

  void run(const PermuteColumnsOp& functor, StreamContext context) const override {
    permute_columns(functor, context);
  }

  void find_scales(const AmaxReduction& reduction, StreamContext context) const override {
    cuda::find_scales(reduction, context);
  }

  void split_outliers(const View& values, float threshold, const Tensor& out,
                      const Outliers& outliers, StreamContext context) const override {
    cuda::split_outliers(values, threshold, out, outliers, context);
  }

  void quantize(const View& values, const Tensor& out, bool given_scales, bool in_workspace,
                const GroupIndex& groups, StreamContext context) const override {
    if (!given_scales) {
      if (quantize_in_one_pass(values, out, false, in_workspace, groups, context)) return;
      find_scales({values, out, ScaleKind::block, groups}, context);
    }
    if (!quantize_in_one_pass(values, out, true, in_workspace, groups, context))
      run(EncodeOp{values, out}, context);
  }

  void quantize_and_check_nan(const View& values, const Tensor& out, const View& row_scales,
                              const GroupIndex& groups, StreamContext context) const override {
    if (!quantize_and_check_nan_in_one_pass(values, out, row_scales, groups, context))
      Backend::quantize_and_check_nan(values, out, row_scales, groups, context);
  }
};

}  // namespace
}  // namespace cuda

const Backend& get_cuda_backend() {
  static const cuda::CudaBackend backend;
  return backend;
}

}  // namespace quantgemm
