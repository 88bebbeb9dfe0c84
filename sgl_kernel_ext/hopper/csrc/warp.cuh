// Warp-level primitives.
#pragma once
#include <cstdint>

constexpr uint32_t ALL_LANES = 0xFFFFFFFF;

// The sum over this lane and all before it.
__device__ __forceinline__ int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

// Four of the eight bytes, named by the low four nibbles of `selectors`. A nibble's top bit spreads its byte's sign.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}
