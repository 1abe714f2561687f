// The interface of the CPU and CUDA back ends. Their arguments are already validated.
#pragma once

#include <memory>
#include <vector>

#include "base/stream_context.hpp"
#include "gemm/outliers.hpp"
#include "ops/amax_reduction.hpp"
#include "ops/collectives.hpp"
#include "ops/expert_ops.hpp"
#include "ops/group_list.hpp"

namespace quantgemm {

using ElementwiseOp =
    std::variant<EncodeOp, DequantizeOp, CopyValuesOp, CopyScalesOp, SumRowsOp, CheckRangeOp,
                 FindGroupScalesOp, FindOutOfRangeOp, ClearGroupScalesOp, ScatterOp,
                 CombineOp<Type::f32>, CombineOp<Type::f16>, CombineOp<Type::bf16>>;

class Kernel;
using KernelRegistry = std::vector<std::unique_ptr<Kernel>>;

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::vector<DeviceInfo> devices() const = 0;
  virtual std::shared_ptr<void> allocate(std::size_t bytes, Device device) const = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes, Device device) const = 0;
  virtual void synchronize(StreamContext context) const = 0;

  virtual const KernelRegistry& kernels() const = 0;
  virtual void run(const ElementwiseOp& functor, StreamContext context) const = 0;
  virtual void run(const CollectiveOp& functor, StreamContext context) const = 0;
  /// It is too large for `ElementwiseOp`.
  virtual void run(const BindGroupsOp& functor, StreamContext context) const = 0;
  /// It has an entry of its own, since a GPU stages each row in shared memory.
  virtual void run(const PermuteColumnsOp& functor, StreamContext context) const = 0;
  virtual void find_scales(const AmaxReduction& search, StreamContext context) const = 0;
  /// Quantizes `values` into `out` but for the outlier columns, which go to `outliers`.
  virtual void split_outliers(const View& values, float threshold, const Tensor& out,
                              const Outliers& outliers, StreamContext context) const = 0;
  /// Writes the codes of `out`, and first its block scales unless they are given. In a workspace,
  /// it may also write the padding that ends each row on 16 bytes. Rows that `groups` does not
  /// cover must reach no scale of another row, and may be skipped.
  virtual void quantize(const View& values, const Tensor& out, bool given_scales, bool in_workspace,
                        const GroupIndex& groups, StreamContext context) const = 0;
  /// `quantize` into a workspace with given scales, and `AmaxReduction::make_nan_check`.
  virtual void quantize_and_check_nan(const View& values, const Tensor& out, const View& row_scales,
                                      const GroupIndex& groups, StreamContext context) const;
};

const Backend& get_cpu_backend();
const Backend& get_cuda_backend();
const Backend& get_backend(Device device);

/// The `Preparation` of valid weights whose scales are within every range.
Preparation get_default_preparation(const Format& format, int64_t k, Device device);

/// Quantizes a GEMM's activations into `staged`, in a workspace, and returns the GEMM's operand.
/// `row_scales` is f32 [rows,1] if `can_lose_nan(staged.format)`. Where no row computes its own
/// scale, the result takes its scales from there, so that a NaN still reaches its output row.
Tensor quantize_activations(const View& values, const Tensor& staged, bool given_scales,
                            const View& row_scales, const GroupIndex& groups,
                            StreamContext context);

/// Zeroes tiled scales that have padding, before the real ones are written.
void clear_scale_padding(const Tensor& tensor, StreamContext context);

}  // namespace quantgemm
