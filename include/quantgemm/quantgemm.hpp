#pragma once

#include "quantgemm/error.hpp"
#include "quantgemm/matmul.hpp"
#include "quantgemm/moe.hpp"
#include "quantgemm/quantize.hpp"
#include "quantgemm/reference.hpp"
#include "quantgemm/tune.hpp"
