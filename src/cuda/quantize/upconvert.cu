// Rewrites stored operands in the form that an instruction reads.
#include "cuda/common/elementwise_kernel.cuh"
#include "cuda/common/vector_io.cuh"
#include "cuda/quantize/quantize.hpp"
#include "cuda/quantize/scale_signs.hpp"

namespace quantgemm::cuda {
namespace {

/// `element` is that of `from`, or bf16 for either 16-bit type.
template <Type element>
struct UpconvertOp {
  Tensor from;
  Upconversion upconversion;

  constexpr Grid grid() const { return get_vector_grid(upconversion.to); }
  __device__ void operator()(int64_t batch, int64_t row, int64_t vector) const {
    if (upconversion.groups.masks(batch, row)) return;
    View values = from.values;
    values.type = element;
    const int first = int(vector) * vector_length;
    const int size = get_vector_size(values, vector);
    const int64_t offset = get_offset(values, batch, row, first);
    uint32_t codes[vector_length];
#pragma unroll
    for (int i = 0; i < vector_length; ++i)
      codes[i] = i < size ? load_code(values, offset + i * values.column_stride) : 0;
    // In the decoder's order, vectors past K pad the last 32 columns with zeros.
    const float scale =
        size > 0 ? load_block_scale(from, batch, row, first) * upconversion.factor : 0;
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = is_half(element)
                     ? codes[2 * i] | codes[2 * i + 1] << 16
                     : pack_halves<Type::bf16>(decode(element, codes[2 * i]) * scale,
                                               decode(element, codes[2 * i + 1]) * scale);
    }
    store_upconverted(&at<std::uint16_t>(upconversion.to, batch, row, 0),
                      int(upconversion.to.columns), first, upconversion.in_decoder_order, pairs);
  }
};

/// NVFP4 or MXFP4 in aligned rows. It is latency-bound at small M, so it has few instructions.
template <Type scale_type>
struct UpconvertFp4Op {
  Grid chunks;
  StridedRows codes;
  StridedRows scales;
  StridedRows to;
  int64_t scale_stride;
  float factor;
  bool tiled_scales;
  bool in_decoder_order;
  GroupIndex groups;

  constexpr Grid grid() const { return chunks; }
  __device__ void operator()(uint32_t batch, uint32_t row, uint32_t chunk) const {
    if (groups.masks(batch, row)) return;
    const uint2 words = codes.row<uint2>(batch, row)[chunk];
    const uint32_t block = is_fp8(scale_type) ? chunk : chunk / 2;
    const float scale =
        decode(scale_type,
               *get_byte_scale_address(scales, scale_stride, tiled_scales, batch, row, block)) *
        factor;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto value = [&](int i) {
        return decode(Type::e2m1, (half == 0 ? words.x : words.y) >> 4 * i & 15) * scale;
      };
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = pack_halves<Type::bf16>(value(2 * i), value(2 * i + 1));
      store_upconverted(to.row<std::uint16_t>(batch, row), int(chunks.columns) * chunk_length,
                        chunk * chunk_length + half * vector_length, in_decoder_order, pairs);
    }
  }
};

/// Copies aligned rows of 8-bit codes, a group of 32 for each thread, in the decoder's order.
struct ReorderCodesOp {
  Grid groups_of_codes;
  StridedRows from;
  StridedRows to;
  GroupIndex groups;

  constexpr Grid grid() const { return groups_of_codes; }
  __device__ void operator()(uint32_t batch, uint32_t row, uint32_t group) const {
    if (groups.masks(batch, row)) return;
    uint4 first = from.row<uint4>(batch, row)[2 * group];
    uint4 second = from.row<uint4>(batch, row)[2 * group + 1];
    to_decoder_order(first, second);
    to.row<uint4>(batch, row)[2 * group] = first;
    to.row<uint4>(batch, row)[2 * group + 1] = second;
  }
};

}  // namespace

void upconvert_activations(const Tensor& a, const Upconversion& upconversion,
                           StreamContext context) {
  using enum Type;
  const View& values = a.values;
  if (!is_half(upconversion.to.type)) {
    return launch_elementwise(
        ReorderCodesOp{{values.batches, values.rows, values.columns / packing_group},
                       StridedRows(values),
                       StridedRows(upconversion.to),
                       upconversion.groups},
        context);
  }
  const bool launched =
      a.format.bits() == 4 && is_aligned(values) &&
      with_type<e4m3, ue8m0>(a.format.scale, [&]<Type scale_type>() {
        launch_elementwise(
            UpconvertFp4Op<scale_type>{{values.batches, values.rows, values.columns / chunk_length},
                                       StridedRows(values),
                                       StridedRows(a.scales),
                                       StridedRows(upconversion.to),
                                       get_scale_stride(a),
                                       upconversion.factor,
                                       a.format.tiled_scales,
                                       upconversion.in_decoder_order,
                                       upconversion.groups},
            context);
      });
  if (launched) return;
  with_type<bf16, i8, e4m3, e5m2, e2m3, e3m2, e2m1>(
      values.type == f16 ? bf16 : values.type,
      [&]<Type element>() { launch_elementwise(UpconvertOp<element>{a, upconversion}, context); });
}

void fold_scale_signs(const FoldScaleSignsOp& fold, StreamContext context) {
  launch_elementwise(fold, context);
}

}  // namespace quantgemm::cuda
