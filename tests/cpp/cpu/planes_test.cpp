// The plane kernel: 4-bit weights times activations in integer dot products.
#include <numeric>

#include "cpu/routines.hpp"
#include "support/support.hpp"

namespace quantgemm::test {
namespace {

constexpr int64_t step_k = simd::plane_step_k;

/// Output column n is activation n times `weight`.
HostDeviceTensor make_diagonal_weights(const char* name, int64_t size, double weight) {
  return make_encoded(parse_format(name), {size, size}, cpu,
                      [=](int64_t n, int64_t k) { return n == k ? weight : 0; });
}

/// Calls the kernel directly, since a plan uses it only where it is the fastest. The scales per row
/// are not applied.
Values run_plane_kernel(const simd::PlaneRoutines& routines, const Tensor& a, const Tensor& b) {
  const int m = int(a.values.rows);
  const int k = int(a.values.columns);
  const int range_k = std::gcd(routines.max_range_k, std::gcd(a.format.block_k, b.format.block_k));
  simd::PlaneTokens tokens{.step_count = ceil_div(k, step_k),
                           .token_count = m,
                           .plane_capacity = simd::max_planes,
                           .range_shift = std::countr_zero(uint32_t(range_k))};
  std::vector<std::byte> slots(tokens.get_slot_offset(1, 0, 0));
  tokens.slots = slots.data();
  for (int row = 0; row < m; ++row) {
    for (int column = 0; column < k; column += step_k)
      routines.pack(a, {0, row, column, 1, std::min<int>(step_k, k - column)}, b.format, tokens);
  }
  constexpr int width = simd::tile_channels;
  const simd::Window channels{0, 0, 0, int(b.values.rows), k};
  std::vector<uint32_t> tiles(round_up(b.values.rows, width) * m);
  for (int n = 0; n < channels.rows; n += width)
    routines.run(tokens, a, {0, 0, 0, m, k}, b, slice_rows(channels, n, width),
                 &tiles[int64_t{n} * m]);
  return [=](int64_t row, int64_t n) {
    return bits_to_float(tiles[(n / width * m + row) * width + n % width]);
  };
}

void for_each_plane_kernel(const std::function<void(const simd::PlaneRoutines&)>& visit) {
  for (const simd::InstructionSet& set : simd::list_instruction_sets()) {
    SCOPED_TRACE(set.name);
    if (set.is_supported && set.get_routines().planes.max_range_k != 0)
      visit(set.get_routines().planes);
  }
}

/// Checks every kernel that a plan can choose, and the plane kernel.
void expect_exact_product(const HostDeviceTensor& a, const HostDeviceTensor& b,
                          const Values& expected) {
  expect_exactly({a.device(), b.device()}, Type::f32, expected);
  for_each_plane_kernel([&](const simd::PlaneRoutines& routines) {
    EXPECT_TRUE(are_equal({a.host().values.rows, b.host().values.rows},
                          run_plane_kernel(routines, a.host(), b.host()), expected));
  });
}

TEST(CpuPlanes, EveryPairOfFormatsMatchesTheReference) {
  constexpr std::array<int64_t, 7> token_counts{1, 2, 5, 8, 13, 3, 40};
  constexpr std::array layouts{Layout::dense, Layout::padded, Layout::shifted,
                               Layout::column_major};
  unsigned seed = 0;
  for (const char* weights : {"int4", "int4:1x32:f16:asymmetric", "int4:1x64:f32", "int4:1x96:f16",
                              "int4:1xall:f16:asymmetric", "mxfp4", "mxfp4:tiled", "nvfp4"}) {
    for (const char* activations : {"int8", "int8:1x64", "fp8", "fp8:e5m2", "fp8:1x128", "mxfp8",
                                    "mxfp6", "mxfp4", "nvfp4", "bf16", "f16"}) {
      ++seed;
      verify::Case c{.a = parse_format(activations),
                     .b = parse_format(weights),
                     .d = formats::f32,
                     .m = token_counts[seed % token_counts.size()],
                     .n = 60 + seed % 9,
                     .k = 32 * (9 + seed % 5),
                     .a_layout = layouts[seed % layouts.size()],
                     .scale_layout = layouts[seed / 3 % layouts.size()],
                     .seed = seed};
      c.negative_scales = c.b.has_integer_groups();
      expect_verified(c, cpu);
    }
  }
}

TEST(CpuPlanes, GroupsAndBatchesMatchTheReference) {
  using Index = std::vector<std::int32_t>;
  for (const auto& [a, b] : {std::pair{formats::int8, formats::int4},
                             {formats::fp8, formats::int4},
                             {formats::fp8, formats::mxfp4}}) {
    for (const auto& [grouping, index] : {std::pair{Grouping::none, Index{}},
                                          {Grouping::offsets, {1, 1, 5}},
                                          {Grouping::masked, {6, 0, 2}},
                                          {Grouping::row_ids, {2, 2, -1, 0, 1, 1}}}) {
      verify::Case c{.a = a, .b = b, .m = 6, .n = 70, .k = 288, .batches = 3};
      c.input = Type::bf16;
      c.grouping = grouping;
      c.index = index;
      expect_verified(c, cpu);
    }
  }
}

// These cross the limits on the tokens of a tile and on the scales that the kernel buffers.
TEST(CpuPlanes, TallAndLongProblemsMatchTheReference) {
  for (const char* weights : {"int4:1x32:asymmetric", "int4:1x96", "mxfp4"}) {
    for (const Format& a : {formats::int8, formats::fp8}) {
      expect_verified({.a = a, .b = parse_format(weights), .m = 301, .n = 9, .k = 160}, cpu);
      expect_verified({.a = a, .b = parse_format(weights), .m = 2, .n = 9, .k = 13 * 1024}, cpu);
    }
  }
}

// On AVX2, the sums of a range have 16 bits.
TEST(CpuPlanes, TheLargestCodesDoNotOverflow) {
  constexpr int64_t k = 2 * step_k + 32;
  const Values x = [](int64_t row, int64_t) { return row == 0 ? -128 : 127; };
  const HostDeviceTensor a = make_encoded(formats::int8, {2, k}, cpu, x);
  for (const auto& [name, code, zero_point] : {std::tuple{"int4", -8, 0},
                                               {"int4", 7, 0},
                                               {"int4:asymmetric", -8, 7},
                                               {"int4:asymmetric", 7, -8},
                                               {"mxfp4", -6, 0},
                                               {"mxfp4", 6, 0}}) {
    SCOPED_TRACE(std::format("{} with code {}", name, code));
    const HostDeviceTensor b = make_encoded(parse_format(name), {3, k}, cpu, make_constant(code));
    fill_values(b.zero_points, make_constant(zero_point));
    expect_exact_product(a, b,
                         [&](int64_t row, int64_t) { return x(row, 0) * (code - zero_point) * k; });
  }
}

TEST(CpuPlanes, EveryFp8ActivationIsExactBesideTheLargest) {
  for (const char* name : {"fp8", "fp8:e5m2"}) {
    const Format format = parse_format(name);
    // Each step has all magnitudes, with the sign of its token.
    const Values x = [&](int64_t row, int64_t k) {
      const float value = decode(format.element, row % 2 * step_k + k);
      return std::isfinite(value) ? value : 0;
    };
    const HostDeviceTensor a = make_encoded(format, {6, step_k}, cpu, x);
    for (const char* weights : {"int4", "mxfp4"}) {
      SCOPED_TRACE(std::format("{} by {}", name, weights));
      const HostDeviceTensor b = make_diagonal_weights(weights, step_k, -3);
      expect_exact_product(a, b, [&](int64_t row, int64_t n) { return -3 * x(row, n); });
    }
  }
}

// The count of small elements decides between another plane and omitting them, and whether their
// values fit the slot.
TEST(CpuPlanes, SmallActivationsBesideLargeOnesAreExact) {
  for (const auto& [format, large] :
       {std::pair{formats::bf16, 255.}, {formats::f16, 2047.}, {formats::fp8, 448.}}) {
    for (const int small_count :
         {1, simd::max_listed_elements, simd::max_listed_elements + 1, 127}) {
      const Values x = [&](int64_t row, int64_t k) {
        const double value = k * 37 % step_k < small_count ? std::ldexp(large, -5 * int(row + 1))
                             : k % 2 == 0                  ? large
                                                           : -large;
        return decode(format.element, encode_value(format.element, value));
      };
      const HostDeviceTensor a = make_encoded(format, {6, step_k}, cpu, x);
      for (const char* weights : {"int4:asymmetric", "mxfp4", "nvfp4"}) {
        SCOPED_TRACE(std::format("{} by {} with {} small elements", format, weights, small_count));
        const HostDeviceTensor b = make_diagonal_weights(weights, step_k, 6);
        expect_exact_product(a, b, [&](int64_t row, int64_t n) { return 6 * x(row, n); });
      }
    }
  }
}

TEST(CpuPlanes, BlockScalesAtOppositeEndsOfTheRangeCancel) {
  for (const double scale : {0x1p-127, 0x1p-65, 0x1p-64, 0x1p64, 0x1p65, 0x1p127}) {
    // The other blocks of the step have scales of 1.
    const auto make_scales = [](double second) -> Values {
      return [=](int64_t, int64_t block) { return block == 1 ? second : 1; };
    };
    const HostDeviceTensor a =
        make_encoded(formats::mxfp4, {3, step_k}, cpu, make_constant(6), make_scales(scale));
    const HostDeviceTensor b =
        make_encoded(formats::mxfp4, {5, step_k}, cpu, make_constant(-0.5), make_scales(1 / scale));
    expect_exact_product(a, b, make_constant(-3 * step_k));
  }
}

// The planes of adjacent tokens share the microkernel's calls.
TEST(CpuPlanes, ThePlaneCountOfATokenAffectsNoOtherRow) {
  constexpr Size size{7, 70, 3 * step_k};
  for (const auto& [format, weights] :
       {std::pair{formats::fp8, formats::mxfp4}, {formats::bf16, formats::int4}}) {
    const HostDeviceTensor b = make_quantized(weights, {size.n, size.k}, cpu, make_noise(2));
    const auto make_tokens = [&](int exponent) {
      return make_quantized(format, {size.m, size.k}, cpu, [&](int64_t row, int64_t k) {
        return std::ldexp(make_noise(1)(row, k), row % 2 == 1 && k % 2 == 0 ? exponent : 0);
      });
    };
    for_each_plane_kernel([&](const simd::PlaneRoutines& routines) {
      const auto compute_even_rows = [&](int exponent) -> Values {
        const Values d = run_plane_kernel(routines, make_tokens(exponent).host(), b.host());
        return [=](int64_t row, int64_t n) { return d(2 * row, n); };
      };
      EXPECT_TRUE(
          are_equal({ceil_div(size.m, 2), size.n}, compute_even_rows(-12), compute_even_rows(0)))
          << format;
    });
  }
}

TEST(CpuPlanes, NonFiniteAndExtremeActivationsStayInTheirRow) {
  const std::array<double, 5> values{not_a_number, 3, infinity, 0x1p-133, 0x1p127};
  const HostDeviceTensor a =
      make_encoded(formats::bf16, {values.size(), step_k}, cpu,
                   [&](int64_t row, int64_t k) { return k == 77 ? values[row] : 0; });
  for (const char* name : {"int4", "mxfp4"}) {
    const HostDeviceTensor b =
        make_encoded(parse_format(name), {3, step_k}, cpu, make_constant(-1));
    expect_exact_product(a, b, [&](int64_t row, int64_t) { return -values[row]; });
  }
}

}  // namespace
}  // namespace quantgemm::test
