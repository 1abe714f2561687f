#include "cpu/worker.hpp"

#include <algorithm>
#include <bit>

#include "cpu/gemv_packer.hpp"

namespace quantgemm::simd {
namespace {

Scaling get_scaling(bool a_scaled, bool b_scaled) {
  if (a_scaled) return b_scaled ? Scaling::both : Scaling::a;
  return b_scaled ? Scaling::b : Scaling::none;
}

/// Each microkernel call can prefetch one cache line of each weight row for a later step. Returns
/// the number of calls that should.
int set_up_prefetch(MicrokernelArguments& arguments, const View& weights, const Window& step,
                    int step_k) {
  const int bits = info(weights.type).bits;
  arguments.prefetch_address =
      reinterpret_cast<std::uintptr_t>(weights.data) + panel_prefetch_bytes +
      get_offset(weights, step.batch, step.row, step.column + step_k) * bits / 8;
  if (arguments.ranges.back().end_word != step.rows) return 0;
  arguments.prefetch_stride = get_offset(weights, 0, 1, 0) * bits / 8;
  return step_k * bits / 8 / cache_line_bytes;
}

/// Adds the products of the bf16 activations that `pack_a` omitted.
void add_omitted_activations(const Tensor& a, const Window& tokens, const Tensor& b,
                             const Window& channels, uint32_t* accumulators) {
  for (int m = 0; m < tokens.rows; ++m) {
    for (int64_t k = tokens.column; k < tokens.column + tokens.columns; ++k) {
      const float x = load_element(a, tokens.batch, tokens.row + m, k);
      if (x == 0 || !(fabsf(x) < min_bf16_activation)) continue;
      for (int n = 0; n < channels.rows; ++n) {
        const int64_t row = channels.row + n;
        const float weight = load_element(b, channels.batch, row, k) -
                             float(load_zero_point(b, channels.batch, row, k));
        uint32_t& accumulator = accumulators[m * tile_channels + n];
        accumulator = float_to_bits(bits_to_float(accumulator) +
                                    x * weight * load_block_scale(b, channels.batch, row, k));
      }
    }
  }
}

}  // namespace

void Worker::compute_tile(const Operands& op, const Window& tile, bool begins_group) {
  const int k = int(op.a.values.columns);
  const OperandRows a{op.a, {tile.batch, tile.row, 0, tile.rows, k}};
  const OperandRows b{op.b, {tile.batch, tile.column, 0, tile.columns, k}};
  if (shared_tokens_.planes) {
    std::fill_n(accumulators_.data(), tile.rows * tile_channels, 0);
    blocking_.routines.planes.run(*shared_tokens_.planes, a.tensor, a.window, b.tensor, b.window,
                                  accumulators_.data());
  } else if (const GemvTokens* tokens = begins_group ? get_gemv_tokens(a, op.b) : nullptr) {
    run_gemv(*tokens, a, b);
  } else {
    if (!blocking_.has_shared_panels) gemv_window_ = {};
    run_tiled(a, b, blocking_.has_shared_panels ? nullptr : local_.data(), accumulators_.data());
  }
  blocking_.routines.store_tile(arguments_, op, tile, accumulators_.data());
}

void Worker::run_gemv(const GemvTokens& tokens, const OperandRows& a, const OperandRows& b) {
  for (int m = 0; m < tokens.count; ++m)
    std::fill_n(&accumulators_[m * tile_channels], tile_channels, tokens.initial_values[m]);
  blocking_.gemm.run_gemv(tokens, b.tensor, b.window, accumulators_.data());
  // These tokens are recomputed one at a time, so that their values affect no other row's bits.
  for (uint32_t mask = tokens.inexact_mask; mask != 0; mask &= mask - 1) {
    const int m = std::countr_zero(mask);
    alignas(64) SlotBuffer slot;
    run_tiled({a.tensor, slice_rows(a.window, m, 1)}, b, slot.data(),
              &accumulators_[m * tile_channels]);
  }
}

/// In each step, a panel of weights is decoded into the L1 cache and multiplied by every strip.
void Worker::run_tiled(const OperandRows& a, const OperandRows& b, uint32_t* slots,
                       uint32_t* accumulators) {
  std::fill_n(accumulators, a.window.rows * tile_channels, 0);
  const GemmRoutines& gemm = blocking_.gemm;
  const int height = gemm.strip_tokens;
  const Panel weights{weights_.data(), scales_.data()};
  // The channels past the edge are multiplied too, and must not overflow.
  if (b.window.rows < tile_channels) weights_.fill(0);
  for (int64_t step = 0; step * blocking_.step_k < a.window.columns; ++step) {
    uint32_t* first_slot = get_slots(a, step, slots);
    for (int n = 0; n < b.window.rows; n += gemm.strip_channels) {
      const Window channels =
          blocking_.slice_step(slice_rows(b.window, n, gemm.strip_channels), step);
      const bool b_scaled = gemm.pack_b(b.tensor, channels, weights);
      MicrokernelArguments arguments{
          .b = weights,
          .ranges = list_scale_ranges(channels, b_scaled),
          .scaling = get_scaling(has_separate_scales(a.tensor.format), b_scaled)};
      int prefetch_lines = set_up_prefetch(arguments, b.tensor.values, channels, blocking_.step_k);
      uint32_t* slot = first_slot;
      // A group may begin inside a strip.
      int strip_offset = slots == nullptr ? int(a.window.row % height) : 0;
      for (int m = 0; m < a.window.rows; slot += blocking_.slot_words, strip_offset = 0) {
        const Window tokens = slice_rows(a.window, m, height - strip_offset);
        arguments.a = blocking_.get_panel(slot + strip_offset);
        arguments.accumulators = &accumulators[m * tile_channels + n];
        gemm.run_microkernel[tokens.rows - 1](arguments);
        if (--prefetch_lines > 0) {
          arguments.prefetch_address += cache_line_bytes;
        } else {
          arguments.prefetch_stride = 0;
        }
        if (blocking_.has_omitted_values(slot)) {
          add_omitted_activations(a.tensor, blocking_.slice_step(tokens, step), b.tensor, channels,
                                  arguments.accumulators);
        }
        m += tokens.rows;
      }
    }
  }
}

/// Returns the slot of the first token. The other slots follow it.
uint32_t* Worker::get_slots(const OperandRows& a, int64_t step, uint32_t* slots) const {
  const int height = blocking_.gemm.strip_tokens;
  if (slots == nullptr) {
    const int64_t batch = a.tensor.values.batches > 1 ? a.window.batch : 0;
    return static_cast<uint32_t*>(arguments_.scratch) +
           blocking_.get_slot_offset(batch, step, a.window.row / height);
  }
  for (int m = 0; m < a.window.rows; m += height) {
    blocking_.pack_slot(a.tensor, blocking_.slice_step(slice_rows(a.window, m, height), step),
                        &slots[m / height * blocking_.slot_words]);
  }
  return slots;
}

/// Splits a step wherever a scale that is still to be applied changes.
std::span<const ScaleRange> Worker::list_scale_ranges(const Window& step, bool b_scaled) {
  const Format& a = blocking_.problem.a;
  const Format& b = blocking_.problem.b;
  const int64_t end = step.column + step.columns;
  int64_t a_end = has_separate_scales(a) ? get_block_end(a, step.column) : end;
  int64_t b_end = b_scaled ? get_block_end(b, step.column) : end;
  ScaleRange range{};
  for (std::size_t count = 1;; ++count) {
    const int64_t range_end = std::min({end, a_end, b_end});
    range.end_word = count_words(int(range_end - step.column), blocking_.gemm.elements_per_word,
                                 blocking_.integers);
    ranges_[count - 1] = range;
    if (range_end == end) return {ranges_.data(), count};
    if (range_end == a_end) {
      a_end += a.block_k;
      ++range.a_block;
    }
    if (range_end == b_end) {
      b_end += b.block_k;
      ++range.b_block;
    }
  }
}

const GemvTokens* Worker::get_gemv_tokens(const OperandRows& a, const Tensor& weights) {
  if (shared_tokens_.gemv) return &*shared_tokens_.gemv;
  if (!supports_gemv(blocking_, a.window.rows) || !supports_gemv(weights)) return nullptr;
  if (gemv_window_ != a.window) {
    const GemvPacker packer(blocking_, a.window);
    if (packer.get_word_count() > local_words) return nullptr;
    gemv_window_ = a.window;
    gemv_tokens_ = packer.make_tokens(local_.data());
    packer.pack(a.tensor, gemv_tokens_);
  }
  return &gemv_tokens_;
}

}  // namespace quantgemm::simd
