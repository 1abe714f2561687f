// The quantizer that reads each value once: a CTA keeps its part of a row in registers while it
// computes the scales. It is bound by instruction issue unless the host precomputes the strides.
#include "cuda/quantize/quantize.hpp"

#include "cuda/common/runtime.hpp"
#include "cuda/common/vector_io.cuh"

namespace quantgemm::cuda {
namespace {

constexpr int chunks_per_thread = 2;
constexpr int max_threads = 1024;

static_assert(max_one_pass_row_length == max_threads * chunks_per_thread * chunk_length);

enum class ScaleMode : std::uint8_t {
  per_row,
  per_block,
  given,
  given_per_row,  ///< Also copies them to `row_scales`, with NaN for a row that holds one.
};

constexpr bool reduces_row(ScaleMode mode) {
  return mode == ScaleMode::per_row || mode == ScaleMode::given_per_row;
}

/// What is stored for each element. See `Upconversion`.
enum class Output : std::uint8_t { codes, reordered_codes, bf16 };

struct QuantizeParams {
  int length;
  Format format;
  bool in_decoder_order;
  bool masks_rows;  ///< Among the first fields, to avoid a constant cache miss.
  const uint32_t* maxima;
  StridedRows from;
  StridedRows to;
  StridedRows scales;
  StridedRows row_scales;
  StridedRows global_scale;
  StridedRows zero_points;
  int64_t scale_stride;
  GroupIndex groups;
};

template <Type scale_type>
__device__ void store_block_scale(const QuantizeParams& params, uint32_t batch, uint32_t row,
                                  int block, uint32_t code) {
  if constexpr (scale_type == Type::f32) {
    params.scales.row<uint32_t>(batch, row)[block * params.scale_stride] = code;
  } else {
    *get_byte_scale_address(params.scales, params.scale_stride, params.format.tiled_scales, batch,
                            row, block) = code;
  }
}

/// The grid is (rows, parts of a row, batches).
template <Type input, Type element, Type scale_type, ScaleMode scales, Output output>
__global__ __launch_bounds__(max_threads) void quantize_kernel(
    const __grid_constant__ QuantizeParams params) {
  launch_dependent_grids();
  const Format format{.element = element, .scale = scale_type, .mx_rule = params.format.mx_rule};
  constexpr bool has_global_scale = Format{element, scale_type}.has_global_scale();
  constexpr bool upconverts = output == Output::bf16;
  constexpr bool has_given_scales =
      scales == ScaleMode::given || scales == ScaleMode::given_per_row;
  const uint32_t row = blockIdx.x;
  const uint32_t batch = blockIdx.z;
  // A return after the later PDL wait would move the address arithmetic behind that wait.
  if (params.masks_rows) {
    wait_grid_dependency();
    if (params.groups.masks(batch, row)) return;
  }
  const int first_chunk = blockIdx.y * blockDim.x + threadIdx.x;
  const int chunk_step = gridDim.y * blockDim.x;
  const int chunks = ceil_div(unsigned(params.length), chunk_length);
  const FloatRow<input> values(params.from.row<char>(batch, row), params.length);
  char* to = params.to.row<char>(batch, row);
  wait_grid_dependency();

  FloatVector<input> vectors[chunks_per_thread][2];
  // Blocks with a byte for a scale are whole, and aligned here.
  values.template load<scale_type != Type::f32>(vectors, first_chunk, chunk_step);
  const auto get_amax = [&](int i) {
    return max(vectors[i][0].get_amax_bits(), vectors[i][1].get_amax_bits());
  };
  float gain = 1;
  if (upconverts && has_global_scale && params.maxima != nullptr) {
    static_assert(partial_amax_count == 4 * warp_size);
    const uint4 partial =
        reinterpret_cast<const uint4*>(params.maxima)[batch * warp_size + threadIdx.x % warp_size];
    const float global = choose_global_scale(
        Format{element, scale_type, 1, 16, false, params.format.global_divides},
        bits_to_float(reduce_warp_max(max(max(partial.x, partial.y), max(partial.z, partial.w)))));
    if (row == 0 && first_chunk == 0) *params.global_scale.row<float>(batch, 0) = global;
    gain = get_gain(params.format, global);
  } else if ((has_global_scale || (reduces_row(scales) && output != Output::codes)) &&
             params.global_scale.data != nullptr)
    gain = get_gain(params.format, *params.global_scale.row<float>(batch, row));
  float scale = 1;
  float zero_point = 0;
  if (has_given_scales && params.zero_points.data != nullptr)
    zero_point = float(*params.zero_points.row<std::int32_t>(batch, row));
  if (scales == ScaleMode::given_per_row && params.scales.data != nullptr)
    scale = *params.scales.row<float>(batch, get_block_index(row, params.format.block_rows));
  if constexpr (reduces_row(scales)) {
    const uint32_t amax = reduce_cta_max(max(get_amax(0), get_amax(1)));
    if (!has_given_scales) scale = bits_to_float(choose_scale(format, amax, gain));
    if (threadIdx.x == 0)
      *params.row_scales.row<float>(batch, row) =
          has_given_scales ? propagate_nan(scale, amax) : scale;
  }
  Scaler scaler(scale, gain);

#pragma unroll
  for (int i = 0; i < chunks_per_thread; ++i) {
    const int chunk = first_chunk + i * chunk_step;
    if constexpr (scales == ScaleMode::per_block) {
      if (chunk - int(threadIdx.x % warp_size) >= chunks) break;
      const int lanes = has_global_scale ? 1
                        : scale_type == Type::ue8m0
                            ? 2
                            : unsigned(params.format.block_k) / chunk_length;
      const uint32_t code = choose_scale(format, reduce_lane_group_max(get_amax(i), lanes), gain);
      if (!upconverts && chunk < chunks && (chunk & (lanes - 1)) == 0) {
        store_block_scale<scale_type>(params, batch, row, chunk >> log2_of(lanes), code);
      }
      scale = decode(scale_type, code);
      scaler = Scaler(scale, gain);
    }
    if (chunk >= chunks) break;
    if (scales == ScaleMode::given && params.scales.data != nullptr) {
      const int64_t block = get_block_index(chunk * chunk_length, params.format.block_k);
      scaler = Scaler(
          params.scales.row<float>(
              batch, get_block_index(row, params.format.block_rows))[block * params.scale_stride],
          1);
    }
    if (has_given_scales && output == Output::codes && is_integer_code(element) &&
        zero_point != 0) {
      store_chunk<element>(
          to, chunk, vectors[i],
          [&](float value) { return add_zero_point(scaler, value, zero_point); }, true);
      continue;
    }
    // A static scale, or a saturated E4M3 one, may leave the quotient infinite.
    constexpr bool bounded = !has_given_scales && !has_global_scale;
    if constexpr (upconverts) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto get_rounded = [&](int j) {
          const float value =
              round_to_element<element>(scaler.divide<bounded>(vectors[i][half][j]));
          return reduces_row(scales) ? value : value * scale;
        };
        uint32_t pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          pairs[j] = pack_halves<Type::bf16>(get_rounded(2 * j), get_rounded(2 * j + 1));
        store_upconverted(reinterpret_cast<std::uint16_t*>(to), params.length,
                          chunk * chunk_length + half * vector_length, params.in_decoder_order,
                          pairs);
      }
    } else {
      store_chunk<element, bounded, output == Output::reordered_codes>(to, chunk, vectors[i],
                                                                       scaler);
    }
  }
}

template <Type scale_type, ScaleMode scales, Output output, Type... elements>
bool launch_quantizer(const View& from, const Tensor& out, const Upconversion& to,
                      StreamContext context) {
  const int64_t chunks = ceil_div(from.columns, chunk_length);
  // A small input is bound by latency, so it is spread over more threads, but not so many that
  // the next GEMM's CTAs cannot be resident with them.
  const bool is_small =
      from.batches * from.rows * chunks <= 512 * device_info(context.device).processors;
  const int64_t min_threads = ceil_div(chunks, chunks_per_thread);
  const int64_t requested_threads =
      is_small ? std::max<int64_t>(min_threads, std::min<int64_t>(chunks, 256)) : min_threads;
  const int thread_limit = reduces_row(scales) ? max_threads : is_small ? 256 : 128;
  const int threads = int(round_up(std::min<int64_t>(requested_threads, thread_limit), warp_size));
  if (threads == 0) return false;
  const bool splits_row = is_small && !reduces_row(scales);
  const int64_t parts = ceil_div(chunks, threads * (splits_row ? 1 : chunks_per_thread));
  if (from.batches > max_grid_extent || parts > (reduces_row(scales) ? 1 : max_grid_extent))
    return false;
  const QuantizeParams params{int(from.columns),
                              out.format,
                              to.in_decoder_order,
                              to.groups.masks_any(),
                              to.maxima,
                              StridedRows(from),
                              StridedRows(to.to),
                              StridedRows(out.scales),
                              StridedRows(to.row_scales),
                              StridedRows(out.global_scale),
                              StridedRows(out.zero_points),
                              get_scale_stride(out),
                              to.groups};
  return with_type<elements...>(out.format.element, [&]<Type element>() {
    with_float_type(from.type, [&]<Type input>() {
      launch(quantize_kernel<input, element, scale_type, scales, output>,
             {dim3(from.rows, parts, from.batches), dim3(threads)}, params, context);
    });
  });
}

template <Output output>
bool launch_block_scaled(const View& from, const Tensor& out, const Upconversion& to,
                         StreamContext context) {
  using enum Type;
  return out.format.has_global_scale()
             ? launch_quantizer<e4m3, ScaleMode::per_block, output, e2m1>(from, out, to, context)
             : launch_quantizer<ue8m0, ScaleMode::per_block, output, e4m3, e5m2, e2m1>(from, out,
                                                                                       to, context);
}

/// For the activations of 4-bit weights, whose scales are given or computed for each row.
template <Output output>
void launch_row_scaled(const Tensor& a, const Upconversion& to, StreamContext context) {
  using enum Type;
  (a.scales
       ? launch_quantizer<f32, ScaleMode::given_per_row, output, i8, e4m3>
       : launch_quantizer<f32, ScaleMode::per_row, output, i8, e4m3>)(a.values, a, to, context);
}

bool has_one_pass_layout(const View& values, const Tensor& out, bool owns_row_padding) {
  return values.column_stride == 1 && is_aligned(out.values) &&
         (values.columns % chunk_length == 0 || owns_row_padding) &&
         (!out.global_scale || out.format.has_global_scale());
}

}  // namespace

bool quantize_in_one_pass(const View& values, const Tensor& out, bool given_scales,
                          bool owns_row_padding, const GroupIndex& groups, StreamContext context) {
  using enum Type;
  if (values.batches == 0) return true;
  const Format& format = out.format;
  const View& to = out.values;
  if (!has_one_pass_layout(values, out, owns_row_padding)) return false;
  if (given_scales) {
    return !format.has_byte_scales() && format.block_k % chunk_length == 0 &&
           launch_quantizer<f32, ScaleMode::given, Output::codes, i8, e4m3, e5m2>(
               values, out, {to, groups}, context);
  }
  if (format.block_rows != 1) return false;
  if (!format.blocked())
    return launch_quantizer<f32, ScaleMode::per_row, Output::codes, i8, e4m3, e5m2>(
        values, out, {.to = to, .groups = groups, .row_scales = out.scales}, context);
  if (format.has_byte_scales())
    return is_aligned(values) &&
           launch_block_scaled<Output::codes>(values, out, {to, groups}, context);
  const bool fits_warp = std::has_single_bit(unsigned(format.block_k)) &&
                         format.block_k >= chunk_length &&
                         format.block_k <= chunk_length * warp_size;
  return fits_warp && launch_quantizer<f32, ScaleMode::per_block, Output::codes, i8, e4m3, e5m2>(
                          values, out, {to, groups}, context);
}

bool quantize_and_check_nan_in_one_pass(const View& values, const Tensor& out,
                                        const View& row_scales, const GroupIndex& groups,
                                        StreamContext context) {
  return values.batches == 0 ||
         (has_one_pass_layout(values, out, true) &&
          launch_quantizer<Type::f32, ScaleMode::given_per_row, Output::codes, Type::i8>(
              values, out, {.to = out.values, .groups = groups, .row_scales = row_scales},
              context));
}

void quantize_and_upconvert(const Tensor& a, const Upconversion& upconversion,
                            StreamContext context) {
  if (!a.format.blocked()) {
    return is_half(upconversion.to.type)
               ? launch_row_scaled<Output::bf16>(a, upconversion, context)
               : launch_row_scaled<Output::reordered_codes>(a, upconversion, context);
  }
  if (upconversion.maxima != nullptr)
    find_partial_amax({a.values, a, ScaleKind::global, upconversion.groups}, upconversion.maxima,
                      context);
  launch_block_scaled<Output::bf16>(a.values, a, upconversion, context);
}

}  // namespace quantgemm::cuda
