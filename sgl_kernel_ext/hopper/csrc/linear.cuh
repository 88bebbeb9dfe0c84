// The operands of the FP8 products. Inputs are cut into chunks of 128, and outputs into tiles of 128.
#pragma once
#include <cuda_fp8.h>

#include "mma.cuh"
#include "launch.cuh"
#include "warp.cuh"

constexpr int CHUNK = 128;
constexpr int TILE = 128;
constexpr int TILE_BYTES = TILE * CHUNK;
constexpr int CONSUMER_WARPS = 8;

struct RawInput {
  const uint16_t* values;  // bfloat16 [rows, groups, inputs]
  int64_t row_stride, group_stride;
  int inputs;
};

struct Product {
  const uint8_t* weights;       // [tiles, chunks, 128, 128], swizzled
  const float4* weight_scales;  // [tiles, chunks]: one scale per 32 outputs
  uint8_t* codes;               // [groups, chunks, terms, padded_rows, 128], swizzled
  uint16_t* scales;             // bfloat16 [groups, chunks, terms, padded_rows]
  int rows, padded_rows, outputs, tiles, tiles_per_group, chunks;
  int terms;  // an input is the sum of one or two codes

  // A step multiplies one term of one chunk.
  __host__ __device__ int steps() const { return chunks * terms; }
  __device__ int64_t weight_index(int tile, int step) const { return int64_t(tile) * chunks + (step >> (terms - 1)); }
  __device__ int64_t input_index(int group, int step, int row) const {
    return int64_t(group * steps() + step) * padded_rows + row;
  }
};

__device__ __forceinline__ float widen(uint32_t bf16_bits) { return __uint_as_float(bf16_bits << 16); }

// The product of one chunk. The tensor cores add FP8 products with only about 14 bits, so longer sums are ours.
template <int N>
__device__ __forceinline__ void start_chunk(float (&d)[N], uint64_t a, uint64_t b) {
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < CHUNK / 32; ++k) wgmma_e4m3(d, a + 2 * k, b + 2 * k, k > 0);
  wgmma_commit();
}

// One lane's share of a row's chunk, which eight neighbouring lanes quantise together.
struct ChunkShare {
  uint32_t pairs[2][4] = {};  // eight bfloat16 values from each half of the chunk

  __device__ __forceinline__ static int offset(int half) { return half * (CHUNK / 2) + threadIdx.x % 8 * 8; }

  __device__ __forceinline__ void load(const uint16_t* row, int chunk, int inputs) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int input = chunk * CHUNK + offset(half);
      if (input >= inputs) continue;
      const uint4 v = __ldcg(reinterpret_cast<const uint4*>(row + input));
      pairs[half][0] = v.x, pairs[half][1] = v.y, pairs[half][2] = v.z, pairs[half][3] = v.w;
    }
  }

  // Q8's rule for a scale, over the whole chunk. Returns bfloat16 bits: NaN unless every value is finite.
  __device__ __forceinline__ uint32_t scale() const {
    uint32_t peak = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) peak = __vmaxu2(peak, pairs[i / 4][i % 4] & 0x7FFF7FFF);
    peak = max(peak & 0xFFFF, peak >> 16);
#pragma unroll
    for (int lanes = 1; lanes < 8; lanes *= 2) peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, lanes));
    // 448 is 1.75 * 2^8, and adding 0x1F carries when the mantissa is above 1.75. The least scale is 2^-22.
    return peak >= 0x7F80 ? 0x7FC0 : (max((peak + 0x1F) >> 7, 127 - 22 + 8) - 8) << 7;
  }

  // Writes the codes into a row of a swizzled tile. With REMAINDER, writes the codes of what those leave over.
  template <bool REMAINDER = false>
  __device__ __forceinline__ void store(uint8_t* tile, int row, uint32_t scale) const {
    const float inverse = widen((254 << 7) - scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t codes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_bf16(pairs[half][i]), scaled = {pair.x * inverse, pair.y * inverse};
        __nv_fp8x2_e4m3 code(scaled);
        if (REMAINDER) code = __nv_fp8x2_e4m3(float2{scaled.x - float2(code).x, scaled.y - float2(code).y});
        codes[i] = code.__x;
      }
      const uint2 packed = {codes[0] | codes[1] << 16, codes[2] | codes[3] << 16};
      *reinterpret_cast<uint2*>(tile + swizzled(row, offset(half))) = packed;
    }
  }
};
