// Layers of synthetic models, to fit and evaluate the cost models on.
#pragma once

#include <cmath>
#include <random>

#include "format/codec.hpp"
#include "quantgemm/tune.hpp"

namespace quantgemm::tuning {

struct Family {
  std::string name;
  std::vector<std::string> schemes;
  bool experts = false;
  bool few_tokens = false;  ///< As many as a kernel can quantize itself.
};

/// One for each of the Hopper kernel's mainloops and weight widths.
inline const std::vector<Family> families{
    {"int8", {"int8"}},
    {"llm.int8", {"llm.int8"}},
    {"fp8", {"fp8", "fp8-block"}},
    {"4-bit", {"nvfp4-a16", "mxfp4-a16", "nvfp4-a16", "mxfp4-a16", "nvfp4", "mxfp4"}},
    {"int4", {"int4-a16"}},
    {"w4a8", {"int4-a8", "mxfp4-a8"}},
    {"w4a8-experts", {"int4-a8", "mxfp4-a8"}, true},
    {"fused", {"int8", "fp8", "fp8-block", "int4-a8", "mxfp4-a8"}, false, true},
    {"8-bit decoded", {"int8-a16", "fp8-a16", "mxfp8-a16", "mxfp8"}},
    {"experts",
     {"int8", "fp8", "fp8-block", "nvfp4-a16", "mxfp4-a16", "int8-a16", "int4-a16"},
     true},
};

class RandomProblems {
 public:
  RandomProblems(unsigned seed, Device device) : random_(seed), device_(device) {}

  /// Several token counts, since making a layer's weights takes as long as timing one.
  std::vector<Problem> draw_layer_problems(const Family& family) {
    const Scheme& scheme = find_scheme(family.schemes[random_() % family.schemes.size()]);
    const LayerShape layer = family.experts ? draw_expert_layer() : draw_dense_layer();
    std::vector<Problem> problems;
    if (family.few_tokens) {
      for (const int64_t tokens : {1, 2, 4})
        problems.push_back(layer_problem(scheme, layer, tokens, device_));
      return problems;
    }
    // A quarter come already quantized, as other libraries' calls do, half of them unprepared.
    const bool quantized = is_one_in(4) && scheme.outlier_threshold == no_outliers &&
                           scheme.weights.scale == Type::f32;
    const bool prepared = !quantized || is_one_in(2);
    for (const auto& [min_tokens, max_tokens] :
         {std::pair{1, 32}, {17, 160}, {97, 600}, {400, 8192}}) {
      const double operations = 2.0 * double(layer.n * layer.k * layer.experts_per_token);
      const int64_t tokens =
          std::min(draw_token_count(min_tokens, max_tokens), int64_t(6e11 / operations));
      Problem& problem = problems.emplace_back(layer_problem(scheme, layer, tokens, device_));
      if (quantized) problem.input = problem.a.element;
      problem.preparation.settled = prepared;
    }
    return problems;
  }

 private:
  bool is_one_in(int count) { return random_() % count == 0; }
  int64_t draw_integer(int low, int high) { return low + int64_t(random_() % (high - low + 1)); }
  int64_t draw_log_uniform(double low, double high) {
    return std::llround(low * std::pow(high / low, double(draw_integer(0, 1000)) / 1000));
  }

  /// A third are bucket bounds, and a third exceed one by 1.
  int64_t draw_token_count(int min_tokens, int max_tokens) {
    const int64_t tokens = draw_log_uniform(min_tokens, max_tokens);
    return is_one_in(3) ? tokens : token_bucket(tokens) + draw_integer(0, 1);
  }

  /// A projection or the vocabulary head of a decoder that is split over 1 to 8 GPUs.
  LayerShape draw_dense_layer() {
    const int64_t hidden = round_up(draw_log_uniform(1000, 12000), is_one_in(4)   ? 64
                                                                   : is_one_in(2) ? 256
                                                                                  : 1024);
    const int64_t gpus = int64_t{1} << draw_integer(0, hidden > 4096 ? 3 : 1);
    const int64_t heads = round_up(hidden / gpus, 64);
    const int64_t width =
        round_up(hidden * draw_integer(20, 40) / 8 / gpus, is_one_in(3) ? 32 : 256);
    if (is_one_in(10))
      return {.n = draw_log_uniform(2e7, 2e8) / hidden | draw_integer(0, 1), .k = hidden};
    const std::array<LayerShape, 5> layers{
        {{.n = heads + 256 * draw_integer(1, 8 / int(gpus)), .k = hidden},
         {.n = hidden, .k = heads},
         {.n = std::min<int64_t>(2 * width, 32768), .k = hidden},
         {.n = width, .k = hidden},
         {.n = hidden, .k = width}}};
    return layers.at(random_() % layers.size());
  }

  LayerShape draw_expert_layer() {
    const int experts = 8 << draw_integer(0, 4);
    const int64_t hidden = 512 * draw_integer(3, 14);
    const int64_t width = round_up(draw_log_uniform(5e7, 3e8) / hidden / experts, 128);
    const bool up = is_one_in(2);
    return {.n = up ? 2 * width : hidden,
            .k = up ? hidden : width,
            .experts = experts,
            .experts_per_token = int(draw_integer(1, std::min(8, experts / 4))),
            .gated = up};
  }

  std::mt19937 random_;
  Device device_;
};

}  // namespace quantgemm::tuning
