// The C interface that bench/dense.py loads from each CUTLASS peer.
#pragma once

#include <cuda_runtime.h>
#include <cutlass/bfloat16.h>

#include <cstdint>

namespace peer {

/// Contiguous a [m,k], b [n,k] and d [m,n].
struct Operands {
  const std::int8_t* a;
  const std::int8_t* b;
  const float* token_scales;
  const float* channel_scales;
  cutlass::bfloat16_t* d;
  int m, n, k;
};

}  // namespace peer

extern "C" int cutlass_int8_kernels();

/// Returns null, or the reason for a failure.
extern "C" const char* cutlass_int8_gemm(int kernel, const peer::Operands* operands, int processors,
                                         cudaStream_t stream);
