// Anchored sums, which make an FP8 GEMM's bits independent of how K is split.
//
// An accumulator starts at an anchor, 1.5 times a power of two, so large that no partial sum takes it out of that
// binade. Adding a chunk then rounds the chunk to one fixed grid, and sums of grid values are exact in any order.
// The bound is the sum of the row's scales times a bound for each band of 32 outputs (see linear.py). It leaves about
// 13 bits below a typical result.
#pragma once
#include "launch.cuh"
#include "warp.cuh"

// The sum of a row's scales as bfloat16 bits, rounded up, from the parts of the eight lanes that are 4 apart.
__device__ __forceinline__ uint32_t join_scale_sums(float sum) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  return __bfloat16_as_ushort(__float2bfloat16_ru(sum));
}

// The same from the scales. Each of those lanes adds every eighth chunk's.
template <typename ScaleOf>
__device__ __forceinline__ uint32_t sum_scales(int chunks, ScaleOf scale_of) {
  float sum = 0.0f;
#pragma unroll 4
  for (int chunk = threadIdx.x % 32 / 4; chunk < chunks; chunk += 8) sum += scale_of(chunk);
  return join_scale_sums(sum);
}

// 1.5 times the power of two at or below a positive value. For an accumulator, that is its anchor.
__device__ __forceinline__ float anchor_in_binade(float value) {
  return __uint_as_float(__float_as_uint(value) & 0x7F800000 | 0x00400000);
}

__device__ __forceinline__ float anchor_for(float scale_sum, float band_bound) {
  return anchor_in_binade(scale_sum * (4.0f * band_bound));
}

// A chunk's scale, which is a power of two, times 1 + 2^-12 + 2^-23.
//
// The tensor cores' truncation takes up to 0.12% off a sum whose terms agree in sign, and nothing off others. The middle
// term moves that range toward zero. The last avoids ties, which would round by the accumulator's last bit, and so by
// the split. With it, only a term too large for the binade could end half way between two grid values.
__device__ __forceinline__ float nudged(float scale) { return __uint_as_float(__float_as_uint(scale) | 0x801); }
