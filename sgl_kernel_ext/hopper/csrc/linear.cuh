// The operands of the FP8 products. Inputs are cut into chunks of 128, and outputs into tiles of 128.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "launch.cuh"
#include "wgmma.cuh"

constexpr int CHUNK = 128;
constexpr int TILE = 128;
constexpr int TILE_BYTES = TILE * CHUNK;
constexpr int CONSUMER_WARPS = 8;

struct Product {
  const uint8_t* weights;       // [tiles, chunks, 128, 128], swizzled
  const float4* weight_scales;  // [tiles, chunks]: one scale per 32 outputs
  const uint8_t* codes;         // [groups, chunks, terms, padded_rows, 128], swizzled
  const uint16_t* scales;       // bfloat16 [groups, chunks, terms, padded_rows]
  int rows, padded_rows, outputs, tiles, tiles_per_group, chunks;
  int terms;  // an input is the sum of one or two codes

  // A step multiplies one term of one chunk.
  __host__ __device__ int steps() const { return chunks * terms; }
  __device__ int64_t weight_index(int tile, int step) const { return int64_t(tile) * chunks + (step >> (terms - 1)); }
  __device__ int64_t input_index(int group, int step, int row) const {
    return int64_t(group * steps() + step) * padded_rows + row;
  }
};

__device__ __forceinline__ float low_half(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_half(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// The product of one chunk. The tensor cores add FP8 products with only about 14 bits, so longer sums are ours.
template <int N>
__device__ __forceinline__ void start_chunk(float (&d)[N], const void* left, const void* right) {
  const uint64_t a = tile_descriptor(left), b = tile_descriptor(right);
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < CHUNK / 32; ++k) wgmma_e4m3(d, a + 2 * k, b + 2 * k, k > 0);
  wgmma_commit();
}

// One lane's share of a row's chunk, which eight neighbouring lanes quantise together.
struct ChunkShare {
  uint4 halves[2] = {};  // eight bfloat16 values from each half of the chunk

  __device__ __forceinline__ static int offset(int half) { return half * (CHUNK / 2) + threadIdx.x % 8 * 8; }

  __device__ __forceinline__ void load(const uint16_t* row, int chunk, int inputs) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int input = chunk * CHUNK + offset(half);
      if (input < inputs) halves[half] = __ldcg(reinterpret_cast<const uint4*>(row + input));
    }
  }

  // Q8's rule for a scale, over the whole chunk. Returns bfloat16 bits: NaN unless every value is finite.
  __device__ __forceinline__ uint32_t scale() const {
    const uint32_t* pairs = &halves[0].x;
    uint32_t peak = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) peak = __vmaxu2(peak, pairs[i] & 0x7FFF7FFF);
    peak = max(peak & 0xFFFF, peak >> 16);
#pragma unroll
    for (int lanes = 1; lanes < 8; lanes *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, lanes));
    // 448 is 1.75 * 2^8, and adding 0x1F carries when the mantissa is above 1.75. The least scale is 2^-22.
    return peak >= 0x7F80 ? 0x7FC0 : (max((peak + 0x1F) >> 7, 127 - 22 + 8) - 8) << 7;
  }

  // Writes the codes into a row of a swizzled tile. With REMAINDER, writes the codes of what those leave over.
  template <bool REMAINDER = false>
  __device__ __forceinline__ void store(uint8_t* tile, int row, uint32_t scale) const {
    const float inverse = low_half((254 << 7) - scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t* pairs = &halves[half].x;
      uint32_t codes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 scaled = {low_half(pairs[i]) * inverse, high_half(pairs[i]) * inverse};
        __nv_fp8x2_e4m3 code(scaled);
        if (REMAINDER) code = __nv_fp8x2_e4m3(float2{scaled.x - float2(code).x, scaled.y - float2(code).y});
        codes[i] = code.__x;
      }
      const uint2 packed = {codes[0] | codes[1] << 16, codes[2] | codes[3] << 16};
      *reinterpret_cast<uint2*>(tile + swizzled(row, offset(half))) = packed;
    }
  }
};
