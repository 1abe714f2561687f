#pragma once

#include <vector>

#include "quantgemm/problem.hpp"

namespace quantgemm {

/// One output element before its final rounding.
struct Expected {
  double value = 0;
  double magnitude = 0;  ///< The sum of its terms' absolute values, which bounds rounding errors.
  bool written = true;   ///< False in a row that belongs to no group.
};

/// The definition of every result, in double precision, as [batches, M, outputs]. Operands are on
/// the CPU and, except for LLM.int8, already quantized; `d` gives only its shape and type. The
/// groups of a general problem are taken one at a time. `batch_invariant` matters only to LLM.int8.
std::vector<Expected> reference(const Operands& operands, bool batch_invariant = false);

}  // namespace quantgemm
