// The routines that each instruction set provides. `simd/` holds their one source.
#pragma once

#include <array>
#include <span>
#include <tuple>

#include "backend/kernel_arguments.hpp"
#include "cpu/planes.hpp"
#include "gemm/epilogue.hpp"
#include "ops/elementwise.hpp"
#include "ops/expert_ops.hpp"

namespace quantgemm::simd {

inline constexpr int tile_channels = 64;
/// The extent along K of one step of the tiled kernel.
inline constexpr int float_step_k = 128;
inline constexpr int integer_step_k = 2 * float_step_k;
inline constexpr int max_strip_tokens = 6;
inline constexpr int max_gemv_tokens = 8;
inline constexpr int cache_line_bytes = 64;
/// The prefetch distance along each row while a panel is packed.
inline constexpr int panel_prefetch_bytes = 256;

/// A submatrix of one batch.
struct Window {
  int64_t batch;
  int64_t row;
  int64_t column;
  int rows;
  int columns;

  bool operator==(const Window&) const = default;
};

/// Up to `count` rows of `window`, from its row `first`.
constexpr Window slice_rows(Window window, int first, int count) {
  window.row += first;
  window.rows = std::min(count, window.rows - first);
  return window;
}

/// A window of an operand, transposed so that a vector spans rows. A 32-bit word holds one, two or
/// four adjacent elements along K. `GemmRoutines` fixes the row count of each operand.
struct Panel {
  uint32_t* words;  ///< [words along K][rows]
  /// [blocks along K][rows]: the bits of FP32 block scales. For integers, the initial value of each
  /// token's accumulators.
  uint32_t* terms;
};

/// The words of a panel that hold `elements` of a row. Integers are packed in fours, whatever a
/// word holds.
constexpr int count_words(int elements, int elements_per_word, bool integers) {
  return ceil_div(integers ? round_up(elements, 4) : elements, elements_per_word);
}

/// A range of K over which no scale changes.
struct ScaleRange {
  int end_word;
  int a_block;
  int b_block;
};

/// The operands whose block scales multiply a partial sum before it is accumulated.
enum class Scaling : std::uint8_t { none, a, b, both };

struct MicrokernelArguments {
  Panel a;
  Panel b;
  std::span<const ScaleRange> ranges;
  Scaling scaling;
  uint32_t* accumulators;  ///< [tokens][tile_channels], of int32 or FP32 bits.
  std::uintptr_t prefetch_address;
  int64_t prefetch_stride;  ///< Added to `prefetch_address` for each word along K.
};

/// The activations of the GEMV kernel, in which a vector spans K.
struct GemvTokens {
  /// [vectors of a weight row's codes][vectors that one of those decodes to][tokens][lanes]
  uint32_t* words = nullptr;
  int count = 0;
  /// The bits of FP32 scales for the weights' blocks, or null if `words` includes the scales.
  uint32_t* scales = nullptr;
  int scale_stride = 0;  ///< From token to token. A vector of zeros follows each token's scales.
  /// The initial value of each token's accumulators.
  std::array<uint32_t, max_gemv_tokens> initial_values{};
  /// A bit for each token with a value outside the range in which the GEMV kernel is exact.
  uint32_t inexact_mask = 0;
};

/// An E2M1 value times an E4M3 scale is exact in bf16, so NVFP4 panels hold the product.
constexpr bool has_separate_scales(const Format& format) {
  return format.blocked() && !format.has_global_scale();
}

/// Panels of MX weights hold the product if all their scales lie between this and its reciprocal.
inline constexpr float min_folded_scale = 0x1p-30F;
/// The dot-product instruction for bf16 flushes subnormal numbers. From this magnitude on, an
/// activation times any weight in a panel is a multiple of the smallest normal number: 7 bits are
/// the activation's, and 16 those of E5M2.
inline constexpr float min_bf16_activation = 0x1p-126F * 0x1p7F * 0x1p16F / min_folded_scale;

/// Packing and multiplication in one kind of arithmetic.
struct GemmRoutines {
  int elements_per_word = 0;  ///< Zero if the instruction set lacks this arithmetic.
  int lanes = 0;
  int strip_tokens = 0;
  int strip_channels = 0;
  int gemv_tokens = 0;  ///< The most that `run_gemv` takes.
  /// Returns a bit for each row in which it omitted a bf16 value below `min_bf16_activation`.
  uint32_t (*pack_a)(const Tensor&, const Window&, Panel) = nullptr;
  /// Returns whether the panel's scales are still to be applied.
  bool (*pack_b)(const Tensor&, const Window&, Panel) = nullptr;
  /// Indexed by the token count minus one.
  std::array<void (*)(const MicrokernelArguments&), max_strip_tokens> run_microkernel{};
  /// Copies a panel of activations into `tokens`, from `first_token` on. Returns the panel's rows
  /// of `inexact_mask`.
  uint32_t (*pack_gemv_tokens)(const Problem&, const Window&, Panel, const GemvTokens& tokens,
                               int first_token) = nullptr;
  /// Decodes whole rows of weights in registers, and adds their dot products to `accumulators`.
  void (*run_gemv)(const GemvTokens&, const Tensor&, const Window&,
                   uint32_t* accumulators) = nullptr;
};

struct PlaneRoutines {
  int max_range_k = 0;  ///< Zero if the instruction set lacks the plane kernel.
  /// Fills the slot of one step of one token.
  void (*pack)(const Tensor& a, const Window&, const Format& weights, const PlaneTokens&) = nullptr;
  /// Adds the products of whole rows to `accumulators`.
  void (*run)(const PlaneTokens&, const Tensor& a, const Window& a_window, const Tensor& b,
              const Window& b_window, uint32_t* accumulators) = nullptr;
};

/// The `magnitude_bits` that a maximum ignores, inclusive.
struct ExcludedRange {
  uint32_t low = ~0U;
  uint32_t high = ~0U;
};

template <Type type>
using CombineToken = void (*)(const CombineOp<type>&, int64_t token);

struct Routines {
  GemmRoutines integers;
  GemmRoutines bf16;
  GemmRoutines f32;
  PlaneRoutines planes;
  /// Applies the epilogue to a tile's accumulators.
  void (*store_tile)(const KernelArguments&, const Operands&, const Window&,
                     uint32_t* accumulators);
  /// The largest `magnitude_bits` in part of a row of floats.
  uint32_t (*find_amax)(const View&, int64_t batch, int64_t row, int64_t first, int64_t count,
                        ExcludedRange);
  /// Quantizes a row into the same row of `to`. `computes_scales` needs blocks one row high, and no
  /// integer groups.
  void (*quantize)(const View&, int64_t batch, int64_t row, const Tensor& to, bool computes_scales);
  /// `FindGroupScalesOp` for all groups of a row.
  void (*find_group_scales)(const FindGroupScalesOp&, int64_t batch, int64_t row);
  /// Sets a bit for each of up to 64 columns in which a magnitude exceeds `threshold`.
  std::uint64_t (*find_outlier_columns)(const View&, const Window&, float threshold);
  std::tuple<CombineToken<Type::f32>, CombineToken<Type::f16>, CombineToken<Type::bf16>> combine;
};

struct InstructionSet {
  const char* name;
  bool is_supported;                  ///< By this processor.
  const Routines& (*get_routines)();  ///< Requires `is_supported`.
};

/// Those of this build, from the slowest to the fastest.
std::span<const InstructionSet> list_instruction_sets();
/// Those of the fastest supported instruction set.
const Routines& get_fastest_routines();

}  // namespace quantgemm::simd
