#include "cuda/wgmma/kernel.cuh"

namespace quantgemm::cuda::wgmma {

void add_fp4_byte_instances(std::vector<Instance>& instances) {
  add_instances<ByteTiles<Type::e4m3, Type::e2m1, formats::mxfp4.scale, formats::mxfp4.block_k>>(
      instances);
}

}  // namespace quantgemm::cuda::wgmma
