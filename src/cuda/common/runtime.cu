#include "cuda/common/runtime.hpp"

#include <cuda.h>

#include <array>
#include <atomic>

#include "backend/simulation.hpp"
#include "cuda/common/target.hpp"
#include "quantgemm/error.hpp"

namespace quantgemm::cuda {
namespace {

__global__ void probe_kernel() {}

struct ContextFunctions {
  CUresult (*get_current)(CUcontext*);
  CUresult (*set_current)(CUcontext);
  CUresult (*get_device)(CUdevice*);
};

const ContextFunctions& get_context_functions() {
  static const ContextFunctions functions{
      reinterpret_cast<CUresult (*)(CUcontext*)>(get_driver_function("cuCtxGetCurrent")),
      reinterpret_cast<CUresult (*)(CUcontext)>(get_driver_function("cuCtxSetCurrent")),
      reinterpret_cast<CUresult (*)(CUdevice*)>(get_driver_function("cuCtxGetDevice"))};
  return functions;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Lets the caller continue after an error that is not sticky.
  throw Error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

void* get_driver_function(const char* name) {
  constexpr unsigned abi_version = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, abi_version, cudaEnableDefault),
        "query the driver");
  if (function == nullptr) throw Error(std::string("the CUDA driver has no ") + name);
  return function;
}

DeviceGuard::DeviceGuard(Device device) {
  const ContextFunctions& driver = get_context_functions();
  CUdevice current_device = -1;
  driver.get_current(&previous_context_);
  // Without a context this query fails, which compute-sanitizer would report.
  if (previous_context_ != nullptr) driver.get_device(&current_device);
  if (current_device == device.gpu) return;
  check(cudaSetDevice(device.gpu), "select the device");
  // A thread without a context is on GPU 0 for every CUDA runtime, so that context may stay.
  restores_context_ = previous_context_ != nullptr || device.gpu != 0;
}

DeviceGuard::~DeviceGuard() {
  if (restores_context_) get_context_functions().set_current(previous_context_);
}

int get_compiled_capability(Device device) {
  if (get_simulated_capability() != 0) return get_simulated_capability();
  static std::vector<std::atomic<int>> capabilities(devices().size());
  if (capabilities[device.gpu] == 0) {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes{};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
      cudaGetLastError();
      return 0;
    }
    check(status, "load its kernels");
    capabilities[device.gpu] = attributes.ptxVersion;
  }
  return capabilities[device.gpu];
}

void set_max_shared_bytes(const void* kernel, int bytes, Device device) {
  const DeviceGuard guard(device);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "load a kernel");
}

Target get_target(Device device) { return {device_info(device), get_compiled_capability(device)}; }

void launch(const void* kernel, const Launch& shape, const void* argument, StreamContext context) {
  if (shape.grid.x == 0 || shape.grid.y == 0) return;
  const DeviceGuard guard(context.device);
  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  // Code compiled for an older GPU lacks the wait, even where the driver runs it on a newer one.
  if (context.dependent_launch && get_compiled_capability(context.device) >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  // An SM has one carveout at a time. With a GEMM's, a small pass can be resident together with the
  // previous GEMM and with the next.
  const int64_t threads =
      int64_t{shape.grid.x} * shape.grid.y * shape.grid.z * shape.threads.x * shape.threads.y;
  int carveout = shape.carveout;
  if (carveout == cudaSharedmemCarveoutDefault && shape.shared_bytes == 0 &&
      threads <= 512 * device_info(context.device).processors)
    carveout = cudaSharedmemCarveoutMaxShared;
  if (carveout != cudaSharedmemCarveoutDefault) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = carveout;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{
      shape.grid,     shape.threads,     std::size_t(shape.shared_bytes),
      context.stream, attributes.data(), count};
  void* arguments[] = {const_cast<void*>(argument)};
  cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  if (status == cudaErrorInvalidValue && shape.shared_bytes > 0) {
    // The limit belongs to a context, and the plan may have been made in another one.
    cudaGetLastError();
    set_max_shared_bytes(kernel, shape.shared_bytes, context.device);
    status = cudaLaunchKernelExC(&config, kernel, arguments);
  }
  check(status, "launch a kernel");
}

}  // namespace quantgemm::cuda
