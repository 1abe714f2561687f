// Nothing leaks into a result from padding or from another row.
#include "support/support.hpp"

namespace quantgemm::test {
namespace {

QG_SUITE_ON(Isolation, cpu, first_gpu);

TEST_P(Isolation, ZeroRowsGiveTheBiasAndSubnormalRowsStayFinite) {
  const Values sparse_values = [](int64_t row, int64_t k) {
    if (row == 0 || (row == 1 && k < 128)) return 0.;
    return row == 2 ? 1e-38 : make_noise(1)(row, k);
  };
  for (const Scheme& scheme : schemes()) {
    SCOPED_TRACE(scheme.name);
    const Layer layer(scheme, {4, 8, 256}, device(), sparse_values, sparse_values);
    const Values bias = read_values(layer.bias.host());
    for_each_result(layer.operands, Type::f32, [&](const Problem&, const Values& d) {
      EXPECT_TRUE(are_equal({1, 8}, d, bias)) << "the zero row of activations";
      EXPECT_TRUE(are_equal({4, 1}, d, bias)) << "the zero row of weights";
      const Values is_finite = [&](int64_t row, int64_t n) { return std::isfinite(d(row, n)); };
      EXPECT_TRUE(are_equal({4, 8}, is_finite, make_constant(1)));
    });
  }
}

TEST_P(Isolation, NonFiniteActivationsStayInTheirRow) {
  const Size size{6, 24, 288};
  const Values x = [](int64_t row, int64_t k) -> double {
    if (row == 1 && k == 0) return not_a_number;
    return row == 4 && k == 287 ? infinity : make_noise(1)(row, k);
  };
  for (const Scheme& scheme : schemes()) {
    SCOPED_TRACE(scheme.name);
    const Layer layer(scheme, size, device(), x);
    const std::vector<Expected> expected = compute_reference(layer.operands);
    for_each_result(layer.operands, Type::bf16, [&](const Problem& problem, const Values& d) {
      const Values is_correct = [&](int64_t row, int64_t n) {
        if (row == 1 || row == 4) return !std::isfinite(d(row, n));
        const Expected& element = expected[row * size.n + n];
        return std::abs(d(row, n) - element.value) <= verify::get_tolerance(problem, element);
      };
      EXPECT_TRUE(are_equal({size.m, size.n}, is_correct, make_constant(1)));
    });
  }
}

TEST_P(Isolation, ANanReachesItsRowUnderStaticAndSharedScales) {
  struct Scaling {
    const char* format;
    int64_t static_scale_rows;
    Layout layout = Layout::padded;
  };
  const Values x = [](int64_t row, int64_t k) { return row == 1 && k == 77 ? not_a_number : 127; };
  const Values expected = [](int64_t row, int64_t) { return row == 1 ? not_a_number : 127 * 160; };
  for (const Format& weight_format : {formats::int8, formats::int4}) {
    const HostDeviceTensor weights =
        make_encoded(weight_format, {16, 160}, device(), make_constant(1));
    for (const Scaling& scaling : {Scaling{"int8:tensor", 1},
                                   {"int8:tensor", 0},
                                   {"int8", 3},
                                   {"int8:2xall", 2},
                                   {"int8:unscaled", 0},
                                   {"int8", 3, Layout::column_major}}) {
      SCOPED_TRACE(std::format("{} x {}, {} static scales", scaling.format, weight_format,
                               scaling.static_scale_rows));
      const HostDeviceBuffer input = make_buffer(Type::bf16, {3, 160}, device(), x, scaling.layout);
      const HostDeviceBuffer scales =
          make_buffer(Type::f32, {scaling.static_scale_rows, 1}, device(), make_constant(1));
      const Tensor a{parse_format(scaling.format), input.device(),
                     scaling.static_scale_rows > 0 ? scales.device() : View{}};
      expect_exactly({a, weights.device()}, Type::f32, expected);
    }
  }
}

void set_scale_padding(HostDeviceTensor& tensor, std::uint8_t code) {
  const Tensor host = tensor.host();
  const int64_t blocks = host.values.columns / host.format.block_k;
  for (int64_t row = 0; row < host.scales.rows; ++row) {
    for (int64_t block = row < host.values.rows ? blocks : 0; block < host.scales.columns;
         ++block) {
      tensor.scales.bytes()[get_scale_offset(host, 0, row, block)] = code;
    }
  }
  tensor.upload();
}

TEST_P(Isolation, ScalePaddingNeverReachesAResult) {
  for (const auto& [name, k] : {std::pair{"nvfp4:tiled", 512},
                                {"nvfp4:tiled", 80},
                                {"nvfp4:tiled", 96},
                                {"mxfp4:tiled", 160},
                                {"mxfp8:tiled", 96}}) {
    SCOPED_TRACE(std::format("{} with K = {}", name, k));
    HostDeviceTensor a = make_quantized(parse_format(name), {3, k}, device(), make_noise(1));
    HostDeviceTensor b = make_quantized(parse_format(name), {40, k}, device(), make_noise(2));
    HostDeviceBuffer d(Type::f32, 1, {3, 40}, device());
    const Operands op{a.device(), b.device(), plain(d.device())};
    const auto run_with_padding = [&](std::uint8_t padding) {
      set_scale_padding(a, padding);
      set_scale_padding(b, padding);
      std::vector<Bytes> results;
      for_each_run(op, d, [&](const Problem&) { results.push_back(d.bytes()); });
      return results;
    };
    const std::vector<Bytes> expected = run_with_padding(0);
    EXPECT_TRUE(run_with_padding(encode(Type::e4m3, 448)) == expected);
    EXPECT_TRUE(run_with_padding(HostDeviceBuffer::poison) == expected);
    expect_reference(op, Type::f32);
  }
}

}  // namespace
}  // namespace quantgemm::test
