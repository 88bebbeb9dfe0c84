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

// One of a pair of bfloat16, twice. As an operand of a multiplication, this takes no instruction.
__device__ __forceinline__ uint32_t spread_bf16(uint32_t pair, int index) {
  const __nv_bfloat162 both = reinterpret_cast<const __nv_bfloat162&>(pair);
  const __nv_bfloat162 twice = index ? __high2bfloat162(both) : __low2bfloat162(both);
  return reinterpret_cast<const uint32_t&>(twice);
}

// 32 features of a window record.
struct Q8Piece {
  uint4 codes[2];
  uint32_t scale;

  __device__ __forceinline__ uint32_t pair(int t, int j) const {
    const uint32_t bits = e4m3_bits(word(codes[t / 2], t % 2 * 2 + j / 2), 0, j % 2 * 2, j % 2 * 2 + 1);
    return mul_bf16x2(bits, q8_factors(scale * 0x10001));
  }
};

// 32 features of a compressed record.
struct Q4Piece {
  uint4 codes;
  uint32_t scales;

  __device__ __forceinline__ uint32_t pair(int t, int j) const {
    const uint32_t both = q4_factors(widen_bytes(scales, 0, 0, 1));
    const uint32_t nibbles = widen_bytes(word(codes, t) << 4, word(codes, t), j, 4 + j);
    return mul_bf16x2(nibbles << 2 & kE2M1Bits, spread_bf16(both, t / 2));
  }
};

// A warpgroup unpacks half a tile at a time, and each of its threads the same piece of four entries, 16 apart.
__device__ __forceinline__ unsigned first_entry() { return threadIdx.x % 128 / 8; }
__device__ __forceinline__ unsigned own_piece() { return threadIdx.x % 8; }

// Two of a thread's pieces as bfloat16. A store's registers stay busy until shared memory has taken it, which is slow
// beside the tensor cores. So they are all filled first, and then stored together.
struct Chunks {
  uint4 chunks[2][4];

  template <typename Piece>
  __device__ __forceinline__ explicit Chunks(const Piece (&pieces)[2]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto pair = [&](int t) { return pieces[i / 4].pair(t, i % 4); };
      uint4& chunk = chunks[i / 4][i % 4] = {pair(0), pair(1), pair(2), pair(3)};
      asm volatile("" : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w));
    }
  }

  // As the thread's entries `first` and `first` + 1.
  __device__ __forceinline__ void store(HalfTile& to, int first) const {
    uint8_t* own = to[0] + swizzled(first_entry(), own_piece() * 16) + first * 16 * 128;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      *reinterpret_cast<uint4*>(own + i % 4 * kPanelBytes + i / 4 * 16 * 128) = chunks[i / 4][i % 4];
    }
  }
};

// Records that `cp.async` brings to shared memory, still packed: a picked tile, or half of a window's. The eight lanes
// that copy an entry also read it, so `__syncwarp` is all the barrier that they need.
struct Batch {
  uint4 codes[8][16][8];
  uint4 scales[16][8 + 1];  // padded against bank conflicts

  // Takes HALVES halves of a tile, from `first` on. The picked tiles count from 0 here.
  template <int HALVES>
  __device__ __forceinline__ void fetch_picked(const Params& p, const RowEntries& entries, int tile, int first) {
    const uint32_t* picks = entries.picked[tile][first_entry()];
    const uint4 four = *reinterpret_cast<const uint4*>(picks);
    const uint8_t* scaled = p.record(picks[own_piece() % 4]) + kHalfDim + own_piece() / 4 * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint8_t* own = p.record(word(four, i)) + (128 * first + 16 * own_piece());
#pragma unroll
      for (int j = 0; j < HALVES; ++j) {
        cp_async<16>(&codes[4 * (first + j) + i][first_entry()][own_piece()], own + 128 * j);
      }
    }
    cp_async<16>(&scales[first_entry()][own_piece()], scaled);
  }

  // A thread's pieces of its entries `first` and `first` + 1.
  __device__ __forceinline__ void read(Q4Piece (&pieces)[2], int half, int first) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pieces[i].codes = codes[4 * half + first + i][first_entry()][own_piece()];
      pieces[i].scales = reinterpret_cast<const uint16_t*>(&scales[first_entry()][4 * half + first + i])[own_piece()];
    }
  }

  // An entry's second 128 bytes have their neighbouring chunks swapped, against bank conflicts.
  __device__ __forceinline__ void fetch_recent(const RowEntries& entries, int tile, int half) {
    const uint8_t* const* records = entries.recent[tile][first_entry()];
    const uint8_t *four[4] = {records[0], records[1], records[2], records[3]}, *scaled = records[own_piece() % 4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint8_t* own = four[i / 2] + (kHalfDim * half + 16 * own_piece());
      cp_async<16>(&codes[i][first_entry()][own_piece() ^ i % 2], own + i % 2 * 128);
    }
    cp_async<16>(&scales[first_entry()][own_piece()], scaled + kHeadDim);
  }

  __device__ __forceinline__ void read(Q8Piece (&pieces)[2], int half, int first) const {
    const unsigned line = own_piece() / 4, chunk = own_piece() % 4 * 2 + line;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      for (int j = 0; j < 2; ++j) pieces[i].codes[j] = codes[2 * (first + i) + line][first_entry()][chunk ^ j];
      pieces[i].scale = reinterpret_cast<const uint8_t*>(&scales[first_entry()][first + i])[8 * half + own_piece()];
    }
  }
};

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
