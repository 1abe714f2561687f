// The expert layer.
#include "format/arena.hpp"
#include "support/support.hpp"

namespace quantgemm::test {
namespace {

QG_SUITE_ON(ExpertLayer, cpu, first_gpu);

// All values are powers of two or small multiples of them, and silu(32) is 32, so every stage is
// exact. Python's tests check random layers.
TEST_P(ExpertLayer, SkipsTheIdsOfNoExpert) {
  constexpr int64_t tokens = 9;
  constexpr int64_t size = 32;
  constexpr int64_t experts = 3;
  const Values get_x = [](int64_t token, int64_t) { return 1 << token % 2; };
  const Values get_id = [](int64_t token, int64_t slot) {
    return token == 8 ? 1 << 30 : (token + 2 * slot) % (experts + 2) - 1;
  };
  const Values expected = [&](int64_t token, int64_t) {
    double sum = 0;
    for (const double id : {get_id(token, 0), get_id(token, 1)})
      sum += id >= 0 && id < experts ? 0.5 * (id + 1) : 0;
    return sum * size * std::pow(size * get_x(token, 0), 2);
  };
  const HostDeviceBuffer x =
      make_buffer(Type::bf16, {tokens, size}, device(), get_x, Layout::dense);
  const HostDeviceBuffer ids = make_buffer(Type::i32, {tokens, 2}, device(), get_id, Layout::dense);
  const HostDeviceBuffer routing_weights =
      make_buffer(Type::f32, {tokens, 2}, device(), make_constant(0.5), Layout::dense);
  for (const char* name : {"int8", "fp8-block", "nvfp4", "mxfp4-a16", "int4-a16"}) {
    const Scheme& scheme = find_scheme(name);
    const auto weights = [&](int64_t rows, const Values& elements) {
      HostDeviceTensor tensor(scheme.weights, experts, {rows, size}, device());
      fill_values(tensor.values, elements);
      fill_values(tensor.scales, make_constant(1));
      fill_values(tensor.global_scale, make_constant(1));
      return prepare(tensor.device());
    };
    const OwnedTensor gate_up = weights(2 * size, make_constant(1));
    const OwnedTensor down = weights(size, [](int64_t row, int64_t) { return row / size + 1; });
    const Format input = scheme.activations.value_or(Format{});
    const HostDeviceBuffer out =
        make_buffer(Type::bf16, {tokens, size}, device(), make_constant(not_a_number));
    const MoeOperands op{x.device(),   ids.device(),         routing_weights.device(),
                         out.device(), {gate_up, {}, input}, {down, {}, input}};
    const MoePlan plan(op);
    const HostDeviceBuffer workspace(Type::i8, 1, {1, int64_t(plan.workspace_bytes())}, device());
    workspace.upload();
    plan.run(op, {workspace.device().data, plan.workspace_bytes()});
    EXPECT_TRUE(are_equal({tokens, size}, read_values(out.device()), expected)) << name;
  }
}

TEST_P(ExpertLayer, ANanReachesItsTokenUnderStaticAndSharedScales) {
  constexpr Shape shape{3, 32};
  const auto make_weights = [&](int64_t rows) {
    return prepare(
        make_encoded(formats::int8, {rows, shape.columns}, device(), make_constant(1)).device());
  };
  const OwnedTensor gate_up = make_weights(2 * shape.columns);
  const OwnedTensor down = make_weights(shape.columns);
  const HostDeviceBuffer x = make_buffer(Type::bf16, shape, device(), [](int64_t token, int64_t k) {
    return token == 1 && k == 7 ? not_a_number : 1;
  });
  const HostDeviceBuffer ids =
      make_buffer(Type::i32, {shape.rows, 1}, device(), make_constant(0), Layout::dense);
  const HostDeviceBuffer ones = make_buffer(Type::f32, {shape.rows, 1}, device(), make_constant(1));
  const HostDeviceBuffer out(Type::bf16, 1, shape, device());
  for (const View& scale : {View{}, slice_view(ones.device(), {}, {1, 1})}) {
    const Format format = parse_format("int8:tensor");
    const MoeOperands op{
        x.device(),        ids.device(), ones.device(), out.device(), {gate_up, {}, format, scale},
        {down, {}, format}};
    const MoePlan plan(op);
    const HostDeviceBuffer workspace(Type::i8, 1, {1, int64_t(plan.workspace_bytes())}, device());
    plan.run(op, {workspace.device().data, plan.workspace_bytes()});
    EXPECT_TRUE(are_equal(shape, read_values(out.device()), [](int64_t token, int64_t) {
      return token == 1 ? not_a_number : 32 * 32 * 32;
    }));
  }
}

/// Has shapes and formats but no memory.
MoeOperands make_layer(const Scheme& scheme, int64_t tokens, int64_t experts, Device device) {
  constexpr int64_t hidden = 2048;
  constexpr int64_t intermediate = 768;
  Arena arena(std::bit_cast<void*>(std::uintptr_t{1} << 40), device);
  const auto projection = [&](Shape shape) {
    return Projection{arena.tensor(prepared_format(scheme.weights, device), experts, shape),
                      {},
                      scheme.activations.value_or(Format{})};
  };
  return {arena.view(Type::bf16, 1, {tokens, hidden}), arena.view(Type::i32, 1, {tokens, 8}),
          arena.view(Type::f32, 1, {tokens, 8}),       arena.view(Type::bf16, 1, {tokens, hidden}),
          projection({2 * intermediate, hidden}),      projection({hidden, intermediate})};
}

TEST_P(ExpertLayer, WorkspaceGrowsWithTokensTimesSlotsAndNotWithExperts) {
  for (const char* name :
       {"int8", "fp8-block", "nvfp4", "mxfp4-a16", "int4-a16", "int4-a8", "mxfp4-a8"}) {
    const auto bytes = [&](int64_t tokens, int64_t experts) {
      return MoePlan(make_layer(find_scheme(name), tokens, experts, device())).workspace_bytes();
    };
    EXPECT_LE(bytes(4096, 512), bytes(4096, 8) * 21 / 20) << name;
    EXPECT_LE(bytes(8192, 128), bytes(4096, 128) * 2) << name;
  }
}

// Expert e has zero points of -e and a permutation that rotates the columns by e + 1. Each stored
// row has one code above its zero point, so each GEMM selects one column, and silu(32 or more) is
// exact.
TEST_P(ExpertLayer, AppliesEachExpertsZeroPointsAndPermutation) {
  constexpr int64_t tokens = 7;
  constexpr int64_t size = 64;
  constexpr int64_t experts = 3;
  const Values get_x = [](int64_t token, int64_t k) { return 32 << (token + k) % 3; };
  const Values get_id = [](int64_t token, int64_t) { return token % experts; };
  const auto make_weights = [&](int64_t rows, const auto& get_stored_column) {
    HostDeviceTensor tensor(parse_format("int4:1x32:f16:asymmetric"), experts, {rows, size},
                            device());
    fill_values(tensor.values, [&](int64_t row, int64_t k) {
      return int(k == get_stored_column(row % rows)) - row / rows;
    });
    fill_values(tensor.scales, make_constant(1));
    fill_values(tensor.zero_points, [&](int64_t row, int64_t) { return -(row / rows); });
    tensor.permutation = {Type::i32, experts, {1, size}, device()};
    fill_values(tensor.permutation,
                [&](int64_t expert, int64_t k) { return (k + expert + 1) % size; });
    return prepare(tensor.device());
  };
  const OwnedTensor gate_up = make_weights(2 * size, get_gated_output_index);
  const OwnedTensor down = make_weights(size, std::identity());
  const HostDeviceBuffer x = make_buffer(Type::bf16, {tokens, size}, device(), get_x);
  const HostDeviceBuffer ids = make_buffer(Type::i32, {tokens, 1}, device(), get_id, Layout::dense);
  const HostDeviceBuffer routing_weights =
      make_buffer(Type::f32, {tokens, 1}, device(), make_constant(1));
  const MoeOperands op{x.device(), ids.device(), routing_weights.device(),
                       x.device(), {gate_up},    {down}};
  const MoePlan plan(op);
  const HostDeviceBuffer workspace(Type::i8, 1, {1, int64_t(plan.workspace_bytes())}, device());
  workspace.upload();
  plan.run(op, {workspace.device().data, plan.workspace_bytes()});
  EXPECT_TRUE(
      are_equal({tokens, size}, read_values(x.device()), [&](int64_t token, int64_t column) {
        return std::pow(get_x(token, (column + 2 * (token % experts + 1)) % size), 2);
      }));
}

TEST_P(ExpertLayer, RefusesAnOutputThatOverlapsAnInput) {
  const MoeOperands layer = make_layer(find_scheme("int8"), 16, 4, device());
  const MoePlan plan(layer);
  for (const auto& [name, address] :
       {std::pair<const char*, void*>{"x, without", static_cast<char*>(layer.x.data) - 16},
        {"top_k_ids", layer.ids.data},
        {"top_k_weights", layer.weights.data},
        {"gate_up", layer.gate_up.weights.values.data},
        {"down.scales", layer.down.weights.scales.data}}) {
    MoeOperands op = layer;
    op.out.data = address;
    expect_refusal([&] { plan.run(op, {}); }, {"the output overlaps", name});
  }
}

TEST_P(ExpertLayer, RefusesOtherSizesAndAShortWorkspace) {
  const MoeOperands op = make_layer(find_scheme("int8"), 16, 4, device());
  const MoePlan plan(op);
  expect_refusal([&] { plan.run(op, {op.x.data, plan.workspace_bytes() - 1}); }, {"workspace"});
  expect_refusal(
      [&] {
        plan.run(make_layer(find_scheme("int8"), 17, 4, device()),
                 {op.x.data, std::size_t{1} << 30});
      },
      {"other sizes"});
}

}  // namespace
}  // namespace quantgemm::test
