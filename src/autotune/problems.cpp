// The problems of a model's layers.
#include <algorithm>
#include <set>

#include "backend/backend.hpp"
#include "base/require.hpp"
#include "format/arena.hpp"
#include "format/validate.hpp"
#include "quantgemm/quantize.hpp"
#include "quantgemm/tune.hpp"

namespace quantgemm {
namespace {

using std::int64_t;

Format get_weight_format(const Scheme& scheme, const LayerShape& layer, Type floats) {
  if (layer.weight_format && accepts_weight_format(scheme, *layer.weight_format))
    return *layer.weight_format;
  Format format = scheme.weights;
  // A layer that is quantized from floats stores its group scales in their type.
  const auto is_this_scheme = [&](const Scheme& known) {
    return known.name == scheme.name && known.weights == format;
  };
  if (format.has_integer_groups() && std::ranges::any_of(schemes(), is_this_scheme))
    format.scale = floats;
  return format;
}

/// The CPU keeps the scales of integer groups row-major, which `Problem::b_aligned` excludes.
bool are_prepared_scales_aligned(const Format& format, const LayerShape& layer, Device device) {
  if (!format.has_integer_groups()) return true;
  const int64_t batches = std::max(layer.experts, 1);
  check_shape("b", batches, {layer.n, layer.k});
  return has_aligned_columns(
      Arena(nullptr, device).tensor(format, batches, {layer.n, layer.k}).scales);
}

}  // namespace

bool accepts_weight_format(const Scheme& scheme, const Format& format) {
  return format.element == scheme.weights.element &&
         (!format.has_integer_groups() || !scheme.activations ||
          scheme.weights.has_integer_groups());
}

std::vector<LayerShape> paired_layers(const std::vector<int64_t>& k,
                                      const std::vector<int64_t>& n) {
  require(!k.empty() && k.size() == n.size(),
          "K has {} values and N has {}; they are pairs, so they must have the same number, at "
          "least one",
          k.size(), n.size());
  std::vector<LayerShape> layers;
  std::set<std::pair<int64_t, int64_t>> seen;
  for (std::size_t i = 0; i < k.size(); ++i) {
    if (seen.emplace(n[i], k[i]).second) layers.push_back({.n = n[i], .k = k[i]});
  }
  return layers;
}

Problem layer_problem(const Scheme& scheme, const LayerShape& layer, int64_t tokens, Device device,
                      Type floats) {
  require(is_float(floats), "the layer's type is {}; it must be bf16, f16 or f32", floats);
  require(tokens >= 1 && tokens <= max_extent && layer.n >= 1 && layer.k >= 1,
          "M, N and K are {}, {} and {}; each must be from 1 to {}", tokens, layer.n, layer.k,
          max_extent);
  const bool grouped = layer.experts != 0;
  require(layer.experts_per_token >= 1 && layer.experts_per_token <= (grouped ? layer.experts : 1),
          "experts_per_token is {} and experts is {}; it must be from 1 to the expert count",
          layer.experts_per_token, layer.experts);
  // Throws if there is no such GPU.
  if (device.is_gpu()) device_info(device);
  const int64_t row_count = tokens * layer.experts_per_token;
  const Format activations = scheme.activations.value_or(Format{floats});
  Format weights = prepared_format(get_weight_format(scheme, layer, floats), device);
  const bool has_permutation = layer.activation_order && weights.has_integer_groups();
  // An expert layer pads its rows, and quantizes 8-bit tokens before it scatters them, unless the
  // GEMM has to gather their columns.
  const bool is_input_quantized =
      grouped && layer.gated && is_float(activations.scale) && !has_permutation;
  const auto are_rows_aligned = [&](int64_t length) {
    return grouped || row_count == 1 || length * info(floats).bits % 128 == 0;
  };
  weights.gated_blocks = layer.gated && weights.blocked() && weights.block_rows > 1;
  const Problem problem{.device = device,
                        .m = row_count,
                        .n = layer.n,
                        .k = layer.k,
                        .a = activations,
                        .b = weights,
                        .d = Format{floats},
                        .input = is_input_quantized ? activations.element : floats,
                        .preparation = get_default_preparation(weights, layer.k, device),
                        .a_aligned = are_rows_aligned(layer.k),
                        .b_aligned = are_prepared_scales_aligned(weights, layer, device),
                        .d_aligned = are_rows_aligned(layer.gated ? layer.n / 2 : layer.n),
                        .splits_outliers = !grouped && scheme.outlier_threshold != no_outliers,
                        .grouping = grouped ? Grouping::offsets : Grouping::none,
                        .groups = layer.experts,
                        .expected_rows = grouped ? row_count : 0,
                        .activation = layer.gated ? Activation::swiglu : Activation::none,
                        .has_permutation = has_permutation};
  check_problem(problem);
  return problem;
}

std::vector<Problem> layer_problems(const Scheme& scheme, const std::vector<LayerShape>& layers,
                                    int64_t first, int64_t last, Device device, Type floats) {
  token_ladder(first, last);  // Validates the range.
  std::vector<Problem> problems;
  for (const LayerShape& layer : layers) {
    layer_problem(scheme, layer, last, device, floats);  // Validates the divisor below.
    const int64_t rows_per_token = layer.experts_per_token;
    for (int64_t tokens = first; tokens <= last; ++tokens) {
      tokens = std::min(last, token_bucket(tokens * rows_per_token) / rows_per_token);
      problems.push_back(layer_problem(scheme, layer, tokens, device, floats));
    }
  }
  return problems;
}

std::vector<Problem> paddle_problems(const std::vector<LayerShape>& layers, int64_t first,
                                     int64_t last, Device device) {
  const Format codes{Type::i8};
  std::vector<Problem> problems;
  for (const LayerShape& layer : layers) {
    require(layer.experts == 0, "layer '{}' has experts; Paddle's CSV holds only dense layers",
            layer.name);
    for (const int64_t m : token_ladder(first, last)) {
      problems.push_back({device, 1, m, layer.n, layer.k, codes, codes, formats::i32, Type::i8});
      check_problem(problems.back());
    }
  }
  return problems;
}

}  // namespace quantgemm
