// The CPU kernels, one for each instruction set, and how they distribute a problem over threads.
#include "cpu/gemm.hpp"

#include <omp.h>

#include <algorithm>
#include <optional>

#include "base/require.hpp"
#include "cpu/gemv_packer.hpp"
#include "cpu/plane_planner.hpp"
#include "cpu/worker.hpp"

namespace quantgemm {
namespace {

using namespace simd;

/// In multiply-adds. Decoding the weights counts as eight tokens.
double estimate_work(const Problem& p) {
  const int64_t tokens = p.grouping == Grouping::none ? p.batches * p.m : p.expected_rows;
  return double(tokens + 8 * std::min(tokens, p.weight_batches())) * double(p.n) * double(p.k);
}

/// The tallest tile that gives each thread at least four tiles. No result depends on it.
int choose_tile_tokens(const Problem& p, const Blocking& blocking) {
  int tokens = max_tile_tokens;
  for (; tokens > tile_token_multiple; tokens -= tile_token_multiple) {
    const int64_t tiles = p.batches * ceil_div(p.m, tokens) * ceil_div(p.n, tile_channels);
    const int word_count = tokens / blocking.gemm.strip_tokens * blocking.slot_words;
    if (tiles >= 4 * omp_get_max_threads() &&
        (blocking.has_shared_panels || word_count <= local_words))
      break;
  }
  return tokens;
}

/// Called by all threads of a parallel region.
void pack_shared_panels(const KernelArguments& arguments, const Blocking& blocking) {
  const Tensor& a = arguments.operands.a;
  const GroupIndex groups(arguments.operands);
  const int height = blocking.gemm.strip_tokens;
#pragma omp for collapse(2) schedule(dynamic, 2)
  for (int64_t batch = 0; batch < a.values.batches; ++batch) {
    for (int64_t strip = 0; strip < blocking.strip_count; ++strip) {
      const int64_t first = strip * height;
      const Window rows{batch, first, 0, int(std::min<int64_t>(height, a.values.rows - first)),
                        int(a.values.columns)};
      bool used = false;
      for (int m = 0; m < rows.rows; ++m) used |= groups.covers(batch, first + m);
      for (int64_t step = 0; used && step < blocking.step_count; ++step) {
        blocking.pack_slot(a, blocking.slice_step(rows, step),
                           static_cast<uint32_t*>(arguments.scratch) +
                               blocking.get_slot_offset(batch, step, strip));
      }
    }
  }
}

/// Called by all threads of a parallel region.
void pack_shared_planes(const Operands& op, const Routines& routines, const PlaneTokens& tokens) {
  const View& a = op.a.values;
  const GroupIndex groups(op);
  constexpr int task_k = 4 * plane_step_k;
#pragma omp for collapse(3) schedule(static, 1)
  for (int64_t batch = 0; batch < a.batches; ++batch) {
    for (int64_t row = 0; row < a.rows; ++row) {
      for (int64_t first = 0; first < a.columns; first += task_k) {
        if (!groups.covers(batch, row)) continue;
        for (int64_t k = first; k < std::min(first + task_k, a.columns); k += plane_step_k) {
          const int columns = int(std::min<int64_t>(plane_step_k, a.columns - k));
          routines.planes.pack(op.a, {batch, row, k, 1, columns}, op.b.format, tokens);
        }
      }
    }
  }
}

/// The packer of a dense problem whose activations all threads pack together for the GEMV kernel.
std::optional<GemvPacker> make_shared_packer(const Blocking& blocking) {
  const Problem& p = blocking.problem;
  if (p.grouping != Grouping::none || p.batches != 1 || &blocking.gemm != &blocking.routines.f32 ||
      !supports_gemv(blocking, p.m))
    return std::nullopt;
  return GemvPacker(blocking, {0, 0, 0, int(p.m), int(p.k)});
}

void run_gemm(const KernelArguments& arguments, const Blocking& blocking) {
  const int tile_tokens = choose_tile_tokens(arguments.problem, blocking);
  const Scheduler scheduler(arguments.problem, {tile_tokens, tile_channels, blocking.step_k},
                            arguments.choice.schedule);
  arguments.list_segments(scheduler);
  const int units = scheduler.units(arguments.table);
  const auto packer = make_shared_packer(blocking);
  const auto planes = plan_plane_kernel(blocking);
  const bool reads_weights_in_place = supports_gemv(arguments.operands.b);
  SharedTokens shared_tokens;
  if (reads_weights_in_place && planes && planes->is_fastest) {
    shared_tokens.planes = planes->tokens;
    shared_tokens.planes->slots = static_cast<std::byte*>(arguments.scratch);
  } else if (reads_weights_in_place && packer) {
    shared_tokens.gemv = packer->make_tokens(static_cast<uint32_t*>(arguments.scratch));
  }
  constexpr double parallel_threshold = 1e6;
#pragma omp parallel if (units > 1 && estimate_work(arguments.problem) > parallel_threshold)
  {
    if (shared_tokens.planes) {
      pack_shared_planes(arguments.operands, blocking.routines, *shared_tokens.planes);
    } else if (shared_tokens.gemv) {
#pragma omp for
      for (int64_t step = 0; step < blocking.step_count; ++step)
        packer->pack_step(arguments.operands.a, step, *shared_tokens.gemv);
    } else if (blocking.has_shared_panels) {
      pack_shared_panels(arguments, blocking);
    }
    Worker worker(arguments, blocking, shared_tokens);
#pragma omp for schedule(dynamic) nowait
    for (int unit = 0; unit < units; ++unit) {
      const Tile tile = scheduler.tile(unit, 0, arguments.table);
      const Operands& op = arguments.table.operands(tile.batch, arguments.operands);
      const Window window{tile.batch, tile.token, tile.channel,
                          std::min(tile_tokens, tile.token_end - tile.token),
                          int(std::min<int64_t>(tile_channels, op.b.values.rows - tile.channel))};
      const int group_begin =
          arguments.table.segments == nullptr ? 0 : arguments.table.find(unit).begin;
      worker.compute_tile(op, window, tile.token == group_begin);
    }
  }
}

class CpuKernel final : public Kernel {
 public:
  CpuKernel(const InstructionSet& set, int rank)
      : Kernel({.name = std::format("cpu_{}", set.name),
                .family = "cpu",
                .architecture = set.name,
                .formats = "all",
                .scale_blocks = "all",
                .groupings = "dense, batched, offsets, row_ids, masked, general",
                .tile_n = tile_channels}),
        set_(set),
        rank_(rank) {}

  const char* check_support(const Problem& /*problem*/) const override {
    return set_.is_supported ? nullptr : "this processor lacks its instructions";
  }

  /// The estimate only has to rank the instruction sets.
  void add_candidates(const Problem& problem, std::vector<Candidate>& list) const override {
    // Instruction sets differ in summation order, so the autotuner must not choose one per M.
    if (problem.batch_invariant && &set_.get_routines() != &get_fastest_routines()) return;
    constexpr double portable_products_per_us = 2e4;
    list.push_back(
        {name(), {}, (1 + estimate_work(problem) / portable_products_per_us) / (1 << rank_)});
  }

  /// A caller may still name any instruction set.
  Candidate resolve_candidate(const Problem& problem, const Candidate& choice) const override {
    Problem unconstrained = problem;
    unconstrained.batch_invariant = false;
    return Kernel::resolve_candidate(unconstrained, choice);
  }

  std::size_t scratch_bytes(const Problem& problem, const Candidate& /*choice*/) const override {
    const Blocking blocking(problem, set_.get_routines());
    const auto packer = make_shared_packer(blocking);
    const int64_t panel_words =
        blocking.has_shared_panels ? blocking.get_slot_offset(problem.batches, 0, 0) : 0;
    const int64_t word_count = std::max(panel_words, packer ? packer->get_word_count() : 0);
    const auto planes = plan_plane_kernel(blocking);
    return std::max<std::size_t>(
        word_count * sizeof(uint32_t),
        planes ? planes->tokens.get_slot_offset(problem.batches, 0, 0) : 0);
  }

  void run(const KernelArguments& arguments) const override {
    run_gemm(arguments, {arguments.problem, set_.get_routines()});
  }

 private:
  InstructionSet set_;
  int rank_;
};

}  // namespace

KernelRegistry make_cpu_kernels() {
  KernelRegistry registry;
  for (const InstructionSet& set : list_instruction_sets())
    registry.push_back(std::make_unique<CpuKernel>(set, int(registry.size())));
  return registry;
}

}  // namespace quantgemm
