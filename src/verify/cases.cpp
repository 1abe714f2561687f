#include "verify/cases.hpp"

#include "format/validate.hpp"
#include "gemm/epilogue.hpp"
#include "gemm/group_index.hpp"

namespace quantgemm::verify {

namespace {

class RandomSource {
 public:
  explicit RandomSource(unsigned seed) : random_(seed) {}

  std::int32_t draw_below(int64_t end) { return std::int32_t(random_() % end); }
  int64_t draw_up_to(int64_t max_value) { return 1 + draw_below(max_value); }
  bool is_one_in(int64_t count) { return draw_below(count) == 0; }
  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[draw_below(int64_t(options.size()))];
  }

 private:
  std::mt19937 random_;
};

/// Group sizes are often zero or a multiple of the tile, and sometimes out of range.
std::vector<std::int32_t> draw_index(const Case& c, RandomSource& random) {
  const auto size = [&](int64_t max_value) {
    const std::int32_t any = random.draw_below(max_value + 1);
    return random.pick({any, any, any, 0, any / 64 * 64, any % 9});
  };
  const int64_t share = 3 * c.m / c.batches + 1;
  std::vector<std::int32_t> index;
  while (int64_t(index.size()) < (c.grouping == Grouping::row_ids ? c.m : c.batches)) {
    if (c.grouping == Grouping::row_ids) {
      const int64_t end = std::min<int64_t>(c.m, int64_t(index.size()) + size(share));
      index.resize(end, random.draw_below(c.batches + 2) - 1);
    } else if (c.grouping == Grouping::masked) {
      index.push_back(size(c.m));
    } else {
      index.push_back((index.empty() ? 0 : index.back()) + size(share));
    }
  }
  if (!index.empty() && random.is_one_in(8))
    index.at(random.draw_below(int64_t(index.size()))) = random.pick({-3, 1 << 30});
  return index;
}

void draw_group_format(Format& format, RandomSource& random) {
  format.block_k = random.pick({32, 64, 128, 128, whole, random.pick({96, 256})});
  format.scale = random.pick({Type::f16, Type::bf16, Type::f32});
  format.zero_point = random.pick({Type::none, Type::i8});
}

void draw_group_contents(Case& c, RandomSource& random) {
  c.negative_scales = random.is_one_in(2);
  if (is_float(c.a.element) && random.is_one_in(3))
    c.activation_order = random.pick({ActivationOrder::shared, ActivationOrder::per_batch});
}

/// Mostly what the tuned kernels need. Unless it is the group size, the last group may be partial.
int draw_k_multiple(const Case& c, RandomSource& random) {
  if (c.b.has_integer_groups()) {
    const int minimum = std::max(get_row_multiple(c.a), get_row_multiple(c.b));
    return random.pick({minimum, 32, 32, 128, 128});
  }
  const bool has_small_blocks = get_row_multiple(c.a) > 1 || get_row_multiple(c.b) > 1;
  const bool allows_16 = c.b.has_global_scale() && random.is_one_in(6);
  return has_small_blocks ? (allows_16 ? 16 : 32) : random.pick({1, 16});
}

void draw_output(Case& c, const Family& family, RandomSource& random) {
  const bool integers = accumulates_integers(c.a, c.b) && !family.outliers;
  c.d = random.is_one_in(3)
            ? parse_format(random.pick({"f32", "f32", integers ? "i32" : "f32", "nvfp4:tiled",
                                        "nvfp4", "mxfp8", "mxfp4:tiled", "mxfp6"}))
            : random.pick({formats::bf16, formats::f16});
  if (is_float(c.d.element) && random.is_one_in(4)) {
    c.activation = random.pick(
        {Activation::swiglu, Activation::geglu, Activation::geglu_tanh, Activation::gpt_oss});
  }
  if (!family.outliers && random.is_one_in(2)) {
    c.grouping =
        random.pick({Grouping::offsets, Grouping::offsets, Grouping::row_ids, Grouping::masked});
  }
  c.transposed_output =
      is_quantized(c.d.element) && !is_contiguous(c.grouping) && random.is_one_in(3);
}

void draw_shape(Case& c, const Family& family, RandomSource& random) {
  const bool grouped = c.grouping != Grouping::none;
  c.m = random.draw_up_to(random.pick({2, 20, 80, 300, 600}));
  c.n = random.draw_up_to(random.pick({40, 300, 600}));
  c.k = random.draw_up_to(random.pick({100, 700, 2400}));
  c.batches = grouped                                   ? random.draw_up_to(random.pick({3, 8}))
              : random.is_one_in(5) && !family.outliers ? 3
                                                        : 1;
  // With more tiles than SMs, persistent CTAs compute several tiles, even the largest.
  if (random.is_one_in(6)) {
    c.m = random.draw_up_to(is_contiguous(c.grouping) ? 600 : 6);
    c.n = random.draw_up_to(16);
    c.k = random.draw_up_to(random.pick({64, 64, 300}));
    if (family.outliers) {
      c.n = 17000 + random.draw_up_to(2000);
    } else {
      c.batches = 132 + random.draw_up_to(random.pick({20, 20, 400}));
    }
  }
  if (random.is_one_in(50)) *random.pick({&c.m, &c.n, &c.k}) = 0;

  c.n = round_up(c.n, is_quantized(c.d.element) ? c.d.block_k : random.pick({1, 8, 8}));
  if (c.activation != Activation::none || c.b.gated_blocks) c.n = round_up(c.n, 2 * gate_run);
  c.k = round_up(c.k, draw_k_multiple(c, random));
  if (c.transposed_output) c.m = round_up(c.m, c.d.block_k);
  c.shared_weights = !grouped && random.is_one_in(2);
  c.shared_activations = !grouped && random.is_one_in(6);
  if (!grouped) return;
  c.index = draw_index(c, random);
  c.expected_rows = random.pick({0, random.draw_below(c.m + 1)});
  c.settled_index = random.is_one_in(2);
}

void draw_layouts(Case& c, RandomSource& random) {
  using enum Layout;
  for (Layout* layout : {&c.a_layout, &c.b_layout, &c.d_layout}) {
    *layout = random.is_one_in(7) ? random.pick({shifted, column_major, half_aligned})
                                  : random.pick({padded, padded, dense});
  }
  for (Layout* layout : {&c.scale_layout, &c.c_layout})
    *layout = random.pick({dense, dense, padded, column_major, shifted, half_aligned});
  c.prepared = is_quantized(c.b.element) && random.is_one_in(2);
}

void draw_epilogue_terms(Case& c, const Family& family, RandomSource& random) {
  using enum Type;
  if (family.outliers) {
    c.input = random.pick({bf16, bf16, f16, f16, f32});
    c.outlier_columns = random.pick({0, 1, 6, 17, 40, 70, 128, 130, int(c.k)});
  } else if (is_quantized(c.a.element) && random.is_one_in(2)) {
    c.input = random.pick({bf16, f16, f32});
    c.static_scales =
        (c.a.blocked() ? c.a.has_global_scale() : c.a.scale == f32) && random.is_one_in(3);
  }
  c.row_global_scales = c.b.has_global_scale() && random.is_one_in(4);
  const bool scales_span_rows = c.a.block_rows != 1 || c.a.has_global_scale();
  const bool computes_scales = c.input != none && !c.static_scales;
  c.batch_invariant =
      !(computes_scales && scales_span_rows) && !c.transposed_output && random.is_one_in(8);
  if (c.d.element == i32) return;
  c.bias = random.pick({none, bf16, f16, f32});
  if (c.activation == Activation::none && random.is_one_in(6)) c.c = random.pick({f32, bf16, f16});
  c.device_alpha = random.is_one_in(4);
  c.zero_points = accumulates_integers(c.a, c.b) && !computes_scales && random.is_one_in(4);
  c.weight_sums = c.zero_points && random.is_one_in(2);
}

}  // namespace

const std::vector<Family>& get_families() {
  static const std::vector<Family> list{
      {"int8", {{"int8", "int8"}, {"int8:tensor", "int8"}, {"int8", "int8:tensor"}}},
      {"llm.int8", {{"int8", "int8"}}, true},
      {"fp8",
       {{"fp8", "fp8"},
        {"fp8:e5m2", "fp8:tensor"},
        {"fp8:tensor", "fp8:e5m2"},
        {"fp8:e5m2", "fp8:e5m2"}}},
      {"block",
       {{"fp8:1x128", "fp8:128x128"},
        {"fp8:1x128", "fp8:1x128"},
        {"int8:1x128", "int8:128x128"},
        {"fp8:e5m2:64x128", "fp8:32x128"},
        {"fp8:1x128", "fp8:128x128:gated"},
        {"fp8:3x40", "fp8:5x96"},
        {"int8", "int8:1x64"}}},
      {"nvfp4",
       {{"bf16", "nvfp4"},
        {"f16", "nvfp4:tiled"},
        {"nvfp4:tiled", "nvfp4:tiled"},
        {"nvfp4", "nvfp4:multiplier"},
        {"fp8", "nvfp4"}}},
      {"mxfp4",
       {{"bf16", "mxfp4:tiled"},
        {"f16", "mxfp4"},
        {"mxfp4:tiled", "mxfp4:tiled"},
        {"mxfp8", "mxfp4"},
        {"mxfp6", "mxfp4:floor"},
        {"mxfp6:e3m2", "mxfp4"}}},
      {"mxfp8",
       {{"bf16", "mxfp8"},
        {"f16", "mxfp8"},
        {"mxfp8", "mxfp8:tiled"},
        {"mxfp8:e5m2", "mxfp8:e5m2"},
        {"mxfp6:e3m2", "mxfp6"}}},
      {"a16",
       {{"bf16", "int8"},
        {"f16", "int8"},
        {"bf16", "fp8"},
        {"f16", "fp8:tensor"},
        {"bf16", "fp8:e5m2"},
        {"f32", "int8"},
        {"bf16", "fp8:128x128"}}},
      {.name = "int4",
       .formats = {{"bf16", "int4"},
                   {"f16", "int4:f16:asymmetric"},
                   {"bf16", "int4:1x32:f16:asymmetric"},
                   {"f16", "int4:1x64:f32"},
                   {"bf16", "int4:1xall:f16"},
                   {"f16", "int4:1x32"},
                   {"f32", "int4:asymmetric"},
                   {"int8", "int4"}},
       .varies_groups = true},
      {.name = "int4-a8",
       .formats = {{"int8", "int4"},
                   {"fp8", "int4"},
                   {"int8", "int4:f16:asymmetric"},
                   {"int8:tensor", "int4:1xall:f32"},
                   {"int8", "int4:1x32:f16"},
                   {"fp8:tensor", "int4:1x64"}},
       .varies_groups = true},
      {"mxfp4-a8", {{"fp8", "mxfp4"}, {"fp8:tensor", "mxfp4:tiled"}, {"fp8:1x128", "mxfp4"}}},
      {.name = "int8-groups",
       .formats = {{"bf16", "int8:1x128:f16"},
                   {"f16", "int8:1x32:f16:asymmetric"},
                   {"bf16", "int8:asymmetric"}},
       .varies_groups = true},
      {"float", {{"bf16", "bf16"}, {"f16", "f16"}, {"f32", "f32"}}},
      {"unscaled",
       {{"mxfp4:unscaled", "fp8:unscaled"},
        {"mxfp6:unscaled", "mxfp4:unscaled"},
        {"fp8:e5m2:unscaled", "mxfp6:e3m2:unscaled"}}},
  };
  return list;
}

Case draw_case(const Family& family, unsigned seed) {
  RandomSource random(seed);
  const auto& [a, b] = family.formats[seed % family.formats.size()];
  Case c{.a = parse_format(a), .b = parse_format(b), .seed = seed};
  if (family.varies_groups && random.is_one_in(2)) draw_group_format(c.b, random);
  draw_output(c, family, random);
  draw_shape(c, family, random);
  draw_layouts(c, random);
  draw_epilogue_terms(c, family, random);
  if (c.b.has_integer_groups()) draw_group_contents(c, random);
  // With few CTAs, each computes many tiles.
  if (random.is_one_in(3)) {
    c.launch = {random.pick({Raster::along_m, Raster::along_n}), random.pick({0, 1, 3}),
                random.pick({0, 8, 8, 20}), random.is_one_in(2)};
  }
  return c;
}

void verify_case(const Case& c, Device device, int max_schedules, Report& report) {
  DifferentialTest differential(c, device);
  std::vector<Candidate> list = candidates(differential.problem());
  if (list.empty()) {
    report.failures.push_back("no kernel supports " + to_string(c));
    return;
  }
  std::shuffle(list.begin() + 1, list.end(), std::mt19937(c.seed));
  std::map<std::string, int> run_counts;
  for (Candidate& candidate : list) {
    candidate.schedule.launch = c.launch;
    if (run_counts[candidate.kernel]++ >= max_schedules) continue;
    ++report.run_counts[candidate.kernel];
    std::string failure;
    try {
      failure = differential.run(candidate);
    } catch (const Error& error) {
      throw Error(to_string(candidate) + " on " + to_string(c) + ": " + error.what());
    }
    if (!failure.empty())
      report.failures.push_back(to_string(candidate) + " on " + to_string(c) + ": " + failure);
  }
}

}  // namespace quantgemm::verify
