// The expert layer: route, scatter, two grouped GEMMs, and the weighted sum.
#include "quantgemm/moe.hpp"

#include "backend/backend.hpp"
#include "base/require.hpp"
#include "dispatch/plan.hpp"
#include "format/arena.hpp"
#include "format/validate.hpp"

namespace quantgemm {
namespace {

void check_no_aliasing(const MoeOperands& op) {
  const View& x = op.x;
  const View& out = op.out;
  const bool out_is_x = out.data == x.data && get_offset(out, 0, 1, 0) == get_offset(x, 0, 1, 0) &&
                        get_offset(out, 0, 0, 1) == get_offset(x, 0, 0, 1);
  if (!out_is_x) check_disjoint("the output", out, "x, without being x itself", x);
  check_disjoint("the output", out, "top_k_ids", op.ids);
  check_disjoint("the output", out, "top_k_weights", op.weights);
  for (const auto& [name, projection] : {std::pair{"gate_up", &op.gate_up}, {"down", &op.down}}) {
    check_disjoint("the output", out, name, projection->weights);
    check_disjoint("the output", out, {name, ".bias"}, projection->bias);
    check_disjoint("the output", out, {name, ".input_scale"}, projection->input_scale);
    check_disjoint("the output", out, {name, ".input_global_scale"},
                   projection->input_global_scale);
  }
}

void check_operands(const MoeOperands& op) {
  const View& x = op.x;
  check_float_like("x", x, x, Access::read);
  check_float_like("the output", op.out, x, Access::write);
  require(x.batches == 1 && op.out.type == x.type,
          "x has {} batches of {} and the output is {}; they must be one matrix each, of one type",
          x.batches, x.type, op.out.type);
  const View& ids = op.ids;
  check_view("top_k_ids", ids, x.device, Access::read);
  require(
      (ids.type == Type::i32 || ids.type == Type::i64) && ids.batches == 1 && ids.rows == x.rows,
      "top_k_ids is {}{}; it must be i32 or i64, with a row for each of the {} tokens", ids.type,
      Shape{ids.rows, ids.columns}, x.rows);
  require((ids.columns <= 1 || ids.column_stride == 1) &&
              (ids.rows <= 1 || ids.row_stride == ids.columns),
          "top_k_ids has strides {}; it must be contiguous",
          Shape{ids.row_stride, ids.column_stride});
  check_shape("top_k_ids", 1, {ids.rows * ids.columns, 1});
  check_float_like("top_k_weights", op.weights, ids, Access::read);
  require(op.weights.type == Type::f32 || op.weights.type == x.type,
          "top_k_weights is {}; it must be f32 or {}", op.weights.type, x.type);

  check_tensor("gate_up", op.gate_up.weights, x.device, Access::read);
  check_tensor("down", op.down.weights, x.device, Access::read);
  const View& up = op.gate_up.weights.values;
  const View& down = op.down.weights.values;
  require(up.columns == x.columns, "x has shape {}; gate_up takes rows of {}",
          Shape{x.rows, x.columns}, up.columns);
  const Shape expected{2 * round_up(down.columns, gate_run), x.columns};
  require(up.batches > 0 && up.batches == down.batches && up.rows == expected.rows &&
              down.rows == x.columns,
          "gate_up has {} experts of {} and down has {} of {}; they must have the same experts, at "
          "least one, of {} and {}",
          up.batches, Shape{up.rows, up.columns}, down.batches, Shape{down.rows, down.columns},
          expected, Shape{x.columns, down.columns});
  require(op.activation != Activation::none, "the activation is none; it must be a gated one");
  for (const Projection* projection : {&op.gate_up, &op.down}) {
    if (projection->input_format.element != Type::none)
      check_format("input_format", projection->input_format);
    require(projection->input_format.block_rows <= 1,
            "input_format is {}; its blocks must not span tokens", projection->input_format);
    if (op.batch_invariant) {
      check_scaled_by_row(
          "an expert's input",
          {projection->input_format, x, projection->input_scale, projection->input_global_scale});
    }
    for (const View& scale : {projection->input_scale, projection->input_global_scale}) {
      require(!scale || element_count(scale) == 1,
              "a static input scale has {} values; it must have one", element_count(scale));
    }
  }
}

/// The contents of a workspace.
struct WorkspaceLayout {
  std::int32_t* rows = nullptr;
  Tensor tokens;          ///< The source of the scatter.
  View token_row_scales;  ///< For `quantize_activations`.
  Operands gate_up;
  Operands down;
  std::size_t bytes = 0;  ///< The GEMMs' own workspace follows.
};

Operands make_gemm_operands(const Projection& projection, const View& input, const View& output,
                            const Groups& groups) {
  const bool quantizes = projection.input_format.element != Type::none;
  return {.a = {quantizes ? projection.input_format : Format{input.type}, input,
                projection.input_scale, projection.input_global_scale},
          .b = projection.weights,
          .d = plain(output),
          .bias = projection.bias,
          .groups = groups};
}

WorkspaceLayout partition_workspace(const MoeOperands& op, void* base) {
  Arena arena(base, op.x.device);
  const int64_t pairs = op.ids.rows * op.ids.columns;
  const View& up = op.gate_up.weights.values;
  const auto matrix = [&](Type type, int64_t rows, int64_t columns) {
    return arena.view(type, 1, {rows, columns},
                      std::max<int64_t>(16, get_row_padding(type, columns)));
  };
  WorkspaceLayout layout{static_cast<std::int32_t*>(arena.allocate(4 * pairs)), plain(op.x)};
  const Groups groups{
      Grouping::offsets, arena.view(Type::i32, 1, {1, up.batches}),
      op.total_experts > up.batches ? ceil_div(pairs * up.batches, op.total_experts) : 0, nullptr,
      true};
  // Where an 8-bit instruction takes the codes as they are, each token is quantized once. Other
  // formats are rewritten by their GEMM in any case, and activation order permutes float values.
  const Format& format = op.gate_up.input_format;
  const bool quantizes_first = is_float(format.scale) && !op.gate_up.weights.permutation;
  View hidden = matrix(op.x.type, pairs, up.rows / 2);
  layout.gate_up = make_gemm_operands(
      op.gate_up, quantizes_first ? View{} : matrix(op.x.type, pairs, up.columns), hidden, groups);
  layout.gate_up.activation = op.activation;
  if (quantizes_first) {
    Tensor& a = layout.gate_up.a;
    // A NaN reaches its token's rows through their scales.
    const bool has_row_scales = can_lose_nan(format) && (a.scales || format.block_rows == whole);
    if (has_row_scales) {
      a.format.block_rows = 1;
      layout.token_row_scales = arena.view(Type::f32, 1, {op.x.rows, 1});
    }
    const Tensor scattered = arena.tensor(a.format, 1, {pairs, up.columns});
    layout.tokens = arena.tensor(format, 1, {op.x.rows, up.columns});
    if (a.scales) layout.tokens.scales = a.scales;
    a.values = scattered.values;
    if (!a.scales || has_row_scales)
      a.scales = (a.format.block_rows == whole ? layout.tokens : scattered).scales;
    layout.tokens.global_scale = a.global_scale;
  }
  hidden.columns = op.down.weights.values.columns;
  layout.down = make_gemm_operands(op.down, hidden, matrix(op.x.type, pairs, up.columns), groups);
  layout.bytes = round_up(arena.used(), 256);
  return layout;
}

template <class Id>
RouteOp<Id> make_route_op(const MoeOperands& op, const WorkspaceLayout& layout) {
  const View& ends = layout.gate_up.groups.index;
  return {static_cast<const Id*>(op.ids.data),
          int(op.ids.rows * op.ids.columns),
          int(ends.columns),
          op.first_expert,
          layout.rows,
          static_cast<std::int32_t*>(ends.data)};
}

template <Type type>
ElementwiseOp make_combine_op(const MoeOperands& op, const WorkspaceLayout& layout,
                              Routing routing) {
  return CombineOp<type>{layout.down.d.values, op.weights, op.out, routing};
}

/// `run_gemm` is `Plan::run` or `run_validated`.
void run_layer(const MoePlan& plan, const MoeOperands& op, Workspace workspace, Stream stream,
               const auto& run_gemm) {
  check_no_aliasing(op);
  const WorkspaceLayout layout = partition_workspace(op, workspace.data);
  // The GEMMs check the rest, but only after the first passes have written to the workspace.
  const std::size_t required_bytes =
      layout.bytes + std::max(plan.gate_up().workspace_bytes(), plan.down().workspace_bytes());
  require(required_bytes == plan.workspace_bytes(),
          "the operands need {} workspace bytes and the plan {}; it was made for other sizes",
          required_bytes, plan.workspace_bytes());
  check_workspace(workspace.data, workspace.bytes, plan.workspace_bytes());
  const StreamContext context{op.x.device, stream,
                              plan.gate_up().choice().schedule.launch.dependent_launch};
  const Backend& backend = get_backend(context.device);
  const Routing routing{layout.rows, int(op.ids.columns)};
  backend.run(op.ids.type == Type::i32 ? CollectiveOp(make_route_op<std::int32_t>(op, layout))
                                       : make_route_op<int64_t>(op, layout),
              context);
  Tensor scattered = layout.gate_up.a;
  const Tensor tokens =
      is_quantized(layout.tokens.values.type)
          ? quantize_activations(op.x, layout.tokens, bool(op.gate_up.input_scale),
                                 layout.token_row_scales, {}, context)
          : layout.tokens;
  if (scattered.scales.data == tokens.scales.data || !tokens.scales) scattered.scales = {};
  backend.run(ScatterOp(tokens, scattered, routing), context);

  const Workspace gemm_workspace{static_cast<char*>(workspace.data) + layout.bytes,
                                 workspace.bytes - layout.bytes};
  std::invoke(run_gemm, plan.gate_up(), layout.gate_up, gemm_workspace, stream);
  std::invoke(run_gemm, plan.down(), layout.down, gemm_workspace, stream);
  const auto make_functor = op.x.type == Type::bf16  ? make_combine_op<Type::bf16>
                            : op.x.type == Type::f16 ? make_combine_op<Type::f16>
                                                     : make_combine_op<Type::f32>;
  backend.run(make_functor(op, layout, routing), context);
}

}  // namespace

MoePlan::MoePlan(const MoeOperands& operands, const Planner& planner) {
  check_operands(operands);
  // Planning needs addresses that are aligned and apart from the operands, but no memory.
  const WorkspaceLayout layout =
      partition_workspace(operands, std::bit_cast<void*>(std::uintptr_t{1} << 60));
  plans_.reserve(2);
  for (const Operands* gemm : {&layout.gate_up, &layout.down})
    plans_.push_back(planner(Problem::of(*gemm, operands.batch_invariant)));
  workspace_bytes_ = layout.bytes + std::max(gate_up().workspace_bytes(), down().workspace_bytes());
}

void MoePlan::run(const MoeOperands& operands, Workspace workspace, Stream stream) const {
  check_operands(operands);
  run_layer(*this, operands, workspace, stream, &Plan::run);
}

void run_validated(const MoePlan& plan, const MoeOperands& operands, Workspace workspace,
                   Stream stream) {
  run_layer(plan, operands, workspace, stream,
            [](const auto&... arguments) { run_validated(arguments...); });
}

}  // namespace quantgemm
