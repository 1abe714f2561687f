#pragma once

#include <optional>

#include "cpu/blocking.hpp"

namespace quantgemm::simd {

/// The activations that all threads packed together, if not as panels. At most one is set, and
/// every tile then runs its kernel.
struct SharedTokens {
  std::optional<GemvTokens> gemv;
  std::optional<PlaneTokens> planes;
};

/// Computes tiles with one thread's buffers, which are on that thread's stack.
class Worker {
 public:
  Worker(const KernelArguments& arguments, const Blocking& blocking,
         const SharedTokens& shared_tokens)
      : arguments_(arguments), blocking_(blocking), shared_tokens_(shared_tokens) {}

  /// Only a tile that begins its group may use the GEMV kernel. The token count of a group's last
  /// tile depends on the tile height, and so on the thread count.
  void compute_tile(const Operands& op, const Window& tile, bool begins_group);

 private:
  /// Rows of one operand, over all of K.
  struct OperandRows {
    const Tensor& tensor;
    Window window;
  };

  void run_gemv(const GemvTokens& tokens, const OperandRows& a, const OperandRows& b);
  /// Packs the activations into `slots`. If that is null, it reads the shared panels.
  void run_tiled(const OperandRows& a, const OperandRows& b, uint32_t* slots,
                 uint32_t* accumulators);
  uint32_t* get_slots(const OperandRows& a, int64_t step, uint32_t* slots) const;
  std::span<const ScaleRange> list_scale_ranges(const Window& step, bool b_scaled);

  /// Returns null if the GEMV kernel does not support the operands.
  const GemvTokens* get_gemv_tokens(const OperandRows& a, const Tensor& weights);

  const KernelArguments& arguments_;
  const Blocking& blocking_;
  const SharedTokens& shared_tokens_;
  /// The activations that were last packed for the GEMV kernel, which adjacent tiles share.
  Window gemv_window_{};
  GemvTokens gemv_tokens_;  ///< In `local_`.
  std::array<ScaleRange, float_step_k> ranges_;
  alignas(64) std::array<uint32_t, std::size_t{max_tile_tokens} * tile_channels> accumulators_;
  alignas(64) std::array<uint32_t, std::size_t{float_step_k} * tile_channels> weights_;
  alignas(64) std::array<uint32_t, std::size_t{float_step_k} * tile_channels> scales_;
  alignas(64) std::array<uint32_t, local_words> local_;
};

}  // namespace quantgemm::simd
