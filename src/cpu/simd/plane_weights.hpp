// Decodes 4-bit weights for the plane kernel: transposed, so that a vector spans channels.
#pragma once

#include "cpu/simd/gemv_scales.hpp"
#include "cpu/simd/plane_arithmetic.hpp"

#if QG_LANES >= 8

namespace quantgemm::simd {
namespace {

/// The addresses of the next cache line of each weight row. They may lie outside the weights.
struct RowPrefetch {
  std::uintptr_t address;
  int64_t stride;
};

/// The weights of one range of a step.
struct WeightRange {
  const Words* words;    ///< [words along K][vectors] of unsigned bytes.
  const Floats* scales;  ///< [vectors]
  /// [vectors] of the bytes' offsets, from `make_factors`. Null without zero points.
  const Words* offsets;
  int index;
  int word_count;
};

/// Up to `vectors` * `lanes` rows of weights. Rows past the window repeat the last one.
template <int vectors>
class WeightStrip {
 public:
  static constexpr int channels = vectors * lanes;

  QG_INLINE WeightStrip(const Tensor& b, const Window& window, int range_shift)
      : b_(b),
        window_(window),
        range_shift_(range_shift),
        stride_(get_offset(b.values, 0, 1, 0) / 2),
        codes_(static_cast<const std::uint8_t*>(b.values.data) +
               get_offset(b.values, window.batch, window.row, 0) / 2),
        block_count_(int(get_block_index(window.columns - 1, b.format.block_k)) + 1),
        block_end_(get_block_end(b.format, 0)) {
    for (int row = 0; row < window.rows; ++row) {
      if (!b.format.tiled_scales) prefetch_row(b.scales, row);
      if (b.format.has_zero_points()) prefetch_row(b.zero_points, row);
      for (int i = 0; i < panel_prefetch_bytes; i += cache_line_bytes)
        __builtin_prefetch(codes_ + row * stride_ + i, 0, 2);
    }
  }

  /// Decodes `columns` columns from `column` on. The steps must be decoded in order.
  QG_INLINE std::span<const WeightRange> decode_step(int column, int columns) {
    const bool is_partial = columns < plane_step_k || window_.rows < channels;
    alignas(64) std::uint8_t staged[channels][plane_step_k / 2];
    for (int row = 0; is_partial && row < channels; ++row) {
      std::memset(staged[row], 0, sizeof staged[row]);
      std::memcpy(staged[row], codes_ + clamp_row(row) * stride_ + column / 2, columns / 2);
    }
    const std::uint8_t* codes = is_partial ? staged[0] : codes_ + column / 2;
    const int64_t stride = is_partial ? int64_t{sizeof staged[0]} : stride_;
    if (b_.format.element == Type::i4) {
      decode_codes<Type::i4>(codes, stride);
    } else {
      decode_codes<Type::e2m1>(codes, stride);
    }
    return list_ranges(column, columns);
  }

  /// At the end of the rows, this continues with the next strip.
  QG_INLINE RowPrefetch get_prefetch(int column) const {
    const int64_t byte = column / 2 + panel_prefetch_bytes;
    const int64_t row_bytes = window_.columns / 2;
    return {reinterpret_cast<std::uintptr_t>(codes_) + byte +
                (byte < row_bytes ? 0 : channels * stride_ - row_bytes),
            stride_};
  }

  QG_INLINE static Words encode_zero_points(Ints zero_points) {
    return PlaneArithmetic::make_factors(Words(zero_points + int4_offset));
  }

 private:
  /// The scales of a row that are decoded at a time.
  static constexpr int buffered_blocks = 64;

  QG_INLINE int clamp_row(int row) const { return std::min(row, window_.rows - 1); }

  QG_INLINE void prefetch_row(const View& view, int row) const {
    if (view.column_stride != 1) return;
    const int size = info(view.type).bits / 8;
    const auto* data = static_cast<const std::uint8_t*>(view.data) +
                       get_offset(view, window_.batch, window_.row + row, 0) * size;
    for (int i = 0; i < block_count_ * size; i += cache_line_bytes)
      __builtin_prefetch(data + i, 0, 2);
  }

  template <Type type>
  [[gnu::noinline]] void decode_codes(const std::uint8_t* codes, int64_t stride) {
    // For each E2M1 code, twice its value plus 12.
    constexpr std::array<uint32_t, 4> e2m1_bytes{0x0F0E0D0C, 0x18141210, 0x090A0B0C, 0x00040608};
    Words table;
    QG_UNROLLED for (int i = 0; i < lanes; ++i) table[i] = e2m1_bytes[i % 4];
    QG_NOT_UNROLLED for (int v = 0; v < vectors; ++v, codes += lanes * stride) {
      QG_UNROLLED for (int byte = 0; byte < plane_step_k / 2; byte += vector_bytes) {
        Words rows[lanes];
        const std::uint8_t* from = codes + byte;
        QG_UNROLLED for (int r = 0; r < lanes; ++r, from = hide_provenance(from + stride)) {
          rows[r] = keep_in_register(load(from));
        }
        transpose(rows);
        QG_UNROLLED for (int i = 0; i < 2 * lanes; ++i) {
          const Words nibbles = rows[i / 2] >> i % 2 * 4 & 0x0F0F0F0F;
          words_[byte / 2 + i][v] =
              type == Type::i4 ? nibbles : PlaneArithmetic::look_up_bytes(table, nibbles);
        }
      }
    }
  }

  QG_INLINE std::span<const WeightRange> list_ranges(int column, int columns) {
    const int range_count = ((columns - 1) >> range_shift_) + 1;
    const int word_count = 1 << (range_shift_ - 2);
    const auto seek_block = [&](int range) {
      if (column + (range << range_shift_) < block_end_) return;
      ++block_;
      block_end_ += b_.format.block_k;
    };
    seek_block(0);
    // A step has at most one block per range.
    if (std::min(block_ + range_count, block_count_) > first_block_ + buffered_count_)
      read_blocks();
    for (int i = 0; i < range_count; ++i) {
      seek_block(i);
      const int block = block_ - first_block_;
      ranges_[i] = {words_[i * word_count], scales_[block],
                    b_.format.has_zero_points() ? offsets_[block] : nullptr, i, word_count};
    }
    return {ranges_, std::size_t(range_count)};
  }

  /// Buffers the scales and zero points from `block_` on.
  [[gnu::noinline]] void read_blocks() {
    first_block_ = block_;
    buffered_count_ = std::min(buffered_blocks, block_count_ - block_);
    alignas(64) float rows[lanes][buffered_blocks + lanes];
    for (int v = 0; v < vectors; ++v) {
      for (int r = 0; r < lanes; ++r) {
        read_scales(b_, window_.batch, window_.row + clamp_row(v * lanes + r), block_,
                    buffered_count_, rows[r]);
      }
      store_transposed(rows, &scales_[0][v]);
      if (!b_.format.has_zero_points()) continue;
      for (int r = 0; r < lanes; ++r) {
        read_zero_points<WeightStrip>(b_.zero_points, window_.batch,
                                      window_.row + clamp_row(v * lanes + r), block_,
                                      buffered_count_, reinterpret_cast<uint32_t*>(rows[r]));
      }
      store_transposed(rows, &offsets_[0][v]);
    }
  }

  template <class Vector>
  QG_INLINE void store_transposed(const float (&rows)[lanes][buffered_blocks + lanes],
                                  Vector* to) const {
    for (int first = 0; first < buffered_count_; first += lanes) {
      Words square[lanes];
      QG_UNROLLED for (int r = 0; r < lanes; ++r) square[r] = load(rows[r] + first);
      transpose(square);
      QG_UNROLLED for (int i = 0; i < lanes; ++i) store(to + (first + i) * vectors, square[i]);
    }
  }

  Words words_[plane_step_k / 4][vectors];
  Floats scales_[buffered_blocks][vectors];
  Words offsets_[buffered_blocks][vectors];
  WeightRange ranges_[max_step_ranges];
  const Tensor& b_;
  Window window_;
  int range_shift_;
  int64_t stride_;
  const std::uint8_t* codes_;
  int block_count_;
  int block_ = 0;  ///< That of the last range that was listed.
  int64_t block_end_;
  int first_block_ = 0;
  int buffered_count_ = 0;
};

}  // namespace
}  // namespace quantgemm::simd

#endif
