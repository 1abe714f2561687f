// Argument validation. Back ends rely on these and check nothing themselves.
#pragma once

#include <string>

#include "base/require.hpp"
#include "format/limits.hpp"
#include "quantgemm/problem.hpp"

namespace quantgemm {

enum class Access : std::uint8_t { read, write };

/// An argument's name, concatenated only when a message needs it.
struct Name {
  Name(const char* tensor, const char* part = "") : tensor(tensor), part(part) {}  // NOLINT
  const char* tensor;
  const char* part;
};

std::string to_string(Name name);

void check_format(const char* name, const Format& format);
void check_shape(Name name, std::int64_t batches, Shape shape);
/// That `format` can code rows of `k` elements.
void check_row_length(const char* name, const Format& format, std::int64_t k);
void check_view(Name name, const View& view, Device device, Access access);
/// A view, if given, whose rows and columns each number either one or those of `full`.
void check_optional(Name name, const View& view, Type type, Shape full, const View& owner);
void check_tensor(const char* name, const Tensor& tensor, Device device, Access access);
/// Float values under a quantized format.
void check_input_to_quantize(const Tensor& a, Device device);
/// That quantizing `input` computes no scale from more than one row.
void check_scaled_by_row(const char* name, const Tensor& input);
/// That `view` is float and has the extents of `like`.
void check_float_like(const char* name, const View& view, const View& like, Access access);
/// That no element of `output` can share memory with one of `input`.
void check_disjoint(Name output_name, const View& output, Name input_name, const View& input);
void check_disjoint(Name output_name, const View& output, const char* input_name,
                    const Tensor& input);
void check_group_list(const Operands& operands);
void check_workspace(const void* data, std::size_t bytes, std::size_t required_bytes);
void check_problem(const Problem& problem);

}  // namespace quantgemm

template <>
struct std::formatter<quantgemm::Name> : quantgemm::StringFormatter {};
