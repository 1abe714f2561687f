// The rules for a single format, view or tensor.
#include "format/validate.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "base/require.hpp"
#include "format/access.hpp"

namespace quantgemm {

std::string to_string(Name name) { return std::string(name.tensor) + name.part; }

namespace {

void check_distinct_elements(Name name, const View& view) {
  std::array<std::pair<int64_t, int64_t>, 3> axes{{{std::abs(view.column_stride), view.columns},
                                                   {std::abs(view.row_stride), view.rows},
                                                   {std::abs(view.batch_stride), view.batches}}};
  std::sort(axes.begin(), axes.end());
  int64_t span = 0;
  for (const auto& [stride, extent] : axes) {
    require(extent == 1 || stride > span,
            "{} has a stride of {}; the elements of an output must not overlap", name, stride);
    span += (extent - 1) * stride;
  }
}

bool is_supported(const Format& format) {
  const bool per_row = format.block_rows == 1;
  if (format.has_integer_groups()) {
    return is_float(format.scale) && per_row && format.block_k >= 0 &&
           format.block_k % packing_group == 0;
  }
  if (format.has_global_scale())
    return format.scale == formats::nvfp4.scale && format.element == formats::nvfp4.element &&
           per_row && format.block_k == formats::nvfp4.block_k;
  if (format.has_exponent_scales())
    return is_float_code(format.element) && per_row && format.block_k == formats::mxfp4.block_k;
  if (format.scale == Type::f32)
    return is_quantized(format.element) && format.bits() == 8 && format.block_rows >= 0 &&
           format.block_k >= 0;
  return format.scale == Type::none && (is_float(format.element) || is_float_code(format.element) ||
                                        format.element == Type::i8 || format.element == Type::i32);
}

/// Checks scales or zero points, of which there is one for each block.
void check_block_view(Name name, const View& view, Type type, const Tensor& tensor, Access access) {
  const Format& format = tensor.format;
  require(view.type == type, "{} is {}; {} needs {}", name, view.type, format, type);
  if (!view) return;
  check_view(name, view, tensor.values.device, access);
  const Shape expected = scale_shape(format, tensor.values.rows, tensor.values.columns);
  require(view.rows == expected.rows && view.columns == expected.columns,
          "{} has shape {}; {} values of shape {} need {}", name, get_shape(view), format,
          get_shape(tensor.values), expected);
  require(view.batches == tensor.values.batches || (view.batches == 1 && access == Access::read),
          "{} has {} batches; the values have {}", name, view.batches, tensor.values.batches);
  require(!format.tiled_scales || element_count(view) == 0 ||
              (view.column_stride == 1 && view.row_stride == view.columns),
          "{} has a row stride of {}; tiled scales must be contiguous", name, view.row_stride);
}

void check_scales(const char* name, const Tensor& tensor, Access access) {
  check_block_view({name, ".scales"}, tensor.scales, tensor.format.scale, tensor, access);
}

void check_optional_components(const char* name, const Tensor& tensor, Access access) {
  const Shape per_row{tensor.values.rows, 1};
  const Format& format = tensor.format;
  check_optional({name, ".global_scale"}, tensor.global_scale, Type::f32, per_row, tensor.values);
  if (format.has_zero_points()) {
    check_block_view({name, ".zero_points"}, tensor.zero_points, format.zero_point, tensor, access);
  } else {
    require(
        !tensor.zero_points || accumulates_integers(format, format),
        "{} is {}; zero points need INT8 with scales per row or tensor, or an asymmetric format",
        name, format);
    check_optional({name, ".zero_points"}, tensor.zero_points, Type::i32, per_row, tensor.values);
  }
  if (!tensor.permutation) return;
  const Shape columns{1, tensor.values.columns};
  require(format.has_integer_groups(), "{} is {}; a permutation needs integer groups, such as int4",
          name, format);
  check_optional({name, ".permutation"}, tensor.permutation, Type::i32, columns, tensor.values);
  require(tensor.permutation.columns == columns.columns,
          "{}.permutation has shape {}; it must be {}", name, get_shape(tensor.permutation),
          columns);
}

}  // namespace

void check_format(const char* name, const Format& format) {
  require(format.element != Type::none,
          "{} is missing or has no format; plain(view) makes a tensor of floats", name);
  require(is_supported(format),
          "{} has {} elements and {} scales per {}; f32 scales go with 8-bit elements, e4m3 scales "
          "with e2m1 per [1,16], ue8m0 scales with FP4, FP6 or FP8 per [1,32], and float scales "
          "with INT4 or INT8 per row or per [1,a multiple of 32]",
          name, format.element, format.scale, Shape{format.block_rows, format.block_k});
  require(
      !format.has_zero_points() || (format.zero_point == Type::i8 && format.has_integer_groups()),
      "{} has {} zero points and {} elements; zero points must be i8, for scaled INT4 or INT8",
      name, format.zero_point, format.element);
  require(!format.tiled_scales || format.has_byte_scales(),
          "{} is {}; only NVFP4 and MX scales can be tiled", name, format);
  require(!format.gated_blocks || (format.blocked() && format.block_rows > 1),
          "{} is {}; only blocks of several rows and a part of K can be gated", name, format);
}

void check_shape(Name name, int64_t batches, Shape shape) {
  const auto fits = [](int64_t extent) { return extent >= 0 && extent <= max_extent; };
  require(fits(batches) && fits(shape.rows) && fits(shape.columns) &&
              double(batches) * double(shape.rows) * double(shape.columns) <= double(max_elements),
          "{} has {} batches of {}; each extent must be from 0 to {}, with at most 2^40 elements "
          "in all",
          name, batches, shape, max_extent);
}

void check_row_length(const char* name, const Format& format, int64_t k) {
  const int multiple = get_row_multiple(format);
  require(k % multiple == 0,
          "{} has rows of {} elements; {} needs a multiple of {}, so that no block is cut", name, k,
          format, multiple);
}

void check_view(Name name, const View& view, Device device, Access access) {
  require(view.type != Type::none && int(view.type) < type_count,
          "{} is missing or has an unknown type", name);
  require(view.device == device, "{} is on {}; it must be on {} with the other operands", name,
          view.device, device);
  check_shape(name, view.batches, get_shape(view));
  if (element_count(view) == 0) return;
  require(view.data != nullptr, "{} is a null pointer but has shape {}", name, get_shape(view));
  const double reach = std::abs(double(view.batch_stride)) * double(view.batches - 1) +
                       std::abs(double(view.row_stride)) * double(view.rows - 1) +
                       std::abs(double(view.column_stride)) * double(view.columns - 1);
  require(reach < 0x1p48, "{} has strides that reach {} elements; the limit is 2^48", name, reach);
  const int bits = info(view.type).bits;
  if (bits < 8) {
    require(view.column_stride == 1 && view.row_stride % 8 * bits % 8 == 0 &&
                view.batch_stride % 8 * bits % 8 == 0,
            "{} has strides {}; rows of {} must be contiguous and start on a byte", name,
            Shape{view.row_stride, view.column_stride}, view.type);
  } else {
    require(reinterpret_cast<std::uintptr_t>(view.data) % (bits / 8) == 0,
            "{} is at {}; {} must be aligned to {} bytes", name, view.data, view.type, bits / 8);
  }
  if (access == Access::write) check_distinct_elements(name, view);
}

void check_optional(Name name, const View& view, Type type, Shape full, const View& owner) {
  if (!view) return;
  check_view(name, view, owner.device, Access::read);
  require(view.type == type, "{} is {}; it must be {}", name, view.type, type);
  require((view.rows == 1 || view.rows == full.rows) &&
              (view.columns == 1 || view.columns == full.columns),
          "{} has shape {}; it must be [1,1] or {}", name, get_shape(view), full);
  require(view.batches == 1 || view.batches == owner.batches,
          "{} has {} batches; it must have 1 or {}", name, view.batches, owner.batches);
}

void check_tensor(const char* name, const Tensor& tensor, Device device, Access access) {
  check_format(name, tensor.format);
  check_view(name, tensor.values, device, access);
  require(tensor.values.type == tensor.format.element, "{} holds {}; {} needs {}", name,
          tensor.values.type, tensor.format, tensor.format.element);
  check_row_length(name, tensor.format, tensor.values.columns);
  require(!tensor.preparation.packed ||
              (tensor.format.bits() == 4 && tensor.values.columns % packing_group == 0),
          "{} is marked as packed; only 4-bit rows of a multiple of 32 can be", name);
  require(!tensor.format.gated_blocks || tensor.values.rows % (int64_t{2} * gate_run) == 0,
          "{} has {} rows; {} needs a multiple of {}", name, tensor.values.rows, tensor.format,
          2 * gate_run);
  check_scales(name, tensor, access);
  check_optional_components(name, tensor, access);
}

void check_input_to_quantize(const Tensor& a, Device device) {
  check_view("a", a.values, device, Access::read);
  require(!a.scales || !a.format.blocked(),
          "a has scales but is float; {} block scales are always computed", a.format);
  require(a.scales || !a.zero_points,
          "a has zero points but no scales; zero points need static scales");
  if (a.scales) check_scales("a", a, Access::read);
  check_optional_components("a", a, Access::read);
}

void check_scaled_by_row(const char* name, const Tensor& input) {
  const Format& format = input.format;
  require(!format.has_global_scale() || input.global_scale,
          "{} is quantized to {} with a global scale computed from all rows; batch_invariant needs "
          "a static one",
          name, format);
  require(format.scale == Type::none || format.block_rows == 1 || input.scales,
          "{} is quantized to {} with scales computed from several rows; batch_invariant needs "
          "them static or per row",
          name, format);
}

void check_float_like(const char* name, const View& view, const View& like, Access access) {
  check_view(name, view, like.device, access);
  require(is_float(view.type), "{} is {}; it must be f32, f16 or bf16", name, view.type);
  require(view.batches == like.batches && view.rows == like.rows && view.columns == like.columns,
          "{} has {} batches of {}; it must have {} of {}", name, view.batches, get_shape(view),
          like.batches, get_shape(like));
}

void check_workspace(const void* data, std::size_t bytes, std::size_t required_bytes) {
  require(required_bytes == 0 || (bytes >= required_bytes && data != nullptr &&
                                  reinterpret_cast<std::uintptr_t>(data) % 16 == 0),
          "the workspace has {} bytes at {}; the plan needs {}, aligned to 16", bytes, data,
          required_bytes);
}

}  // namespace quantgemm
