#include "cuda/wgmma/kernel.cuh"

namespace quantgemm::cuda::wgmma {

void add_int4_byte_instances(std::vector<Instance>& instances) {
  add_instances<ByteTiles<Type::i8, Type::i4>>(instances);
  add_instances<ByteTiles<Type::e4m3, Type::i4>>(instances);
}

}  // namespace quantgemm::cuda::wgmma
