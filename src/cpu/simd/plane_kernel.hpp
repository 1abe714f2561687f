// The plane kernel: 4-bit weights times the byte planes of planes.hpp. A vector spans channels, so
// a group's integer sum stays in one lane. A token's order of summation depends on no other token.
#pragma once

#include "cpu/simd/microkernel.hpp"
#include "cpu/simd/plane_weights.hpp"

#if QG_LANES >= 8

namespace quantgemm::simd {
namespace {

/// A plane, and the accumulators of its token.
struct PlaneReference {
  const BytePlane* plane;
  uint32_t* accumulators;
};

/// Prefetches one row per word, which overlaps with the arithmetic better than a burst does.
template <int vectors, int count>
[[gnu::noinline]] void multiply_planes(const WeightRange& range, const PlaneReference* planes,
                                       RowPrefetch prefetch) {
  using Sums = PlaneArithmetic::Sums;
  const int index = range.index;
  Sums sums[count][vectors];
  const uint32_t* bytes[count];
  QG_UNROLLED for (int p = 0; p < count; ++p) {
    const BytePlane& plane = *planes[p].plane;
    bytes[p] = plane.words.data();
    QG_UNROLLED for (Sums& sum : sums[p]) sum = Sums(broadcast(plane.initial_sums[index]));
  }
  if (range.offsets != nullptr) {
    QG_UNROLLED for (int p = 0; p < count; ++p) {
      QG_UNROLLED for (int v = 0; v < vectors; ++v) sums[p][v] *= Sums(range.offsets[v]);
    }
  }
  const Words* weights = range.words;
  int64_t word = int64_t{index} * range.word_count;
  const int64_t end = word + range.word_count;
  QG_NOT_UNROLLED do {
    QG_UNROLLED for (int p = 0; p < count; ++p) {
      const Words token = broadcast(bytes[p][word]);
      QG_UNROLLED for (int v = 0; v < vectors; ++v) {
        sums[p][v] = PlaneArithmetic::add_dot_product(weights[v], token, sums[p][v]);
      }
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the weights.
    __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address), 0, 2);
    prefetch.address += prefetch.stride;
    weights += vectors;
  }
  while (++word != end);
  const Floats* weight_scales = range.scales;
  QG_UNROLLED for (int p = 0; p < count; ++p) {
    const Floats scale = broadcast(planes[p].plane->scales[index]);
    uint32_t* accumulators = planes[p].accumulators;
    QG_UNROLLED for (int v = 0; v < vectors; ++v, accumulators += lanes) {
      store(accumulators, multiply_add(PlaneArithmetic::convert_sums(sums[p][v]) * scale,
                                       weight_scales[v], load<Floats>(accumulators)));
    }
  }
}

/// The planes and listed elements of one step of up to `capacity` tokens.
template <int capacity>
struct TokenBatch {
  /// It has no branches, since the lengths of a slot's lists are not predictable.
  QG_INLINE void append(const PlaneSlot& slot, int token, uint32_t* accumulators) {
    for (int i = 0; i < max_planes; ++i)
      planes[plane_count + i] = {slot.get_planes() + i, accumulators};
    plane_count += slot.plane_count;
    std::memcpy(values + element_count, &slot.listed_values, sizeof slot.listed_values);
    std::memcpy(indices + element_count, &slot.listed_indices, sizeof slot.listed_indices);
    std::memset(tokens + element_count, token, max_listed_elements);
    element_count += slot.listed_count;
    unlisted_union |= slot.unlisted_mask[0] | slot.unlisted_mask[1];
  }

  int plane_count = 0;
  int element_count = 0;
  std::uint64_t unlisted_union = 0;
  PlaneReference planes[capacity * max_planes];
  float values[capacity * max_listed_elements];
  std::uint8_t indices[capacity * max_listed_elements];
  std::uint8_t tokens[capacity * max_listed_elements];
};

/// Multiplies a strip of weights by up to `strip_planes` planes at a time.
template <int vectors, int strip_planes>
class PlaneMultiplier {
 public:
  [[gnu::noinline]] static void multiply_tile(const PlaneTokens& tokens, const Tensor& a,
                                              const Window& a_window, const Tensor& b,
                                              const Window& b_window, uint32_t* accumulators) {
    PlaneMultiplier multiplier(tokens, a, b.format);
    const int64_t batch = a.values.batches > 1 ? a_window.batch : 0;
    for (int n = 0; n < b_window.rows; n += channels) {
      WeightStrip<vectors> weights(b, slice_rows(b_window, n, channels), tokens.range_shift);
      for (int64_t column = 0; column < a_window.columns; column += plane_step_k) {
        const int columns = int(std::min<int64_t>(plane_step_k, a_window.columns - column));
        multiplier.multiply_step(weights, {batch, a_window.row, column, a_window.rows, columns},
                                 accumulators + n);
      }
    }
  }

 private:
  static constexpr int channels = vectors * lanes;
  /// The accumulators and planes of this many tokens stay in the L1 cache from range to range.
  static constexpr int batch_tokens = 2 * strip_planes;

  QG_INLINE PlaneMultiplier(const PlaneTokens& tokens, const Tensor& a, const Format& weights)
      : tokens_(tokens),
        a_(a),
        has_token_scales_(a.format.blocked()),
        encoding_(get_weight_encoding(weights.element)) {}

  QG_INLINE void multiply_step(WeightStrip<vectors>& weights, const Window& step,
                               uint32_t* accumulators) {
    ranges_ = weights.decode_step(int(step.column), step.columns);
    prefetch_ = weights.get_prefetch(int(step.column));
    prefetch_rows_ = channels;
    for (int m = 0; m < step.rows; m += batch_tokens) {
      const Window rows = slice_rows(step, m, batch_tokens);
      const bool is_last = m + batch_tokens >= step.rows;
      // The next batch of this step, or the first batch of the next step.
      const int64_t next_offset =
          is_last ? tokens_.get_slot_offset(0, 1, -m) : tokens_.get_slot_offset(0, 0, batch_tokens);
      multiply_batch(rows, next_offset, accumulators + m * tile_channels);
    }
  }

  template <int... i>
  static constexpr auto list_microkernels(std::integer_sequence<int, i...> /*counts*/) {
    return std::array{multiply_planes<vectors, i + 1>...};
  }

  QG_INLINE const PlaneSlot& get_slot(const Window& step, int m) const {
    return tokens_.get_slot(step.batch, step.column / plane_step_k, step.row + m);
  }

  /// Other threads wrote the slots. Most have at most two planes.
  QG_INLINE void prefetch_slot(const char* slot) const {
    constexpr int plane_lines = sizeof(BytePlane) / cache_line_bytes;
    QG_UNROLLED for (int line = 0; line <= 2 * plane_lines; ++line) {
      if (line <= plane_lines || tokens_.plane_capacity > 1)
        __builtin_prefetch(slot + line * cache_line_bytes);
    }
  }

  QG_INLINE void multiply_batch(const Window& step, int64_t next_offset, uint32_t* accumulators) {
    static constexpr auto microkernels =
        list_microkernels(std::make_integer_sequence<int, strip_planes>());
    TokenBatch<batch_tokens> batch;
    const auto* slot = reinterpret_cast<const char*>(&get_slot(step, 0));
    const int64_t slot_bytes = tokens_.get_slot_bytes();
    for (int m = 0; m < step.rows; ++m, slot += slot_bytes) {
      batch.append(*reinterpret_cast<const PlaneSlot*>(slot), m, accumulators + m * tile_channels);
      prefetch_slot(slot + next_offset);
    }
    for (const WeightRange& range : ranges_) {
      for (int first = 0; first < batch.plane_count; first += strip_planes) {
        const int count = std::min(strip_planes, batch.plane_count - first);
        microkernels[count - 1](range, batch.planes + first, prefetch_);
        prefetch_rows_ -= range.word_count;
        if (prefetch_rows_ <= 0) prefetch_.stride = 0;
        prefetch_.address += prefetch_.stride * range.word_count;
      }
    }
    for (int i = 0; i < batch.element_count; ++i)
      add_omitted_element(step, batch.tokens[i], batch.indices[i], batch.values[i], accumulators);
    for (int m = 0; batch.unlisted_union != 0 && m < step.rows; ++m) {
      for (auto mask = get_slot(step, m).unlisted_mask; (mask[0] | mask[1]) != 0;) {
        const int index = pop_lowest_bit(mask);
        const float value =
            load_element(a_, step.batch, step.row + m, step.column + get_plane_column(index));
        add_omitted_element(step, m, index, value, accumulators);
      }
    }
  }

  /// Adds the products of byte `index` of token `m`, whose element is `value`.
  QG_INLINE void add_omitted_element(const Window& step, int m, unsigned index, float value,
                                     uint32_t* accumulators) const {
    const WeightRange& range = ranges_[index >> tokens_.range_shift];
    const Words* words = ranges_[0].words + index / 4 * vectors;
    // The last bit of this float has the value of the weights' unit.
    const auto bias = Words(broadcast(0x1p23F * encoding_.unit));
    Floats products[vectors];
    QG_UNROLLED for (int v = 0; v < vectors; ++v) {
      const Words offsets = range.offsets == nullptr ? broadcast(uint32_t(encoding_.offset))
                                                     : range.offsets[v] & 0xFF;
      const Words bytes = words[v] >> broadcast(index % 4 * 8) & 0xFF;
      products[v] = (Floats(bytes | bias) - Floats(offsets | bias)) * value;
    }
    uint32_t* sums = accumulators + m * tile_channels;
    if (!has_token_scales_) {
      QG_UNROLLED for (int v = 0; v < vectors; ++v, sums += lanes) {
        store(sums, multiply_add(products[v], range.scales[v], load<Floats>(sums)));
      }
      return;
    }
    const Floats scale = broadcast(
        load_scale(a_, step.batch, step.row + m, step.column + get_plane_column(int(index))));
    QG_UNROLLED for (int v = 0; v < vectors; ++v, sums += lanes) {
      store(sums,
            add_scaled<Scaling::both>(load<Floats>(sums), products[v], scale, range.scales[v]));
    }
  }

  const PlaneTokens tokens_;
  const Tensor& a_;
  bool has_token_scales_;
  WeightEncoding encoding_;
  std::span<const WeightRange> ranges_;
  RowPrefetch prefetch_{};
  int prefetch_rows_ = 0;  ///< Those of this step that are still to be prefetched.
};

inline void run_plane_kernel(const PlaneTokens& tokens, const Tensor& a, const Window& a_window,
                             const Tensor& b, const Window& b_window, uint32_t* accumulators) {
#if QG_LANES == 16
  // Memory bounds few planes, and its bandwidth is higher for fewer rows at a time.
  constexpr int few_planes = 8;
  const auto multiply_tile = a_window.rows * std::min(2, tokens.plane_capacity) <= few_planes
                                 ? PlaneMultiplier<2, few_planes>::multiply_tile
                                 : PlaneMultiplier<4, 6>::multiply_tile;
#else
  const auto multiply_tile = PlaneMultiplier<2, 4>::multiply_tile;
#endif
  multiply_tile(tokens, a, a_window, b, b_window, accumulators);
}

}  // namespace
}  // namespace quantgemm::simd

#endif
