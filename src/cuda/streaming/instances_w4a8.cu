#include "cuda/streaming/kernel.cuh"

namespace quantgemm::cuda::streaming {

void add_w4a8_instances(std::vector<Instance>& instances) {
  add_instances<Decoder::int4, Type::i8>(instances);
  add_instances<Decoder::int4, Type::i8, true>(instances);
  add_instances<Decoder::mxfp4, Type::bf16, true>(instances);
}

}  // namespace quantgemm::cuda::streaming
