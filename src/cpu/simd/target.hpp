// Enables the instruction set until QG_END_TARGET. Shared headers come first: under a compiler flag
// their inline functions would use it too, and the linker might select those copies on a processor
// that lacks it. For the same reason, everything else in this directory has internal linkage.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <utility>

#include "cpu/routines.hpp"

#if defined(__x86_64__)
// GCC 12 warns of the operands that these intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define QG_AVX512_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#if defined(QG_AVX512_BF16)
#define QG_FEATURES QG_AVX512_FEATURES ",avx512bf16,avx512vbmi"
#define QG_LANES 16
#elif defined(QG_AVX512_VNNI)
#define QG_FEATURES QG_AVX512_FEATURES
#define QG_LANES 16
#elif defined(QG_AVX2)
#define QG_FEATURES "avx2,fma,f16c"
#define QG_LANES 8
#elif defined(QG_NEON_DOT)
#define QG_FEATURES "arch=armv8.2-a+dotprod"
#define QG_LANES 4
#else
#define QG_LANES 4
#endif

#define QG_DIRECTIVE_TEXT(text) _Pragma(#text)
#define QG_DIRECTIVE(text) QG_DIRECTIVE_TEXT(text)
#if !defined(QG_FEATURES)
#define QG_END_TARGET
#elif defined(__clang__)
QG_DIRECTIVE(clang attribute push(__attribute__((target(QG_FEATURES))), apply_to = function))
#define QG_END_TARGET QG_DIRECTIVE(clang attribute pop)
#else
QG_DIRECTIVE(GCC push_options)
QG_DIRECTIVE(GCC target(QG_FEATURES))
#define QG_END_TARGET QG_DIRECTIVE(GCC pop_options)
#endif

#define QG_INLINE [[gnu::always_inline]] inline
/// Unrolled loops keep arrays of vectors in registers.
#define QG_UNROLLED QG_DIRECTIVE(GCC unroll 16)
#define QG_NOT_UNROLLED QG_DIRECTIVE(GCC unroll 1)
