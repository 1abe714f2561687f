// CuTe's `wgmma` wrappers, called with arrays.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>
#include <cute/layout.hpp>

#include <tuple>
#include <utility>

#include "cuda/common/rematerialization.cuh"
#include "cuda/wgmma/config.hpp"

namespace quantgemm::cuda::wgmma {

template <Type type>
using CuteType =
    std::tuple_element_t<int(type) - int(Type::f16),
                         std::tuple<cutlass::half_t, cutlass::bfloat16_t, std::int32_t, std::int8_t,
                                    cutlass::float_e4m3_t, cutlass::float_e5m2_t>>;

/// Bytes of K that one instruction reads from each row.
inline constexpr int instruction_bytes = 32;

/// A matrix descriptor for K-major rows of 128 bytes with the 128-byte swizzle.
struct Descriptor {
  uint32_t low;

  /// In a cluster, the high bits of an address hold the CTA's rank.
  __device__ static Descriptor from_address(uint32_t address) { return {address >> 4 & 0x3FFF}; }
  __device__ Descriptor operator+(unsigned bytes) const { return {low + (bytes >> 4)}; }

  __device__ std::uint64_t encode(unsigned bytes) const {
    constexpr std::uint64_t swizzle_128 = 1;
    constexpr std::uint64_t eight_rows = 1024 >> 4;
    return swizzle_128 << 62 | eight_rows << 32 | (*this + bytes).low;
  }
};

template <class Instruction, class Accumulator, int count, class... Inputs>
__device__ __forceinline__ void expand_wgmma_operands(Accumulator (&accumulators)[count],
                                                      bool accumulate, Inputs... inputs) {
  using Register = std::remove_extent_t<typename Instruction::CRegisters>;
  [&]<std::size_t... i>(std::index_sequence<i...>) {
    Instruction::fma(inputs..., reinterpret_cast<Register&>(accumulators[i])...,
                     cute::SM90::GMMA::ScaleOut(accumulate));
  }(std::make_index_sequence<count>{});
}

/// With both operands in shared memory.
template <Type row_type, Type column_type, class Accumulator, int count>
__device__ __forceinline__ void issue_wgmma(Accumulator (&accumulators)[count], std::uint64_t rows,
                                            std::uint64_t columns, bool accumulate) {
  using Shape =
      cute::Shape<cute::_64, cute::Int<2 * count>, cute::Int<is_half(row_type) ? 16 : 32>>;
  using Instruction =
      decltype(cute::SM90::GMMA::ss_op_selector<CuteType<row_type>, CuteType<column_type>,
                                                Accumulator, Shape>());
  expand_wgmma_operands<Instruction>(accumulators, accumulate, rows, columns);
}

/// With the row operand in registers.
template <Type type, class Accumulator, int count>
__device__ __forceinline__ void issue_wgmma(Accumulator (&accumulators)[count],
                                            const uint32_t (&rows)[4], std::uint64_t columns,
                                            bool accumulate) {
  using Shape = cute::Shape<cute::_64, cute::Int<2 * count>, cute::Int<is_half(type) ? 16 : 32>>;
  using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<CuteType<type>, CuteType<type>,
                                                                Accumulator, Shape>());
  expand_wgmma_operands<Instruction>(accumulators, accumulate, rows[0], rows[1], rows[2], rows[3],
                                     columns);
}

/// Stops the compiler from moving uses of registers across the wait for their instruction.
template <class T, int count>
__device__ __forceinline__ void fence_operands(T (&registers)[count]) {
#pragma unroll
  for (T& value : registers) {
    if constexpr (std::is_array_v<T>) {
      fence_operands(value);
    } else if constexpr (std::is_integral_v<T>) {
      cute::warpgroup_fence_operand(reinterpret_cast<uint32_t&>(value));
    } else {
      cute::warpgroup_fence_operand(value);
    }
  }
}

template <class T, int rows, int columns>
__device__ __forceinline__ void clear_registers(T (&registers)[rows][columns]) {
#pragma unroll
  for (int i = 0; i < rows * columns; ++i) registers[i / columns][i % columns] = 0;
}

/// The offset at which TMA stores a byte of a slab. `row_bytes` is a power of two up to 128.
__device__ __forceinline__ int get_swizzled_offset(int row_bytes, int row, int byte) {
  const int offset = row * row_bytes + byte;
  return offset ^ (offset >> 7 & ((row_bytes >> 4) - 1)) << 4;
}

}  // namespace quantgemm::cuda::wgmma
