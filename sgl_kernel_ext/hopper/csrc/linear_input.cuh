// Quantising the input of an FP8 GEMM, which the kernel that makes that input may do itself.
#pragma once
#include <cuda_fp8.h>

#include "mma.cuh"
#include "warp.cuh"

constexpr int CHUNK = 128;

__device__ __forceinline__ float widen(uint32_t bf16_bits) { return __uint_as_float(bf16_bits << 16); }

// Q8's scales are powers of two, and at least 2^-22. They are stored with a mantissa and without that floor, so that
// they also bound a chunk closely: no rounded value is over 240 times one. This gives Q8's, for one bfloat16 or a pair.
__device__ __forceinline__ uint32_t floored(uint32_t scales) {
  return __vmaxu2(scales & 0xFF80FF80, (127 - 22) * 0x00800080);
}

// One lane's share of a row's chunk, which LANES neighbouring lanes quantise together.
template <int LANES = 8>
struct ChunkShare {
  static constexpr int PIECES = CHUNK / 8 / LANES;
  uint32_t pairs[PIECES][4] = {};  // eight bfloat16 values from each piece of the chunk

  __device__ __forceinline__ static int offset(int piece) { return (piece * LANES + threadIdx.x % LANES) * 8; }

  __device__ __forceinline__ void set(int piece, uint4 v) {
    pairs[piece][0] = v.x, pairs[piece][1] = v.y, pairs[piece][2] = v.z, pairs[piece][3] = v.w;
  }

  __device__ __forceinline__ void load(const uint16_t* row, int chunk, int inputs) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int input = chunk * CHUNK + offset(piece);
      if (input < inputs) set(piece, __ldcg(reinterpret_cast<const uint4*>(row + input)));
    }
  }

  // Q8's rule for a scale, over the whole chunk. Returns bfloat16 bits: NaN unless every value is finite.
  __device__ __forceinline__ uint32_t scale() const {
    uint32_t peak = 0;
#pragma unroll
    for (int i = 0; i < 4 * PIECES; ++i) peak = __vmaxu2(peak, pairs[i / 4][i % 4] & 0x7FFF7FFF);
    peak = max(peak & 0xFFFF, peak >> 16);
#pragma unroll
    for (int lanes = 1; lanes < LANES; lanes *= 2) peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, lanes));
    // 448 is 1.75 * 2^8, and adding 0x1F carries when the mantissa is above 1.75. 2^-35 bounds any subnormal codes.
    return peak >= 0x7F80 ? 0x7FC0 : max(peak + 0x1F, (127 - 35 + 8) << 7) - (8 << 7);
  }

  // Writes the codes into a row of a swizzled tile. With `remainder`, writes the codes of what those leave over.
  __device__ __forceinline__ void store(uint8_t* tile, int row, uint32_t scale, bool remainder = false) const {
    const float inverse = widen((254 << 7) - floored(scale));
    const auto codes = [&](int piece) {
      return uint2{encode(pairs[piece], inverse, remainder), encode(pairs[piece] + 2, inverse, remainder)};
    };
    if constexpr (LANES == 4) {  // neighbours swap codes so as to store 16 bytes each, which halves the requests
      const bool odd = threadIdx.x % 2;
#pragma unroll
      for (int piece = 0; piece < PIECES; piece += 2) {
        const uint2 early = codes(piece), late = codes(piece + 1), sent = odd ? early : late;
        const uint2 got = {__shfl_xor_sync(ALL_LANES, sent.x, 1), __shfl_xor_sync(ALL_LANES, sent.y, 1)};
        *reinterpret_cast<uint4*>(tile + swizzled(row, offset(piece + odd) - 8 * odd)) =
            odd ? uint4{got.x, got.y, late.x, late.y} : uint4{early.x, early.y, got.x, got.y};
      }
    } else {
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
        *reinterpret_cast<uint2*>(tile + swizzled(row, offset(piece))) = codes(piece);
    }
  }

 private:
  __device__ __forceinline__ static uint32_t encode(const uint32_t* two_pairs, float inverse, bool remainder) {
    __nv_fp8x4_e4m3 codes;
    codes.__x = bf16_to_e4m3(two_pairs[0], two_pairs[1], inverse);
    if (!remainder) return codes.__x;
    const float2 a = unpack_bf16(two_pairs[0]), b = unpack_bf16(two_pairs[1]);
    const float4 taken(codes);
    return pack_e4m3(a.x * inverse - taken.x, a.y * inverse - taken.y, b.x * inverse - taken.z,
                     b.y * inverse - taken.w);
  }
};

// A GEMM's input of one term, as `Gemm` lays it out. Chunks are numbered through the groups.
struct NextInput {
  uint8_t* codes;
  uint16_t* scales;
  int padded_rows;

  NextInput(uint8_t* memory, int64_t chunks, int64_t padded_rows)
      : codes(memory), scales(reinterpret_cast<uint16_t*>(memory + chunks * padded_rows * CHUNK)),
        padded_rows(padded_rows) {}

  // For a whole warp.
  template <int LANES>
  __device__ __forceinline__ void store(int chunk, int row, const ChunkShare<LANES>& share) const {
    const uint32_t scale = share.scale();
    const int64_t index = int64_t(chunk) * padded_rows;
    share.store(codes + index * CHUNK, row, scale);
    if (threadIdx.x % LANES == 0) scales[index + row] = scale;
  }
};
