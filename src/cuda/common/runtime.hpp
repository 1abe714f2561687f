// Error checks and kernel launches.
#pragma once

#include <cuda_runtime.h>

#include "base/stream_context.hpp"
#include "cuda/common/limits.hpp"

struct CUctx_st;

namespace quantgemm::cuda {

void check(cudaError_t status, const char* action);

/// A function of the driver API, which is not linked so that the library loads without a driver.
void* get_driver_function(const char* name);

/// Keeps the thread's current context, such as a green context, if it is on `device`. Otherwise it
/// makes the device's primary context current until destruction. It touches no other device.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUctx_st* previous_context_ = nullptr;
  bool restores_context_ = false;
};

/// The architecture that the code for `device` was compiled for, or 0 if the build has none.
int get_compiled_capability(Device device);

struct Launch {
  dim3 grid;
  dim3 threads;
  int shared_bytes = 0;
  int cluster = 1;
  /// The preferred carveout in percent of shared memory. By default, a small grid without dynamic
  /// shared memory takes a GEMM's carveout, and any other the driver's choice.
  int carveout = cudaSharedmemCarveoutDefault;
};

/// Allows `kernel` up to `bytes` of dynamic shared memory on `device`.
void set_max_shared_bytes(const void* kernel, int bytes, Device device);

/// Launches a kernel that takes one struct. It uses PDL where the GPU has it, so the kernel must
/// call `wait_grid_dependency` before it touches global memory.
void launch(const void* kernel, const Launch& shape, const void* argument, StreamContext context);

template <class Argument>
void launch(void (*kernel)(Argument), const Launch& shape, const Argument& argument,
            StreamContext context) {
  launch(reinterpret_cast<const void*>(kernel), shape, &argument, context);
}

#ifdef __CUDACC__
__device__ __forceinline__ void launch_dependent_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_grid_dependency() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
#endif

}  // namespace quantgemm::cuda
