// The passes that turn a call's activations into its kernel's input.
#pragma once

#include "backend/kernel.hpp"

namespace quantgemm {

/// In order: the activation-order gather, then one of the outlier split, the quantizer and the
/// copy to aligned rows.
class Prologue {
 public:
  /// Takes its buffers from `arena`.
  Prologue(const Problem& problem, const Kernel& kernel, Arena& arena);

  /// Enqueues the passes, and returns the activations for the kernel.
  Tensor run(const Operands& operands, StreamContext context) const;

  const Outliers& get_outliers() const { return outliers_; }
  /// Whether the kernel's own quantizer must compute the global scale of `a`.
  bool defers_global_scale(const Tensor& a) const {
    return staged_.global_scale && !staged_.values && !a.global_scale;
  }

 private:
  Tensor quantize_input(const Tensor& a, const GroupIndex& groups, StreamContext context) const;
  Tensor realign_activations(const Tensor& a, StreamContext context) const;

  const Problem& problem_;
  View permuted_;
  View row_scales_;
  Tensor staged_;  ///< Without values if the kernel quantizes.
  Outliers outliers_;
};

}  // namespace quantgemm
