#include "quantgemm/quantize.hpp"

#include <vector>

#include "backend/backend.hpp"
#include "base/require.hpp"
#include "format/validate.hpp"

namespace quantgemm {
namespace {

Shape get_unpadded_scale_shape(const Tensor& tensor) {
  Format untiled = tensor.format;
  untiled.tiled_scales = false;
  return scale_shape(untiled, tensor.values.rows, tensor.values.columns);
}

/// Runs the functor that `make_functor` builds around a device copy of `value`, and returns that
/// copy.
template <class T>
T run_and_read_back(T value, StreamContext context, const auto& make_functor) {
  const std::shared_ptr<void> result = allocate_bytes(sizeof(T), context.device);
  copy_bytes(result.get(), &value, sizeof(T), context.device);
  get_backend(context.device).run(make_functor(static_cast<T*>(result.get())), context);
  synchronize(context.device, context.stream);
  copy_bytes(&value, result.get(), sizeof(T), context.device);
  return value;
}

bool has_byte_out_of_range(const View& view, int low, int high, StreamContext context) {
  return run_and_read_back(false, context,
                           [&](bool* found) { return FindOutOfRangeOp{view, low, high, found}; });
}

void check_permutation(const View& permutation, Stream stream) {
  synchronize(permutation.device, stream);
  const OwnedTensor copy = copy_to(plain(permutation), cpu);
  for (int64_t batch = 0; batch < permutation.batches; ++batch) {
    std::vector<bool> seen(permutation.columns);
    for (int64_t k = 0; k < permutation.columns; ++k) {
      const std::int32_t column = at<std::int32_t>(copy.values, batch, 0, k);
      require(column >= 0 && column < permutation.columns && !seen[column],
              "weights.permutation[{}] is {}; it must hold each column from 0 to {} once", k,
              column, permutation.columns - 1);
      seen[column] = true;
    }
  }
}

/// The checks of values in device memory, which kernels then rely on.
void check_weight_contents(const Tensor& weights, StreamContext context) {
  if (weights.permutation) check_permutation(weights.permutation, context.stream);
  if (!weights.zero_points || weights.format.bits() == 8) return;
  const int max_code = int(info(weights.format.element).max);
  require(!has_byte_out_of_range(weights.zero_points, -max_code - 1, max_code, context),
          "weights.zero_points has a value outside {}..{}, the range of {}", -max_code - 1,
          max_code, weights.format.element);
}

/// Copies zero points or a permutation, with the functor that copies scales.
void copy_component(const View& from, const View& to, StreamContext context) {
  get_backend(context.device)
      .run(CopyScalesOp{{{}, {}, from}, {{}, {}, to}, get_shape(to)}, context);
}

bool is_same_view(const View& one, const View& other) {
  return one.data == other.data && get_offset(one, 1, 0, 0) == get_offset(other, 1, 0, 0) &&
         get_offset(one, 0, 1, 0) == get_offset(other, 0, 1, 0) &&
         get_offset(one, 0, 0, 1) == get_offset(other, 0, 0, 1);
}

}  // namespace

void clear_scale_padding(const Tensor& tensor, StreamContext context) {
  const Shape blocks = get_unpadded_scale_shape(tensor);
  if (blocks.rows == tensor.scales.rows && blocks.columns == tensor.scales.columns) return;
  get_backend(context.device).run(CopyScalesOp{{}, tensor, {}}, context);
}

void Backend::quantize_and_check_nan(const View& values, const Tensor& out, const View& row_scales,
                                     const GroupIndex& groups, StreamContext context) const {
  find_scales(AmaxReduction::make_nan_check(values, out, row_scales, groups), context);
  quantize(values, out, true, true, groups, context);
}

Tensor quantize_activations(const View& values, const Tensor& staged, bool given_scales,
                            const View& row_scales, const GroupIndex& groups,
                            StreamContext context) {
  const Backend& backend = get_backend(context.device);
  const bool computes_scales = !given_scales && staged.scales;
  if (!can_lose_nan(staged.format) || (computes_scales && staged.format.block_rows != whole)) {
    backend.quantize(values, staged, !computes_scales, true, groups, context);
    return staged;
  }
  if (computes_scales) backend.find_scales({values, staged, ScaleKind::block, groups}, context);
  Tensor result = staged;
  result.format = {staged.format.element, Type::f32, 1, whole};
  result.scales = row_scales;
  result.scales.batches = values.batches;
  backend.quantize_and_check_nan(values, staged, result.scales, groups, context);
  return result;
}

void quantize(const View& values, const Tensor& out, StaticScales given, Stream stream) {
  const StreamContext context{values.device, stream};
  require(is_quantized(out.format.element), "the format is {}; it must be a quantized one",
          out.format);
  check_format("the output", out.format);
  check_row_length("the input", out.format, values.columns);
  check_tensor("the output", out, context.device, given.scales ? Access::read : Access::write);
  check_view("the output", out.values, context.device, Access::write);
  check_float_like("the input", values, out.values, Access::read);
  require(!out.preparation.packed, "the output is marked as packed; only prepare packs");
  require(!out.format.gated_blocks,
          "the format is {}; quantize the gate and up weights before their rows alternate",
          out.format);
  require(given.scales || !out.zero_points || out.format.has_zero_points(),
          "zero points need static scales");
  require(!out.permutation, "the output has a permutation; quantize writes the columns in order");
  check_disjoint("the input", values, "the output", out);
  const bool finds_global = out.global_scale && !given.global_scale;
  require(!finds_global || (out.format.has_global_scale() && out.global_scale.rows == 1 &&
                            out.global_scale.batches == values.batches && !given.scales),
          "the global scale is not static; only NVFP4 computes one, for each whole matrix and "
          "together with the block scales");

  const Backend& backend = get_backend(context.device);
  if (out.format.has_integer_groups()) {
    require(!out.global_scale,
            "the output is {} and has a global scale; quantize takes none for it", out.format);
    if (!given.scales) backend.run(FindGroupScalesOp{values, out}, context);
    return backend.run(EncodeOp{values, out}, context);
  }
  if (finds_global) backend.find_scales({values, out, ScaleKind::global}, context);
  if (!given.scales) clear_scale_padding(out, context);
  backend.quantize(values, out, given.scales || !out.scales, false, {}, context);
}

void dequantize(const Tensor& tensor, const View& out, Stream stream) {
  const Device device = tensor.values.device;
  check_tensor("the input", tensor, device, Access::read);
  check_float_like("the output", out, tensor.values, Access::write);
  check_disjoint("the output", out, "the input", tensor);
  get_backend(device).run(DequantizeOp{tensor, out}, {device, stream});
}

void relayout(const Tensor& from, const Tensor& to, Stream stream) {
  const StreamContext context{from.values.device, stream};
  check_tensor("the input", from, context.device, Access::read);
  check_tensor("the output", to, context.device, Access::write);
  Format retiled = from.format;
  retiled.tiled_scales = to.format.tiled_scales;
  require(is_quantized(from.format.element) && retiled == to.format,
          "the input is {} and the output {}; they must be quantized alike but for tiling",
          from.format, to.format);
  const View& in = from.values;
  const View& out = to.values;
  require(in.batches == out.batches && in.rows == out.rows && in.columns == out.columns,
          "the output has {} batches of {}; it must have {} of {}", out.batches,
          Shape{out.rows, out.columns}, in.batches, Shape{in.rows, in.columns});
  const bool same_values =
      is_same_view(in, out) && from.preparation.packed == to.preparation.packed;
  const bool same_scales = is_same_view(from.scales, to.scales) && from.format == to.format;
  const bool same_zero_points =
      !from.format.has_zero_points() || is_same_view(from.zero_points, to.zero_points);
  const auto count_permutations = [](const View& view) { return view ? view.batches : 0; };
  require(count_permutations(from.permutation) == count_permutations(to.permutation),
          "the output has {} permutations; it must have the input's {}",
          count_permutations(to.permutation), count_permutations(from.permutation));
  const bool same_permutation = !from.permutation || is_same_view(from.permutation, to.permutation);
  if (!same_permutation) {
    check_view({"the output", ".permutation"}, to.permutation, context.device, Access::write);
    check_disjoint({"the output", ".permutation"}, to.permutation, "the input", from);
  }
  if (!same_values) check_disjoint("the output", out, "the input", from);
  if (!same_scales) check_disjoint({"the output", ".scales"}, to.scales, "the input", from);
  if (!same_zero_points)
    check_disjoint({"the output", ".zero_points"}, to.zero_points, "the input", from);

  const Backend& backend = get_backend(context.device);
  const Shape blocks = get_unpadded_scale_shape(from);
  if (!same_values) backend.run(CopyValuesOp{from, to}, context);
  if (!same_scales) backend.run(CopyScalesOp{from, to, blocks}, context);
  if (!same_zero_points) copy_component(from.zero_points, to.zero_points, context);
  if (!same_permutation) copy_component(from.permutation, to.permutation, context);
}

void sum_rows(const View& weights, const View& sums, Stream stream) {
  check_view("weights", weights, weights.device, Access::read);
  check_view("sums", sums, weights.device, Access::write);
  require(weights.type == Type::i8 && weights.columns <= max_integer_k,
          "weights are {} with K = {}; they must be i8 with K up to {}", weights.type,
          weights.columns, max_integer_k);
  require(sums.type == Type::i32 && sums.batches == weights.batches && sums.rows == 1 &&
              sums.columns == weights.rows,
          "sums is {}{}; it must be i32{} for each batch", sums.type,
          Shape{sums.rows, sums.columns}, Shape{1, weights.rows});
  check_disjoint("sums", sums, "weights", weights);
  get_backend(weights.device).run(SumRowsOp{weights, sums}, {weights.device, stream});
}

Format prepared_format(const Format& format, Device device) {
  Format prepared = format;
  prepared.tiled_scales = device.is_gpu() && format.has_byte_scales();
  return prepared;
}

Preparation get_default_preparation(const Format& format, int64_t k, Device device) {
  // Blackwell's own instructions read plain FP4 codes, and one copy must serve every kernel.
  const bool packs = device.is_gpu() && format.bits() == 4 && k % packing_group == 0 &&
                     (format.has_integer_groups() || device_info(device).capability < 100);
  const bool checks_range = device.is_gpu() && format.has_exponent_scales();
  return {.settled = true, .packed = packs, .fits_bf16 = checks_range, .fits_f16 = checks_range};
}

Preparation prepare_into(const Tensor& weights, const Tensor& storage, Stream stream) {
  const StreamContext context{weights.values.device, stream};
  const Format& format = weights.format;
  require(
      is_quantized(format.element),
      "the weights are {}; only quantized ones are prepared, and floats are multiplied as they are",
      format);
  require(
      !weights.zero_points || format.has_zero_points(),
      "the weights have zero points; only activations may, and weights of an asymmetric format");
  check_tensor("weights", weights, context.device, Access::read);
  check_weight_contents(weights, context);
  Tensor target = storage;
  Preparation& preparation = target.preparation;
  preparation = get_default_preparation(format, weights.values.columns, context.device);
  relayout(weights, target, stream);
  if (context.device.is_gpu() && format.has_exponent_scales())
    return run_and_read_back(preparation, context,
                             [&](Preparation* result) { return CheckRangeOp{target, result}; });
  if (context.device.is_gpu() && format.has_global_scale())
    preparation.has_negative_scales = has_byte_out_of_range(target.scales, 0, 127, context);
  synchronize(context.device, stream);
  return preparation;
}

OwnedTensor prepare(const Tensor& weights, Stream stream) {
  const View& values = weights.values;
  OwnedTensor prepared = allocate(prepared_format(weights.format, values.device), values.rows,
                                  values.columns, values.device, values.batches);
  prepared.global_scale = {};
  prepared.permutation = weights.permutation;
  prepared.preparation = prepare_into(weights, prepared, stream);
  std::vector owners{prepared.memory};
  for (View Tensor::* component : {&Tensor::global_scale, &Tensor::permutation}) {
    if (!(weights.*component)) continue;
    const OwnedTensor copy = copy_to(plain(weights.*component), values.device);
    prepared.*component = copy.values;
    owners.push_back(copy.memory);
  }
  prepared.memory = std::make_shared<decltype(owners)>(std::move(owners));
  return prepared;
}

}  // namespace quantgemm
