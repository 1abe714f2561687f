// Decides whether the GEMV kernel can run, and packs its activations.
#pragma once

#include "cpu/blocking.hpp"

namespace quantgemm::simd {

/// Whether the GEMV kernel takes `token_count` tokens in the problem's formats.
bool supports_gemv(const Blocking& blocking, int64_t token_count);
/// Whether it, and the plane kernel, can read these weights in place.
bool supports_gemv(const Tensor& weights);

/// Fills `GemvTokens` in a buffer of the caller's.
class GemvPacker {
 public:
  /// `window` has the tokens, over all of K. It must meet `supports_gemv`.
  GemvPacker(const Blocking& blocking, const Window& window);

  int64_t get_word_count() const { return value_words_ + int64_t{scale_stride_} * window_.rows; }
  /// `buffer` must hold `get_word_count()` words.
  GemvTokens make_tokens(uint32_t* buffer) const;

  void pack(const Tensor& a, GemvTokens& tokens) const;
  /// In FP32 arithmetic, `pack` is this for every step, and steps may run in parallel.
  void pack_step(const Tensor& a, int64_t step, GemvTokens& tokens) const;

 private:
  void pack_scales(const Tensor& a, GemvTokens& tokens) const;

  const Blocking& blocking_;
  Window window_;
  int64_t value_words_;
  int scale_stride_ = 0;
};

}  // namespace quantgemm::simd
