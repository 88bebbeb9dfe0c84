// Unpacking a tile of records into shared memory as bfloat16, for the streaming kernel.
//
// Each half of a tile's 512 features is four swizzled panels [64 entries, 64 features], in a shuffled order: a half is
// 8 pieces of 32 features, and pair 4t + j of piece c lies in panel j as pair t of the 16-byte chunk c. So one thread
// can unpack a piece without bank conflicts, and what a thread holds of a query or a result in an MMA is 16 adjacent
// bytes of memory.
#pragma once
#include "attention_entries.cuh"

constexpr int kPanelBytes = kTile * 128;
using HalfTile = uint8_t[4][kPanelBytes];

// 32 features of a window record.
struct Q8Piece {
  uint4 codes[2];
  uint32_t scale;

  __device__ __forceinline__ void load(const uint8_t* record, int piece) {
    codes[0] = __ldca(reinterpret_cast<const uint4*>(record) + 2 * piece);
    codes[1] = __ldca(reinterpret_cast<const uint4*>(record) + 2 * piece + 1);
    scale = __ldca(record + kHeadDim + piece);
  }

  __device__ __forceinline__ uint32_t pair(int t, int j) const {
    const uint32_t bits = e4m3_bits(word(codes[t / 2], t % 2 * 2 + j / 2), 0, j % 2 * 2, j % 2 * 2 + 1);
    return mul_bf16x2(bits, q8_factors(scale * 0x10001));
  }
};

// 32 features of a compressed record.
struct Q4Piece {
  uint4 codes;
  uint32_t scales;

  __device__ __forceinline__ void load(const uint8_t* record, int piece) {
    codes = __ldca(reinterpret_cast<const uint4*>(record) + piece);
    scales = __ldca(reinterpret_cast<const uint16_t*>(record + kHeadDim / 2) + piece);
  }

  __device__ __forceinline__ uint32_t pair(int t, int j) const {
    const uint32_t both = q4_factors(widen_bytes(scales, 0, 0, 1));
    const uint32_t nibbles = widen_bytes(word(codes, t) << 4, word(codes, t), j, 4 + j);
    return mul_bf16x2(nibbles << 2 & kE2M1Bits, __byte_perm(both, 0, t < 2 ? 0x1010 : 0x3232));
  }
};

// A warpgroup unpacks half a tile at a time, and each of its threads the same piece of four entries.
__device__ __forceinline__ int first_entry() { return threadIdx.x % 128 / 8; }

__device__ __forceinline__ void load_recent(Q8Piece (&pieces)[4], const RowEntries& entries, int tile, int half) {
#pragma unroll
  for (int i = 0; i < 4; ++i) pieces[i].load(entries.recent[tile][first_entry()][i], 8 * half + threadIdx.x % 8);
}

__device__ __forceinline__ uint4 own_picks(const Params& p, const RowEntries& entries, int tile) {
  return *reinterpret_cast<const uint4*>(entries.picked[tile - p.window_tiles][first_entry()]);
}

__device__ __forceinline__ void load_picked(Q4Piece (&pieces)[4], const Params& p, uint4 picks, int half) {
#pragma unroll
  for (int i = 0; i < 4; ++i) pieces[i].load(p.record(word(picks, i)), 8 * half + threadIdx.x % 8);
}

template <int FIRST = 0, int END = 4, typename Piece>
__device__ __forceinline__ void unpack(const Piece (&pieces)[4], HalfTile& to) {
  uint8_t* own = to[0] + swizzled(first_entry(), threadIdx.x % 8 * 16);
#pragma unroll
  for (int i = FIRST; i < END; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint4 chunk = {pieces[i].pair(0, j), pieces[i].pair(1, j), pieces[i].pair(2, j), pieces[i].pair(3, j)};
      *reinterpret_cast<uint4*>(own + j * kPanelBytes + i * 16 * 128) = chunk;
    }
  }
}

// A half of a tile of mixed records, on its way to shared memory. Records are aligned to only 8 bytes, so eight lanes
// share the 64 features under a scale, and `stmatrix` makes the chunks.
template <int HALF>
struct MixedHalf {
  static constexpr int kCoded = 4 - HALF;  // runs of 64 features; the second half ends in bfloat16
  uint2 words[4][4 + HALF];
  uint32_t scales[4];

  // The first of the four entries of these eight lanes. A warp's are two apart, against bank conflicts.
  __device__ __forceinline__ static unsigned entry(unsigned eight) {
    return threadIdx.x % 128 / 64 * 8 + threadIdx.x / 32 % 2 + 2 * eight;
  }

  __device__ __forceinline__ void load(const Params& p, const RowEntries& entries, int tile) {
    const unsigned lane = threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint8_t* record = entries.record(p, tile, entry(threadIdx.x % 32 / 8) + 16 * i);
      const uint2* own = reinterpret_cast<const uint2*>(record + HALF * kHalfDim) + lane;
#pragma unroll
      for (int j = 0; j < kCoded; ++j) words[i][j] = __ldca(own + 8 * j);
#pragma unroll
      for (int j = 0; j < 2 * HALF; ++j) words[i][kCoded + j] = __ldca(own + 8 * kCoded + lane + j);
      scales[i] = __ldca(reinterpret_cast<const uint32_t*>(record + kMixedScales) + HALF);
    }
  }

  __device__ __forceinline__ uint4 pairs(int i, int j) const {
    const uint2 own = words[i][j], next = words[i][3 + HALF];
    if (j == kCoded) return mul_bf16x8({own.x, own.y, next.x, next.y}, kKeptFactors);
    const auto bits = [&](int k) { return e4m3_bits(own.x, own.y, 2 * k, 2 * k + 1); };
    return mul_bf16x8({bits(0), bits(1), bits(2), bits(3)}, q8_factors(permute(scales[i], 0, 0x4040 + j * 0x101)));
  }

  __device__ __forceinline__ void unpack(HalfTile& to) const {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        stmatrix(to[lane / 8] + swizzled(entry(lane % 8 / 2), 32 * j + lane % 2 * 16) + i * 16 * 128, pairs(i, j));
      }
    }
  }
};

// The A operand for the chunks c and c + 1 of a panel, from a thread's features of those pieces for two heads.
__device__ __forceinline__ uint4 query_operand(const uint4 (&piece)[2], const uint4 (&next)[2], int panel) {
  return {word(piece[0], panel), word(piece[1], panel), word(next[0], panel), word(next[1], panel)};
}
