// The kernel for a few tokens. It reads the weights in storage order and decodes them in registers,
// with a vector along K.
#pragma once

#include "cpu/simd/gemv_scales.hpp"

namespace quantgemm::simd {
namespace {

/// The prefetch distance of all rows together. The hardware prefetcher stops at page boundaries.
inline constexpr int gemv_prefetch_bytes = 8192;
/// The scales of a row that are decoded at a time.
inline constexpr int chunk_blocks = 256;
/// The codes of a row that are staged at a time, and the most that share one partial sum.
inline constexpr int batch_bytes = 4 * vector_bytes;

template <class Arithmetic>
inline constexpr bool has_wide_fma = std::is_same_v<Arithmetic, F32Arithmetic> && lanes >= 8;

/// The rows of a chunk share each load of the activations, which may not fit the L1 cache. Up to
/// these counts the accumulators are in registers; beyond them they are in memory.
inline constexpr int max_register_rows = 4;
inline constexpr int max_register_tokens = 4;

template <class Arithmetic>
inline constexpr int gemv_tokens = has_wide_fma<Arithmetic> ? max_gemv_tokens : max_register_tokens;

/// The same range of K in `rows` rows of weights and in the tokens.
template <int rows>
struct Chunk {
  const std::uint8_t* codes[rows];
  uint32_t* accumulators[rows];  ///< Of the first token.
  int bytes;
  int block_shift;  ///< From a byte of codes to its block.
  const uint32_t* token_words;
  const uint32_t* token_scales;
  int token_scale_stride;
  alignas(64) float scales[rows][chunk_blocks + lanes];
  alignas(64) uint32_t zero_points[rows][chunk_blocks + lanes];
};

/// Multiplies a chunk by the tokens.
template <class Arithmetic, int tokens, int rows, Scaling scaling, class Decoder>
class ChunkMultiplier {
 public:
  /// Not inlined, so that the loop has all the registers.
  [[gnu::noinline]] static void add_chunk(const Decoder& decoder, const Chunk<rows>& chunk) {
    RowAccumulators accumulators[rows]{};
    const int full_bytes = chunk.bytes / vector_bytes * vector_bytes;
    if constexpr (Decoder::is_staged) {
      for (int begin = 0; begin < chunk.bytes; begin += batch_bytes) {
        const int end = std::min(begin + batch_bytes, chunk.bytes);
        const int full_end = std::min(end, full_bytes);
        Stage stage;
        int byte = begin;
        QG_NOT_UNROLLED for (; byte < full_end; byte += vector_bytes) {
          stage_vector(chunk, byte, vector_bytes, stage);
        }
        if (byte < end) stage_vector(chunk, byte, end - byte, stage);
        add_range({decoder, chunk, &stage, vector_bytes}, begin, end, accumulators);
      }
    } else {
      add_range({decoder, chunk, nullptr, vector_bytes}, 0, full_bytes, accumulators);
      if (full_bytes < chunk.bytes) {
        add_range({decoder, chunk, nullptr, chunk.bytes - full_bytes}, full_bytes, full_bytes + 1,
                  accumulators);
      }
    }
    if constexpr (in_registers) {
      QG_UNROLLED for (int row = 0; row < rows; ++row) store_row(chunk, row, accumulators[row]);
    } else {
      QG_NOT_UNROLLED for (int row = 0; row < rows; ++row) store_row(chunk, row, accumulators[row]);
    }
  }

 private:
  using Accumulators = typename Arithmetic::Accumulators;
  using RowAccumulators = Accumulators[tokens];
  using Stage = Words[batch_bytes / vector_bytes][rows][2];
  static constexpr bool in_registers = rows <= max_register_rows;
  /// The rows that are multiplied together. Their partial sums take at most half of the registers.
  static constexpr int pass_rows = in_registers ? rows : 4 * tokens <= vector_registers ? 2 : 1;

  struct Source {
    const Decoder& decoder;
    const Chunk<rows>& chunk;
    const Stage* stage;
    int valid_bytes;  ///< Of each vector of codes.
  };

  QG_INLINE static Words load_codes(const Chunk<rows>& chunk, int row, int byte, int count) {
    const std::uint8_t* from = chunk.codes[row] + byte;
    if constexpr (in_registers) {
      __builtin_prefetch(from + gemv_prefetch_bytes / rows);
    } else {
      __builtin_prefetch(from + panel_prefetch_bytes, 0, 2);
    }
    const Words codes = keep_in_register(load_first(from, count));
    if constexpr (is_integer<Arithmetic>) return codes ^ Arithmetic::weight_offsets;
    return codes;
  }

  QG_INLINE static void stage_vector(const Chunk<rows>& chunk, int byte, int count, Stage& stage) {
    QG_DIRECTIVE(GCC unroll 4)
    for (int row = 0; row < rows; ++row)
      Decoder::stage(load_codes(chunk, row, byte, count), stage[get_stage_index(byte)][row]);
  }

  QG_INLINE static unsigned get_stage_index(unsigned byte) {
    return byte % batch_bytes / vector_bytes;
  }

  /// For each lane, the entry of `table` for its block of the vector at `byte`.
  QG_INLINE static Floats look_up_block(const Chunk<rows>& chunk, const void* table, int byte) {
    return look_up(static_cast<const float*>(table) + (byte >> chunk.block_shift),
                   get_lane_indices() * 4 >> chunk.block_shift);
  }

  /// Adds the vectors that start from `begin` to before `end`.
  QG_INLINE static void add_range(const Source& source, int begin, int end,
                                  RowAccumulators* accumulators) {
    if constexpr (in_registers && scaling == Scaling::none &&
                  4 * rows * tokens > vector_registers) {
      // Separate partial sums would spill, and these accumulators suffice to hide the latency.
      QG_NOT_UNROLLED for (int byte = begin; byte < end; byte += vector_bytes) {
        add_vector(source, 0, byte, accumulators);
      }
    } else if constexpr (in_registers) {
      QG_NOT_UNROLLED for (int byte = begin; byte < end; byte += vector_bytes) {
        RowAccumulators partial_sums[pass_rows]{};
        add_vector(source, 0, byte, partial_sums);
        add_partial_sums(source.chunk, 0, byte, partial_sums, accumulators);
      }
    } else {
      const int step = int(
          std::clamp<int64_t>(int64_t{1} << source.chunk.block_shift, vector_bytes, batch_bytes));
      for (int first = begin; first < end; first += step) {
        const int step_end = std::min(first + step, end);
        QG_NOT_UNROLLED for (int row = 0; row < rows; row += pass_rows) {
          RowAccumulators partial_sums[pass_rows]{};
          int byte = first;
          QG_NOT_UNROLLED do {
            add_vector(source, row, byte, partial_sums);
            byte += vector_bytes;
          }
          while (byte < step_end);
          add_partial_sums(source.chunk, row, first, partial_sums, accumulators);
        }
      }
    }
  }

  QG_INLINE static void add_vector(const Source& source, int first_row, int byte,
                                   RowAccumulators* partial_sums) {
    const Chunk<rows>& chunk = source.chunk;
    Words codes[pass_rows]{};
    QG_UNROLLED for (int r = 0; r < pass_rows; ++r) {
      if (!Decoder::is_staged)
        codes[r] = load_codes(chunk, first_row + r, byte, source.valid_bytes);
    }
    const uint32_t* x = chunk.token_words + byte / 4 * (Decoder::expansion * tokens);
    // Otherwise the activations are hoisted out of the loop over rows, onto the stack.
    if (!in_registers) x = hide_provenance(x);
    QG_UNROLLED for (int i = 0; i < Decoder::expansion; ++i) {
      Words weights[pass_rows];
      QG_UNROLLED for (int r = 0; r < pass_rows; ++r) {
        if constexpr (Decoder::is_staged) {
          weights[r] = source.decoder((*source.stage)[get_stage_index(byte)][first_row + r], i);
        } else if constexpr (Decoder::has_zero_points) {
          const Floats zero_points = look_up_block(chunk, chunk.zero_points[first_row + r], byte);
          weights[r] = source.decoder(codes[r], Words(zero_points), i);
        } else {
          weights[r] = source.decoder(codes[r], i);
        }
      }
      QG_UNROLLED for (int m = 0; m < tokens; ++m, x += lanes) {
        QG_UNROLLED for (int r = 0; r < pass_rows; ++r) {
          partial_sums[r][m] = Arithmetic::add_dot_product(load(x), weights[r], partial_sums[r][m]);
        }
      }
    }
  }

  QG_INLINE static void add_partial_sums(const Chunk<rows>& chunk, int first_row, int byte,
                                         const RowAccumulators* partial_sums,
                                         RowAccumulators* accumulators) {
    QG_UNROLLED for (int r = 0; r < pass_rows; ++r) {
      Floats scales{};
      if (scaling != Scaling::none)
        scales = look_up_block(chunk, chunk.scales[first_row + r], byte);
      QG_UNROLLED for (int m = 0; m < tokens; ++m) {
        Accumulators sum = partial_sums[r][m];
        Accumulators& accumulator = accumulators[first_row + r][m];
        if constexpr (scaling == Scaling::none) {
          accumulator += sum;
        } else {
          if (scaling == Scaling::both)
            sum *= look_up_block(chunk, chunk.token_scales + m * chunk.token_scale_stride, byte);
          accumulator = multiply_add(sum, scales, accumulator);
        }
      }
    }
  }

  QG_INLINE static void store_row(const Chunk<rows>& chunk, int row,
                                  const RowAccumulators& accumulators) {
    QG_UNROLLED for (int m = 0; m < tokens; ++m) {
      uint32_t& result = chunk.accumulators[row][m * tile_channels];
      if constexpr (is_integer<Arithmetic>) {
        // Unsigned, since the weights' offsets may make an intermediate sum wrap around.
        result += reduce_sum(Words(accumulators[m]))[0];
      } else {
        result = float_to_bits(bits_to_float(result) + reduce_sum(accumulators[m])[0]);
      }
    }
  }
};

/// Multiplies a window of weights by `min_tokens` to `max_tokens` tokens.
template <class Arithmetic, int rows, int min_tokens, int max_tokens>
struct Gemv {
  static constexpr bool in_registers = rows <= max_register_rows;

  const GemvTokens& a;
  const Tensor& b;
  const Window& window;
  uint32_t* accumulators;

  void run() const { visit_gemv_decoder<Arithmetic>(b.format, *this); }

  template <class Decoder, Scaling scaling, int tokens = min_tokens>
  QG_INLINE auto* select_token_count() const {
    if constexpr (tokens < max_tokens) {
      if (a.count > tokens) return select_token_count<Decoder, scaling, tokens + 1>();
    }
    return ChunkMultiplier<Arithmetic, tokens, rows, scaling, Decoder>::add_chunk;
  }

  /// Formats that are rarely without block scales take scales of 1, which saves instantiations.
  template <class Decoder>
  QG_INLINE auto* select_kernel() const {
    if constexpr (is_integer<Arithmetic>) {
      return select_token_count<Decoder, Scaling::none>();
    } else {
      if constexpr (Decoder::bits == 8 && !Decoder::has_zero_points && in_registers) {
        if (!b.format.blocked()) return select_token_count<Decoder, Scaling::none>();
      }
      if constexpr (!std::is_same_v<Arithmetic, F32Arithmetic>) {
        if (a.scales != nullptr) return select_token_count<Decoder, Scaling::both>();
      }
      return select_token_count<Decoder, Scaling::b>();
    }
  }

  template <class Decoder>
  QG_INLINE void operator()(const Decoder& decoder) const {
    constexpr int per_byte = 8 / Decoder::bits;
    auto* const add = select_kernel<Decoder>();
    const int row_bytes = window.columns / per_byte;
    const auto* codes = static_cast<const std::uint8_t*>(b.values.data) +
                        get_offset(b.values, window.batch, window.row, 0) / per_byte;
    const int64_t stride = get_offset(b.values, 0, 1, 0) / per_byte;
    const bool has_scales = b.format.blocked();
    Chunk<rows> chunk;
    chunk.block_shift = has_scales && b.format.block_k != whole
                            ? std::countr_zero(uint32_t(b.format.block_k / per_byte))
                            : 31;
    chunk.token_scale_stride = a.scale_stride;
    for (auto& scales : chunk.scales) store(scales, broadcast(1.F));
    const int64_t max_bytes = int64_t{chunk_blocks} << chunk.block_shift;
    // A few rows each walk a contiguous part of the window, so that prefetches continue into the
    // next row. Rows past the window repeat the last one, into accumulators that are not stored.
    const int pass_count = ceil_div(window.rows, rows);
    const int pass_step = in_registers ? 1 : rows;
    const int row_step = in_registers ? pass_count : 1;
    for (int row = 0; row < window.rows; row += in_registers ? row_step : window.rows)
      prefetch_first_scales(b, window.batch, window.row + row);
    for (int pass = 0; pass < pass_count; ++pass) {
      for (int64_t first = 0; first < row_bytes; first += max_bytes) {
        const int64_t block = first >> chunk.block_shift;
        chunk.bytes = int(std::min(max_bytes, row_bytes - first));
        chunk.token_words = a.words + first / 4 * (Decoder::expansion * a.count);
        chunk.token_scales = a.scales == nullptr ? nullptr : a.scales + block;
        const int block_count = ((chunk.bytes - 1) >> chunk.block_shift) + 1;
        for (int r = 0; r < rows; ++r) {
          const int n = pass * pass_step + r * row_step;
          const int row = std::min(n, window.rows - 1);
          chunk.codes[r] = codes + row * stride + first;
          chunk.accumulators[r] = accumulators + n;
          for (int i = 0; !in_registers && i < panel_prefetch_bytes; i += cache_line_bytes) {
            __builtin_prefetch(chunk.codes[r] + i, 0, 2);
          }
          if (has_scales)
            read_scales(b, window.batch, window.row + row, block, block_count, chunk.scales[r]);
          if constexpr (Decoder::has_zero_points) {
            read_zero_points<Decoder>(b.zero_points, window.batch, window.row + row, block,
                                      block_count, chunk.zero_points[r]);
          }
        }
        add(decoder, chunk);
      }
    }
  }
};

template <class Arithmetic>
void run_gemv(const GemvTokens& a, const Tensor& b, const Window& window, uint32_t* accumulators) {
  if (window.columns == 0) return;
  if constexpr (has_wide_fma<Arithmetic>) {
    // Four partial sums hide the latency of the FMA.
    if (a.count == 1) return Gemv<Arithmetic, 4, 1, 1>{a, b, window, accumulators}.run();
    // The FMA is the bound only while the activations come from the L1 cache.
    if (a.count > max_register_tokens) {
      return Gemv<Arithmetic, 16, max_register_tokens + 1, max_gemv_tokens>{a, b, window,
                                                                            accumulators}
          .run();
    }
  }
  constexpr int min_tokens = has_wide_fma<Arithmetic> ? 2 : 1;
  Gemv<Arithmetic, 2, min_tokens, max_register_tokens>{a, b, window, accumulators}.run();
}

}  // namespace
}  // namespace quantgemm::simd
