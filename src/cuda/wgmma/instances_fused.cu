#include "cuda/wgmma/kernel.cuh"

namespace quantgemm::cuda::wgmma {

void add_fused_instances(std::vector<Instance>& instances) { add_instances<FusedTiles>(instances); }

}  // namespace quantgemm::cuda::wgmma
