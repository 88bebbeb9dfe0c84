// The operands of the FP8 GEMMs. Inputs are cut into chunks of 128, and outputs into tiles of 128.
#pragma once
#include "linear_anchor.cuh"
#include "linear_input.cuh"

constexpr int TILE = 128;
constexpr int TILE_BYTES = TILE * CHUNK;
constexpr int CONSUMER_WARPS = 8;

struct RawInput {
  const uint16_t* values;  // bfloat16 [rows, groups, inputs]
  int64_t row_stride, group_stride;
  int inputs;
};

struct Gemm {
  const uint8_t* weights;       // [tiles, chunks, 128, 128], swizzled
  const float4* weight_scales;  // [tiles, chunks]: one scale per 32 outputs
  const float4* band_bounds;    // [tiles]: likewise
  uint8_t* codes;               // [groups, chunks, terms, padded_rows, 128], swizzled
  uint16_t* scales;             // bfloat16 [groups, chunks, terms, padded_rows]
  uint16_t* scale_sums;         // bfloat16 [groups, padded_rows]
  float4* partials;             // under stream-K, room for a patch's sums from each block
  int* ready;                   // [ready_count]: whether a warp's are there. The kernel before the GEMM clears these
  int ready_count;
  int rows, padded_rows, outputs, tiles, tiles_per_group, chunks;
  int terms;   // an input is the sum of one or two codes
  int paired;  // 1 if it has two that take neighbouring rows instead. `rows` then counts both, and `terms` is 1

  // A step multiplies one term of one chunk.
  __host__ __device__ int steps() const { return chunks * terms; }
  __device__ int64_t weight_index(int tile, int step) const { return int64_t(tile) * chunks + (step >> (terms - 1)); }
  __device__ int64_t input_index(int group, int step, int row) const {
    return int64_t(group * steps() + step) * padded_rows + row;
  }
};

// For a kernel that is to share SMs with a GEMM. An SM that favoured its L1 cache would have no room for both.
template <typename Kernel, typename... Args>
int launch_beside_gemm(Kernel kernel, LaunchConfig config, cudaStream_t stream, Args... args) {
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  return status ? status : launch(kernel, config, stream, args...);
}

// Starts the MMAs of one chunk. The tensor cores accumulate FP8 products in about 14 bits, so longer sums are float32.
template <int N>
__device__ __forceinline__ void start_chunk(float (&d)[N], uint64_t a, uint64_t b) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < CHUNK / 32; ++k) wgmma_e4m3(d, a + 2 * k, b + 2 * k, k > 0);
  wgmma_commit();
}
