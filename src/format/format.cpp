#include "quantgemm/format.hpp"

#include <array>
#include <charconv>
#include <utility>

#include "base/require.hpp"
#include "format/validate.hpp"

namespace quantgemm {
namespace {

constexpr auto named_formats = std::to_array<std::pair<std::string_view, Format>>({
    {"f32", formats::f32},
    {"f16", formats::f16},
    {"bf16", formats::bf16},
    {"i32", formats::i32},
    {"int8", formats::int8},
    {"int4", formats::int4},
    {"fp8", formats::fp8},
    {"nvfp4", formats::nvfp4},
    {"mxfp4", formats::mxfp4},
    {"mxfp6", formats::mxfp6},
    {"mxfp8", formats::mxfp8},
});

struct Modifier {
  std::string_view name;
  void (*apply)(Format&);
};

constexpr auto modifiers = std::to_array<Modifier>({
    {"tensor", [](Format& f) { f.block_rows = f.block_k = whole; }},
    {"unscaled", [](Format& f) { f = Format{f.element}; }},
    {"tiled", [](Format& f) { f.tiled_scales = true; }},
    {"untiled", [](Format& f) { f.tiled_scales = false; }},
    {"multiplier", [](Format& f) { f.global_divides = false; }},
    {"gated", [](Format& f) { f.gated_blocks = true; }},
    {"asymmetric", [](Format& f) { f.zero_point = Type::i8; }},
    {"floor", [](Format& f) { f.mx_rule = MxRule::floor; }},
    {"even", [](Format& f) { f.mx_rule = MxRule::even; }},
});

bool parse_extent(std::string_view text, std::int32_t& extent) {
  extent = whole;
  if (text == "all") return true;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), extent);
  return error == std::errc{} && end == text.data() + text.size() && extent > 0;
}

bool apply_modifier(std::string_view word, Format& format) {
  for (const Modifier& modifier : modifiers) {
    if (word == modifier.name) {
      modifier.apply(format);
      return true;
    }
  }
  for (int index = 0; index < type_count; ++index) {
    const Type type = Type(index);
    if (word == info(type).name && (is_float_code(type) || is_float(type))) {
      (is_float(type) ? format.scale : format.element) = type;
      return true;
    }
  }
  const std::size_t cross = word.find('x');
  return cross != std::string_view::npos &&
         parse_extent(word.substr(0, cross), format.block_rows) &&
         parse_extent(word.substr(cross + 1), format.block_k);
}

/// The named format that needs the fewest modifiers to become `format`.
const std::pair<std::string_view, Format>& find_nearest_named(const Format& format) {
  const auto similarity = [&](const Format& named) {
    const bool same_kind = is_quantized(named.element) == is_quantized(format.element);
    if (format.has_integer_groups()) return int(named.element == format.element);
    return 8 * int(same_kind && named.scale == format.scale) +
           2 * int(named.element == format.element) +
           int(is_fp8(named.element) && !is_integer_code(format.element));
  };
  const auto* best = named_formats.data();
  for (const auto& named : named_formats) {
    if (similarity(named.second) > similarity(best->second)) best = &named;
  }
  return *best;
}

[[noreturn]] void fail_unknown_name(std::string_view text) {
  for (const Scheme& scheme : schemes()) {
    require(scheme.name != text,
            "format is '{}', which is a scheme; its weights are {} and its activations {}", text,
            scheme.weights, scheme.activations.value_or(formats::bf16));
  }
  std::string names;
  for (const auto& [name, format] : named_formats)
    names += std::format("{}{}", names.empty() ? "" : ", ", name);
  fail("format is '{}'; it must start with one of {}", text, names);
}

}  // namespace

Format parse_format(std::string_view text) {
  std::size_t colon = text.find(':');
  const std::string_view name = text.substr(0, colon);
  Format format;
  for (const auto& [known, value] : named_formats) {
    if (name == known) format = value;
  }
  if (format.element == Type::none) fail_unknown_name(text);
  while (colon != std::string_view::npos) {
    const std::size_t start = colon + 1;
    colon = text.find(':', start);
    const std::string_view word = text.substr(start, colon - start);
    require(apply_modifier(word, format),
            "format '{}' has the modifier '{}'; it must be an element type (e4m3, e5m2, e2m3, "
            "e3m2, e2m1), a scale type (f32, f16, bf16), a block such as 1x128, tensor, unscaled, "
            "asymmetric, tiled, untiled, multiplier, gated, floor or even",
            text, word);
  }
  check_format("format", format);
  return format;
}

std::string to_string(const Format& format) {
  if (format.element == Type::none) return "none";
  const auto& [name, named] = find_nearest_named(format);
  const auto extent = [](std::int32_t value) {
    return value == whole ? "all" : std::to_string(value);
  };
  std::string text(name);
  if (format.element != named.element) text += std::format(":{}", format.element);
  if (format.scale == Type::none) {
    if (named.scale != Type::none) text += ":unscaled";
  } else if (format.block_rows == whole && format.block_k == whole) {
    text += ":tensor";
  } else if (format.block_rows != named.block_rows || format.block_k != named.block_k) {
    text += std::format(":{}x{}", extent(format.block_rows), extent(format.block_k));
  }
  if (is_float(format.scale) && format.scale != named.scale)
    text += std::format(":{}", format.scale);
  if (format.has_zero_points()) text += ":asymmetric";
  if (format.tiled_scales) text += ":tiled";
  if (!format.global_divides) text += ":multiplier";
  if (format.gated_blocks) text += ":gated";
  if (format.mx_rule != MxRule::ceil) text += format.mx_rule == MxRule::floor ? ":floor" : ":even";
  return text;
}

const std::vector<Scheme>& schemes() {
  static const std::vector<Scheme> table = [] {
    std::vector<Scheme> list;
    for (const char* name : {"int8", "fp8", "mxfp8", "nvfp4", "mxfp4"}) {
      const Format format = parse_format(name);
      list.push_back({name, format, format});
      list.push_back({std::format("{}-a16", name), format, std::nullopt});
    }
    list.push_back({"llm.int8", formats::int8, formats::int8, 6});
    list.push_back({"fp8-block", parse_format("fp8:128x128"), parse_format("fp8:1x128")});
    list.push_back({"int4-a16", formats::int4, std::nullopt});
    list.push_back({"int4-a8", formats::int4, formats::int8});
    list.push_back({"mxfp4-a8", formats::mxfp4, formats::fp8});
    return list;
  }();
  return table;
}

const Scheme& find_scheme(std::string_view name) {
  std::string known;
  for (const Scheme& scheme : schemes()) {
    if (scheme.name == name) return scheme;
    known += (known.empty() ? "" : ", ") + scheme.name;
  }
  fail("scheme is '{}'; it must be one of {}", name, known);
}

}  // namespace quantgemm
