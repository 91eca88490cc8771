// A TMA descriptor, as the simulator keeps it in a `CUtensorMap`.
#pragma once

#include <cuda.h>

namespace simulator {

CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                           const cuuint64_t* lengths, const cuuint64_t* pitches, const cuuint32_t* box,
                           const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill);

}  // namespace simulator
