// The compiled configurations. Each instances_*.cu file instantiates some lists, so that they
// build in parallel.
#pragma once

#include <array>
#include <vector>

#include "cuda/wgmma/config.hpp"

namespace quantgemm::cuda::wgmma {

/// The instruction's rows are channels, and its `columns` tokens.
constexpr Config make_swapped_config(Arithmetic arithmetic, int warpgroups, int columns, int tile_k,
                                     int slices = 1) {
  return {arithmetic, true, warpgroups, 1, columns, tile_k, slices};
}

constexpr Config make_unswapped_config(Arithmetic arithmetic, int warpgroups, int columns,
                                       int tile_k, int row_blocks = 1) {
  return {arithmetic, false, warpgroups, row_blocks, columns, tile_k};
}

struct IntegerTiles {
  static constexpr Arithmetic a{Type::i8};
  static constexpr std::array configs{
      make_swapped_config(a, 1, 8, 256),     make_swapped_config(a, 1, 16, 256),
      make_swapped_config(a, 1, 32, 256),    make_swapped_config(a, 1, 48, 256),
      make_swapped_config(a, 1, 64, 128),    make_swapped_config(a, 1, 80, 128),
      make_swapped_config(a, 1, 128, 128),   make_swapped_config(a, 2, 32, 128),
      make_swapped_config(a, 2, 96, 128),    make_swapped_config(a, 2, 144, 128),
      make_swapped_config(a, 2, 192, 128),   make_swapped_config(a, 2, 256, 128),
      make_unswapped_config(a, 1, 32, 256),  make_unswapped_config(a, 1, 64, 256),
      make_unswapped_config(a, 1, 96, 128),  make_unswapped_config(a, 2, 96, 128),
      make_unswapped_config(a, 2, 128, 128), make_unswapped_config(a, 2, 160, 128),
      make_unswapped_config(a, 2, 192, 128), make_unswapped_config(a, 2, 224, 128),
      make_unswapped_config(a, 2, 256, 128),
  };
};

struct OutlierTiles {
  static constexpr Arithmetic a{.mma = Type::i8, .outliers = true};
  static constexpr std::array configs{
      make_swapped_config(a, 1, 16, 256),  make_swapped_config(a, 1, 32, 256),
      make_swapped_config(a, 1, 64, 128),  make_swapped_config(a, 1, 80, 128),
      make_swapped_config(a, 1, 128, 128), make_swapped_config(a, 2, 64, 128),
      make_swapped_config(a, 2, 96, 128),  make_swapped_config(a, 2, 128, 128),
      make_swapped_config(a, 2, 160, 128), make_swapped_config(a, 2, 176, 128),
      make_swapped_config(a, 2, 208, 128), make_swapped_config(a, 2, 256, 128),
  };
};

struct PromotingTiles {
  static constexpr Arithmetic a{Type::e4m3, ScalePlacement::promotion};
  static constexpr std::array configs{
      make_swapped_config(a, 1, 8, 256),        make_swapped_config(a, 1, 16, 256),
      make_swapped_config(a, 1, 32, 256),       make_swapped_config(a, 1, 48, 256),
      make_unswapped_config(a, 1, 32, 256),     make_unswapped_config(a, 1, 64, 256),
      make_unswapped_config(a, 1, 64, 128),     make_unswapped_config(a, 2, 64, 128),
      make_unswapped_config(a, 2, 96, 128),     make_unswapped_config(a, 2, 128, 128),
      make_unswapped_config(a, 2, 160, 128),    make_unswapped_config(a, 2, 192, 128),
      make_unswapped_config(a, 2, 128, 128, 2), make_unswapped_config(a, 3, 64, 128),
      make_unswapped_config(a, 3, 96, 128),     make_unswapped_config(a, 3, 128, 128),
  };
};

template <Type mma>
struct FloatingTiles {
  static constexpr Arithmetic a{mma};
  static constexpr std::array configs{
      make_swapped_config(a, 1, 16, 128),
      make_swapped_config(a, 2, 64, 64),
      make_unswapped_config(a, 2, 128, 64),
      make_unswapped_config(a, 2, 256, 64),
  };
};

template <Type mma, Type scale, int block_k>
struct Fp4Tiles {
  static constexpr Arithmetic a{mma, ScalePlacement::decoder, {Type::e2m1, scale, block_k}};
  static constexpr std::array configs{
      make_swapped_config(a, 1, 16, 256),    make_swapped_config(a, 2, 8, 256, 2),
      make_swapped_config(a, 2, 16, 256, 2), make_swapped_config(a, 2, 32, 256, 2),
      make_swapped_config(a, 2, 64, 128, 2), make_swapped_config(a, 2, 8, 256),
      make_swapped_config(a, 2, 16, 256),    make_swapped_config(a, 2, 32, 128),
      make_swapped_config(a, 2, 64, 256),    make_swapped_config(a, 2, 96, 128),
      make_swapped_config(a, 2, 128, 128),   make_swapped_config(a, 2, 192, 64),
      make_swapped_config(a, 2, 256, 64),
  };
};

template <Type mma>
using Nvfp4Tiles = Fp4Tiles<mma, formats::nvfp4.scale, formats::nvfp4.block_k>;
template <Type mma>
using Mxfp4Tiles = Fp4Tiles<mma, formats::mxfp4.scale, formats::mxfp4.block_k>;

/// They take MX scales, or scales per row or tensor.
template <Type mma, Type element>
struct EightBitTiles {
  static constexpr Arithmetic a{
      mma, ScalePlacement::decoder, {element, formats::mxfp8.scale, formats::mxfp8.block_k}};
  static constexpr std::array configs{
      make_swapped_config(a, 1, 16, 128),  make_swapped_config(a, 2, 32, 128, 2),
      make_swapped_config(a, 2, 64, 128),  make_swapped_config(a, 2, 64, 128, 2),
      make_swapped_config(a, 2, 96, 128),  make_swapped_config(a, 2, 128, 128),
      make_swapped_config(a, 2, 144, 128), make_swapped_config(a, 2, 192, 64),
      make_swapped_config(a, 2, 256, 64),
  };
};

/// E5M2 weights are rare, so they get three tiles.
struct E5m2Tiles {
  static constexpr auto& all = EightBitTiles<Type::bf16, Type::e5m2>::configs;
  static constexpr std::array configs{all[0], all[2], all.back()};
};

template <Type mma>
struct Int4Tiles {
  static constexpr Arithmetic a{mma, ScalePlacement::decoder, {Type::i4}};
  static constexpr std::array configs{
      make_swapped_config(a, 1, 64, 128),  make_swapped_config(a, 2, 64, 128),
      make_swapped_config(a, 2, 128, 128), make_swapped_config(a, 3, 128, 128),
      make_swapped_config(a, 2, 192, 128), make_swapped_config(a, 2, 256, 64),
  };
};

/// 4-bit weights on the 8-bit tensor cores.
template <Type mma, Type element, Type scale = Type::none, int block_k = 0>
struct ByteTiles {
  static constexpr Arithmetic a{mma, ScalePlacement::promotion, {element, scale, block_k}};
  static constexpr std::array configs{
      make_swapped_config(a, 2, 32, 128),
      make_swapped_config(a, 1, 64, 128),
      make_swapped_config(a, 2, 128, 128),
      make_swapped_config(a, 2, 256, 128),
  };
};

struct FusedTiles {
  static constexpr std::array configs{
      make_swapped_config({.mma = Type::i8, .fuses_prologue = true}, 1, 8, 256),
      make_swapped_config(
          {.mma = Type::e4m3, .scaling = ScalePlacement::promotion, .fuses_prologue = true}, 1, 8,
          256),
  };
};

struct Params;

struct Instance {
  Config config;
  void (*function)(Params);
};

void add_integer_instances(std::vector<Instance>& instances);
void add_outlier_instances(std::vector<Instance>& instances);
void add_promoting_instances(std::vector<Instance>& instances);
void add_floating_instances(std::vector<Instance>& instances);
void add_fp4_instances(std::vector<Instance>& instances);
void add_8bit_instances(std::vector<Instance>& instances);
void add_int4_instances(std::vector<Instance>& instances);
void add_int4_byte_instances(std::vector<Instance>& instances);
void add_fp4_byte_instances(std::vector<Instance>& instances);
void add_fused_instances(std::vector<Instance>& instances);

}  // namespace quantgemm::cuda::wgmma
