#pragma once

#include <stdexcept>

namespace quantgemm {

/// The one error type. Its text names the argument, its value and the rule that it broke.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace quantgemm
